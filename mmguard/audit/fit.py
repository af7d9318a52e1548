"""Tie a results file to the annotations, or say why it does not fit them.

A model may simply be bad, so a low score proves nothing. A file is refused only for what is
impossible, such as an unknown image, or where another reading of it fits clearly better.
"""

from __future__ import annotations

import re
import reprlib
from collections import Counter
from dataclasses import replace
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from mmguard.audit.box_readings import Sample, box_misfit, is_clear
from mmguard.audit.split import Id, Predictions, Split, id_text
from mmguard.findings import counted, listing

_SAMPLE = 1000  # the best predictions, by which a reading is judged
_BY_FILE = "The predictions name their images by file, so they were matched that way."
_OTHER_ORDER = "are in another order than the annotations'"


class Misfit(Exception):
    """Its text is the cause, and then in further lines what to change and the evidence."""


class Results(NamedTuple):
    """The columns of a results file. Only some detectors write ``files``."""

    image_ids: Sequence[Any]
    files: Sequence[Any]
    category_ids: Sequence[Any]
    boxes: np.ndarray
    scores: np.ndarray


class _Column:
    """Ids as text. ``keys`` has each only once."""

    def __init__(self, ids: Sequence[Any]) -> None:
        places: dict[str, int] = {}
        self.places = np.array([places.setdefault(id_text(each), len(places)) for each in ids])
        self.keys = list(places)

    def read(self, meaning: Mapping[str, int]) -> np.ndarray:
        """Return what each row means, or -1."""
        return np.array([meaning.get(key, -1) for key in self.keys])[self.places]


def fit(split: Split, categories: Mapping[Id, int], results: Results) -> tuple[Split, list[str]]:
    """Return the split with its predictions, and notes. ``categories`` has each id's index."""
    notes: list[str] = []
    best = np.argsort(-results.scores, kind="stable")[: min(len(split.annotations), _SAMPLE)]
    image = _find_images(split, results, best, notes)
    is_by_file = _BY_FILE in notes
    sample = Sample(split, image[best], results.boxes[best])
    cause = box_misfit(sample)
    if cause:
        raise Misfit(cause)
    _check_coverage(split, image, sample, notes)
    column = _Column(results.category_ids)
    category = _find_categories(categories, column, best, sample, is_by_file, notes)
    columns = image, category, results.boxes, results.scores
    return replace(split, predictions=Predictions(*(c[category >= 0] for c in columns))), notes


def _find_images(split: Split, results: Results, best: np.ndarray, notes: list[str]) -> np.ndarray:
    def sample(image: np.ndarray) -> Sample:
        return Sample(split, image[best], results.boxes[best])

    images, column = split.images, _Column(results.image_ids)
    ids, names = _numbered(images.ids), _by_name(images.files)
    by_id, by_name = column.read(ids), column.read(names)
    if by_name.min() < 0 and all(results.files):
        by_name = _Column(results.files).read(names)
    if by_name.min() >= 0 and (by_id.min() < 0 or sample(by_name).beats(sample(by_id))):
        notes.append(_BY_FILE)
        return by_name
    for cause, meaning in _renumberings(images.ids, images.files).items():
        other = column.read(meaning)
        if other.min() >= 0 and sample(other).beats(sample(by_id)):
            raise Misfit(
                f"its image ids {cause}.\nWrite the 'id' that the annotations give each image.\n"
                f"{sample(other).compared_with(sample(by_id))}"
            )
    if by_id.min() < 0:
        known = ids if (by_id >= 0).sum() >= (by_name >= 0).sum() else names
        unknown = [key for key in column.keys if known.get(key, -1) < 0]
        if unknown[0] in known:
            raise Misfit(
                f"it names an image {_some(unknown[:1])}, and several files have that name.\n"
                "Write the 'id' that the annotations give each image."
            )
        raise Misfit(
            f"it has {counted(len(unknown), 'image id')} that the annotations lack, out of "
            f"{len(column.keys):,}.\nIt was probably made for another split, or for another "
            "version of the dataset. Give the annotation file that the detector was tested with.\n"
            f"The unknown ids are {_some(unknown)}. The annotations have the ids {_some(ids)}, for "
            f"files such as {_some(images.files[:1])}."
        )
    return by_id


