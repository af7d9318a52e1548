"""Read a step's loss and gradients, each with one wait for the device, and name what is wrong."""

from __future__ import annotations

import math
from operator import attrgetter
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch

from mmguard.boundary import ErrorBoundary
from mmguard.diagnosis import nonfinite
from mmguard.diagnosis.checker import OpChecker
from mmguard.findings import Finding
from mmguard.ops.alarms import AlarmListener, nan_where, read_alarms
from mmguard.patches import Patches
from mmguard.training.amp import Scaler
from mmguard.training.bce import BceFence
from mmguard.training.buffers import Buffers
from mmguard.training.screen import FEW_VALUES, Screened, read_losses, screen

_gradient = attrgetter("grad")


class LossReading(NamedTuple):
    """``may_be_harmless``: it is NaN in a way that need not reach a gradient, as 0 / 0 may not."""

    value: float
    terms: dict[str, float]
    fault: Finding | None = None
    may_be_harmless: bool = False


class GradientReading(NamedTuple):
    """An overflow under a GradScaler is no fault: the scaler must see it, to lower its scale.

    ``spoiled_buffers`` is about buffers of the user's own, which may only serve a log.
    """

    norm: float | None = None
    overflowed: bool = False
    fault: Finding | None = None
    spoiled_buffers: Finding | None = None


class StepChecks:
    """``has_bfloat16`` says whether the run could change to that type."""

    def __init__(
        self,
        model: torch.nn.Module,
        buffers: Buffers,
        boundary: ErrorBoundary,
        has_bfloat16: Callable[[], bool] = lambda: False,
    ) -> None:
        self._has_bfloat16 = has_bfloat16
        self.needs_fence = any(parameter.is_cuda for parameter in model.parameters())
        self._model = model
        self._buffers = buffers
        self._latest_loss = 0.0  # that was finite
        self._listener = AlarmListener()
        self._fence = BceFence(boundary)
        self._is_small = sum(map(_size, model.parameters())) < FEW_VALUES

    def watch(self, patches: Patches, checker: OpChecker | None) -> AlarmListener:
        """Fence the model's operations until ``patches`` closes. Return what to enter meanwhile."""
        if self.needs_fence:
            self._fence.watch(patches, checker)
        return self._listener

    def read_loss(self, loss: torch.Tensor, terms: Mapping[str, Any]) -> LossReading:
        """``loss`` is the sum of ``terms``, so it speaks for each."""
        alarms, breach = self._listener.alarms, self._fence.breach()
        total = loss if breach is None else loss.detach() + 0 * breach
        if alarms:
            total = total.detach() + nan_where(torch.stack([a.values[0] for a in alarms]).any())
        value, numbers = read_losses(total, terms)
        if math.isfinite(value):
            self._latest_loss = value
            return LossReading(value, numbers)
        heard = read_alarms(alarms)
        if heard:
            return LossReading(value, numbers, nonfinite.op_fault(heard))
        if breach is not None and breach.isnan():
            return LossReading(value, numbers, nonfinite.forward_fault(nonfinite.BCE_RANGE))
        values = [*numbers.values()]
        is_ruined = any(map(math.isinf, values)) or (
            len(values) > 1 and all(map(math.isnan, values))
        )
        may_be_harmless = math.isnan(value) and not is_ruined
        return LossReading(value, numbers, nonfinite.check_loss(loss, terms), may_be_harmless)

    def read_gradients(
        self, parameters: Sequence[torch.Tensor], scaler: Scaler | None, is_first: bool = False
    ) -> GradientReading:
        """Read the model's buffers with them. ``is_first`` is for a run's first finite loss."""
        gradients = [grad for grad in map(_gradient, parameters) if grad is not None]
        scale = scaler.stock.scale if scaler else None
        seen = screen(gradients, self._buffers.values(), self._is_small, scale)
        if seen and seen.others_are_finite:
            return self._judge_gradients(seen, parameters, scaler)
        self._buffers.exempt_new_placeholders(is_first)
        fault = nonfinite.check_buffers(self._buffers.named())
        if fault and any(map(nonfinite.is_norm_statistic, self._buffers.nonfinite())):
            return GradientReading(fault=fault)
        return self._judge_gradients(seen, parameters, scaler)._replace(spoiled_buffers=fault)

    def _judge_gradients(
        self, seen: Screened | None, parameters: Sequence[torch.Tensor], scaler: Scaler | None
    ) -> GradientReading:
        if seen and math.isfinite(seen.norm):
            return GradientReading(seen.norm)
        value = 1.0 if scaler is None else seen.scale if seen else scaler.scale()
        has_collapsed = scaler is not None and scaler.has_collapsed(value, self._latest_loss)
        if scaler and seen and math.isnan(seen.norm) and not has_collapsed:
            return GradientReading(overflowed=True)
        named = [(name, p.grad) for name, p in self._named(parameters) if p.grad is not None]
        overflowed = nonfinite.nonfinite_names(named) if scaler else ()
        if scaler is None or not overflowed:
            return GradientReading(fault=nonfinite.check_gradients(named, value))
        if not has_collapsed:
            return GradientReading(overflowed=True)
        fault = scaler.collapse(value, overflowed, self._has_bfloat16())
        return GradientReading(overflowed=True, fault=fault)

    def check_moved_weights(self, parameters: Sequence[torch.Tensor]) -> Finding | None:
        """For a step that changes the weights before its update."""
        seen = screen([p.detach() for p in parameters], [], self._is_small)
        if seen and math.isfinite(seen.norm):
            return None
        return nonfinite.check_moved_weights(self._named(parameters))

    def _named(self, parameters: Sequence[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        return [(names.get(id(p), f"parameter {index}"), p) for index, p in enumerate(parameters)]


def _size(parameter: torch.Tensor) -> int:
    return 0 if nonfinite.is_lazy(parameter) else parameter.numel()
