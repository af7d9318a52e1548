"""Focal losses element by element, with their derivatives, in tiles.

Both focal losses are ``balance * miss ** gamma * cross_entropy``. Working out the derivative beside
the value avoids autograd's dozen full-size temporaries, and its 0 * inf at saturation.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmguard.ops.common import max_slope, tile_size, working_type

_LARGEST_LOGIT = 1e20  # so that a sum of losses fits float32
_LEAST_PROBABILITY = 1e-25  # the sigmoid of -57
_SPREAD_AT_THE_ENDS = 1e-4  # stands in for p * (1 - p) where that is 0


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
    """Give the probability, its excess over the target, the miss and the cross-entropy."""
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
    """Give a tile's losses, and write their derivatives into ``slope``."""
    dtype, pred = pred.dtype, pred.to(target.dtype)
    p, excess, miss, entropy = values(focal, pred, target, soft)
    focus = miss.pow(focal.gamma)
    if (share := balance(focal, target)) is not None:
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
        dtype, (rows, columns) = working_type(pred), pred.shape
        slopes = pred.new_empty(pred.shape, dtype=dtype) if ctx.needs_input_grad[0] else None
        ctx.save_for_backward(slopes)
        height = max(tile_size(pred) // max(columns, 1), 1)
        tensors = (pred, labels, target.to(dtype), weight, slopes)
        results = []
        for start in range(0, max(rows, 1), height):
            part: Any = tensors
            if rows > height:
                part = [None if t is None else t[start : start + height] for t in tensors]
            dense = part[2] if labels is None else dense_targets(part[1], part[2], columns)
            losses = _tile(focal, part[0], dense, labels is None, part[3], part[4])
            results.append(losses.sum() if summed else losses)
        if len(results) == 1:
            return results[0]
        return torch.stack(results).sum() if summed else torch.cat(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        return ctx.saved_tensors[0] * upstream, None, None, None, None, None