def _check_coverage(split: Split, image: np.ndarray, sample: Sample, notes: list[str]) -> None:
    """Splits often number their images alike, so all the ids of a smaller one may be known."""
    annotated = np.unique(split.annotations.image)
    without = np.setdiff1d(annotated, image)
    is_by_chance = len(annotated) - len(without) >= 5 and not sample.beats_chance()
    is_by_chance = is_by_chance and len(sample.hits) < len(sample.iou) / 2
    if len(without) >= max(3, 0.2 * len(annotated)):
        fact = f"{len(without):,} of the {len(annotated):,} images with boxes have no prediction"
        by_id = np.argsort(np.argsort(np.array(split.images.ids)))
        if is_by_chance and (by_id[without] > by_id[image].max()).mean() >= 0.9:
            raise Misfit(
                "it was probably made for another split, whose images have the same ids.\n"
                f"Give the annotation file that the detector was tested with.\n{fact}: those with "
                "the highest ids. On the others, the predictions fit no better than chance."
            )
        notes.append(
            f"{fact}, so all their objects count as missed. If the detector was tested on only a "
            "part of these images, give the annotations of that part."
        )
    if is_by_chance:
        notes.append(
            "The predictions fit their own images no better than they fit the others. Either the "
            "model has learned little, or they were made for another split with the same image ids."
        )


def _find_categories(
    categories: Mapping[Id, int],
    column: _Column,
    best: np.ndarray,
    sample: Sample,
    is_by_file: bool,
    notes: list[str],
) -> np.ndarray:
    """Take another numbering if the objects prove it.

    The same ids in a free order are more probably a mistake in the labels, so they are refused.
    But a detector that names images by file, as Ultralytics does, has never seen these ids.
    """
    split, rows, truth = sample.split, best[sample.hits], sample.truth
    indices = np.array([*categories.values(), -1])
    by_id = indices[column.read(_numbered(categories))]
    by_name = column.read(_numbered(split.categories))
    if by_id.min() < 0 <= by_name.min():
        notes.append("The predictions give their classes by name, so they were matched that way.")
        return by_name
    labelled = np.unique(split.annotations.category)

    def right(reading: np.ndarray) -> int:
        return int((reading[rows] == truth).sum())

    def beats(one: np.ndarray, other: np.ndarray) -> bool:
        """A bad model may mistake one class. So two must gain, unless an id is unknown."""
        fits, fitted = one[rows] == truth, other[rows] == truth
        gaining = (np.bincount(truth[fits & ~fitted]) >= 4).sum()
        is_general = gaining >= (1 if other.min() < 0 else min(2, len(labelled)))
        return is_general and is_clear((fits & ~fitted).sum(), (fitted & ~fits).sum(), len(best))

    ways = _renumberings(list(categories), [split.categories[index] for index in indices[:-1]])
    readings = {cause: indices[column.read(meaning)] for cause, meaning in ways.items()}
    readings = {cause: reading for cause, reading in readings.items() if reading.min() >= 0}
    order = _usual_classes(column, rows, truth, by_id)
    is_best = all(beats(order, reading) for reading in [by_id, *readings.values()])
    if is_best and right(order) > 0.75 * len(rows):
        readings = {_OTHER_ORDER: order}
    fix = "Give each class the same id in both files."
    if readings:
        cause, other = max(readings.items(), key=lambda item: right(item[1]))
        meant = dict(zip(column.places.tolist(), zip(other.tolist(), by_id.tolist())))
        pairs = (
            f"{column.keys[place]} is {split.categories[new]}"
            for place, (new, old) in sorted(meant.items(), key=lambda item: column.keys[item[0]])
            if old != new >= 0
        )
        facts = (
            f"Of {len(rows):,} predictions that lie on an object, {right(other):,} have its class "
            f"if {listing(pairs)}. With the annotations' ids, {right(by_id):,} have."
        )
        rivals = (reading for reading in readings.values() if right(reading) == right(other))
        is_certain = other.min() >= 0 and all((reading == other).all() for reading in rivals)
        is_better = beats(other, by_id)
        if is_better and is_certain and (is_by_file or cause != _OTHER_ORDER):
            notes.append(f"The predictions' category ids {cause}. They were read that way. {facts}")
            return other
        if is_better or (by_id.min() < 0 and right(other) >= right(by_id)):
            raise Misfit(
                f"its category ids {'' if is_better else 'probably '}{cause}.\n{fix}\n{facts}"
            )
    if by_id.min() < 0:
        unknown = _some(sorted(set(column.keys) - set(_numbered(categories))))
        if right(by_id) <= len(rows) / 2:
            raise Misfit(
                f"it has category ids that the annotations lack: {unknown}.\n"
                f"{fix} Was the detector trained on other classes?\n"
                f"The annotations have the ids {_some(_numbered(categories))}."
            )
        notes.append(
            f"Left out, as pycocotools does: {counted((by_id < 0).sum(), 'prediction')} with a "
            f"category id that the annotations lack ({unknown})."
        )
    return by_id


