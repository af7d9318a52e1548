"""The focal and the quality focal loss: their forms of input, and what is done about bad input."""

from __future__ import annotations

import torch
from torch import Tensor

from mmguard.findings import GuardError
from mmguard.ops import alarms
from mmguard.ops import focal_kernel as kernel
from mmguard.ops.common import Factor, divisor, within, working_type
from mmguard.ops.focal_kernel import Focal, FocalFunction

_LARGEST = torch.finfo(torch.float32).max
_ROUNDING = 0.01  # how far a score may be outside [0, 1] from rounding, in bfloat16


def focal_loss(
    focal: Focal,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    avg_factor: Factor,
    source: str,
) -> Tensor:
    """Return the loss of ``pred`` (N, C) against labels (N,), or of any shape against its like.

    ``weight`` is for each row, or for each element, flat or not.
    """
    if weight is not None and weight.shape != pred.shape:
        by_row = weight.numel() == len(pred)
        if not by_row and weight.numel() != pred.numel():
            raise GuardError(f"{source}: {weight.numel()} weights do not fit {tuple(pred.shape)}")
        weight = (
            weight.reshape(len(pred), *[1] * (pred.dim() - 1))
            if by_row
            else weight.reshape_as(pred)
        )
    labels, scores = (None, target) if target.dim() == pred.dim() else (target, None)
    scale = divisor(reduction, avg_factor, pred.numel())
    losses = _losses(focal, pred, labels, scores, weight, reduction != "none", source)
    return losses if reduction == "none" else losses / scale


def quality_focal_loss(
    focal: Focal,
    pred: Tensor,
    target: Tensor | tuple[Tensor, Tensor],
    weight: Tensor | None,
    reduction: str,
    avg_factor: Factor,
    source: str,
) -> Tensor:
    """Return the loss of ``pred`` (N, C) against labels and scores, both (N,), or against (N, C).

    The classes are summed first, so ``weight`` and the mean are by row.
    """
    labels, scores = (None, target) if isinstance(target, Tensor) else target
    weight = None if weight is None else weight.unsqueeze(1)
    scale = divisor(reduction, avg_factor, len(pred) * pred.shape[2:].numel())
    losses = _losses(focal, pred, labels, scores, weight, reduction != "none", source)
    return losses.sum(1) if reduction == "none" else losses / scale


def _losses(
    focal: Focal,
    pred: Tensor,
    labels: Tensor | None,
    scores: Tensor | None,
    weight: Tensor | None,
    summed: bool,
    source: str,
) -> Tensor:
    shape = pred.shape
    expected = shape if labels is None else shape[:1] if pred.dim() == 2 else None
    for given in (labels, scores):
        if given is not None and given.shape != expected:
            raise GuardError(f"{source}: targets {tuple(given.shape)} do not fit {tuple(shape)}")
    if labels is not None:
        labels, scores = labels.long()[:, None], None if scores is None else scores[:, None]
    elif scores is not None and pred.dim() != 2:
        weight = None if weight is None else weight.expand(shape).reshape(-1, 1)
        pred, scores = pred.reshape(-1, 1), scores.reshape(-1, 1)

    count = counted = None
    if not (
        within(labels, -1, pred.shape[1])
        and within(scores, 0, 1)
        and within(pred, -_LARGEST, _LARGEST)
        and within(weight, -_LARGEST, _LARGEST)
    ):
        pred, scores, weight, counted, count = _inspect(pred, labels, scores, weight, source)
    losses = _healthy_losses(focal, pred, labels, scores, weight, summed)
    if summed:
        return alarms.mark(losses, count)
    losses = losses if counted is None else losses + alarms.nan_where(counted)
    return alarms.mark(losses.reshape(shape))


def _inspect(
    pred: Tensor, labels: Tensor | None, scores: Tensor | None, weight: Tensor | None, source: str
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, Tensor]:
    """Report bad input that counts, and take all bad input out, without reading from the device.

    Gives the finite input, a mask of what was not finite and counts, and the number of all faults.
    """

    def counting(mask: Tensor) -> Tensor:
        return mask if weight is None else mask & (weight != 0)

    counts, classes = [], pred.shape[1]
    zeros = pred.detach() * 0
    if labels is not None:
        rule = (
            f"With {classes} classes, labels run 0 to {classes - 1}, and {classes} or -1 is "
            "background. Check num_classes."
        )
        wrong = counting((labels < -1) | (labels > classes))
        counts.append(alarms.out_of_range(source, wrong, labels, rule))
    if scores is not None:
        scores = scores.to(working_type(pred))
        if labels is not None:  # as in stock code, a background row's score is never looked at
            scores = scores.masked_fill((labels < 0) | (labels >= classes), 0)
        wrong = counting(((scores - 0.5).abs() > 0.5 + _ROUNDING) & scores.isfinite())
        counts.append(alarms.out_of_range(source, wrong, scores, "Scores run from 0 to 1."))
        zeros = zeros + scores.detach() * 0
        scores = scores.nan_to_num(0.0).clamp(0, 1)
    bad = (zeros if weight is None else zeros + weight.detach() * 0).isnan()
    counted = counting(bad)
    counts.append(alarms.nonfinite(source, counted, "values that count"))
    if weight is not None and weight.is_floating_point():
        weight = weight.nan_to_num(0.0, 0.0, 0.0)
    return pred.masked_fill(bad, 0), scores, weight, counted, sum(counts[1:], counts[0])


def _healthy_losses(
    focal: Focal,
    pred: Tensor,
    labels: Tensor | None,
    scores: Tensor | None,
    weight: Tensor | None,
    summed: bool,
) -> Tensor:
    if labels is not None:
        columns = labels.clamp(0, pred.shape[1] - 1)
        positive = (columns == labels).to(working_type(pred))
        labels, scores = columns, positive if scores is None else positive * scores
    assert scores is not None
    if not (scores.requires_grad or (weight is not None and weight.requires_grad)):
        return FocalFunction.apply(pred, labels, scores, weight, focal, summed)

    # No stock head trains its targets or weights, so this way need not be fast.
    target = scores if labels is None else kernel.dense_targets(labels, scores, pred.shape[1])
    target = target.to(working_type(pred))
    losses = FocalFunction.apply(pred, None, target.detach(), None, focal, False)
    *_, miss, entropy = kernel.values(focal, pred.detach().to(target.dtype), target, soft=True)
    share = kernel.balance(focal, target)
    by_target = miss.clamp(min=1e-12).pow(focal.gamma) * entropy * (1 if share is None else share)
    losses = (losses + (by_target - by_target.detach())) * (1 if weight is None else weight)
    return losses.sum() if summed else losses
