"""Differentiable measures of aligned boxes, which stay finite for any finite input.

A box is its D low corners, then its D high ones: shape (..., 2D). An inverted box has no area.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmguard.ops.common import max_slope, within, working_type

Formula = Callable[[Tensor, Tensor], Tensor]


def iou(a: Tensor, b: Tensor) -> Tensor:
    return _ratio(*_overlap_and_union(a, b))


def iof(a: Tensor, b: Tensor) -> Tensor:
    return _ratio(_overlap_and_union(a, b)[0], _volume(_sizes(a)))


def giou(a: Tensor, b: Tensor) -> Tensor:
    overlap, union = _overlap_and_union(a, b)
    hull = _volume(_hull(a, b))
    return _ratio(overlap, union) - _ratio(hull - union, hull)


def diou(a: Tensor, b: Tensor, eps: float) -> Tensor:
    overlap, distance = _overlap_and_distance(a, b, eps)
    return overlap - distance


def ciou(a: Tensor, b: Tensor, eps: float) -> Tensor:
    overlap, distance = _overlap_and_distance(a, b, eps)
    slant_a, slant_b = (torch.atan2(s[..., 0], s[..., 1] + eps) for s in (_sizes(a), _sizes(b)))
    shape = 4 / math.pi**2 * (slant_b - slant_a) ** 2
    with torch.no_grad():
        weight = (overlap > 0.5) * _ratio(shape, 1 - overlap + shape)
    return (overlap - distance - weight * shape).clamp(-1, 1)


def evaluate(formula: Formula, a: Tensor, b: Tensor, pull_back: bool = False) -> Tensor:
    """Apply ``formula`` to each pair of finite boxes, in float64, with bounded derivatives.

    float64 holds the volume of any float32 box. With ``pull_back``, the formula is a loss, and
    a box of ``a`` without area gets a gradient towards its box in ``b``. Clamping gives it none.
    """
    a, b = torch.broadcast_tensors(a, b)
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        return _Evaluate.apply(a, b, formula, pull_back)
    return formula(a.double(), b.double()).to(working_type(a, b))


class _Evaluate(torch.autograd.Function):
    """Each value depends on one pair alone, so one backward pass gives every derivative."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, formula: Formula, pull_back: bool) -> Tensor:
        wanted = [index for index in (0, 1) if ctx.needs_input_grad[index]]
        boxes = [box.detach().double() for box in (a, b)]
        with torch.enable_grad():
            leaves = [boxes[index].requires_grad_() for index in wanted]
            values = formula(*boxes)
            found = dict(zip(wanted, torch.autograd.grad(values.sum(), leaves)))
        if pull_back and 0 in found:
            found[0] = _pulled_back(found[0], *boxes)
        slopes: list[Any] = [None, None]
        for index, slope in found.items():
            bound = max_slope((a, b)[index].dtype)
            slopes[index] = slope.nan_to_num(0.0).clamp(-bound, bound)
        ctx.save_for_backward(*slopes)
        return values.detach().to(working_type(a, b))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        slopes = ctx.saved_tensors
        return (*(None if s is None else s * upstream[..., None] for s in slopes), None, None)


def _pulled_back(slope: Tensor, box: Tensor, target: Tensor) -> Tensor:
    """Return boxes without area the gradient of an L1 distance plus a hinge on the inversion.

    A box should unfold where its target is, as plain IoU has no gradient to go on with anywhere
    else. So the hinge is the weaker, and a flat axis waits until the others overlap the target.
    """
    sizes = _sizes(box)
    if within(sizes, 1e-300, math.inf):
        return slope
    flat, side = sizes <= 0, _sizes(target)
    astray = (~flat & (side > 0) & (_overlap_sizes(box, target) <= 0)).any(-1, keepdim=True)
    rate = ~(flat & astray) / (side + (side == 0))
    (low, high), hinge = (box - target).sign().chunk(2, -1), 0.5 * flat
    pull = torch.cat([(low + hinge) * rate, (high - hinge) * rate], -1)
    return torch.where(flat.any(-1, keepdim=True), pull, slope)


def _sizes(boxes: Tensor) -> Tensor:
    low, high = boxes.chunk(2, -1)
    return (high - low).clamp(min=0)


def _volume(sizes: Tensor) -> Tensor:
    return functools.reduce(torch.mul, sizes.unbind(-1))  # prod() waits for the device in backward


def _hull(a: Tensor, b: Tensor) -> Tensor:
    (low_a, high_a), (low_b, high_b) = a.chunk(2, -1), b.chunk(2, -1)
    return (torch.max(high_a, high_b) - torch.min(low_a, low_b)).clamp(min=0)


def _overlap_sizes(a: Tensor, b: Tensor) -> Tensor:
    (low_a, high_a), (low_b, high_b) = a.chunk(2, -1), b.chunk(2, -1)
    return (torch.min(high_a, high_b) - torch.max(low_a, low_b)).clamp(min=0)


def _overlap_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    overlap = _volume(_overlap_sizes(a, b))
    return overlap, _volume(_sizes(a)) + _volume(_sizes(b)) - overlap


def _overlap_and_distance(a: Tensor, b: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the IoU, and the squared distance of the centres over that of the hull's corners."""
    overlap, union = _overlap_and_union(a, b)
    low, high = (a - b).chunk(2, -1)
    distance = _ratio((low + high).square().sum(-1) / 4, _hull(a, b).square().sum(-1) + eps)
    return _ratio(overlap, union + eps), distance.clamp(max=1)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    """Divide exactly, however small the boxes. Where the whole is 0, so is the part."""
    return part / (whole + (whole == 0))
