"""Read the batch layouts of MMDetection 3.x and its relatives into plain samples."""

from __future__ import annotations

from functools import partial
from operator import setitem
from typing import Any, Iterator

import numpy as np
import torch

from mmguard.integrations.mmdet.fields import box_format, describes_the_image
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.targets.boxes import BoxFormat
from mmguard.targets.other_fields import is_square
from mmguard.targets.samples import Field, ImageTarget, Instances, Sample, as_array, select_rows

_DONT_CARE_3D = frozenset({-1})
_STOCK_FIELDS = "bboxes", "masks", "keypoints", "centers_2d"
_BOXES = {"gt_instances.bboxes", "gt_instances.labels", "gt_instances_3d.bboxes_3d"}


def read_batch(batch: Any) -> list[Sample]:
    """Return a view of each sample. Raises TypeError for a layout that it does not know."""
    if not isinstance(batch, dict) or "inputs" not in batch or "data_samples" not in batch:
        found = list(batch) if isinstance(batch, dict) else type(batch).__name__
        raise TypeError(f"expected a dict with 'inputs' and 'data_samples', found {found}")
    inputs, truths = batch["inputs"], batch["data_samples"]
    beside = {key: value for key, value in batch.items() if key not in ("inputs", "data_samples")}
    if not isinstance(truths, dict):
        return list(_read_samples(inputs, truths, beside))
    if "bboxes_labels" in truths:
        return list(_read_yolo(inputs, truths, beside))
    # Semi-supervised: a batch for each branch, with None where a sample is not in the branch.
    return [s for key in truths for s in _read_samples(inputs[key], truths[key], beside)]


def _read_samples(inputs: Any, truths: Any, beside: dict[str, Any]) -> Iterator[Sample]:
    """``beside`` has the batch's further keys."""
    if isinstance(inputs, (list, tuple)) and _are_views(inputs, len(truths)):
        inputs = list(zip(*inputs))
    by_kind = inputs if isinstance(inputs, dict) else {"img": inputs}
    for index, truth in enumerate(truths):
        if truth is None:
            continue
        if not hasattr(truth, "metainfo_keys"):
            raise TypeError(f"expected MMEngine data samples, found {type(truth).__name__}")
        if hasattr(truth, "video_data_samples"):  # a clip: its frames are a batch of their own
            yield from _read_samples(inputs[index], truth.video_data_samples, beside)
            continue
        file = file_of(vars(truth))
        sample = Sample(file or f"sample {index} of the batch", file)
        shape = getattr(truth, "ori_shape", None)
        if isinstance(shape, tuple) and len(shape) >= 2:
            sample.loaded_size = shape[1], shape[0]
        for kind, values in by_kind.items():
            (sample.clouds if kind == "points" else sample.images).extend(_tensors(values[index]))
        in_3d = hasattr(type(truth), "gt_instances_3d")
        if hasattr(truth, "gt_instances"):
            sample.instances.append(_read_instances(truth, "", _image_size(sample.images), in_3d))
        if in_3d and hasattr(truth, "gt_instances_3d"):
            sample.instances.append(_read_instances(truth, "_3d", None, in_3d))
        _read_image_targets(truth, sample, truth)
        columns = {**by_kind, **beside}
        sample.other_fields = partial(_other_fields, truth, columns, index, len(truths))
        yield sample


def _are_views(inputs: Any, samples: int) -> bool:
    """Self-supervised learning has a batch for each view of the images."""
    return len(inputs) != samples and all(len(view) == samples for view in inputs)


def _read_image_targets(truth: Any, sample: Sample, element: Any, prefix: str = "") -> None:
    """Go through the fields of ``element``. One with a property is listed under two names."""
    for name in sorted(element._data_fields):
        path = prefix + name
        if name.startswith("_") or path in _BOXES:
            continue
        value = getattr(element, name, None)
        if hasattr(value, "_data_fields"):
            _read_image_targets(truth, sample, value, f"{path}.")
            continue
        if path in ("gt_sem_seg.data", "gt_sem_seg.sem_seg"):
            sample.semantic_mask = ImageTarget.of(value, partial(setattr, element, name))
            if sample.semantic_mask and getattr(truth, "seg_map_path", None):
                sample.semantic_mask.file = str(truth.seg_map_path)
        elif path == "gt_label" and not hasattr(truth, "gt_score"):  # which takes its place
            sample.labels = ImageTarget.of(value, partial(setattr, element, name))
        sample.add_floats(path, value)


