"""The safe IoU calculator and losses for MMDetection 2.x and 3.x. Importing this registers them.

Each is a subclass of its stock twin: it takes the same arguments, and heads that choose their
targets by ``isinstance`` treat it alike.
"""

from __future__ import annotations

from functools import wraps
from typing import Any, Callable, TypeVar

import mmdet
import torch
from mmdet.models import losses
from torch import Tensor

from mmguard.integrations.mmdet.sampling import sample_as_for
from mmguard.ops import box_formulas
from mmguard.ops.box_losses import box_loss
from mmguard.ops.errors import OptionError
from mmguard.ops.focal_kernel import Focal
from mmguard.ops.focal_losses import focal_loss, quality_focal_loss
from mmguard.ops.geometry import Formula
from mmguard.ops.overlaps import box_overlaps
from mmguard.ops.reduction import REDUCTIONS, Factor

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


def _wrap_constructor(cls: Any) -> None:
    """Turn the stock constructor's asserts into ``GuardError``, and set up the head's sampler."""
    construct = cls.__init__

    @wraps(construct)
    def checked(self: object, *args: object, **kwargs: object) -> None:
        try:
            construct(self, *args, **kwargs)
        except AssertionError as error:
            given = ", ".join([*map(repr, args), *(f"{k}={v!r}" for k, v in kwargs.items())])
            reason = str(error) or "an option has an invalid value"
            raise OptionError(f"{cls.__name__}({given}): {reason}") from error
        if issubclass(cls, _SafeScoreLoss):
            sample_as_for(cls.__name__[len("Safe") :])

    cls.__init__ = checked


def _register(registries: list[Any]) -> Callable[[_Class], _Class]:
    def register(cls: _Class) -> _Class:
        cls.__module__ = "mmguard"  # so that a pickled model does not name this file
        _wrap_constructor(cls)
        for registry in registries:
            registry.register_module(module=cls, force=True)
        return cls

    return register


@_register(_CALCULATORS)
class SafeBboxOverlaps2D(BboxOverlaps2D):
    """``BboxOverlaps2D`` that is faster, needs less memory, and is always in range.

    It computes in float32, so ``scale`` is not needed. ``dtype='fp16'`` halves the result on a GPU.
    """

    dtype = None  # old stock versions have no such option

    def __call__(
        self, bboxes1: Any, bboxes2: Any, mode: str = "iou", is_aligned: bool = False
    ) -> Tensor:
        a, b = getattr(bboxes1, "tensor", bboxes1), getattr(bboxes2, "tensor", bboxes2)
        dtype = torch.float16 if self.dtype == "fp16" and a.is_cuda else None
        return box_overlaps(a, b, mode, is_aligned, type(self).__name__, dtype)


class _SafeLoss(torch.nn.Module):
    reduction: str
    loss_weight: float | Tensor

    def _reduction(self, override: str | None) -> str:
        if override is None:
            return self.reduction
        if override not in REDUCTIONS:
            raise OptionError(
                f"{type(self).__name__}: reduction_override is {override!r}; "
                "expected None, 'none', 'mean' or 'sum'"
            )
        return override

    def _weighted(self, loss: Callable[..., Tensor], *arguments: object) -> Tensor:
        """Return ``loss`` times ``loss_weight``. A kernel applies a number at no cost."""
        name, scale = type(self).__name__, self.loss_weight
        if isinstance(scale, Tensor):
            return loss(*arguments, name) * scale
        return loss(*arguments, name, scale)


