"""Pairs of boxes as planes, and the chain rule from their sizes back to their corners.

A box is its D low corners, then its D high ones: shape (..., 2D). An inverted box has no area.
``S`` is the shape of the pairs. All work is in float64, which holds the volume of any float32 box.
At a tie, the subgradients are autograd's: a minimum or a maximum gives each side half, and a clamp
passes all on.
"""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from mmguard.ops.common import max_slope, tile_size, within

A, B, OVERLAP, HULL = range(4)
_MOST_PAIRS = 2**20  # in a tile, which holds some 60 numbers for each


class Pairs:
    """Boxes ``a`` and ``b``, both (*S, 2D), their overlap and, if asked for, their hull.

    ``sizes`` is (K, D, *S) and ``volumes`` is K times (*S), in the order A, B, OVERLAP, HULL.
    ``gaps`` is (2, D, *S): how far the low and the high sides of b lie outside those of a.
    """

    def __init__(self, a: Tensor, b: Tensor, hull: bool) -> None:
        *shape, columns = a.shape
        # With the low corners negated, the overlap is one minimum and the hull one maximum.
        corners = a.new_empty((3 + hull, columns, *shape), dtype=torch.float64)
        boxes, (low, high) = corners.unbind(), corners.chunk(2, 1)
        boxes[A].copy_(a.movedim(-1, 0))
        boxes[B].copy_(b.movedim(-1, 0))
        low[:OVERLAP].neg_()
        torch.min(boxes[A], boxes[B], out=boxes[OVERLAP])
        if hull:
            torch.max(boxes[A], boxes[B], out=boxes[HULL])
        self.gaps = (boxes[B] - boxes[A]).view(2, columns // 2, *shape)
        extents = low + high
        self.sizes = extents.relu()
        self._sides = sides = self.sizes.unbind(1)
        volumes = sides[0] * sides[1]
        self.volumes = (volumes if len(sides) == 2 else volumes.mul_(sides[2])).unbind()
        self._upright = extents.ge_(0.0)

    def faces(self) -> Sequence[Tensor]:
        """Return each volume's derivatives by its sizes, 0 if inverted: K times (D, *S)."""
        if len(self._sides) == 2:
            return self.sizes.flip(1).mul_(self._upright).unbind()
        (x, y, z), faces = self._sides, torch.empty_like(self.sizes)
        for face, one, other in zip(faces.unbind(1), (y, x, x), (z, z, y)):
            torch.mul(one, other, out=face)
        return faces.mul_(self._upright).unbind()


class Rates(NamedTuple):
    """A loss's derivatives, each (D, *S), as one box of the pair moves.

    They are by that box's sizes, the overlap's, the hull's, and by its low plus its high corner.
    """

    own: Tensor
    overlap: Tensor
    hull: Tensor | None = None
    position: Tensor | None = None


class Formula(NamedTuple):
    """``apply`` gives the losses (*S), and a function that gives the rates for A or for B."""

    apply: Callable[[Pairs], tuple[Tensor, Callable[[int], Rates]]]
    needs_hull: bool


def evaluate(
    formula: Formula,
    a: Tensor,
    b: Tensor,
    wanted: Sequence[int],
    dtypes: Sequence[torch.dtype],
    pull_back: bool = False,
) -> list[Tensor]:
    """Return the losses (*S) of finite boxes (*S, 2D), then their slopes for each wanted box.

    Slopes are derivatives, (2D, *S), bounded to suit the boxes' ``dtypes``. With ``pull_back``,
    a box of ``a`` without area gets a slope towards its box in ``b``. Clamping gives it none.
    """
    shape, budget = a.shape[:-1], min(tile_size(a) // 4, _MOST_PAIRS)
    if shape.numel() <= budget:
        return _tile(formula, a, b, wanted, dtypes, pull_back)
    longest = max(shape)
    axis, step = shape.index(longest), max(budget * longest // shape.numel(), 1)
    pieces = zip(a.split(step, axis), b.split(step, axis))
    tiles = [_tile(formula, *piece, wanted, dtypes, pull_back) for piece in pieces]
    return [torch.cat(parts, axis - len(shape)) for parts in zip(*tiles)]


def wanted_by(ctx: Any) -> list[int]:
    """Return which of a ``Function``'s first two arguments, A and B, need a gradient."""
    return [box for box in (A, B) if ctx.needs_input_grad[box]]


def as_boxes(planes: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn (2D, *S) into a contiguous (*S, 2D)."""
    boxes = planes.movedim(0, -1)
    return boxes.new_empty(boxes.shape, dtype=dtype).copy_(boxes)


def nonzero(whole: Tensor) -> Tensor:
    """Return 1 for 0, so that division is exact for tiny boxes and 0 / 0 gives 0."""
    return torch.threshold(whole, 0.0, 1.0)


def _tile(
    formula: Formula,
    a: Tensor,
    b: Tensor,
    wanted: Sequence[int],
    dtypes: Sequence[torch.dtype],
    pull_back: bool,
) -> list[Tensor]:
    pairs = Pairs(a, b, formula.needs_hull)
    losses, rates = formula.apply(pairs)
    results, outside = [losses], pairs.gaps.sign()
    for box in wanted:
        slope, bound = _outward_slope(outside, rates(box), box), max_slope(dtypes[box])
        if pull_back and box == A:
            slope = _pulled_back(pairs, outside, slope)
        slope[0].neg_()
        if torch.float64 in dtypes:  # only such boxes can overflow
            slope.nan_to_num_(0.0)
        results.append(slope.clamp_(-bound, bound).flatten(0, 1))
    return results


def _outward_slope(outside: Tensor, rates: Rates, box: int) -> Tensor:
    """Return the derivatives (2, D, *S) as each side of a box moves outward.

    ``outside`` is the sign of the gaps.
    """
    # 1 for a side that bounds the overlap, 0 for one that bounds the hull, and 0.5 at a tie.
    inner = torch.rsub(outside, 0.5, alpha=-0.5 if box == A else 0.5)
    if rates.hull is None:
        return torch.addcmul(rates.own, inner, rates.overlap)
    # torch 1.8 does not broadcast the ends to the weight.
    slope = torch.lerp(rates.hull.expand_as(inner), rates.overlap, inner).add_(rates.own)
    if rates.position is not None:
        slope[0].sub_(rates.position)
        slope[1].add_(rates.position)
    return slope


def _pulled_back(pairs: Pairs, outside: Tensor, slope: Tensor) -> Tensor:
    """Give boxes without area the outward slope of an L1 distance plus a hinge on the inversion.

    A box should unfold where its target is, as plain IoU has no gradient to go on with anywhere
    else. So the hinge is the weaker, and a flat axis waits until the others overlap the target.
    """
    if within(pairs.sizes[A], 1e-300, math.inf):
        return slope
    # Masks of 0.0 and 1.0, as a CPU is slow with booleans.
    thick, target, overlap = pairs.sizes[:HULL].sign().unbind()
    astray = target.mul_(thick).sub_(overlap).amax(0)  # 1 if any axis misses the target
    flat = torch.rsub(thick, 1.0)
    rate = (flat * astray).sub_(1.0).div_(nonzero(pairs.sizes[B]))
    return slope.lerp_(outside.add(flat, alpha=0.5).mul_(rate), flat.amax(0))
