"""The focal and the quality focal loss: their forms of input, and what is done about bad input."""

from __future__ import annotations

import torch
from torch import Tensor

from mmguard.findings import GuardError
from mmguard.ops import alarms
from mmguard.ops import focal_kernel as kernel
from mmguard.ops.common import finite, within, working_type
from mmguard.ops.errors import ShapeError
from mmguard.ops.focal_kernel import Focal, FocalFunction, Job
from mmguard.ops.reduction import Factor, broadcast_weight, check_reduction, scaling

_ROUNDING = 0.01  # how far a score may be outside [0, 1] from rounding, in bfloat16


def focal_loss(
    focal: Focal,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    avg_factor: Factor,
    source: str,
    loss_weight: float = 1.0,
) -> Tensor:
    """Return the loss of ``pred`` (N, C) against labels (N,), or against targets of its own shape.

    ``weight`` is for each row, or for each element, flat or not.
    """
    check_reduction(reduction, avg_factor, source)
    shape = pred.shape
    if weight is not None and weight.shape != shape:
        if weight.shape[:1] == shape[:1] and weight.numel() == shape[0]:
            weight = weight.reshape(shape[0], *[1] * (len(shape) - 1))
        elif weight.numel() == pred.numel():
            weight = weight.reshape(shape)
        else:
            raise ShapeError(f"{source}: {weight.numel()} weights do not fit {tuple(shape)}")
    labels, scores = (None, target) if target.dim() == len(shape) else (target, None)
    if labels is not None and labels.is_floating_point() and labels.numel():
        raise GuardError(f"{source}: labels are {labels.dtype}; expected whole numbers")
    scale, divisor = scaling(reduction, avg_factor, pred.numel(), loss_weight)
    losses = _losses(focal, pred, labels, scores, weight, scale, reduction != "none", source)
    return losses if divisor is None else losses / divisor


def quality_focal_loss(
    focal: Focal,
    pred: Tensor,
    target: Tensor | tuple[Tensor, Tensor],
    weight: Tensor | None,
    reduction: str,
    avg_factor: Factor,
    source: str,
    loss_weight: float = 1.0,
) -> Tensor:
    """Return the loss of ``pred`` (N, C) against labels and scores, both (N,), or against (N, C).

    The classes are summed first, so ``weight`` and the mean are by row.
    """
    check_reduction(reduction, avg_factor, source)
    if pred.dim() < 2:
        raise ShapeError(f"{source}: expected scores of shape (N, C), got {tuple(pred.shape)}")
    if not isinstance(target, Tensor) and len(target) != 2:
        raise ShapeError(f"{source}: the target has {len(target)} parts; expected (labels, scores)")
    labels, scores = (None, target) if isinstance(target, Tensor) else target
    rows = torch.Size(pred.shape[:1] + pred.shape[2:])
    weight = None if weight is None else broadcast_weight(weight, rows, source).unsqueeze(1)
    scale, divisor = scaling(reduction, avg_factor, rows.numel(), loss_weight)
    losses = _losses(focal, pred, labels, scores, weight, scale, reduction != "none", source)
    if reduction == "none":
        return losses.sum(1)
    return losses if divisor is None else losses / divisor


def _losses(
    focal: Focal,
    pred: Tensor,
    labels: Tensor | None,
    scores: Tensor | None,
    weight: Tensor | None,
    scale: float,
    summed: bool,
    source: str,
) -> Tensor:
    shape = pred.shape
    expected = shape if labels is None else shape[:1] if pred.dim() == 2 else None
    for given in (labels, scores):
        if given is not None and given.shape != expected:
            raise ShapeError(f"{source}: targets {tuple(given.shape)} do not fit {tuple(shape)}")
    if labels is not None:
        labels, scores = labels.long().unsqueeze(1), None if scores is None else scores.unsqueeze(1)
    elif scores is not None and pred.dim() != 2:
        weight = None if weight is None else weight.expand(shape).reshape(-1, 1)
        pred, scores = pred.reshape(-1, 1), scores.reshape(-1, 1)

    count = counted = None
    tame = within(pred, *kernel.tame_range(focal))
    if not (
        within(labels, -1, pred.shape[1])
        and within(scores, 0, 1)
        and finite(None if tame else pred, weight)
    ):
        pred, scores, weight, counted, count = _inspect(pred, labels, scores, weight, source)
        tame = False
    losses = _healthy_losses(Job(focal, scale, summed, tame), pred, labels, scores, weight)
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
        return mask if weight is None else mask.logical_and(weight)

    counts, classes = [], pred.shape[1]
    zeros = pred.detach() * 0  # NaN where any factor is not finite
    if labels is not None:
        rule = (
            f"With {classes} classes, labels run 0 to {classes - 1}, and {classes} or -1 is "
            "background. Check num_classes."
        )
        wrong = counting(labels.clamp(-1, classes) != labels)
        counts.append(alarms.out_of_range(source, wrong, labels, rule))
    if scores is not None:
        scores = scores.to(working_type(pred))
        if labels is not None:  # as in stock code, a background row's score is never looked at
            scores = scores.masked_fill(labels.clamp(0, classes - 1) != labels, 0)
        zeros = zeros * scores.detach()
        scores = scores.nan_to_num(0.0, 0.0, 0.0)
        wrong = counting(scores.detach().clamp(-_ROUNDING, 1 + _ROUNDING) != scores)
        counts.append(alarms.out_of_range(source, wrong, scores, "Scores run from 0 to 1."))
        scores = scores.clamp(0, 1)
    bad = (zeros if weight is None else zeros * weight.detach()).isnan()
    counted = counting(bad)
    counts.append(alarms.nonfinite(source, counted, "values that count"))
    if weight is not None and weight.is_floating_point():
        weight = weight.nan_to_num(0.0, 0.0, 0.0)
    return pred.masked_fill(bad, 0), scores, weight, counted, sum(counts[1:], counts[0])


def _healthy_losses(
    job: Job, pred: Tensor, labels: Tensor | None, scores: Tensor | None, weight: Tensor | None
) -> Tensor:
    learns_scores = scores is not None and scores.requires_grad
    if not (learns_scores or (weight is not None and weight.requires_grad)):
        return FocalFunction.apply(pred, labels, scores, weight, job)

    # No stock head trains its targets or weights, so this way need not be fast.
    target = scores if labels is None else kernel.dense_targets(labels, scores, pred.detach())
    assert target is not None
    target, focal = target.to(working_type(pred)), job.focal
    losses = FocalFunction.apply(pred, None, target.detach(), None, job._replace(summed=False))
    *_, miss, entropy = kernel.values(job, pred.detach().to(target.dtype), target, soft=True)
    share = kernel.balance(focal, target, job.scale)
    by_target = miss.abs().clamp(min=1e-12).pow(focal.gamma) * entropy * share
    losses = (losses + (by_target - by_target.detach())) * (1 if weight is None else weight)
    return losses.sum() if job.summed else losses
