"""IoU losses for aligned 2D and 3D boxes."""

from __future__ import annotations

import torch
from torch import Tensor

from mmguard.findings import GuardError
from mmguard.ops import alarms, geometry
from mmguard.ops.common import Factor, divisor, within

_LARGEST = torch.finfo(torch.float32).max


def iou_formula(mode: str = "linear", eps: float = 0.0) -> geometry.Formula:
    def formula(pred: Tensor, target: Tensor) -> Tensor:
        iou = geometry.iou(pred, target)
        if mode == "log":
            return -iou.clamp(min=max(eps, 1e-30)).log()
        return 1 - iou.clamp(min=eps) ** (2 if mode == "square" else 1)

    return formula


def box_loss(
    formula: geometry.Formula,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    avg_factor: Factor,
    source: str,
    columns: int = 4,
) -> Tensor:
    """Weigh and reduce ``formula`` over boxes (..., columns), as MMDetection does.

    ``weight`` is for each box or for each coordinate. A row of weight 0 has no effect. Any other
    that is not finite gets no gradient, makes the value NaN, and is reported as from ``source``.
    """
    if not pred.numel() and not target.numel():
        pred, target = pred.reshape(0, columns), target.reshape(0, columns)
    if pred.shape != target.shape or pred.shape[-1] != columns:
        shapes = f"{tuple(pred.shape)} and {tuple(target.shape)}"
        raise GuardError(
            f"{source}: expected two sets of boxes of shape (N, {columns}), got {shapes}"
        )
    if weight is not None and weight.dim() == pred.dim():
        weight = (weight if weight.is_floating_point() else weight.float()).mean(-1)

    count = counted = None
    if not all(within(tensor, -_LARGEST, _LARGEST) for tensor in (pred, target, weight)):
        zeros = (pred.detach() * 0 + target.detach() * 0).sum(-1)
        bad = counted = (zeros if weight is None else zeros + weight.detach() * 0).isnan()
        if weight is not None:
            counted, weight = bad & (weight != 0), weight.masked_fill(bad, 0)
        count = alarms.nonfinite(source, counted, "boxes that count")
        pred, target = (boxes.masked_fill(bad[..., None], 0) for boxes in (pred, target))

    losses = geometry.evaluate(formula, pred, target, pull_back=True)
    if weight is not None:
        losses = losses * weight
    scale = divisor(reduction, avg_factor, losses.numel())
    if reduction != "none":
        return alarms.mark(losses.sum() / scale, count)
    return alarms.mark(losses if counted is None else losses + alarms.nan_where(counted))
