"""The IoU of 2D boxes for assigners: stock's arithmetic, bit for bit, in tiles and in place."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from mmguard.findings import GuardError
from mmguard.ops import alarms, geometry
from mmguard.ops.common import tile_size, within, working_type

_FORMULAS = {"iou": geometry.iou, "iof": geometry.iof, "giou": geometry.giou}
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
    if mode not in _FORMULAS:
        raise GuardError(f"{source}: mode is {mode!r}; expected 'iou', 'iof' or 'giou'")
    a, b = _four_columns(a, source), _four_columns(b, source)
    if a.shape[:-2] != b.shape[:-2] or (aligned and a.shape != b.shape):
        raise GuardError(f"{source}: shapes {tuple(a.shape)} and {tuple(b.shape)} do not match")
    batch, rows, columns = a.shape[:-2], a.shape[-2], b.shape[-2]
    work = working_type(a, b)
    dtype = dtype or work
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        a, b = _finite(a, source), _finite(b, source)
        pairs = (a, b) if aligned else (a.unsqueeze(-2), b.unsqueeze(-3))
        return geometry.evaluate(_FORMULAS[mode], *pairs).to(dtype)

    # Both sets as one, with each coordinate contiguous: (low or high, x or y, ..., M + N).
    planes = torch.cat([a.movedim(-1, 0).to(work), b.movedim(-1, 0).to(work)], -1)
    corners = _finite(planes, source, axis=0).contiguous().view(2, 2, *planes.shape[1:])
    low, high = corners.unbind()
    areas = torch.mul(*(high - low).clamp_(min=0).unbind())
    corners_a, corners_b = corners.split_with_sizes([rows, columns], -1)
    area_a, area_b = areas.split_with_sizes([rows, columns], -1)
    first = [corners_a, area_a.clamp_(min=torch.finfo(work).tiny)]  # so that no union is 0
    second = [corners_b, area_b]
    if not aligned:
        first, second = [t.unsqueeze(-1) for t in first], [t.unsqueeze(-2) for t in second]
    budget = max(tile_size(a) // max(batch.numel(), 1), 1)
    if aligned or rows * columns <= budget:
        return _overlaps(first, second, mode).to(dtype)

    width = min(columns, max(budget // min(rows, 8), 1))
    height = budget // width
    result = torch.empty((*batch, rows, columns), dtype=dtype, device=a.device)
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
    raise GuardError(f"{source}: expected boxes of shape (N, 4), got {tuple(boxes.shape)}")


def _finite(boxes: Tensor, source: str, axis: int = -1) -> Tensor:
    """Report and empty the boxes that are not finite. ``axis`` runs over a box's coordinates."""
    if within(boxes, -_FAR, _FAR):
        return boxes
    bad = (boxes.detach() * 0).sum(axis, keepdim=True).isnan()
    alarms.owe(alarms.nonfinite(source, bad, "boxes"))
    boxes = boxes.masked_fill(bad, 0)
    return boxes if boxes.dtype == torch.float16 else boxes.clamp(-_FAR, _FAR)


def _overlaps(
    first: Sequence[Tensor], second: Sequence[Tensor], mode: str, out: Tensor | None = None
) -> Tensor:
    (corners_a, area_a), (corners_b, area_b) = first, second
    low_b, high_b = corners_b.unbind()
    # Clamping one box into the other gives the overlap's corners in fewer passes than min and max.
    # The running maximum keeps an inverted box from having a negative overlap.
    low, high = corners_a.cummax(0)[0].clamp(low_b, high_b).unbind()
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
