"""Make a table of a dataset whose files only its own loader can read, 3D ones included."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from mmguard.data.source import Source
from mmguard.data.table import Table
from mmguard.integrations.mmdet.datasets import read_record
from mmguard.integrations.mmdet.fields import box_format
from mmguard.integrations.mmdet.held_records import size_of
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.targets.boxes import BoxFormat
from mmguard.targets.samples import as_array

_DONT_CARE = -1


class _Record(NamedTuple):
    file: str
    size: tuple[float, float]
    boxes: np.ndarray
    labels: np.ndarray
    is_3d: bool


def read_loaded(source: Source, dataset: Any, whole: Any) -> tuple[Table, list[int]]:
    """Also return each category's label. ``whole`` is ``dataset`` before its filter."""
    records = [_read(whole, index) for index in range(len(whole))]
    counts = [len(record.labels) for record in records]
    held = [record.boxes for record in records if len(record.labels)]
    boxes = np.concatenate(held).astype(float) if held else np.zeros((0, 4))
    labels = np.concatenate([np.zeros(0, int), *(record.labels for record in records)])
    values, category = np.unique(labels.astype(int), return_inverse=True)
    names, is_3d = source.names, any(record.is_3d for record in records)
    table = Table(
        source,
        [record.file for record in records],
        np.array([record.size for record in records], float).reshape(-1, 2),
        [names[label] if 0 <= label < len(names) else f"label {label}" for label in values],
        np.arange(len(values)),
        np.repeat(np.arange(len(records)), counts),
        category,
        boxes,
        boxes,
        [index for count in counts for index in range(count)],
        np.zeros(len(boxes), bool),
        BoxFormat.CUBOID if is_3d else box_format(boxes, boxes),
        noun="box",
    )
    if is_3d:
        table.ignored["of a class that is not in the class list"] = labels == _DONT_CARE
    if whole is not dataset:
        kept = Counter(_read(dataset, index).file for index in range(len(dataset)))
        lost = np.array([record.file not in kept for record in records], bool)
        table.dropped_images[f"left out by {source.kind}"] = lost
    if is_3d and source.trains and getattr(dataset, "filter_empty_gt", False):
        empty = np.bincount(table.image[labels != _DONT_CARE], minlength=len(records)) == 0
        table.dropped_images["without a box of a listed class (filter_empty_gt)"] = empty
    return table, values.tolist()


def _read(dataset: Any, index: int) -> _Record:
    if hasattr(dataset, "box_type_3d"):
        record = dataset.get_data_info(index)
        truth = record.get("ann_info") or record.get("eval_ann_info") or {}
        solid = truth.get("gt_bboxes_3d", ())
        cuboids, kinds = getattr(solid, "tensor", solid), truth.get("gt_labels_3d", ())
        file = _file_3d(record, dataset) or ""
        return _Record(file, (math.inf, math.inf), as_array(cuboids), as_array(kinds), True)
    record, boxes, labels = read_record(dataset, index)
    file = file_of(record) or ""
    # DOTA's loader gives every image the size that is set for all, and nothing uses it.
    size = size_of({} if hasattr(dataset, "img_shape") else record)
    return _Record(file, size, np.array(boxes, float), np.array(labels, int), False)


def _file_3d(record: Any, dataset: Any) -> str | None:
    if (getattr(dataset, "modality", None) or {}).get("use_lidar", True):
        return file_of(record)
    return record.get("img_path")  # its lidar_path is then without the folder
