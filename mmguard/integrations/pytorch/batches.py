"""Read detection batches as torchvision or Hugging Face has them, and split any batch of tensors.

torchvision has ``(images, targets)``, a dict with those keys, or a list of ``(image, target)``.
Each target is a dict with ``boxes``, and perhaps ``labels``, ``masks`` and ``keypoints``. Hugging
Face has a dict with ``pixel_values`` and ``labels``, each with ``boxes`` and ``class_labels``.
"""

from __future__ import annotations

import copy
import os
from functools import partial
from operator import setitem
from typing import Any, Collection, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from mmguard.targets.boxes import BoxFormat
from mmguard.targets.samples import Field, Instances, Sample, as_array, select_rows

BOX_FORMATS = {"xyxy": BoxFormat.XYXY, "xywh": BoxFormat.XYWH, "cxcywh": BoxFormat.CXCYWH}
_KEYS = ("images", "targets"), ("pixel_values", "labels")
# The fields with a row for each object, with their dimensions.
_PER_OBJECT = dict(boxes=2, labels=1, class_labels=1, masks=3, keypoints=3, area=1, iscrowd=1)
_OF_THE_IMAGE = {"image_id", "size", "orig_size", "img_size", "pixel_mask"}
_FILE_KEYS = ("file_name", "filename", "image_path", "img_path", "path")
_PADDING_LABELS = frozenset({-1, -100})


class Declared(NamedTuple):
    """What the user has said of the targets. Padding breaks neither promise."""

    box_format: str | None
    has_num_classes: bool


class _Pairs(NamedTuple):
    """``beside`` has the batch's further parts."""

    images: Any
    targets: Sequence[Any]
    beside: Mapping[Any, Any]


def read_batch(batch: Any, declared: Declared) -> list[Sample]:
    """Return a view of each sample, or none if the batch is in another format."""
    pairs = _pairs(batch)
    if pairs is None:
        return []
    samples = []
    for index, target in enumerate(pairs.targets):
        image = (
            pairs.images[index] if isinstance(pairs.images, (list, tuple, torch.Tensor)) else None
        )
        images = [_plain(image)] if isinstance(image, torch.Tensor) else []
        instances = _read_instances(target, declared)
        if images and images[0].dim() == 3 and 0 < images[0].shape[0] <= min(images[0].shape[1:]):
            instances.image_size = images[0].shape[2], images[0].shape[1]
        file = _file_of(target)
        name = file or f"sample {index} of the batch"
        sample = Sample(name, file, images=images, instances=[instances], is_rgb=True)
        sample.other_fields = partial(_other_fields, target, instances.counts, pairs.beside)
        samples.append(sample)
    return samples


def with_own_targets(batch: Any) -> Any:
    """Copy the containers, which a dataset may keep in memory, and share the tensors."""
    if isinstance(batch, Mapping):
        copied: Any = copy.copy(batch)
        for _, key in _KEYS:
            if key in batch and "boxes" not in batch:
                copied[key] = with_own_targets(batch[key])
        return copied
    if isinstance(batch, (list, tuple)):
        return _like(batch, list(map(with_own_targets, batch)))
    return batch


def batch_size(batch: Any) -> int:
    """Return the number of samples, if all parts of the batch agree on it; else 0."""
    if _is_list_of_pairs(batch):
        return len(batch)
    sizes = {len(column) if _is_column(column) else 0 for column in _columns(batch)}
    return sizes.pop() if len(sizes) == 1 else 0


def select(batch: Any, indices: Sequence[int]) -> Any:
    if _is_list_of_pairs(batch) or isinstance(batch, torch.Tensor):
        return _pick(batch, indices)
    if isinstance(batch, Mapping):
        return {key: _pick(column, indices) for key, column in batch.items()}
    return _like(batch, [_pick(column, indices) for column in batch])


