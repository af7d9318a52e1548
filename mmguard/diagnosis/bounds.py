"""The ranges that GPU kernels assert on or assume, read from the arguments of a call.

Each rule takes the arguments of the functions that it is listed under, by the same names.
"""

from __future__ import annotations

from enum import Enum, auto
from functools import partial
from typing import Callable, Iterable, Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmguard.old_torch.before_1_13 import CPU_CHECKS_EMBEDDING_IDS


class BoundKind(Enum):
    INDEX = auto()
    ID = auto()
    TARGET = auto()
    PROBABILITY = auto()
    IMAGE = auto()  # the first column of a region of interest
    COORDINATE = auto()


class Bound(NamedTuple):
    """``values`` must lie from ``low`` to ``high``, inclusive, or equal ``ignored``.

    Attributes:
        is_enforced: Whether a CPU raises for other values. If not, it may crash on them.
    """

    kind: BoundKind
    values: Tensor
    low: int
    high: int
    into: str = ""  # what is indexed: "dimension 1 of a 100 x 49 tensor"
    ignored: int | None = None
    is_enforced: bool = True
    has_background: bool = False  # as its highest target

    def offenders(self) -> Tensor | None:
        values = self.values.detach()
        if self.kind is BoundKind.COORDINATE:  # a GPU's kernels pass a NaN on
            bad = values.isinf() if values.is_cuda else ~values.isfinite()
        else:
            bad = ~((values >= self.low) & (values <= self.high))
        if self.ignored is not None:
            bad &= values != self.ignored
        return values[bad] if bad.any() else None  # host sync


def show_shape(tensor: Tensor) -> str:
    return " x ".join(map(str, tensor.shape)) or "scalar"


def _dimension(tensor: Tensor, dim: int, index: Tensor, wraps: bool) -> Bound:
    size = tensor.shape[dim] if tensor.dim() else 1
    into = "a tensor"
    if tensor.dim() > 1:
        into = f"dimension {dim % tensor.dim()} of a {show_shape(tensor)} tensor"
    return Bound(BoundKind.INDEX, index, -size if wraps else 0, size - 1, into)


def _subscript(tensor: Tensor, key: object, *_: object) -> Iterator[Bound]:
    items = list(map(_as_index, _items_of(key)))
    dim, spans = 0, [_span(item) for item in items]
    for item, span in zip(items, spans):
        if isinstance(item, Tensor) and not _is_mask(item):
            yield _dimension(tensor, dim, item, wraps=True)
        dim += tensor.dim() - sum(spans) if item is Ellipsis else span


def _items_of(key: object) -> Iterable[object]:
    """Like old NumPy, torch reads a short list as a tuple, unless it holds only numbers."""
    if isinstance(key, list) and len(key) < 32:
        nested = Tensor, np.ndarray, list, tuple, range, slice, type(None), type(Ellipsis)
        if any(isinstance(item, nested) for item in key):
            return key
    return key if isinstance(key, tuple) else (key,)


def _as_index(item: object) -> object:
    if isinstance(item, np.ndarray):
        return torch.from_numpy(item.copy())
    return torch.as_tensor(item) if isinstance(item, (list, tuple, range)) else item


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _span(item: object) -> int:
    """Return the number of dimensions that one item of a subscript uses up."""
    if isinstance(item, Tensor) and _is_mask(item):
        return item.dim()
    return int(not (item is None or item is Ellipsis or isinstance(item, bool)))


def _index_put(
    input: Tensor, indices: Iterable[object], *_: object, **__: object
) -> Iterator[Bound]:
    return _subscript(input, tuple(indices))


def _along(
    input: Tensor, dim: int, index: Tensor, *_: object, wraps: bool = False, **__: object
) -> Iterator[Bound]:
    yield _dimension(input, dim, index, wraps)


def _take(input: Tensor, index: Tensor, *_: object, **__: object) -> Iterator[Bound]:
    yield Bound(BoundKind.INDEX, index, -input.numel(), input.numel() - 1, "a flattened tensor")