def _other_fields(truth: Any, columns: dict[str, Any], index: int, size: int) -> dict[str, Field]:
    """``columns`` are the batch's own keys, which usually have an item for each sample."""
    found = {}
    for name, column in columns.items():
        if isinstance(column, list) and len(column) == size:
            found[name] = Field(column[index], partial(setitem, column, index))
        else:
            found[name] = Field(column)
    for name, value in truth.metainfo_items():
        found[name] = Field(value, partial(_set_metainfo, truth, name))
    for name, value in truth.items():
        if name in ("gt_instances", "gt_instances_3d"):
            found.update((key, Field(item)) for key, item in value.metainfo_items())
            own = (pair for pair in value.items() if not pair[0].startswith(_STOCK_FIELDS))
            found.update((key, Field(item)) for key, item in own if is_square(item))
        elif not hasattr(value, "all_keys"):
            found[name] = Field(value, partial(setattr, truth, name))
        elif value.all_keys():  # a data element
            found[name] = Field(value)
    return {name: field for name, field in found.items() if not describes_the_image(name)}


def _set_metainfo(truth: Any, name: str, value: Any) -> None:
    truth.set_field(value, name, field_type="metainfo")


def _read_instances(truth: Any, suffix: str, size: Any, in_3d: bool) -> Instances:
    attribute = "gt_instances_3d" if suffix else "gt_instances"
    data = getattr(truth, attribute)
    fields = {name: getattr(data, name) for name in data._data_fields}

    def keep(rows: np.ndarray) -> None:
        kept = type(data)(metainfo=data.metainfo)
        for name, value in fields.items():
            kept.set_field(select_rows(value, rows), name)
        setattr(truth, attribute, kept)

    instances = Instances({name: len(value) for name, value in fields.items()}, keep)
    instances.image_size = size
    instances.ignored = _DONT_CARE_3D if in_3d else frozenset()
    boxes, labels = fields.get(f"bboxes{suffix}"), fields.get(f"labels{suffix}")
    if boxes is not None:
        instances.boxes = as_array(getattr(boxes, "tensor", boxes))
        instances.form = BoxFormat.CUBOID if suffix else box_format(boxes, instances.boxes)
    if labels is not None:
        array = as_array(labels)
        instances.labels = array if array.ndim == 1 else None  # not multi-hot or text
    return instances


def _read_yolo(inputs: Any, truths: Any, beside: dict[str, Any]) -> Iterator[Sample]:
    """Read MMYOLO's ``yolov5_collate``: one table of (image, label, box) for the whole batch.

    Its other fields have a row for each box or for each image, as overlapping masks do.
    """
    table = as_array(truths["bboxes_labels"])
    fields, others = {"bboxes_labels": truths["bboxes_labels"]}, dict(beside)
    for key, value in truths.items():
        has_rows = hasattr(value, "__len__") and len(value) == len(table) != len(inputs)
        (fields if has_rows or key in fields else others)[key] = value
    other_fields = {key: Field(value) for key, value in others.items()}.copy
    kept = [np.flatnonzero(table[:, 0] == index) for index in range(len(inputs))]
    for index, image in enumerate(inputs):
        rows = kept[index]

        def keep(own: np.ndarray, index: int = index) -> None:
            kept[index] = kept[index][own]
            order = np.concatenate(kept)
            truths.update({key: select_rows(value, order) for key, value in fields.items()})

        boxes = table[rows, 2:]
        form, size = box_format(boxes, boxes), _image_size([image])
        instances = Instances({"bboxes": len(rows)}, keep, boxes, form, table[rows, 1], size)
        name = f"sample {index} of the batch"
        yield Sample(name, images=[image], instances=[instances], other_fields=other_fields)


def _image_size(images: list[torch.Tensor]) -> tuple[int, int] | None:
    shape = images[0].shape if len(images) == 1 else ()
    return (shape[-1], shape[-2]) if len(shape) >= 3 and 0 not in shape else None


def _tensors(value: Any) -> list[torch.Tensor]:
    items = value if isinstance(value, (list, tuple)) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]