class _SafeScoreLoss(_SafeLoss):
    activated = False  # old stock versions have no such option

    def forward(
        self,
        pred: Tensor,
        target: Tensor | tuple[Tensor, Tensor],
        weight: Tensor | None = None,
        avg_factor: Factor = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        reduction, (loss, focal) = self._reduction(reduction_override), self._function()
        return self._weighted(loss, focal, pred, target, weight, reduction, avg_factor)

    def _function(self) -> tuple[Callable[..., Tensor], Focal]:
        raise NotImplementedError


def _repeated(boxes: Tensor, others: Tensor) -> Tensor:
    return boxes.expand(len(others), -1) if len(boxes) == 1 else boxes


class _SafeBoxLoss(_SafeLoss):
    _columns = 4
    _broadcasts = False  # whether the twin takes one box against many

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Factor = None,
        reduction_override: str | None = None,
        **kwargs: object,
    ) -> Tensor:
        reduction, formula = self._reduction(reduction_override), self._formula(kwargs)
        if self._broadcasts and pred.dim() == target.dim() == 2 and pred.shape != target.shape:
            pred, target = _repeated(pred, target), _repeated(target, pred)
        arguments = formula, self._columns, pred, target, weight, reduction, avg_factor
        return self._weighted(box_loss, *arguments)

    def _formula(self, options: dict[str, object]) -> Formula:
        """``options`` are the further keywords of ``forward``."""
        raise NotImplementedError


@_register(_LOSSES)
class SafeFocalLoss(_SafeScoreLoss, losses.FocalLoss):
    """``FocalLoss`` that is finite at saturation, and takes -1 as background on any device."""

    def _function(self) -> tuple[Callable[..., Tensor], Focal]:
        return focal_loss, Focal(self.gamma, self.alpha, self.activated)


@_register(_LOSSES)
class SafeQualityFocalLoss(_SafeScoreLoss, losses.QualityFocalLoss):
    """``QualityFocalLoss`` that is finite at saturation, and refuses targets out of range."""

    def _function(self) -> tuple[Callable[..., Tensor], Focal]:
        return quality_focal_loss, Focal(self.beta, None, self.activated)


@_register(_LOSSES)
class SafeIoULoss(_SafeBoxLoss, losses.IoULoss):
    """``IoULoss`` that is finite for any box, and pulls an inverted one back."""

    def _formula(self, options: dict[str, object]) -> Formula:
        mode = getattr(self, "mode", None)  # early twins have `linear` alone, or neither
        if options.get("linear") or (mode is None and getattr(self, "linear", False)):
            mode = "linear"
        return box_formulas.iou(mode or "log", self.eps)


@_register(_LOSSES)
class SafeGIoULoss(_SafeBoxLoss, losses.GIoULoss):
    """``GIoULoss`` that stays from 0 to 2 for any box, and pulls an inverted one back."""

    def _formula(self, options: dict[str, object]) -> Formula:
        return box_formulas.GIOU


@_register(_LOSSES)
class SafeDIoULoss(_SafeBoxLoss, losses.DIoULoss):
    """``DIoULoss`` that stays from 0 to 2 for any box, and pulls an inverted one back."""

    _broadcasts = True

    def _formula(self, options: dict[str, object]) -> Formula:
        return box_formulas.diou(self.eps)


@_register(_LOSSES)
class SafeCIoULoss(_SafeBoxLoss, losses.CIoULoss):
    """``CIoULoss`` that stays from 0 to 2 for any box, and pulls an inverted one back."""

    _broadcasts = True

    def _formula(self, options: dict[str, object]) -> Formula:
        return box_formulas.ciou(self.eps)


@_register(_LOSSES)
class SafeAxisAlignedIoULoss(_SafeBoxLoss):
    """MMDetection3D's ``AxisAlignedIoULoss``, finite for any box (x1, y1, z1, x2, y2, z2).

    It is no subclass, so that it needs no MMDetection3D.
    """

    _columns = 6

    def __init__(self, reduction: str = "mean", loss_weight: float = 1.0) -> None:
        super().__init__()
        if reduction not in REDUCTIONS:
            raise OptionError(f"reduction is {reduction!r}; expected 'none', 'mean' or 'sum'")
        self.reduction = reduction
        self.loss_weight = loss_weight

    def _formula(self, options: dict[str, object]) -> Formula:
        return box_formulas.iou()
