"""The IoU losses of pairs of boxes, each with its derivatives worked out by hand.

An inner autograd pass would take three times the operations. Shapes are those of ``geometry``.
"""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Callable, Tuple

import torch
from torch import Tensor

from mmguard.ops.geometry import HULL, OVERLAP, A, B, Formula, Pairs, Rates, nonzero

Result = Tuple[Tensor, Callable[[int], Rates]]

_SLANT = 4 / math.pi**2


def _union(pairs: Pairs) -> Tensor:
    return (pairs.volumes[A] + pairs.volumes[B]).sub_(pairs.volumes[OVERLAP])


def _volume_rates(
    pairs: Pairs, box: int, by_union: Tensor, by_overlap: Tensor, by_hull: Tensor | None = None
) -> Rates:
    """Chain derivatives by volumes, each (*S). ``by_overlap`` is with the union held constant."""
    faces = pairs.faces()
    hull = None if by_hull is None else faces[HULL].mul_(by_hull)
    return Rates(faces[box].mul_(by_union), faces[OVERLAP].mul_(by_overlap - by_union), hull)


def _iou(mode: str, eps: float, pairs: Pairs) -> Result:
    union = nonzero(_union(pairs))
    iou = pairs.volumes[OVERLAP] / union
    held = iou.clamp(min=eps) if eps else iou

    def rates(box: int) -> Rates:
        # How fast the loss falls with the overlap.
        gain = iou.clone().ge_(eps).div_(union) if eps else union.reciprocal()
        if mode == "log":
            gain.div_(held)
        elif mode == "square":
            gain.mul_(held + held)
        return _volume_rates(pairs, box, gain * iou, gain.neg_())

    if mode == "log":
        return held.log().neg_(), rates
    return torch.rsub(held * held if mode == "square" else held, 1.0), rates


def _iof(pairs: Pairs) -> Result:
    volume = nonzero(pairs.volumes[A])
    iof = pairs.volumes[OVERLAP] / volume

    def rates(box: int) -> Rates:
        faces = pairs.faces()
        own = faces[A].mul_(iof / volume) if box == A else faces[B].zero_()
        return Rates(own, faces[OVERLAP].div_(volume.neg()))

    return torch.rsub(iof, 1.0), rates


def _giou(pairs: Pairs) -> Result:
    covered = _union(pairs)
    union, hull = nonzero(covered), nonzero(pairs.volumes[HULL])
    iou, empty = pairs.volumes[OVERLAP] / union, (pairs.volumes[HULL] - covered).div_(hull)

    def rates(box: int) -> Rates:
        per_hull = hull.reciprocal()
        by_union, by_hull = (iou / union).sub_(per_hull), torch.rsub(empty, 1.0).div_(hull)
        return _volume_rates(pairs, box, by_union, union.reciprocal().neg_(), by_hull)

    return torch.rsub(iou, 1.0).add_(empty), rates


def _iou_and_distance(eps: float, pairs: Pairs) -> tuple[Tensor, Tensor, Callable[[int], Rates]]:
    """Return the IoU, and the DIoU loss with its rates."""
    union = nonzero(_union(pairs).add_(eps))
    iou = pairs.volumes[OVERLAP] / union
    offset, hull = torch.sub(*pairs.gaps.unbind()), pairs.sizes[HULL]  # twice a's centre less b's
    diagonal = nonzero(_squared_length(hull).add_(eps))
    distance = _squared_length(offset).div_(diagonal).mul_(0.25)

    def rates(box: int) -> Rates:
        own, overlap, *_ = _volume_rates(pairs, box, iou / union, union.reciprocal().neg_())
        gain = distance.clone().le_(1.0).div_(diagonal)
        position = offset * (gain * (0.5 if box == A else -0.5))
        return Rates(own, overlap, hull * gain.mul_(distance).mul_(-2.0), position)

    return iou, torch.rsub(iou, 1.0).add_(distance.clamp(max=1)), rates


def _squared_length(vectors: Tensor) -> Tensor:
    x, y = vectors.unbind()
    return (x * x).addcmul_(y, y)


def _diou(eps: float, pairs: Pairs) -> Result:
    return _iou_and_distance(eps, pairs)[1:]


def _ciou(eps: float, pairs: Pairs) -> Result:
    iou, losses, diou_rates = _iou_and_distance(eps, pairs)
    widths, heights = pairs.sizes[:OVERLAP].unbind(1)
    heights = heights + eps
    turn = torch.sub(*torch.atan2(widths, heights).unbind())
    shape = (turn * turn).mul_(_SLANT)
    # By definition a constant, and 0 up to an IoU of 0.5. Above that, the loss is far below 2.
    weight = iou.clone().gt_(0.5).mul_(shape).div_(nonzero(torch.rsub(iou, 1.0).add_(shape)))

    def rates(box: int) -> Rates:
        found, width, height = diou_rates(box), widths[box], heights[box]
        gain = (weight * turn).div_(nonzero((width * width).addcmul_(height, height)))
        factor = 2 * _SLANT if box == A else -2 * _SLANT
        found.own[0].addcmul_(gain, height, value=factor)
        found.own[1].addcmul_(gain, width, value=-factor)
        return found

    return losses.addcmul_(weight, shape), rates


IOF = Formula(_iof, needs_hull=False)
GIOU = Formula(_giou, needs_hull=True)


@lru_cache(maxsize=64)
def iou(mode: str = "linear", eps: float = 0.0) -> Formula:
    """``mode`` is 'linear', 'square' or 'log'. An IoU below ``eps`` counts as that."""
    return Formula(partial(_iou, mode, max(eps, 1e-30) if mode == "log" else eps), needs_hull=False)


@lru_cache(maxsize=64)
def diou(eps: float) -> Formula:
    return Formula(partial(_diou, eps), needs_hull=True)


@lru_cache(maxsize=64)
def ciou(eps: float) -> Formula:
    return Formula(partial(_ciou, eps), needs_hull=True)
