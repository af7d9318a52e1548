"""The safe IoU calculator and losses for MMDetection 2.x and 3.x. Importing this registers them.

Each is a subclass of its stock twin: it takes the same arguments, and heads that choose their
targets by ``isinstance`` treat it alike.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, TypeVar

import mmdet
import torch
from mmdet.models import losses
from torch import Tensor

from mmguard.ops import geometry
from mmguard.ops.box_losses import box_loss, iou_formula
from mmguard.ops.common import Factor, divisor
from mmguard.ops.focal_kernel import Focal
from mmguard.ops.focal_losses import focal_loss, quality_focal_loss
from mmguard.ops.overlaps import box_overlaps

if mmdet.__version__.startswith("2."):
    from mmdet.core.bbox.iou_calculators import BboxOverlaps2D
    from mmdet.core.bbox.iou_calculators.builder import IOU_CALCULATORS
    from mmdet.models.builder import LOSSES

    _CALCULATORS, _LOSSES = [IOU_CALCULATORS], [LOSSES]
else:
    import mmdet.registry
    import mmengine.registry
    from mmdet.models.task_modules import BboxOverlaps2D

    # In the root, which every project searches, and as ``mmdet.Name``.
    _CALCULATORS = [mmengine.registry.TASK_UTILS, mmdet.registry.TASK_UTILS]
    _LOSSES = [mmengine.registry.MODELS, mmdet.registry.MODELS]

_Class = TypeVar("_Class", bound=type)


def _register(registries: list[Any]) -> Callable[[_Class], _Class]:
    def register(cls: _Class) -> _Class:
        for registry in registries:
            registry.register_module(module=cls, force=True)
        return cls

    return register


@_register(_CALCULATORS)
class SafeBboxOverlaps2D(BboxOverlaps2D):
    """``BboxOverlaps2D`` that is faster, needs less memory, and is always in range.

    It computes in float32, so ``scale`` is not needed. ``dtype='fp16'`` halves the result on a GPU.
    """

    def __call__(
        self, bboxes1: Any, bboxes2: Any, mode: str = "iou", is_aligned: bool = False
    ) -> Tensor:
        a, b = getattr(bboxes1, "tensor", bboxes1), getattr(bboxes2, "tensor", bboxes2)
        dtype = torch.float16 if self.dtype == "fp16" and a.is_cuda else None
        return box_overlaps(a, b, mode, is_aligned, type(self).__name__, dtype)


class _SafeLoss(torch.nn.Module):
    reduction: str
    loss_weight: float
    activated = False  # early twins have no such option

    def forward(
        self,
        pred: Tensor,
        target: Any,
        weight: Tensor | None = None,
        avg_factor: Factor = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        reduction = reduction_override or self.reduction
        loss = self._function()(pred, target, weight, reduction, avg_factor, type(self).__name__)
        return loss if self.loss_weight == 1 else loss * self.loss_weight

    def _function(self) -> Callable[..., Tensor]:
        raise NotImplementedError


@_register(_LOSSES)
class SafeFocalLoss(_SafeLoss, losses.FocalLoss):
    """``FocalLoss`` that is finite at saturation, and takes -1 as background on any device."""

    def _function(self) -> Callable[..., Tensor]:
        return partial(focal_loss, Focal(self.gamma, self.alpha, self.activated))


@_register(_LOSSES)
class SafeQualityFocalLoss(_SafeLoss, losses.QualityFocalLoss):
    """``QualityFocalLoss`` that is finite at saturation, and refuses targets out of range."""

    def _function(self) -> Callable[..., Tensor]:
        return partial(quality_focal_loss, Focal(self.beta, None, self.activated))


@_register(_LOSSES)
class SafeIoULoss(_SafeLoss, losses.IoULoss):
    """``IoULoss`` that is finite for any box, and pulls an inverted one back."""

    def _function(self) -> Callable[..., Tensor]:
        return partial(box_loss, iou_formula(self.mode, self.eps))


@_register(_LOSSES)
class SafeGIoULoss(_SafeLoss, losses.GIoULoss):
    """``GIoULoss`` that stays from 0 to 2 for any box, and pulls an inverted one back."""

    def _function(self) -> Callable[..., Tensor]:
        return partial(box_loss, lambda pred, target: 1 - geometry.giou(pred, target))


@_register(_LOSSES)
class SafeDIoULoss(_SafeLoss, losses.DIoULoss):
    """``DIoULoss`` that stays from 0 to 2 for any box, and pulls an inverted one back."""

    def _function(self) -> Callable[..., Tensor]:
        return partial(box_loss, lambda pred, target: 1 - geometry.diou(pred, target, self.eps))


@_register(_LOSSES)
class SafeCIoULoss(_SafeLoss, losses.CIoULoss):
    """``CIoULoss`` that stays from 0 to 2 for any box, and pulls an inverted one back."""

    def _function(self) -> Callable[..., Tensor]:
        return partial(box_loss, lambda pred, target: 1 - geometry.ciou(pred, target, self.eps))


@_register(_LOSSES)
class SafeAxisAlignedIoULoss(_SafeLoss):
    """MMDetection3D's ``AxisAlignedIoULoss``, finite for any box (x1, y1, z1, x2, y2, z2).

    It is no subclass, so that it needs no MMDetection3D.
    """

    def __init__(self, reduction: str = "mean", loss_weight: float = 1.0) -> None:
        super().__init__()
        divisor(reduction, None, 0)  # refuses an unknown reduction
        self.reduction = reduction
        self.loss_weight = loss_weight

    def _function(self) -> Callable[..., Tensor]:
        return partial(box_loss, iou_formula(), columns=6)
