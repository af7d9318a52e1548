"""Join the datasets of a config, with their predictions, into a train and a val split."""

from __future__ import annotations

import os
from dataclasses import fields
from typing import Any, Iterator, NamedTuple, Sequence, TypeVar

import numpy as np

from mmguard.audit.split import Annotations, Images, Predictions, Split, split_of
from mmguard.data.source import Form
from mmguard.data.table import Table
from mmguard.findings import GuardError, counted, listing
from mmguard.integrations.mmdet.detections import Detections

_Columns = TypeVar("_Columns", Images, Annotations)


class Part(NamedTuple):
    """One dataset, below its wrappers. ``found`` has the rows of the images to audit."""

    table: Table
    found: dict[int, Detections]


def assemble(parts: Sequence[Part], root: str) -> tuple[list[Split], list[str]]:
    """Return the splits, and notes. ``root`` is the folder that relative paths start from."""
    taught = max((part.table for part in parts), key=lambda table: table.source.trains)
    labels = _label_names(taught)
    others = (name for part in parts for name in _label_names(part.table))
    categories = list(dict.fromkeys([*labels, *others]))
    if not categories:
        raise GuardError(
            f"{taught.source.title} has none of the classes {listing(taught.source.names)}\n"
            "Give the datasets the class list that the model was trained with."
        )
    notes, splits = list(_class_orders(parts, taught)), []
    for name in ("val", "train"):
        own = [part for part in parts if part.table.source.split == name]
        notes += _failures(name, own)
        if any(part.found for part in own):
            images, annotations, found = _gather(name, own, categories, root)
            predictions = _predictions(found, [categories.index(label) for label in labels])
            loading = own[0].table.source.loading
            splits.append(Split(name, categories, images, annotations, predictions, loading))
            notes += _unusable(name, found, len(labels))
    if not splits:
        raise GuardError(f"{taught.source.title} has no image to audit")
    return splits, notes


def _label_names(table: Table) -> list[str]:
    """Return the name of each label, as the loader numbers them."""
    if table.source.form is Form.COCO:
        return [name for name, label in zip(table.categories, table.labels) if label >= 0]
    return list(table.source.names)


def _class_orders(parts: Sequence[Part], taught: Table) -> Iterator[str]:
    labels = _label_names(taught)
    for table in (part.table for part in parts):
        own = _label_names(table)
        if any(ours != theirs for ours, theirs in zip(labels, own)):
            effect = "learned mixed labels" if table.source.trains else "logged a wrong mAP"
            yield (
                f"{table.source.title} numbers its classes as {listing(own, 6)}, but "
                f"{taught.source.title} as {listing(labels, 6)}. So the run {effect}. The audit "
                "goes by the names. Give both the same classes, in the same order."
            )


def _failures(name: str, parts: Sequence[Part]) -> Iterator[str]:
    failed = [
        f"{part.table.path(row)} ({one.failure})"
        for part in parts
        for row, one in part.found.items()
        if one.failure
    ]
    if failed and len(failed) == sum(len(part.found) for part in parts):
        raise GuardError(f"none of the {name} images could be loaded, such as {failed[0]}")
    if failed:
        count = counted(len(failed), f"{name} image")
        yield f"The audit leaves out {count} that could not be loaded: {listing(failed, 20)}."


def _unusable(name: str, found: Sequence[Detections], classes: int) -> Iterator[str]:
    beyond = f"with a label beyond the dataset's {classes} (num_classes is too large)"
    counts = {
        "with NaN or infinity": sum((~np.isfinite(one.rows).all(1)).sum() for one in found),
        beyond: sum((one.rows[:, 5] >= classes).sum() for one in found),
    }
    for what, count in counts.items():
        if count:
            yield f"The audit leaves out {counted(count, f'{name} prediction')} {what}."


def _gather(
    name: str, parts: Sequence[Part], categories: Sequence[str], root: str
) -> tuple[Images, Annotations, list[Detections]]:
    images, annotations = [], []
    found: list[Detections] = []
    for part in parts:
        split = split_of(name, part.table, categories)
        rows = [row for row, one in part.found.items() if not one.failure]
        places = np.full(len(split.images), -1)
        places[rows] = len(found) + np.arange(len(rows))
        split.annotations.image = places[split.annotations.image]
        images.append((split.images, rows))
        annotations.append(
            (split.annotations, np.flatnonzero(split.annotations.image >= 0).tolist())
        )
        found += (part.found[row] for row in rows)
    joined = _joined(images)
    joined.scales = np.array([one.scale for one in found], float)
    joined.paths = [path and os.path.join(root, path) for path in joined.paths]
    joined.annotation_files = [
        file and os.path.join(root, file) for file in joined.annotation_files
    ]
    return joined, _joined(annotations), found


def _joined(tables: Sequence[tuple[_Columns, list[int]]]) -> _Columns:
    """Join some rows of each table."""
    columns: dict[str, Any] = {}
    for field in fields(tables[0][0]):
        pieces = [(getattr(table, field.name), rows) for table, rows in tables]
        if isinstance(pieces[0][0], np.ndarray):
            columns[field.name] = np.concatenate([column[rows] for column, rows in pieces])
        else:
            columns[field.name] = [column[row] for column, rows in pieces for row in rows]
    return type(tables[0][0])(**columns)


def _predictions(found: Sequence[Detections], category_of_label: Sequence[int]) -> Predictions:
    rows = np.concatenate([one.rows for one in found])
    image = np.repeat(np.arange(len(found)), [len(one.rows) for one in found])
    is_usable = np.isfinite(rows).all(1) & (rows[:, 5] < len(category_of_label))
    rows = rows[is_usable]
    boxes = rows[:, :4].astype(float)
    boxes[:, 2:] -= boxes[:, :2]
    if len(boxes) and not boxes.any():
        raise GuardError("the model predicts only masks, but an audit needs boxes")
    category = np.array(category_of_label, int)[rows[:, 5].astype(int)]
    return Predictions(image[is_usable], category, boxes, rows[:, 4].astype(float))
