"""Read batches in torchvision's detection format, and split any other batch of tensors.

That format is ``(images, targets)``, a dict with those keys, or a list of ``(image, target)``.
Each target is a dict with ``boxes``, and perhaps ``labels``, ``masks`` and ``keypoints``.
"""

from __future__ import annotations

import copy
import os
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from mmguard.targets.boxes import BoxFormat
from mmguard.targets.samples import Instances, Sample, as_array, select_rows

BOX_FORMATS = (None, "xyxy", "xywh", "cxcywh")
_COUNTED = {"boxes": 2, "labels": 1, "masks": 3, "keypoints": 3}  # with their dimensions
_PER_IMAGE = {"image_id", "size", "orig_size"}
_FILE_KEYS = ("file_name", "filename", "image_path", "img_path", "path")
_ENOUGH_BOXES = 200


class _Pairs(NamedTuple):
    images: Any
    targets: Sequence[Any]


class BoxFormatGuess:
    """Other formats than corners in pixels go by the same key, and must not be taken for faults.

    DETR's are fractions of the image. Sizes, read as corners, make most boxes look inverted.
    """

    def __init__(self) -> None:
        self._boxes = self._inverted = 0
        self._has_pixels = False

    @property
    def is_xyxy(self) -> bool:
        return self._has_pixels and 3 * self._inverted <= self._boxes

    def observe(self, batch: Any) -> None:
        pairs = None if self._boxes >= _ENOUGH_BOXES else _pairs(batch)
        for target in pairs.targets if pairs else ():
            boxes = as_array(target["boxes"])
            if boxes.ndim == 2 and boxes.shape[1] == 4:
                boxes = boxes[np.isfinite(boxes).all(1)]
                self._boxes += len(boxes)
                self._inverted += int((boxes[:, 2:] < boxes[:, :2]).any(1).sum())
                self._has_pixels |= bool((boxes > 2).any())


def read_batch(batch: Any, is_xyxy: bool, ignored: frozenset[int]) -> list[Sample]:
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
        instances = _read_instances(target, is_xyxy)
        instances.ignored = ignored
        if images and images[0].dim() == 3 and 0 < images[0].shape[0] <= min(images[0].shape[1:]):
            instances.image_size = images[0].shape[2], images[0].shape[1]
        file = _file_of(target)
        name = file or f"sample {index} of the batch"
        samples.append(Sample(name, file, images=images, instances=[instances], is_rgb=True))
    return samples


def has_same(key: str, batch: Any, targets: Any) -> bool:
    """Return whether these targets hold the batch's own values under ``key``."""
    pairs, others = _pairs(batch), _pairs((None, targets))
    if pairs is None or others is None or len(pairs.targets) != len(others.targets):
        return False
    return all(
        key in one and key in other and _values(one[key]) == _values(other[key])
        for one, other in zip(pairs.targets, others.targets)
    )


def with_own_targets(batch: Any) -> Any:
    """Copy the containers, which a dataset may keep in memory, and share the tensors."""
    if isinstance(batch, Mapping):
        copied = copy.copy(batch)
        if "targets" in batch and "boxes" not in batch:
            copied["targets"] = with_own_targets(batch["targets"])  # type: ignore[index]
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
        images, targets = batch.get("images"), batch.get("targets")
    elif _is_list_of_pairs(batch):
        images, targets = zip(*batch)
    elif isinstance(batch, (list, tuple)) and len(batch) >= 2:
        images, targets = batch[:2]
    else:
        return None
    if isinstance(targets, (list, tuple)) and targets and all(map(_is_target, targets)):
        return _Pairs(images, targets)
    return None


def _is_target(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("boxes"), torch.Tensor)


def _is_list_of_pairs(batch: Any) -> bool:
    def is_pair(item: Any) -> bool:
        is_two = isinstance(item, (list, tuple)) and len(item) == 2
        return is_two and _is_target(item[1]) and not _is_target(item[0])

    return isinstance(batch, (list, tuple)) and bool(batch) and all(map(is_pair, batch))


def _read_instances(target: Any, is_xyxy: bool) -> Instances:
    boxes = target["boxes"]
    counts = {
        key: len(target[key])
        for key, dimensions in _COUNTED.items()
        if isinstance(target.get(key), torch.Tensor) and target[key].dim() == dimensions
    }

    def keep(mask: np.ndarray) -> None:
        for key, value in list(target.items()):
            if key not in _PER_IMAGE and _is_column(value) and len(value) == len(mask):
                target[key] = _keep_rows(value, mask)

    instances = Instances(counts, keep)
    if "boxes" in counts:
        declared = getattr(getattr(boxes, "format", None), "name", None)  # by a tv_tensor
        is_xyxy = boxes.shape[1] == 4 and (declared == "XYXY" if declared else is_xyxy)
        instances.boxes = as_array(_plain(boxes))
        instances.form = BoxFormat.XYXY if is_xyxy else BoxFormat.UNKNOWN
    if "labels" in counts:
        instances.labels = as_array(_plain(target["labels"]))
    return instances


def _keep_rows(value: Any, mask: np.ndarray) -> Any:
    kept = select_rows(value, mask)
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


def _values(tensor: torch.Tensor) -> bytes:
    return as_array(_plain(tensor)).astype(np.float32).tobytes()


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
