"""IoU losses for aligned 2D and 3D boxes: their forms of input, weights and bad input."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmguard.ops import alarms, geometry
from mmguard.ops.common import finite, first_order, most_nonzero, working_type
from mmguard.ops.errors import ShapeError
from mmguard.ops.reduction import Factor, broadcast_weight, check_reduction, scaling

_MANY_ROWS = 1024  # from this many rows, it is faster to pick those with a weight


def box_loss(
    formula: geometry.Formula,
    columns: int,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    avg_factor: Factor,
    source: str,
    loss_weight: float = 1.0,
) -> Tensor:
    """Weigh and reduce ``formula`` over boxes (..., columns), as MMDetection does.

    ``weight`` is for each box or for each coordinate. A row of weight 0 has no effect. Any other
    that is not finite gets no gradient, makes the value NaN, and is reported as from ``source``.
    """
    check_reduction(reduction, avg_factor, source)
    shape, summed = pred.shape, reduction != "none"
    if shape != target.shape or len(shape) < 2 or shape[-1] != columns:
        if pred.numel() or target.numel():
            shapes = f"{tuple(shape)} and {tuple(target.shape)}"
            raise ShapeError(
                f"{source}: expected two sets of boxes of shape (N, {columns}), got {shapes}"
            )
        pred, target = pred.reshape(0, columns), target.reshape(0, columns)
        shape = pred.shape
    if summed and not shape.numel():
        return _zero(pred, target, weight)

    rows = shape.numel() // columns
    if weight is not None:
        by_coordinate = weight.shape == shape
        weight = weight if by_coordinate else broadcast_weight(weight, shape[:-1], source)
        may_skip = summed and not weight.requires_grad
        share = most_nonzero(weight) / weight.numel() if may_skip else 1
        if not share:
            return _zero(pred, target, weight)
        if by_coordinate:
            weight = (weight if weight.is_floating_point() else weight.float()).mean(-1)
        if share < 0.5 and rows >= _MANY_ROWS:
            pred, target, weight = _rows_that_count(pred, target, weight)

    count = counted = None
    if not finite(pred, target, weight):
        pred, target, weight, counted = _without_bad_rows(pred, target, weight)
        count = alarms.nonfinite(source, counted, "boxes that count")
    scale, divisor = scaling(reduction, avg_factor, rows, loss_weight)
    losses = _Weighted.apply(pred, target, weight, formula, scale, summed)
    if summed:
        return alarms.mark(losses if divisor is None else losses / divisor, count)
    return alarms.mark(losses if counted is None else losses + alarms.nan_where(counted))


def _zero(pred: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    """Return a loss of 0 that looks at no value. It stays in the graph, which DDP needs."""
    dtype = working_type(pred, target)
    loss = (pred[:0] if pred.numel() else pred).sum(dtype=dtype)
    for other in (target, weight):
        if other is not None and other.requires_grad:
            loss = loss + other.flatten()[:0].sum(dtype=dtype)
    return alarms.mark(loss)


def _rows_that_count(pred: Tensor, target: Tensor, weight: Tensor) -> list[Tensor]:
    rows = weight.flatten().nonzero()[:, 0]
    return [t.flatten(0, weight.dim() - 1).index_select(0, rows) for t in (pred, target, weight)]


def _without_bad_rows(
    pred: Tensor, target: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """Return finite input, and a mask of the rows that were not finite and count."""
    zeros = ((pred.detach() * 0) * target.detach()).sum(-1)
    bad = counted = (zeros if weight is None else zeros * weight.detach()).isnan()
    if weight is not None:
        counted, weight = bad.logical_and(weight), weight.masked_fill(bad, 0)
    bad = bad.unsqueeze(-1)
    return pred.masked_fill(bad, 0), target.masked_fill(bad, 0), weight, counted


class _Weighted(torch.autograd.Function):
    """The weighted losses (*S) of finite boxes (*S, 2D), or their sum."""

    @staticmethod
    def forward(
        ctx: Any,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None,
        formula: geometry.Formula,
        scale: float,
        summed: bool,
    ) -> Tensor:
        ctx.wanted = geometry.wanted_by(ctx)
        ctx.dtypes, ctx.scale = (pred.dtype, target.dtype), scale
        losses, *slopes = geometry.evaluate(
            formula, pred, target, ctx.wanted, ctx.dtypes, pull_back=True
        )
        shares = None if weight is None else weight.double() * scale
        ctx.save_for_backward(losses if ctx.needs_input_grad[2] else None, shares, *slopes)
        losses = losses * (scale if shares is None else shares)
        return (losses.sum() if summed else losses).to(working_type(pred, target))

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        losses, shares, *slopes = ctx.saved_tensors
        factor = upstream.double() * ctx.scale if shares is None else shares * upstream
        gradients: list[Tensor | None] = [None] * 6
        for box, slope in zip(ctx.wanted, slopes):
            gradients[box] = geometry.as_boxes(slope * factor, ctx.dtypes[box])
        if losses is not None:
            gradients[2] = losses * upstream * ctx.scale
        return tuple(gradients)
