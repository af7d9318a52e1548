"""Read the labels of a user's dataset class, with the boxes that it marks as ignored."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any, Iterator

import numpy as np

from mmguard.data.source import Source
from mmguard.data.table import Filter, Table
from mmguard.data.text import Unreadable, read_json
from mmguard.integrations.mmdet.classes import class_names
from mmguard.integrations.mmdet.held_records import size_of
from mmguard.integrations.mmdet.pipeline import file_of

_LABELS = "instances", "ann", "img_info"


def file_at(dataset: Any, index: int) -> str:
    return file_of(_record(dataset, index)) or ""


def read_own_labels(source: Source, dataset: Any, whole: Any) -> tuple[Table, list[str]]:
    """Also return all else that it says of each image. ``whole`` is it before its filter."""
    names = _label_names(dataset, source)
    files, ids, sizes, others = [], [], [], []
    numbers: list[list[float]] = []
    for index in range(len(whole)):
        record = _record(whole, index)
        files.append(file_of(record) or "")
        key = record.get("img_id", record.get("id", index))
        ids.append(key if isinstance(key, (int, str)) else str(key))
        sizes.append(size_of(record))
        others.append(repr({key: value for key, value in record.items() if key not in _LABELS}))
        for number, (box, label, is_ignored) in enumerate(_objects(whole, index, record), 1):
            x1, y1, x2, y2 = box
            labels = range(len(names)) if label is None else [label]
            numbers += ([x1, y1, x2, y2, index, number, one, is_ignored] for one in labels)
    rows = np.array(numbers, float).reshape(-1, 8)
    boxes, (image, place, category, ignored) = rows[:, :4], rows[:, 4:].astype(int).T
    table = Table(
        replace(source, classes=names, image_root=""),
        files,
        np.array(sizes, float).reshape(-1, 2),
        names,
        np.arange(len(names)),
        image,
        np.where((category >= 0) & (category < len(names)), category, -1),
        boxes,
        boxes,
        place.tolist(),
        np.zeros(len(boxes), bool),
        image_ids=ids if len(set(ids)) == len(ids) else range(len(ids)),
        ignored={"ignored": ignored > 0},
        filters={"ignored": Filter.CROWD if hasattr(dataset, "cat_ids") else Filter.DIFFICULT},
    )
    if whole is not dataset:
        used = {file_at(dataset, index) for index in range(len(dataset))}
        is_left_out = np.array([file not in used for file in files], bool)
        has_boxes = np.bincount(image[ignored == 0], minlength=len(files)) > 0
        table.dropped_images["left out, but not for being empty"] = is_left_out & has_boxes
    return table, others


def _record(dataset: Any, index: int) -> Any:
    if hasattr(dataset, "get_data_info"):
        return dataset.get_data_info(index)
    info = dataset.data_infos[index]
    return {**info, "img_info": info, "img_prefix": dataset.img_prefix}


def _objects(dataset: Any, index: int, record: Any) -> Iterator[tuple[Any, int | None, bool]]:
    """Return each box, its label and its flag. On 2.x, an ignored box may have no label."""
    if hasattr(dataset, "get_data_info"):
        for item in record.get("instances") or ():
            yield item["bbox"], item["bbox_label"], bool(item.get("ignore_flag"))
        return
    truth = dataset.get_ann_info(index)
    yield from ((box, label, False) for box, label in zip(truth["bboxes"], truth["labels"]))
    labels = truth.get("labels_ignore")
    for row, box in enumerate(truth.get("bboxes_ignore", ())):
        yield box, None if labels is None else labels[row], True


def _label_names(dataset: Any, source: Source) -> tuple[str, ...]:
    """A changed copy of the COCO loader numbers the classes in the order of its file."""
    names, ids = class_names(dataset), getattr(dataset, "cat_ids", ())
    with suppress(Unreadable, LookupError, TypeError):
        if len(ids):
            by_id = {one["id"]: one["name"] for one in read_json(source.ann_file)["categories"]}
            in_file = tuple(str(by_id[key]) for key in ids)
            return in_file if set(in_file) <= set(names) else names
    return names
