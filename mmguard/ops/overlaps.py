"""The IoU of 2D boxes for assigners: stock's arithmetic, bit for bit, in tiles and in place."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from mmguard.old_torch.before_1_9 import clamp
from mmguard.ops import alarms, box_formulas, geometry
from mmguard.ops.common import first_order, tile_size, within, working_type
from mmguard.ops.errors import OptionError, ShapeError

# An overlap is 1 minus its loss.
_LOSSES = {"iou": box_formulas.iou(), "iof": box_formulas.IOF, "giou": box_formulas.GIOU}
_FAR = 2.0**62  # up to here, the sum of two areas fits float32


def box_overlaps(
    a: Tensor,
    b: Tensor,
    mode: str = "iou",
    aligned: bool = False,
    source: str = "box_overlaps",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return overlaps (..., M, N) of xyxy boxes (..., M, 4) and (..., N, 4); (..., M) if aligned.

    A fifth column is ignored. A box that is inverted or not finite overlaps nothing; the latter is
    reported under the name ``source``. The result is at least float32, unless ``dtype`` says.
    """
    if mode not in ("iou", "iof", "giou"):
        raise OptionError(f"{source}: mode is {mode!r}; expected 'iou', 'iof' or 'giou'")
    a, b = _four_columns(a, source), _four_columns(b, source)
    if a.shape[:-2] != b.shape[:-2] or (aligned and a.shape != b.shape):
        raise ShapeError(f"{source}: shapes {tuple(a.shape)} and {tuple(b.shape)} do not match")
    work = working_type(a, b)
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        function = _AlignedFunction if aligned else _PairwiseFunction
        return function.apply(a, b, mode, source, dtype or work)
    if aligned:
        return _aligned(_stacked(a, b, source)[0], mode).to(dtype or work)
    return _pairwise(_planes(a, b, source)[0], a.shape[-2], mode, dtype or work)


