"""Focal losses element by element, with their derivatives, in tiles.

Both focal losses are ``balance * miss ** gamma * cross_entropy``. Working out the derivative beside
the value avoids autograd's dozen full-size temporaries, and its 0 * inf at saturation.
"""

from __future__ import annotations

from itertools import repeat
from typing import Any, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmguard.ops.common import max_slope, tile_size, working_type

_LARGEST_LOGIT = 1e20  # so that a sum of losses fits float32
_LEAST_PROBABILITY = 1e-25  # the sigmoid of -57
_SPREAD_AT_THE_ENDS = 1e-4  # stands in for p * (1 - p) where that is 0

# Past both, fewer passes over the elements save more than the further calls cost.
_SMALL, _MANY_CLASSES = 2**15, 4


class Focal(NamedTuple):
    """Which loss. ``alpha`` is None for the quality focal loss, whose miss is ``|p - target|``."""

    gamma: float
    alpha: float | None
    activated: bool


def dense_targets(labels: Tensor, scores: Tensor, columns: int) -> Tensor:
    """Put each row's score, shape (N, 1), in the column that ``labels``, also (N, 1), gives."""
    return scores.new_zeros(len(labels), columns).scatter_(1, labels, scores)


def values(
    focal: Focal, pred: Tensor, target: Tensor, soft: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the probability, its excess over the target, the miss and the cross-entropy."""
    if focal.activated:
        p = pred.clamp(0, 1)
        log_q = (1 - p).clamp(min=torch.finfo(p.dtype).eps / 2).log()
        entropy = -torch.lerp(log_q, p.clamp(min=_LEAST_PROBABILITY).log(), target)
    else:
        p, logit = pred.sigmoid(), pred.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        entropy = logit.relu().addcmul(logit, target, value=-1) - torch.max(p, 1 - p).log()
    excess = p - target
    # For a target of 0 or 1, the two kinds of miss are the same.
    miss = torch.lerp(p, 1 - p, target) if soft and focal.alpha is not None else excess.abs()
    return p, excess, miss, entropy


def balance(focal: Focal, target: Tensor) -> Tensor | None:
    alpha = focal.alpha
    return None if alpha is None else (target * (2 * alpha - 1)).add_(1 - alpha)


def _tile(
    focal: Focal, pred: Tensor, target: Tensor, soft: bool, weight: Any, slope: Tensor | None
) -> Tensor:
    """Return a tile's losses, and write their derivatives into ``slope``."""
    dtype, pred = pred.dtype, pred.to(target.dtype)
    p, excess, miss, entropy = values(focal, pred, target, soft)
    focus = miss.pow(focal.gamma)
    share = balance(focal, target)
    if share is not None:
        focus.mul_(share)
    losses = focus * entropy
    if slope is not None:
        # The derivative of the focus by p, less the factor gamma. It is 0 where the miss is.
        if soft and focal.alpha is not None:
            turn = (focus / miss).mul_(1 - 2 * target)
        else:
            turn = focus / excess
        turn.nan_to_num_(0.0, 0.0, 0.0)
        spread = torch.addcmul(p, p, p, value=-1) if not focal.activated else p * (1 - p)
        if focal.activated:
            at_an_end = spread == 0
            spread.clamp_(min=_LEAST_PROBABILITY).masked_fill_(at_an_end, _SPREAD_AT_THE_ENDS)
            excess.div_(spread)
        else:
            entropy.mul_(spread)
        torch.addcmul(excess.mul_(focus), turn, entropy, value=focal.gamma, out=slope)
        if dtype == torch.float16:
            slope.clamp_(-max_slope(dtype), max_slope(dtype))
        if weight is not None:
            slope.mul_(weight)
    return losses if weight is None else losses.mul_(weight)


def _background_tile(focal: Focal, logits: Tensor, weight: Any, slope: Tensor | None) -> Tensor:
    """Do what ``_tile`` does for logits whose targets are all 0, in half the passes."""
    p = logits.sigmoid()
    q = 1 - p
    entropy = logits.clamp(0, _LARGEST_LOGIT).sub_(torch.max(p, q).log_())
    share = 1 - (focal.alpha or 0)
    focus = p.pow(focal.gamma).mul_(share if weight is None else share * weight)
    if slope is not None:
        torch.mul(p.addcmul_(q, entropy, value=focal.gamma), focus, out=slope)
    return entropy.mul_(focus)


def _tiles(focal: Focal, *tensors: Any) -> Iterator[Tensor]:
    """Return the losses, some rows at a time. It takes ``FocalFunction``'s tensors and slopes."""
    pred, labels, target, weight, slopes = tensors
    rows, columns = pred.shape
    height = max(tile_size(pred) // max(columns, 1), 1)

    def by_rows(*whole: Tensor | None) -> Iterable[Any]:
        if rows <= height:
            return [whole]
        return zip(*(repeat(None) if t is None else t.split(height) for t in whole))

    if labels is None or focal.activated or rows * columns <= _SMALL or columns < _MANY_CLASSES:
        for pred, labels, target, weight, slope in by_rows(*tensors):
            dense = target if labels is None else dense_targets(labels, target, columns)
            yield _tile(focal, pred, dense, labels is None, weight, slope)
        return

    # All but one column of a row is background. That one is worked out apart, and put in its place.
    own_weight = None if weight is None else weight.expand(rows, columns).gather(1, labels)
    own_slope = None if slopes is None else torch.empty_like(target)
    own_loss = _tile(focal, pred.gather(1, labels), target, False, own_weight, own_slope)
    for logits, column, loss, share, slope in by_rows(pred, labels, own_loss, weight, slopes):
        yield _background_tile(focal, logits.to(target.dtype), share, slope).scatter_(
            1, column, loss
        )
    if slopes is not None:
        slopes.scatter_(1, labels, own_slope)


class FocalFunction(torch.autograd.Function):
    """The weighted losses of finite predictions (N, C), or their sum.

    With ``labels``, ``target`` holds the scores as ``dense_targets`` takes them; otherwise it is
    (N, C). ``weight`` is (N, 1), (N, C) or None. Only ``pred`` gets a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        pred: Tensor,
        labels: Tensor | None,
        target: Tensor,
        weight: Tensor | None,
        focal: Focal,
        summed: bool,
    ) -> Tensor:
        dtype = working_type(pred)
        slopes = pred.new_empty(pred.shape, dtype=dtype) if ctx.needs_input_grad[0] else None
        ctx.save_for_backward(slopes)
        tiles = _tiles(focal, pred, labels, target.to(dtype), weight, slopes)
        results = [losses.sum() if summed else losses for losses in tiles]
        if len(results) == 1:
            return results[0]
        return torch.stack(results).sum() if summed else torch.cat(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        return ctx.saved_tensors[0] * upstream, None, None, None, None, None