def _take_along(
    input: Tensor, indices: Tensor, dim: int | None = None, **_: object
) -> Iterator[Bound]:
    return _along(input.flatten(), 0, indices) if dim is None else _along(input, dim, indices)


def _embedding(input: Tensor, weight: Tensor, *_: object, **__: object) -> Iterator[Bound]:
    if input.is_floating_point():  # torch.embedding has them the other way round
        input, weight = weight, input
    yield Bound(BoundKind.ID, input, 0, len(weight) - 1, is_enforced=CPU_CHECKS_EMBEDDING_IDS)


def _nll(
    input: Tensor,
    target: Tensor,
    weight: object = None,
    size_average: object = None,
    ignore_index: int = -100,
    *_: object,
    **__: object,
) -> Iterator[Bound]:
    if not target.is_floating_point():  # else they are probabilities
        classes = input.shape[min(1, input.dim() - 1)]
        yield Bound(BoundKind.TARGET, target, 0, classes - 1, ignored=ignore_index)


def _one_hot(input: Tensor, num_classes: int = -1) -> Iterator[Bound]:
    classes = int(input.max()) + 1 if num_classes == -1 else int(num_classes)
    yield Bound(BoundKind.TARGET, input, 0, classes - 1)


def _bce(input: Tensor, target: Tensor, *_: object, **__: object) -> Iterator[Bound]:
    yield Bound(BoundKind.PROBABILITY, input, 0, 1, "input")
    yield Bound(BoundKind.PROBABILITY, target, 0, 1, "target")


def _regions(input: Tensor, rois: Tensor, *_: object, **__: object) -> Iterator[Bound]:
    """Each row of ``rois`` is the index of an image in the batch, and then a box."""
    if isinstance(rois, Tensor):  # else it is a list with the boxes of each image
        yield Bound(BoundKind.COORDINATE, rois, 0, 0, is_enforced=False)
        yield Bound(BoundKind.IMAGE, rois[:, 0].long(), 0, len(input) - 1, is_enforced=False)


def _focal(
    input: Tensor, target: Tensor, weight: Tensor, *_: object, sigmoid: bool, **__: object
) -> Iterator[Bound]:
    """A negative label is background or ignored, unless the class weights are looked up with it."""
    looks_up = sigmoid and weight.numel() > 0
    labels = target if looks_up else target.clamp(min=0)
    background = sigmoid and not looks_up
    highest = input.shape[1] if background else input.shape[1] - 1
    yield Bound(BoundKind.TARGET, labels, 0, highest, is_enforced=False, has_background=background)


Rule = Callable[..., Iterator[Bound]]
VISION_POOLS = "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"  # torchvision's
_RULES: dict[str, Rule] = {
    "__getitem__": _subscript,
    "__setitem__": _subscript,
    "index_put": _index_put,
    "index_fill": partial(_along, wraps=True),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _along),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _along),
    **dict.fromkeys(("take", "put"), _take),
    "take_along_dim": _take_along,
    **dict.fromkeys(("embedding", "embedding_bag"), _embedding),
    **dict.fromkeys(("nll_loss", "nll_loss2d", "nll_loss_nd"), _nll),
    **dict.fromkeys(("cross_entropy", "cross_entropy_loss"), _nll),
    "one_hot": _one_hot,
    "binary_cross_entropy": _bce,
    **dict.fromkeys(VISION_POOLS, _regions),
}
TORCH_RULES = {**_RULES, **{f"{name}_": rule for name, rule in _RULES.items()}}  # and in place

EXTENSION = "mmcv._ext"
_POOLS = "roi_align", "roi_pool", "deform_roi_pool", "prroi_pool", "bezier_align"
_ROTATED_POOLS = "roi_align_rotated", "riroi_align_rotated"
EXTENSION_RULES: dict[str, Rule] = {
    "sigmoid_focal_loss_forward": partial(_focal, sigmoid=True),
    "softmax_focal_loss_forward": partial(_focal, sigmoid=False),
    **{f"{name}_forward": _regions for name in (*_POOLS, *_ROTATED_POOLS)},
}
RULES = {**TORCH_RULES, **EXTENSION_RULES}
