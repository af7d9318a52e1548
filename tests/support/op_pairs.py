"""Each safe op beside MMDetection's formula for it, written in plain torch, and inputs for both."""

from typing import Callable, NamedTuple

import torch
import torch.nn.functional as F

from mmguard.ops.box_formulas import GIOU
from mmguard.ops.box_losses import box_loss
from mmguard.ops.focal_kernel import Focal
from mmguard.ops.focal_losses import focal_loss, quality_focal_loss
from mmguard.ops.overlaps import box_overlaps

GAMMA, ALPHA = 2.0, 0.25


class Pair(NamedTuple):
    """Both take ``inputs``. The first of those has a gradient if the op is a loss."""

    stock: Callable
    safe: Callable
    inputs: tuple

    def run(self, op):
        """Return the value, and for a loss the gradient too."""
        value, first = op(*self.inputs), self.inputs[0]
        return (value, *torch.autograd.grad(value, first)) if first.requires_grad else (value,)


def boxes(count, device):
    corner = torch.rand(count, 2, device=device) * 800
    return torch.cat([corner, corner + 8 + torch.rand(count, 2, device=device) * 300], 1)


def pairwise_iou(rows, columns, device):
    def stock(a, b):
        overlap, union = _overlap_and_union(a[:, None], b[None])
        return overlap / union

    return Pair(stock, box_overlaps, (boxes(rows, device), boxes(columns, device)))


def focal(rows, classes, device):
    def stock(logits, labels):
        target, scores = F.one_hot(labels, classes + 1)[:, :classes].float(), logits.sigmoid()
        miss = (1 - scores) * target + scores * (1 - target)
        weight = (ALPHA * target + (1 - ALPHA) * (1 - target)) * miss.pow(GAMMA)
        return (_entropy(logits, target) * weight).sum()

    def safe(logits, labels):
        return focal_loss(Focal(GAMMA, ALPHA, False), logits, labels, None, "sum", None, "SafeLoss")

    return Pair(stock, safe, _logits_and_labels(rows, classes, device))


def quality_focal(rows, classes, device):
    def stock(logits, labels, quality):
        scores = logits.sigmoid()
        losses = _entropy(logits, torch.zeros_like(logits)) * scores.pow(GAMMA)
        row = ((labels >= 0) & (labels < classes)).nonzero().squeeze(1)
        at = row, labels[row]
        losses[at] = _entropy(logits[at], quality[row]) * (quality[row] - scores[at]).abs() ** GAMMA
        return losses.sum(1).sum()

    def safe(logits, *target):
        kind = Focal(GAMMA, None, False)
        return quality_focal_loss(kind, logits, target, None, "sum", None, "SafeLoss")

    quality = torch.rand(rows, device=device)
    return Pair(stock, safe, (*_logits_and_labels(rows, classes, device), quality))


def giou(rows, _, device):
    def stock(pred, target):
        overlap, union = _overlap_and_union(pred, target)
        sides = torch.max(pred[:, 2:], target[:, 2:]) - torch.min(pred[:, :2], target[:, :2])
        sides = sides.clamp(min=0)
        hull = (sides[:, 0] * sides[:, 1]).clamp(min=1e-6)
        return (1 - (overlap / union - (hull - union) / hull)).sum()

    def safe(pred, target):
        return box_loss(GIOU, 4, pred, target, None, "sum", None, "SafeLoss")

    return Pair(stock, safe, (boxes(rows, device).requires_grad_(), boxes(rows, device)))


def _logits_and_labels(rows, classes, device):
    labels = torch.full((rows,), classes, dtype=torch.long, device=device)
    labels[::100] = 1
    return (torch.randn(rows, classes, device=device) - 4).requires_grad_(), labels


def _entropy(logits, target):
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def _overlap_and_union(a, b):
    sides = (torch.min(a[..., 2:], b[..., 2:]) - torch.max(a[..., :2], b[..., :2])).clamp(min=0)
    overlap = sides[..., 0] * sides[..., 1]
    area_a, area_b = ((box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1]) for box in (a, b))
    return overlap, (area_a + area_b - overlap).clamp(min=1e-6)
