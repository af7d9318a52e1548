"""Focal losses element by element, with their derivatives, in tiles.

Both focal losses are ``balance * miss ** gamma * cross_entropy``. Working out the derivative beside
the value avoids autograd's dozen full-size temporaries, and its 0 * inf at saturation.
"""

from __future__ import annotations

from itertools import repeat
from typing import Any, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from mmguard.ops.common import first_order, max_slope, on_cpu, tile_size, working_type

_LARGEST_LOGIT = 1e20  # so that a sum of losses fits float32
_LINEAR = 40  # from here, softplus(x) is x in float64 too
_LEAST_PROBABILITY = 1e-25  # the sigmoid of -57
_SPREAD_AT_THE_ENDS = 1e-4  # stands in for p * (1 - p) where that is 0
_SMALL = 2**14  # above this many elements, fewer passes are faster than fewer calls


class Focal(NamedTuple):
    """Which loss. ``alpha`` is None for the quality focal loss, whose miss is ``|p - target|``."""

    gamma: float
    alpha: float | None
    activated: bool


class Job(NamedTuple):
    """How to compute a loss. ``scale`` multiplies it. ``tame`` says that nothing needs a clamp."""

    focal: Focal
    scale: float
    summed: bool
    tame: bool


def tame_range(focal: Focal) -> tuple[float, float]:
    """Return the predictions that no clamp would change."""
    return (2 * _LEAST_PROBABILITY, 1 - 2**-24) if focal.activated else (-1e19, 1e19)


def dense_targets(labels: Tensor, scores: Tensor | None, pred: Tensor) -> Tensor:
    """Return targets like ``pred`` (N, C), with each row's score, or 1, in its label's column.

    ``labels`` and ``scores`` are (N, 1). Labels are compared, and never used as an index.
    """
    dtype = working_type(pred)
    columns = torch.arange(pred.shape[1], dtype=dtype, device=pred.device)
    hits = torch.eq(labels.to(dtype), columns, out=torch.empty_like(pred, dtype=dtype))
    return hits if scores is None else hits.mul_(scores)


def values(job: Job, pred: Tensor, target: Tensor, soft: bool) -> tuple[Tensor, ...]:
    """Return p * (1 - p), the excess of p over the target, the miss and the cross-entropy.

    A miss that is to be squared may keep its sign.
    """
    if not job.focal.activated:
        p, logit = pred.sigmoid(), pred if job.tame else pred.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        entropy = torch.lerp(softplus(logit, 1, _LINEAR), softplus(logit.neg(), 1, _LINEAR), target)
        spread = torch.addcmul(p, p, p, value=-1)
    else:
        p = pred if job.tame else pred.clamp(0, 1)
        q = torch.rsub(p, 1)
        spread = p * q
        log_p = (p if job.tame else p.clamp(min=_LEAST_PROBABILITY)).log()
        log_q = (q if job.tame else q.clamp(min=torch.finfo(p.dtype).eps / 2)).log()
        entropy = torch.lerp(log_q, log_p, target).neg_()
    excess = p - target
    # For a target of 0 or 1, the two kinds of miss are the same.
    if soft and job.focal.alpha is not None:
        return spread, excess, torch.lerp(p, 1 - p, target), entropy
    return spread, excess, excess if job.focal.gamma == 2 else excess.abs(), entropy


def balance(focal: Focal, target: Tensor, scale: float = 1.0) -> Tensor | float:
    """Return ``scale`` times alpha for a target of 1, and times 1 - alpha for a target of 0."""
    alpha = focal.alpha
    if alpha is None:
        return scale
    return torch.rsub(target, scale * (1 - alpha), alpha=scale * (1 - 2 * alpha))


def _tile(
    job: Job, pred: Tensor, target: Tensor, soft: bool, weight: Any, slope: Tensor | None
) -> Tensor:
    """Return a tile's losses, and write their derivatives into ``slope``."""
    focal, dtype = job.focal, pred.dtype
    spread, excess, miss, entropy = values(job, pred.to(target.dtype), target, soft)
    focus = miss.pow(focal.gamma)
    if dtype == torch.float16:  # its cap comes before the weights
        focus.mul_(balance(focal, target))
        share = job.scale if weight is None else weight.to(target.dtype) * job.scale
    else:
        share = balance(focal, target, job.scale)
        share = share if weight is None else weight.to(target.dtype) * share
    losses = focus * entropy
    if slope is not None:
        # The derivative by p through the focus, less the factor gamma. It is 0 where the miss is.
        if soft and focal.alpha is not None:
            turn = (losses / miss).mul_(1 - 2 * target).nan_to_num_(0.0, 0.0, 0.0)
        elif focal.gamma == 2 and dtype != torch.float16:  # the focus is a bare square
            turn = entropy.mul_(excess)
        else:
            turn = (losses / excess).nan_to_num_(0.0, 0.0, 0.0)
        if not focal.activated:
            torch.addcmul(excess.mul_(focus), turn, spread, value=focal.gamma, out=slope)
        else:
            if not job.tame:
                spread = torch.threshold(spread, 0, _SPREAD_AT_THE_ENDS)
                spread.clamp_(min=_LEAST_PROBABILITY)
            torch.add(excess.div_(spread).mul_(focus), turn, alpha=focal.gamma, out=slope)
        if dtype == torch.float16:
            slope.clamp_(-max_slope(dtype), max_slope(dtype))
        slope.mul_(share)
    return losses.mul_(share)