def _usual_classes(
    column: _Column, rows: np.ndarray, truth: np.ndarray, by_id: np.ndarray
) -> np.ndarray:
    """Give each id the class on whose objects it lies most, or else its own if that is free."""
    usual: dict[int, int] = {}
    counts = Counter(zip(column.places[rows].tolist(), truth.tolist()))
    own = dict(zip(column.places.tolist(), by_id.tolist()))
    for place, index in [*(pair for pair, _ in counts.most_common()), *own.items()]:
        if index not in usual.values():
            usual.setdefault(place, index)
    return np.array([usual.get(place, -1) for place in range(len(column.keys))])[column.places]


def _renumberings(ids: Sequence[Id], names: Sequence[str]) -> dict[str, dict[str, int]]:
    """Return the usual ways to get ids wrong, each with the position that an id then means."""
    ways = {}
    orders = {"the file's order": list(range(len(ids)))}
    if all(type(key) is int for key in ids):
        for step, word in ((-1, "lower"), (1, "higher")):
            shifted = _numbered(int(key) + step for key in ids)
            ways[f"are shifted by one: each is 1 {word} than in the annotations"] = shifted
        orders["the order of the ids"] = np.argsort(np.array(ids)).tolist()
    orders["the alphabetical order of the names"] = sorted(range(len(ids)), key=names.__getitem__)
    for words, order in orders.items():
        for start in (0, 1):
            cause = f"count from {start} in {words}, and are not the annotations' ids"
            ways[cause] = {str(number): row for number, row in enumerate(order, start)}
    return ways


def _by_name(files: Sequence[str]) -> dict[str, int]:
    """Return the row for each file's path, name and stem, or -1 if several files have that."""
    rows: dict[str, int] = {}
    for row, file in enumerate(files):
        name = re.split(r"[/\\]", file)[-1]
        stem = name.rpartition(".")[0] or name
        number = stem.lstrip("0") or "0" if stem.isdecimal() else stem  # as Ultralytics writes it
        for key in {file, name, stem, number}:
            rows[key] = -1 if key in rows else row
    return rows


def _numbered(ids: Iterable[object]) -> dict[str, int]:
    return {id_text(key): row for row, key in enumerate(ids)}


def _some(keys: Iterable[str]) -> str:
    return listing((key if key.isdecimal() else reprlib.repr(key) for key in keys), 3)
