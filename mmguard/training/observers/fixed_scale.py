"""A fixed loss scale never backs off. Losing steps to it earns a warning, and losing all a stop."""

from __future__ import annotations

from typing import Iterator

from mmguard.findings import Action, Code, Facts, Finding, advise
from mmguard.training.amp import Scaler
from mmguard.training.context import RunContext
from mmguard.training.observers import Observer
from mmguard.training.result import StepResult
from mmguard.training.skip_budget import WINDOW, SkipBudget


class FixedScale(Observer):
    task = "watch the loss scale"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._budget = SkipBudget()
        self._updates = 0
        self._has_warned = False

    def after_step(self, result: StepResult) -> Iterator[Finding]:
        for scaler, overflowed in result.scaled_updates:
            if scaler.fixed:
                yield from self._count(scaler, overflowed)

    def _count(self, scaler: Scaler, overflowed: bool) -> Iterator[Finding]:
        limits = self._run.options.limits
        self._updates += 1
        self._budget = self._budget.spend(self._updates, float(overflowed))
        exceeded = self._budget.exceeded(*limits) if overflowed else None
        in_a_row = self._budget.in_a_row
        is_stuck = in_a_row > limits[0] and in_a_row >= min(self._updates, WINDOW)
        if not exceeded or (self._has_warned and not is_stuck):
            return
        self._has_warned, scale = True, scaler.scale()
        yield Finding(
            Code.LOSS_SCALE,
            Action.STOP if is_stuck else Action.NONE,
            f"a fixed loss scale of {scale:g}, at which the gradients keep overflowing",
            (f"The scaler leaves out each such step: {exceeded[0]}.",),
            advise(self._run.integration.advice.dynamic_scale),
            facts=Facts(scale=scale),
        )
