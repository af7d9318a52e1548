"""The IoU of 2D boxes for assigners: stock's arithmetic, bit for bit, in tiles and in place."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from mmguard.ops import alarms, box_formulas, geometry
from mmguard.ops.common import first_order, tile_size, within, working_type
from mmguard.ops.errors import OptionError, ShapeError

_LOSSES = {"iou": box_formulas.iou(), "iof": box_formulas.IOF, "giou": box_formulas.GIOU}
_CLAMPS_TO_TENSORS = not torch.__version__.startswith("1.8.")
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
    dtype = dtype or working_type(a, b)
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        return _Differentiable.apply(a, b, mode, aligned, source, dtype)
    return _tiled(_planes(a, b, source)[0], a.shape[-2], mode, aligned, dtype)


class _Differentiable(torch.autograd.Function):
    """Leaves the derivatives to backward: an assigner detaches the result, and never needs them."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, *settings: Any) -> Tensor:
        mode, aligned, source, dtype = settings
        planes, kept = _planes(a, b, source, masks=True)
        ctx.save_for_backward(planes, kept)
        ctx.settings = mode, aligned, (a.shape[-2], b.shape[-2]), (a.dtype, b.dtype)
        return _tiled(planes, a.shape[-2], mode, aligned, dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        (planes, kept), (mode, aligned, counts, dtypes) = ctx.saved_tensors, ctx.settings
        a, b = planes.movedim(0, -1).split_with_sizes(counts, -2)
        if not aligned:
            a, b = torch.broadcast_tensors(a.unsqueeze(-2), b.unsqueeze(-3))
        wanted = [box for box in (geometry.A, geometry.B) if ctx.needs_input_grad[box]]
        factor = upstream.double().neg()  # an overlap is 1 less its loss
        gradients: list[Tensor | None] = [None] * 6
        for box, slope in zip(wanted, geometry.evaluate(_LOSSES[mode], a, b, wanted, dtypes)[1:]):
            slope = slope.mul_(factor) if aligned else slope.mul_(factor).sum(-1 - box)
            if kept is not None:
                slope.mul_(kept.split_with_sizes(counts, -1)[box])
            gradients[box] = geometry.as_boxes(slope, dtypes[box])
        return tuple(gradients)


def _planes(a: Tensor, b: Tensor, source: str, masks: bool = False) -> tuple[Tensor, Tensor | None]:
    """Return both sets as one, with each coordinate contiguous: (4, ..., M + N).

    Boxes that are not finite are reported and emptied. With ``masks``, the second result marks the
    coordinates that are as they came, unless all are.
    """
    work = working_type(a, b)
    given = torch.cat([a.movedim(-1, 0).to(work), b.movedim(-1, 0).to(work)], -1).contiguous()
    if within(given, -_FAR, _FAR):
        return given, None
    bad = (given * 0).sum(0).isnan()
    alarms.owe(alarms.nonfinite(source, bad, "boxes"))
    planes = given.clamp(-_FAR, _FAR).masked_fill_(bad, 0)
    return planes, (planes == given).masked_fill_(bad, False) if masks else None


def _tiled(planes: Tensor, rows: int, mode: str, aligned: bool, dtype: torch.dtype) -> Tensor:
    """Return the overlaps of the first ``rows`` boxes of ``planes`` with the others."""
    batch, columns = planes.shape[1:-1], planes.shape[-1] - rows
    corners = planes.view(2, 2, *planes.shape[1:])  # (low or high, x or y, ..., M + N)
    upright = torch.max(corners, corners[0])  # an inverted side has no length
    low, high = upright.unbind()
    areas = torch.mul(*(high - low).unbind())
    corners_a, corners_b = corners.split_with_sizes([rows, columns], -1)
    area_a, area_b = areas.split_with_sizes([rows, columns], -1)
    area_a.clamp_(min=torch.finfo(planes.dtype).tiny)  # so that no union is 0
    first, second = [corners_a, upright[..., :rows], area_a], [corners_b, area_b]
    if not aligned:
        first, second = [t.unsqueeze(-1) for t in first], [t.unsqueeze(-2) for t in second]
    budget = max(tile_size(planes) // max(batch.numel(), 1), 1)
    if aligned or rows * columns <= budget:
        return _overlaps(first, second, mode).to(dtype)

    width = min(columns, max(budget // min(rows, 8), 1))
    height = budget // width
    result = torch.empty((*batch, rows, columns), dtype=dtype, device=planes.device)
    parts = list(zip(*(tensor.split(height, -2) for tensor in first)))
    for strip, *others in zip(*(tensor.split(width, -1) for tensor in (result, *second))):
        for tile, part in zip(strip.split(height, -2), parts):
            _overlaps(part, others, mode, tile)
    return result


def _four_columns(boxes: Tensor, source: str) -> Tensor:
    columns = boxes.shape[-1] if boxes.dim() else None
    if boxes.dim() > 1 and columns in (4, 5):
        return boxes if columns == 4 else boxes[..., :4]
    if columns == 0:
        return boxes.reshape(*boxes.shape[:-2], 0, 4)
    raise ShapeError(f"{source}: expected boxes of shape (N, 4), got {tuple(boxes.shape)}")


def _overlaps(
    first: Sequence[Tensor], second: Sequence[Tensor], mode: str, out: Tensor | None = None
) -> Tensor:
    (corners_a, upright_a, area_a), (corners_b, area_b) = first, second
    low_b, high_b = corners_b.unbind()
    # Clamping one box into the other gives the overlap's corners in fewer passes than min and max.
    if _CLAMPS_TO_TENSORS:
        low, high = upright_a.clamp(low_b, high_b).unbind()
    else:
        low, high = upright_a.max(low_b).min(high_b).unbind()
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