def _background_tile(job: Job, logits: Tensor, weight: Any, slope: Tensor | None) -> Tensor:
    """Do what ``_tile`` does for logits whose targets are all 0, in half the passes."""
    focal = job.focal
    p = logits.sigmoid()
    q = 1 - p
    entropy = logits.clamp(0, _LARGEST_LOGIT).sub_(torch.max(p, q).log_())
    share = job.scale * (1 - (focal.alpha or 0))
    focus = p.pow(focal.gamma).mul_(share if weight is None else share * weight.to(p.dtype))
    if slope is not None:
        torch.mul(p.addcmul_(q, entropy, value=focal.gamma), focus, out=slope)
    return entropy.mul_(focus)


def _by_rows(*tensors: Any) -> Iterable[Any]:
    """Split tensors of N rows into tiles. The first is (N, C); any other may be None."""
    rows, columns = tensors[0].shape
    height = max(tile_size(tensors[0]) // max(columns, 1), 1)
    if rows <= height:
        return [tensors]
    return zip(*(repeat(None) if t is None else t.split(height) for t in tensors))


def _dense_tiles(job: Job, *tensors: Any) -> Iterator[Tensor]:
    """Return the losses, some rows at a time. It takes ``FocalFunction``'s tensors and slopes."""
    for pred, labels, scores, weight, slope in _by_rows(*tensors):
        if labels is None:
            yield _tile(job, pred, scores.to(working_type(pred)), True, weight, slope)
        else:
            yield _tile(job, pred, dense_targets(labels, scores, pred), False, weight, slope)


def _sparse_tiles(job: Job, *tensors: Any) -> Iterator[Tensor]:
    """Do the same on a CPU, for logits and labels: handle the few non-zero targets separately."""
    pred, labels, scores, weight, slopes = tensors
    dtype, labels = working_type(pred), labels.squeeze(1)
    rows = labels.clamp(0, pred.shape[1] - 1).eq_(labels).nonzero().squeeze(1)
    columns = labels[rows]
    own_pred = pred[rows, columns]
    target = torch.ones_like(own_pred, dtype=dtype) if scores is None else scores[rows, 0].to(dtype)
    own_weight = None if weight is None else weight.expand_as(pred)[rows, columns]
    own_slope = None if slopes is None else torch.empty_like(target)
    own_loss = _tile(job, own_pred, target, False, own_weight, own_slope)
    start = first = 0
    for logits, share, slope in _by_rows(pred, weight, slopes):
        losses = _background_tile(job, logits.to(dtype), share, slope)
        end = start + len(logits)
        own = slice(first, len(rows) if end == len(pred) else int(torch.searchsorted(rows, end)))
        yield losses.index_put_((rows[own] - start, columns[own]), own_loss[own])
        start, first = end, own.stop
    if slopes is not None:
        slopes.index_put_((rows, columns), own_slope)


class FocalFunction(torch.autograd.Function):
    """The weighted losses of finite predictions (N, C), or their sum.

    With ``labels``, ``scores`` is as ``dense_targets`` takes it; otherwise it is the targets,
    (N, C). ``weight`` is (N, 1), (N, C) or None. Only ``pred`` gets a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        pred: Tensor,
        labels: Tensor | None,
        scores: Tensor | None,
        weight: Tensor | None,
        job: Job,
    ) -> Tensor:
        wanted = ctx.needs_input_grad[0]
        slopes = torch.empty_like(pred, dtype=working_type(pred)) if wanted else None
        ctx.save_for_backward(slopes)
        sparse = labels is not None and not job.focal.activated and pred.numel() > _SMALL
        tiles = _sparse_tiles if sparse and on_cpu(pred) else _dense_tiles
        results = [
            losses.sum() if job.summed else losses
            for losses in tiles(job, pred, labels, scores, weight, slopes)
        ]
        if len(results) == 1:
            return results[0]
        return torch.stack(results).sum() if job.summed else torch.cat(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        return ctx.saved_tensors[0] * upstream, None, None, None, None
