"""Repair the ids of a COCO file. An id that is right stays as it is."""

from __future__ import annotations

import math
import re
from collections import Counter
from itertools import count
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from mmguard.check.repair.coco_file import (
    ANNOTATIONS,
    CATEGORIES,
    IMAGES,
    CocoFile,
    Entry,
    is_id,
)
from mmguard.check.repair.editor import FEW, are_strays
from mmguard.check.repair.log import Reason
from mmguard.data.fields import as_number
from mmguard.data.ids import Link, shift_of

_KEYS = {IMAGES: "image_id", CATEGORIES: "category_id"}
_STRAY_CLASS = 0.05  # of the boxes
_WHOLE = re.compile(r"\s*(-?[0-9]{1,18})(\.0*)?\s*")


def repair_links(file: CocoFile) -> None:
    """Make each annotation lead to one image and one category, as far as the file tells which."""
    for section in _KEYS:
        _unquote(file, section)
        _drop_repeats(file, section)
    _unmerge(file)
    file.index_images()


def drop_dangling(file: CocoFile) -> None:
    for section in _KEYS:
        link = link_of(file, section)
        lost = np.flatnonzero(link.rows < 0).tolist()
        # An entry whose id is missing or repeated may be the one that they mean.
        if not are_strays(len(lost), len(link.rows)) or shift_of(link) or link.shadowed.any():
            continue
        if section == CATEGORIES:  # many with one id are of a class, or were counted from 0
            times = Counter(link.references[row] for row in lost)
            most = max(FEW, _STRAY_CLASS * len(link.rows))
            limits = {key: FEW if key == 0 else most for key in times}
            lost = [
                row for row in lost if times[link.references[row]] <= limits[link.references[row]]
            ]
        drop_annotations(file, dict.fromkeys(lost, Reason.DANGLING))


def drop_annotations(file: CocoFile, reasons: Mapping[int, Reason]) -> None:
    """One that the user's own fields may refer to stays."""
    entries = file.annotations
    free = (row for row in reasons if not file.is_referred_to(entries[row].get("id")))
    file.drop(ANNOTATIONS, {row: reasons[row] for row in free})


def link_of(file: CocoFile, section: str) -> Link:
    ids, references = _ids(getattr(file, section)), _ids(file.annotations, _KEYS[section])
    return Link(section, ids, references)


def renumber_annotations(file: CocoFile, is_scored: bool) -> None:
    """The loader needs ids that differ. Only pycocotools' metric needs numbers other than 0."""
    ids = _ids(file.annotations)
    fresh, seen = fresh_ids(ids), set()
    for entry, key in zip(file.annotations, ids):
        reason = None
        if key is None or (is_scored and math.isnan(as_number(key))):
            reason = Reason.ID_TYPE
        elif key in seen:
            reason = Reason.ID_REPEATED
        elif is_scored and as_number(key) == 0:
            reason = Reason.ID_ZERO
        seen.add(key)
        if reason and not file.is_referred_to(key):
            file.set(ANNOTATIONS, entry, "id", next(fresh), reason)


def _unquote(file: CocoFile, section: str) -> None:
    """Make 7 and "7" agree. Where all ids are in quotes they work, and stay so."""
    entries, key = getattr(file, section), _KEYS[section]
    ids = set(_ids(entries)) - {None}
    times = Counter(map(_whole, ids))
    meant = {_whole(value): value for value in ids if times[_whole(value)] == 1}
    meant.pop(None, None)
    if any(type(value) is not str for value in ids):
        quoted = {value: number for number, value in meant.items() if type(value) is str}
        moves = {old: new for old, new in quoted.items() if not file.is_referred_to(old)}
        _replace_ids(file, section, entries, "id", moves, Reason.ID_TYPE)
        meant.update({number: number for number in moves.values()})
    lost = set(_ids(file.annotations, key)) - set(_ids(entries))
    moves = {value: meant[_whole(value)] for value in lost if _whole(value) in meant}
    _replace_ids(file, ANNOTATIONS, file.annotations, key, moves, Reason.ID_TYPE)


def _drop_repeats(file: CocoFile, section: str) -> None:
    firsts: dict[Any, Entry] = {}
    entries = getattr(file, section)
    repeats = (
        row
        for row, (key, entry) in enumerate(zip(_ids(entries), entries))
        if firsts.setdefault(key, entry) is not entry and firsts[key] == entry
    )
    file.drop(section, dict.fromkeys(repeats, Reason.DUPLICATE))


def _unmerge(file: CocoFile) -> None:
    """Files that were appended to each other each count anew, in images and annotations alike."""
    images, boxes = _runs(file.images), _runs(file.annotations)
    ids = _ids(file.images)
    if len(set(ids)) == len(ids) or not images or len(images) != len(boxes):
        return
    if any(times > 1 and file.is_referred_to(key) for key, times in Counter(ids).items()):
        return
    owned = [set(_ids(run)) for run in images]
    if all(set(_ids(run, "image_id")) <= own for run, own in zip(boxes, owned)):
        fresh = fresh_ids(ids)
        taken: set[int] = set()
        for entries, annotations, own in zip(images, boxes, owned):
            moves = dict(zip(sorted(own & taken), fresh))
            taken |= own
            _replace_ids(file, IMAGES, entries, "id", moves, Reason.ID_REPEATED)
            _replace_ids(file, ANNOTATIONS, annotations, "image_id", moves, Reason.ID_REPEATED)


def _replace_ids(
    file: CocoFile,
    section: str,
    entries: Sequence[Entry],
    key: str,
    moves: dict[Any, Any],
    reason: Reason,
) -> None:
    for entry, value in zip(entries, _ids(entries, key)):
        if value in moves:
            file.set(section, entry, key, moves[value], reason)


def _runs(entries: Sequence[Entry]) -> list[Sequence[Entry]]:
    """Split the list where its ids begin again. Return nothing if they are otherwise disordered."""
    ids = _ids(entries)
    if set(map(type, ids)) != {int}:
        return []
    starts = [0, *(row for row in range(1, len(ids)) if ids[row] <= ids[row - 1]), len(ids)]
    if any(ids[start] > ids[0] for start in starts[:-1]):
        return []
    return [entries[start:end] for start, end in zip(starts, starts[1:])]


def _ids(entries: Sequence[Entry], key: str = "id") -> list[Any]:
    """An unusable one is None."""
    values = [entry.get(key) for entry in entries]
    is_plain = set(map(type, values)) <= {int}
    return values if is_plain else [value if is_id(value) else None for value in values]


def _whole(value: Any) -> int | None:
    if type(value) is str:
        match = _WHOLE.fullmatch(value)
        return int(match[1]) if match else None
    return None if value is None or value % 1 else int(value)


def fresh_ids(taken: Iterable[Any]) -> Iterator[int]:
    return count(max([0, *filter(None, map(_whole, taken))]) + 1)
