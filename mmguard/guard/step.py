"""The checks inside one training step, and its undoing."""

from __future__ import annotations

import math
from typing import Any, Collection, Mapping, Sequence

import torch

from mmguard.checks import numbers
from mmguard.diagnose.checker import OpChecker
from mmguard.findings import Finding
from mmguard.guard.attributes import Attributes
from mmguard.guard.bce import BceFence
from mmguard.guard.buffers import Buffers
from mmguard.guard.scaling import Scaler
from mmguard.guard.screen import FEW_VALUES, read_losses, sound_norm
from mmguard.ops.alarms import Listener, nan_where


class Veto(BaseException):
    """Leaves the host's training step, past any ``except Exception`` of the model's.

    It has no finding if the fault is another rank's.
    """

    def __init__(self, finding: Finding | None) -> None:
        super().__init__(finding and finding.code.value)
        self.finding = finding


class StepChecks:
    """Checks for the host to call at the right moments. Each reads from the device once.

    Attributes:
        checker: The operation checker, in an iteration that runs under it.
        terms: The loss terms of the latest check, as numbers.
        gradient_norm: That of the latest check, if its screen passed.
    """

    def __init__(self, model: torch.nn.Module, spared: Collection[str] = ()) -> None:
        self._model = model
        self._listener = Listener()
        self.fence = BceFence()
        self._needs_fence = any(parameter.is_cuda for parameter in model.parameters())
        self._small = sum(parameter.numel() for parameter in model.parameters()) < FEW_VALUES
        self.buffers = Buffers(model, spared)
        self.attributes = Attributes(model)
        self.checker: OpChecker | None = None
        self.terms: dict[str, float] = {}
        self.gradient_norm: float | None = None
        self._watch: Any = None

    def __enter__(self) -> None:
        """Enclose the forward pass and the check of its loss."""
        self._listener.__enter__()
        # The checker does the fence's job too, and would not see past it.
        self._watch = self.checker or (self.fence if self._needs_fence else None)
        if self._watch:
            self._watch.__enter__()

    def __exit__(self, *error: object) -> None:
        self._listener.__exit__()
        if self._watch:
            self._watch.__exit__(*error)

    def before_backward(self, loss: torch.Tensor, terms: Mapping[str, Any]) -> float:
        """Give a finite loss, or veto it. It is the sum of ``terms``, so it speaks for each."""
        alarms, breach = self._listener.alarms, self.fence.breach()
        total = loss if breach is None else loss.detach() + 0 * breach
        if alarms:
            total = total.detach() + nan_where(torch.stack([a.values[0] for a in alarms]).any())
        value, self.terms = read_losses(total, terms)
        if math.isfinite(value):
            return value
        if heard := [message for alarm in alarms if (message := alarm.read())]:
            raise Veto(numbers.op_fault(heard))
        if breach is not None and breach.isnan():
            raise Veto(numbers.forward_fault(numbers.BCE_RANGE))
        _veto(numbers.check_loss(loss, terms))
        return value

    def after_backward(self, parameters: Sequence[torch.Tensor]) -> None:
        """Veto bad buffers, and bad gradients of ``parameters``."""
        if not self._look_sound(parameters):
            _veto(numbers.check_gradients(self._gradients(parameters)))

    def after_scaled_backward(self, parameters: Sequence[torch.Tensor], scaler: Scaler) -> bool:
        """Do the same under a GradScaler, and say whether the gradients overflowed.

        An overflow is no fault: the scaler must see it, to leave out the step and lower its scale.
        That ends when the scale has collapsed.
        """
        if self._look_sound(parameters, scaler):
            return False
        gradients = self._gradients(parameters)
        if overflowed := numbers.nonfinite_names(gradients):
            _veto(scaler.check_collapse(overflowed))
            return True
        _veto(numbers.check_gradients(gradients, scaler.scale()))
        return False

    def _look_sound(self, parameters: Sequence[torch.Tensor], scaler: Scaler | None = None) -> bool:
        """Screen gradients and buffers together. If that fails, veto the buffers or clear them."""
        gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
        scale = scaler.stock.scale if scaler else None
        self.gradient_norm = sound_norm(gradients, self.buffers.values(), self._small, scale)
        if self.gradient_norm is not None:
            return True
        self.buffers.excuse_new_masks()
        _veto(numbers.check_buffers(self.buffers.named()))
        return False

    def _gradients(self, parameters: Sequence[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        return [
            (names.get(id(parameter), f"parameter {place}"), parameter.grad)
            for place, parameter in enumerate(parameters)
            if parameter.grad is not None
        ]


def _veto(finding: Finding | None) -> None:
    if finding is not None:
        raise Veto(finding)