def _pairs(batch: Any) -> _Pairs | None:
    if isinstance(batch, Mapping):
        keys = next((keys for keys in _KEYS if keys[1] in batch), _KEYS[0])
        images, targets = (batch.get(key) for key in keys)
        beside = {key: value for key, value in batch.items() if key not in keys}
        beside = {key: value for key, value in beside.items() if value is not images}
    elif _is_list_of_pairs(batch):
        (images, targets), beside = zip(*batch), {}
    elif isinstance(batch, (list, tuple)) and len(batch) >= 2:
        images, targets, *rest = batch
        beside = {f"part {number} of the batch": part for number, part in enumerate(rest, 2)}
    else:
        return None
    if isinstance(targets, (list, tuple)) and targets and all(map(_is_target, targets)):
        return _Pairs(images, targets, beside)
    return None


def _is_target(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("boxes"), torch.Tensor)


def _is_list_of_pairs(batch: Any) -> bool:
    def is_pair(item: Any) -> bool:
        is_two = isinstance(item, (list, tuple)) and len(item) == 2
        return is_two and _is_target(item[1]) and not _is_target(item[0])

    return isinstance(batch, (list, tuple)) and bool(batch) and all(map(is_pair, batch))


def _read_instances(target: Any, declared: Declared) -> Instances:
    counts = {
        key: len(target[key])
        for key, dimensions in _PER_OBJECT.items()
        if isinstance(target.get(key), torch.Tensor) and target[key].dim() == dimensions
    }

    def keep(rows: np.ndarray) -> None:
        for key in counts:
            target[key] = _keep_rows(target[key], rows)

    instances = Instances(counts, keep)
    if declared.box_format or declared.has_num_classes:
        instances.ignored = _PADDING_LABELS
    if "boxes" in counts:
        instances.boxes = values = as_array(_plain(target["boxes"]))
        instances.form = _box_format(target, declared)
        if declared.box_format and values.shape[1] == 4:
            is_padding = (values == 0).all(1) | (values == -1).all(1)
            if is_padding.any():
                instances.boxes = np.where(is_padding[:, None], [0, 0, 1, 1], values)
    for key in counts.keys() & {"labels", "class_labels"}:
        instances.labels = as_array(_plain(target[key]))
    return instances


def _box_format(target: Any, declared: Declared) -> BoxFormat:
    """Without the user's word this is a guess, which can only raise a suspicion."""
    boxes = target["boxes"]
    of_tv_tensor = getattr(getattr(boxes, "format", None), "name", "").lower()
    usual = "cxcywh" if "class_labels" in target else "xyxy"
    name = of_tv_tensor or declared.box_format or usual
    return BOX_FORMATS.get(name, BoxFormat.UNKNOWN) if boxes.shape[1] == 4 else BoxFormat.UNKNOWN


def _other_fields(target: Any, counted: Collection[str], beside: Any) -> dict[str, Field]:
    found = {key: Field(value) for key, value in beside.items()}
    for key in target.keys() - set(counted):
        found[key] = Field(target[key], partial(setitem, target, key))
    return {str(key): field for key, field in found.items() if key not in _OF_THE_IMAGE}


def _keep_rows(value: Any, rows: np.ndarray) -> Any:
    kept = select_rows(value, rows)
    if isinstance(value, torch.Tensor) and type(kept) is not type(value):  # a tv_tensor
        kept = kept.as_subclass(type(value))
        vars(kept).update(vars(value))
    return kept


def _file_of(target: Mapping[str, Any]) -> str | None:
    """Without a path, the image's id stands for it."""
    for key in _FILE_KEYS:
        if isinstance(target.get(key), (str, os.PathLike)):
            return os.fspath(target[key])
    number = target.get("image_id")
    if isinstance(number, (torch.Tensor, np.ndarray, np.generic)):
        number = number.item() if np.prod(number.shape) == 1 else None
    return f"image_id {number}" if isinstance(number, (int, str)) else None


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def _columns(batch: Any) -> Sequence[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    return batch if isinstance(batch, (list, tuple)) else [batch]


def _is_column(value: Any) -> bool:
    is_array = isinstance(value, (torch.Tensor, np.ndarray))
    return value.ndim > 0 if is_array else isinstance(value, (list, tuple))


def _pick(column: Any, indices: Sequence[int]) -> Any:
    if isinstance(column, (list, tuple)):
        return type(column)(copy.deepcopy(column[index]) for index in indices)
    return column[list(indices)]


def _like(original: Any, items: list[Any]) -> Any:
    return original._make(items) if hasattr(original, "_make") else type(original)(items)
