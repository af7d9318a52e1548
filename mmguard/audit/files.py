"""Read a COCO annotation file and a detector's results in COCO's format. Needs no torch."""

from __future__ import annotations

import os
import re
import reprlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from mmguard.audit.fit import Misfit, Results, fit
from mmguard.audit.split import Predicted, Split, split_of
from mmguard.data.coco import lists_of, read_coco
from mmguard.data.fields import Section, as_number, kind_of
from mmguard.data.source import Form, Source
from mmguard.data.table import Table
from mmguard.data.text import Unreadable, read_json
from mmguard.findings import Code, GuardError, Severity, counted, listing

_KEYS = "image_id", "category_id", "bbox", "score"
_HOW_TO_SAVE = (
    "Give a JSON list in COCO's results format, with image_id, category_id, bbox and score.\n"
    "MMDetection 3.x: tools/test.py --cfg-options test_evaluator.outfile_prefix=results\n"
    "MMDetection 2.x: tools/test.py --format-only --eval-options jsonfile_prefix=results\n"
    "Detectron2: COCOEvaluator writes coco_instances_results.json\n"
    "Ultralytics: yolo val save_json=True"
)
_SWAPPED = "Were --annotations and --predictions swapped?"


def read_files(annotations: str, predictions: str, images: str | None) -> Predicted:
    """Raises ``GuardError`` if a file cannot be read, or if the two do not fit each other."""
    if images is not None and not os.path.isdir(images):
        raise GuardError(f"--images {images} is not a folder")
    try:
        table, category_ids = _read_annotations(annotations, images or "")
    except Unreadable as error:
        raise GuardError(f"--annotations {annotations} {error}") from None
    split = split_of(table.source.split, table, list(dict.fromkeys(table.categories)))
    if images is None:
        split.images = replace(split.images, paths=[""] * len(split.images))
    indices = [split.categories.index(name) for name in table.categories]
    try:
        split, notes = fit(split, dict(zip(category_ids, indices)), _read_results(predictions))
    except Unreadable as error:
        raise GuardError(f"--predictions {predictions} {error}") from None
    except Misfit as error:
        raise GuardError(f"{predictions} does not fit {annotations}: {error}") from None
    inputs = {"annotations": annotations, "predictions": predictions}
    return Predicted([split], inputs, [*notes, *_notes(table, split)])


def _read_annotations(path: str, images: str) -> tuple[Table, list[Any]]:
    """Return the table, and the ids of its categories."""
    if os.path.isdir(path) or path.lower().endswith((".xml", ".txt", ".yaml")):
        raise Unreadable("is not a COCO JSON file. For VOC, use `mmguard audit CONFIG CHECKPOINT`.")
    content = read_json(path, as_loader=False)
    if isinstance(content, list):
        raise Unreadable(f"holds a list, as a results file does. {_SWAPPED}")
    _, categories, boxes = (Section(path, name, each, []) for name, each in lists_of(content))
    for entry in boxes.entries:
        entry["iscrowd"] = as_number(entry.get("iscrowd")) > 0
    # The audit knows a class by its name, and the metric scores each id alone.
    used, names = set(map(str, boxes.values("category_id"))), set()
    for entry in categories.entries:
        entry["name"] = str(entry.get("id") if entry.get("name") in (None, "") else entry["name"])
        if str(entry.get("id")) in used:
            if entry["name"] in names:
                entry["name"] += f" (id {entry['id']})"
            names.add(entry["name"])
    words = {*re.findall("[a-z]+", Path(path).name.lower()), Path(path).parent.name}
    is_train = "train" in words and not words & {"val", "valid", "test"}
    source = Source("train" if is_train else "val", "", "", Form.COCO, path, (), images)
    table, problems = read_coco(source, content)
    for problem in problems:
        is_about_ids = problem.code in (Code.ID_DUPLICATE, Code.ID_TYPE, Code.ID_DANGLING)
        if problem.severity is Severity.ERROR and is_about_ids:
            lines = [problem.subject, *problem.details[:1], problem.advice]
            lines.append(
                "With MMDetection, `mmguard check CONFIG --fix DIR` writes a repaired copy."
            )
            raise GuardError("\n".join(lines))
    for noun, ids in (("an annotation", table.ids), ("an image", table.image_ids)):
        if None in ids:
            raise Unreadable(f"has {noun} without an id, at index {ids.index(None)} of its list")
    if not (table.listed & ~table.unread).any():
        cause = f" {problems[0].subject}." if problems else ""
        raise Unreadable(f"has no boxes to compare the predictions with.{cause}")
    return table, categories.values("id")


def _read_results(path: str) -> Results:
    if path.lower().endswith((".pkl", ".pickle", ".pth", ".pt")):
        raise Unreadable(f"is a pickle, which could run code, and is not read.\n{_HOW_TO_SAVE}")
    try:
        content = read_json(path, as_loader=False)
    except Unreadable as error:
        raise Unreadable(f"{error}\n{_HOW_TO_SAVE}" if os.path.exists(path) else error) from None
    if isinstance(content, dict) and "annotations" in content:
        content = content["annotations"]
        if not any("score" in entry for entry in Section(path, "annotations", content, []).entries):
            raise Unreadable(f"holds annotations, which have no scores. {_SWAPPED}")
    if not isinstance(content, list):
        raise Unreadable(f"holds {kind_of(content)}, not a list.\n{_HOW_TO_SAVE}")
    if not content:
        raise Unreadable(
            "is an empty list: the model predicted nothing.\nPredict with a lower score threshold. "
            "If it is still empty, run `mmguard explain` on the training log."
        )
    section = Section(path, "predictions", content, [])
    columns = {key: section.values(key) for key in _KEYS}
    if not any(columns["bbox"]) and any(section.values("segmentation")):
        raise Unreadable("has only masks. Give the results with boxes, such as *.bbox.json.")
    for key, values in columns.items():
        if None in values:
            index = values.index(None)
            found = listing(map(reprlib.repr, content[index]), 6) or "nothing"
            raise Unreadable(f"has no {key!r} at index {index}, which has {found}.\n{_HOW_TO_SAVE}")
    boxes, scores = np.ascontiguousarray(section.boxes()[0]), section.numbers("score")
    for key, expected, is_valid in (
        ("bbox", "four finite numbers", np.isfinite(boxes).all(1)),
        ("score", "a finite number", np.isfinite(scores)),
    ):
        if not is_valid.all():
            index = int(is_valid.argmin())
            value = reprlib.repr(columns[key][index])
            cause = " A model that has diverged predicts NaN." if "nan" in value else ""
            raise Unreadable(
                f"has {counted((~is_valid).sum(), 'prediction')} whose {key} is not {expected}. "
                f"The first is {value}, at index {index}.{cause}"
            )
    return Results(
        columns["image_id"], section.values("file_name"), columns["category_id"], boxes, scores
    )


def _notes(table: Table, split: Split) -> Iterator[str]:
    lost = len(table.image) - len(split.annotations)
    if lost:
        yield (
            f"Left out: {counted(lost, 'annotation')} without a valid image, category or box. "
            "`mmguard check` lists them."
        )
    paths = split.images.paths
    if table.source.image_root and not any(map(os.path.isfile, paths)):
        raise GuardError(
            f"--images {table.source.image_root} has none of the images, such as {paths[0]}\n"
            "Give the folder that the annotations' file_name is relative to."
        )
