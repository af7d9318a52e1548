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

from mmguard.integrations.pytorch.target_format import TargetFormat
from mmguard.targets.boxes import BoxFormat
from mmguard.targets.samples import Instances, Sample, as_array, select_rows

_COUNTED = {"boxes": 2, "labels": 1, "masks": 3, "keypoints": 3}  # with their dimensions
_FILE_KEYS = ("file_name", "filename", "image_path", "img_path", "path")
# What other models than torchvision's take for padding, or for "ignore".
_PADDING = frozenset({-1, -100})


class _Pairs(NamedTuple):
    images: Any
    targets: Sequence[Any]


def targets_of(batch: Any) -> Sequence[Any]:
    pairs = _pairs(batch)
    return pairs.targets if pairs else ()


def read_batch(batch: Any, form: TargetFormat) -> list[Sample]:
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
        instances = _read_instances(target, form)
        if images and images[0].dim() == 3 and 0 < images[0].shape[0] <= min(images[0].shape[1:]):
            instances.image_size = images[0].shape[2], images[0].shape[1]
        file = _file_of(target)
        name = file or f"sample {index} of the batch"
        samples.append(Sample(name, file, images=images, instances=[instances], is_rgb=True))
        samples[-1].may_have_nan = "images" not in form.strict
    return samples


def unchanged_parts(batch: Any, inputs: Any) -> set[str]:
    """Name the parts of a batch that a model's ``(images, targets)`` hold as they are."""
    ours, theirs = _pairs(batch), _pairs(inputs)
    if ours is None or theirs is None or len(ours.targets) != len(theirs.targets):
        return set()
    pairs = list(zip(ours.targets, theirs.targets))
    same = {
        key
        for key in _COUNTED
        if all(_values(one.get(key)) == _values(other.get(key)) for one, other in pairs)
    }
    # Images may be scaled on their way. What matters is whether a NaN is filled in.
    has_nan = [not all(image.isfinite().all() for image in p.images) for p in (ours, theirs)]
    return same | {"images"} if has_nan[1] or not has_nan[0] else same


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


def _read_instances(target: Any, form: TargetFormat) -> Instances:
    boxes = target["boxes"]
    counts = {
        key: len(target[key])
        for key, dimensions in _COUNTED.items()
        if isinstance(target.get(key), torch.Tensor) and target[key].dim() == dimensions
        if form.must_match(key)
    }

    def keep(mask: np.ndarray) -> None:
        for key, value in list(target.items()):
            if _is_column(value) and len(value) == len(mask) and form.is_per_object(key):
                target[key] = _keep_rows(value, mask)

    instances = Instances(
        counts, keep, ignored=frozenset() if "labels" in form.strict else _PADDING
    )
    if "boxes" in counts:
        declared = getattr(getattr(boxes, "format", None), "name", None)  # by a tv_tensor
        is_xyxy = boxes.shape[1] == 4 and (declared == "XYXY" if declared else form.is_xyxy)
        instances.boxes = values = as_array(_plain(boxes))
        instances.form = BoxFormat.XYXY if is_xyxy else BoxFormat.UNKNOWN
        if is_xyxy and "boxes" not in form.strict:  # a row of 0 or of -1 is padding
            is_padding = (values == 0).all(1) | (values == -1).all(1)
            if is_padding.any():
                instances.boxes = np.where(is_padding[:, None], [0, 0, 1, 1], values)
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


def _values(value: Any) -> bytes | None:
    is_tensor = isinstance(value, torch.Tensor)
    return as_array(_plain(value)).astype(np.float32).tobytes() if is_tensor else None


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