class _AlignedFunction(torch.autograd.Function):
    """Computes the derivatives with the values, because aligned boxes are used in losses."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, mode: str, source: str, dtype: torch.dtype
    ) -> Tensor:
        boxes, bad = _stacked(a, b, source)
        ctx.wanted, ctx.dtypes = geometry.wanted_by(ctx), (a.dtype, b.dtype)
        a, b = boxes.unbind()
        losses, *slopes = geometry.evaluate(_LOSSES[mode], a, b, ctx.wanted, ctx.dtypes)
        if bad is not None:
            for box, slope in zip(ctx.wanted, slopes):
                slope.masked_fill_(bad[box, ..., 0], 0)
        ctx.save_for_backward(*slopes)
        return torch.rsub(losses, 1.0).to(dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        factor = upstream.double().neg()
        gradients: list[Tensor | None] = [None] * 5
        for box, slope in zip(ctx.wanted, ctx.saved_tensors):
            gradients[box] = geometry.as_boxes(slope * factor, ctx.dtypes[box])
        return tuple(gradients)


class _PairwiseFunction(torch.autograd.Function):
    """Leaves the derivatives to backward: an assigner detaches the result, and never needs them."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, mode: str, source: str, dtype: torch.dtype
    ) -> Tensor:
        planes, bad = _planes(a, b, source)
        ctx.save_for_backward(planes, bad)
        ctx.mode, ctx.counts, ctx.dtypes = mode, (a.shape[-2], b.shape[-2]), (a.dtype, b.dtype)
        return _pairwise(planes, a.shape[-2], mode, dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        (planes, bad), wanted = ctx.saved_tensors, geometry.wanted_by(ctx)
        a, b = planes.movedim(0, -1).split_with_sizes(ctx.counts, -2)
        a, b = torch.broadcast_tensors(a.unsqueeze(-2), b.unsqueeze(-3))
        _, *slopes = geometry.evaluate(_LOSSES[ctx.mode], a, b, wanted, ctx.dtypes)
        factor = upstream.double().neg()
        gradients: list[Tensor | None] = [None] * 5
        for box, slope in zip(wanted, slopes):
            total = slope.mul_(factor).sum(-1 if box == geometry.A else -2)
            if bad is not None:
                total.masked_fill_(bad.split_with_sizes(ctx.counts, -1)[box], 0)
            gradients[box] = geometry.as_boxes(total, ctx.dtypes[box])
        return tuple(gradients)


def _stacked(a: Tensor, b: Tensor, source: str) -> tuple[Tensor, Tensor | None]:
    """Return both sets as one, (2, ..., M, 4), as ``_finite`` does."""
    work = working_type(a, b)
    return _finite(torch.stack([a.to(work), b.to(work)]), -1, source)


def _planes(a: Tensor, b: Tensor, source: str) -> tuple[Tensor, Tensor | None]:
    """Do the same with each coordinate contiguous: (4, ..., M + N)."""
    work = working_type(a, b)
    planes = torch.cat([a.movedim(-1, 0).to(work), b.movedim(-1, 0).to(work)], -1)
    return _finite(planes.contiguous(), 0, source)


def _finite(boxes: Tensor, axis: int, source: str) -> tuple[Tensor, Tensor | None]:
    """Report and empty the boxes that are not finite, and mark them unless there is none.

    ``axis`` runs over a box's coordinates.
    """
    if within(boxes, -_FAR, _FAR):
        return boxes, None
    bad = (boxes * 0).sum(axis, keepdim=True).isnan()
    alarms.owe(alarms.nonfinite(source, bad, "boxes"))
    return boxes.clamp(-_FAR, _FAR).masked_fill_(bad, 0), bad


def _aligned(boxes: Tensor, mode: str) -> Tensor:
    """Return the overlaps (..., M) of both sets, (2, ..., M, 4). A transpose would be slower."""
    a, b = boxes.unbind()
    larger, smaller, columns = (
        torch.max(a, b).unbind(-1),
        torch.min(a, b).unbind(-1),
        boxes.unbind(-1),
    )
    area_a, area_b = _area(columns, columns).unbind()
    overlap, tiny = _area(larger, smaller), torch.finfo(boxes.dtype).tiny
    union = (area_a if mode == "iof" else area_a.add_(area_b).sub_(overlap)).clamp_(min=tiny)
    overlap.div_(union)
    if mode != "giou":
        return overlap
    hull = _area(smaller, larger).clamp_(min=tiny)
    return overlap.sub_((hull - union).div_(hull))


def _area(low: Sequence[Tensor], high: Sequence[Tensor]) -> Tensor:
    """Return the area from x1 and y1 of the columns ``low`` to x2 and y2 of ``high``."""
    return (high[2] - low[0]).relu_().mul_((high[3] - low[1]).relu_())


def _pairwise(planes: Tensor, rows: int, mode: str, dtype: torch.dtype) -> Tensor:
    """Return the overlaps (..., M, N) of ``planes``, (4, ..., M + N), where M is ``rows``."""
    _, *batch, count = planes.shape
    columns = count - rows
    corners = planes.view(2, 2, *batch, 1, count)  # (low or high, x or y, ...)
    low, high = corners.unbind()
    areas = torch.mul(*(high - low).relu_().unbind())
    corners_a, corners_b = corners.split_with_sizes([rows, columns], -1)
    area_a, area_b = areas.split_with_sizes([rows, columns], -1)
    area_a.clamp_(min=torch.finfo(planes.dtype).tiny)  # so that no union is 0
    first, second = [corners_a.transpose(-1, -2), area_a.transpose(-1, -2)], [corners_b, area_b]
    budget = max(tile_size(planes) // max(planes.shape[1:-1].numel(), 1), 1)
    if rows * columns <= budget:
        return _tile(first, second, mode).to(dtype)

    width = min(columns, max(budget // min(rows, 8), 1))
    height = budget // width
    result = torch.empty((*batch, rows, columns), dtype=dtype, device=planes.device)
    parts = list(zip(*(tensor.split(height, -2) for tensor in first)))
    for strip, *others in zip(*(tensor.split(width, -1) for tensor in (result, *second))):
        for tile, part in zip(strip.split(height, -2), parts):
            _tile(part, others, mode, tile)
    return result


def _four_columns(boxes: Tensor, source: str) -> Tensor:
    columns = boxes.shape[-1] if boxes.dim() else None
    if boxes.dim() > 1 and columns in (4, 5):
        return boxes if columns == 4 else boxes[..., :4]
    if columns == 0:
        return boxes.reshape(*boxes.shape[:-2], 0, 4)
    raise ShapeError(f"{source}: expected boxes of shape (N, 4), got {tuple(boxes.shape)}")


def _tile(
    first: Sequence[Tensor], second: Sequence[Tensor], mode: str, out: Tensor | None = None
) -> Tensor:
    """Each set is its corners and its areas: (2, 2, ..., M, 1) and (..., M, 1), then by (1, N)."""
    (corners_a, area_a), (corners_b, area_b) = first, second
    upright_a = torch.max(corners_a, corners_a[0])  # or an inverted box would overlap negatively
    low_b, high_b = corners_b.unbind()
    # Clamping one box into the other gives the overlap's corners in fewer passes than min and max.
    low, high = clamp(upright_a, low_b, high_b).unbind()
    overlap, spare = high.sub_(low).unbind()
    overlap.mul_(spare)
    if mode == "iof":
        return torch.div(overlap, area_a, out=out)
    union = torch.add(area_a, area_b, out=spare).sub_(overlap)
    if mode == "iou":
        return torch.div(overlap, union, out=out)
    low_a, high_a = corners_a.unbind()
    hull, spare = torch.max(high_a, high_b).sub_(torch.min(low_a, low_b)).clamp_(min=0).unbind()
    hull.mul_(spare).clamp_(min=torch.finfo(hull.dtype).tiny)
    return torch.sub(overlap.div_(union), torch.sub(hull, union, out=spare).div_(hull), out=out)
