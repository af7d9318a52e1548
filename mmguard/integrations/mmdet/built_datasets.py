"""Read the annotations of a dataset that has been built, 3D ones included."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sized

import numpy as np

from mmguard.data.coco import read_coco
from mmguard.data.source import Form, Source
from mmguard.data.table import Table
from mmguard.data.text import Unreadable
from mmguard.data.voc import read_voc
from mmguard.integrations.mmdet.datasets import leaves_of, read_record
from mmguard.integrations.mmdet.fields import box_format
from mmguard.integrations.mmdet.framework import installed_framework
from mmguard.integrations.mmdet.held_records import held_annotations, size_of
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.patches import Patches
from mmguard.targets.annotation_index import Annotation
from mmguard.targets.boxes import BoxFormat
from mmguard.targets.samples import as_array

_DONT_CARE = -1
_RETRIES = 100


class _Record(NamedTuple):
    file: str
    size: tuple[float, float]
    boxes: np.ndarray
    labels: np.ndarray
    is_3d: bool


def read_loaded(source: Source, dataset: Sized, whole: Sized) -> tuple[Table, list[int]]:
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


def _file_3d(record: Mapping[str, Any], dataset: object) -> str | None:
    if (getattr(dataset, "modality", None) or {}).get("use_lidar", True):
        return file_of(record)
    return record.get("img_path")  # its lidar_path is then without the folder


def true_boxes(dataset: object) -> Iterator[Annotation]:
    """Return the annotated boxes without calling the dataset. Unknown parts are left out."""
    for leaf in leaves_of(dataset):
        with suppress(AttributeError, LookupError, TypeError, ValueError, Unreadable):
            yield from _of_leaf(leaf)


def holds_boxes(dataset: object) -> bool:
    """A dataset of 2.x parses a sample's annotations only when that is fetched."""
    return hasattr(type(dataset), "get_data_info")


def _of_leaf(dataset: object) -> Iterator[Annotation]:
    if holds_boxes(dataset):
        with suppress(LookupError):  # it has its own way to read its records
            return held_annotations(dataset)
    return _from_files(dataset)


def _from_files(dataset: object) -> Iterator[Annotation]:
    framework = installed_framework()
    source = framework.describe("val", "", type(dataset), framework.live_settings(dataset))
    if source.form is Form.OTHER:
        return
    content = getattr(vars(dataset).get("coco"), "dataset", None)
    table, _ = read_coco(source, content) if source.form is Form.COCO else read_voc(source)
    rows = defaultdict(list)
    for row in np.flatnonzero(table.used):
        rows[table.image[row]].append(row)
    for image, (width, height) in enumerate(table.sizes):
        boxes, labels = table.boxes[rows[image]], table.labels[table.category[rows[image]]]
        yield Annotation(table.path(image), (width, height), boxes.tolist(), labels.tolist())


def impatient(dataset: object) -> Patches:
    """Where a pipeline leaves nothing, datasets draw another sample: on 2.x, for ever."""
    draws = itertools.count(1)

    def another(stock: Callable[..., int], *args: object) -> int:
        if next(draws) > _RETRIES:
            raise ValueError(f"its pipeline left nothing of {_RETRIES} samples in a row")
        return stock(*args)

    patches = Patches()
    for part in leaves_of(dataset):
        if hasattr(part, "_rand_another"):
            patches.wrap(part, "_rand_another", another)
    return patches
