"""Read Detectron2's batches: lists with one dict for each image."""

from __future__ import annotations

from functools import partial
from operator import setitem
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from detectron2 import structures

from mmguard.targets.boxes import BoxFormat
from mmguard.targets.other_fields import is_square
from mmguard.targets.samples import Field, ImageTarget, Instances, Sample, as_array, select_rows

_IGNORED = frozenset({-1})  # by the RoI heads' sampler, and by RetinaNet
_STOCK_KEYS = {"image", "instances", "sem_seg", "proposals", "height", "width", "image_id"}
_STOCK_KEYS |= {"not_exhaustive_category_ids", "neg_category_ids", "segments_info"}


def is_batch(batch: Any) -> bool:
    return isinstance(batch, (list, tuple)) and all(isinstance(item, dict) for item in batch)


def read_batch(batch: Any, is_rgb: bool) -> Sequence[Sample]:
    if not is_batch(batch):
        raise TypeError(f"the batch is a {type(batch).__name__}, not a list of dicts")
    return [_read_sample(record, index, is_rgb) for index, record in enumerate(batch)]


def file_of(record: Mapping[str, Any]) -> str | None:
    return str(record["file_name"]) if record.get("file_name") else None


def _read_sample(record: dict[str, Any], index: int, is_rgb: bool) -> Sample:
    file, image, truth = file_of(record), record.get("image"), record.get("instances")
    sample = Sample(file or f"sample {index} of the batch", file, is_rgb=is_rgb)
    if isinstance(image, torch.Tensor):
        sample.images.append(image)
    if isinstance(truth, structures.Instances):
        sample.instances.append(_read_instances(record))
    sample.semantic_mask = ImageTarget.of(
        record.get("sem_seg"), partial(setitem, record, "sem_seg")
    )
    sample.other_fields = partial(_other_fields, record)
    return sample


def _other_fields(record: dict[str, Any]) -> dict[str, Field]:
    keys = record.keys() - _STOCK_KEYS
    found = {key: Field(record[key], partial(setitem, record, key)) for key in keys}
    if isinstance(record.get("instances"), structures.Instances):
        fields = record["instances"].get_fields().items()
        found.update((name, Field(value)) for name, value in fields if is_square(value))
    return found


def _read_instances(record: dict[str, Any]) -> Instances:
    fields = record["instances"].get_fields()
    counts = {name: len(value) for name, value in fields.items()}
    found = Instances(counts, partial(_keep, record), ignored=_IGNORED)
    boxes, labels = fields.get("gt_boxes"), fields.get("gt_classes")
    if isinstance(boxes, structures.Boxes):
        found.boxes = as_array(boxes.tensor)
        if isinstance(boxes, structures.RotatedBoxes):
            found.form = BoxFormat.ROTATED
        elif isinstance(record.get("image"), torch.Tensor):
            height, width = record["image"].shape[-2:]
            found.image_size = width, height
    if isinstance(labels, torch.Tensor) and labels.dim() == 1:
        found.labels = as_array(labels)
    return found


def _keep(record: dict[str, Any], rows: np.ndarray) -> None:
    """``Instances`` cannot index a field that is a list, such as one of texts."""
    truth = record["instances"]
    kept = type(truth)(truth.image_size)
    for name, value in truth.get_fields().items():
        is_plain = isinstance(value, (list, tuple, np.ndarray))
        kept.set(name, select_rows(value, rows) if is_plain else value[torch.from_numpy(rows)])
    record["instances"] = kept
