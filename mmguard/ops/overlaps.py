"""The IoU of 2D boxes for assigners: stock's arithmetic, bit for bit, in tiles and in place."""

from __future__ import annotations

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
    """Give the overlaps (..., M, N) of xyxy boxes (..., M, 4) and (..., N, 4); (..., M) if aligned.

    A fifth column is ignored. A box that is inverted or not finite overlaps nothing; the latter is
    reported under the name ``source``. The result is at least float32, unless ``dtype`` says.
    """
    if mode not in _FORMULAS:
        raise GuardError(f"{source}: mode is {mode!r}; expected 'iou', 'iof' or 'giou'")
    a, b = _usable(a, source), _usable(b, source)
    if a.shape[:-2] != b.shape[:-2] or (aligned and a.shape != b.shape):
        raise GuardError(f"{source}: shapes {tuple(a.shape)} and {tuple(b.shape)} do not match")
    work = working_type(a, b)
    dtype = dtype or work
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        pairs = (a, b) if aligned else (a.unsqueeze(-2), b.unsqueeze(-3))
        return geometry.evaluate(_FORMULAS[mode], *pairs).to(dtype)

    first, second = _planes(a, work), _planes(b, work)
    if aligned:
        return _overlaps(first, second, mode).to(dtype)
    first, second = first.unsqueeze(-1), second.unsqueeze(-2)
    batch, rows, columns = a.shape[:-2], a.shape[-2], b.shape[-2]
    budget = max(tile_size(a) // max(batch.numel(), 1), 1)
    if rows * columns <= budget:
        return _overlaps(first, second, mode).to(dtype)
    width = min(columns, max(budget // min(rows, 8), 1))
    height = budget // width
    result = torch.empty((*batch, rows, columns), dtype=dtype, device=a.device)
    parts = first.split(height, -2)
    for strip, others in zip(result.split(width, -1), second.split(width, -1)):
        for tile, part in zip(strip.split(height, -2), parts):
            _overlaps(part, others, mode, tile)
    return result


def _usable(boxes: Tensor, source: str) -> Tensor:
    if boxes.shape[-1:] != (4,) or boxes.dim() < 2:
        if boxes.dim() > 1 and boxes.shape[-1] == 5:
            boxes = boxes[..., :4]
        elif boxes.shape[-1:] == (0,):
            boxes = boxes.reshape(*boxes.shape[:-2], 0, 4)
        else:
            raise GuardError(f"{source}: expected boxes of shape (N, 4), got {tuple(boxes.shape)}")
    if not boxes.is_floating_point() or within(boxes, -_FAR, _FAR):
        return boxes
    bad = (boxes.detach() * 0).sum(-1, keepdim=True).isnan()
    alarms.owe(alarms.nonfinite(source, bad, "boxes"))
    boxes = boxes.masked_fill(bad, 0)
    return boxes if boxes.dtype == torch.float16 else boxes.clamp(-_FAR, _FAR)


def _planes(boxes: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn (..., N, 4) into (5, ..., N): each coordinate, then the area, contiguous."""
    planes = torch.empty((5, *boxes.shape[:-1]), dtype=dtype, device=boxes.device)
    planes[:4] = boxes.movedim(-1, 0)
    torch.mul(*(planes[2:4] - planes[:2]).clamp_(min=0), out=planes[4])
    return planes


def _overlaps(a: Tensor, b: Tensor, mode: str, out: Tensor | None = None) -> Tensor:
    (low_a, high_a, area_a), (low_b, high_b, area_b) = a.split(2), b.split(2)
    tiny = torch.finfo(a.dtype).tiny
    overlap, height = torch.min(high_a, high_b).sub_(torch.max(low_a, low_b)).clamp_(min=0)
    overlap.mul_(height)
    if mode == "iof":
        return torch.div(overlap, area_a[0].clamp(min=tiny), out=out)
    union = torch.add(area_a[0], area_b[0], out=height).sub_(overlap).clamp_(min=tiny)
    if mode == "iou":
        return torch.div(overlap, union, out=out)
    hull, height = torch.max(high_a, high_b).sub_(torch.min(low_a, low_b)).clamp_(min=0)
    hull.mul_(height).clamp_(min=tiny)
    return torch.sub(overlap.div_(union), torch.sub(hull, union, out=height).div_(hull), out=out)
