"""Count what the steps have lost. Stop or roll back if that is too much."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import ContextManager, Iterator

from mmguard.diagnosis.diagnoser import Diagnoser
from mmguard.findings import Action, Code, Facts, Finding, Location, advise
from mmguard.training.amp import Scaler
from mmguard.training.context import RunContext
from mmguard.training.observers import Observer
from mmguard.training.observers.skip_causes import explain_limit
from mmguard.training.recovery import Recovery
from mmguard.training.repeats import Repeats
from mmguard.training.result import StepResult
from mmguard.training.skip_budget import WINDOW, SkipBudget


class SkipLimit(Observer):
    def __init__(
        self, run: RunContext, diagnoser: Diagnoser, recovery: Recovery, repeats: Repeats
    ) -> None:
        super().__init__(run)
        self._diagnoser = diagnoser
        self._recovery = recovery
        self._repeats = repeats
        self._costly: deque[StepResult] = deque()  # those that the budget still counts

    def boundary(self) -> ContextManager[object]:
        return self._run.boundary.essential()

    def after_step(self, result: StepResult) -> Iterator[Finding]:
        run = self._run
        exceeded = None if result.rolled_back else self._spend(result)
        if not exceeded:
            return
        how, since = exceeded
        faults = [f for r in self._costly if r.position.step >= since for f in r.costly()]
        told = self._repeats.lasting_cause if result.has_numeric_fault else None
        batches = self._diagnoser.latest_batches()
        limit = explain_limit(
            how,
            faults,
            told,
            run.progress(),
            run.integration.advice,
            lambda: self._recovery.remedy(batches).fix,
        )
        yield self._recovery.try_rollback(limit, batches) if limit.facts.diverged else limit

    def after_rollback(self) -> None:
        self._run.state.budget = SkipBudget()
        self._costly.clear()

    def _spend(self, result: StepResult) -> tuple[str, int] | None:
        """Return how a limit is exceeded and since which step, if this step has done that."""
        state = self._run.state
        cost = 0.0 if result.only_dropped_boxes else result.cost
        if result.skipped:
            cost = 1.0
        if cost or state.budget.recent:
            state.budget = state.budget.spend(result.position.step, cost)
        if not cost:
            return None
        self._costly.append(result)
        while len(self._costly) > len(state.budget.recent):
            self._costly.popleft()
        return state.budget.exceeded(*self._run.options.limits)


class DroppedBoxes(Observer):
    """Boxes that are flat or off their image do no harm once they are dropped, however many.

    Past a skip limit they earn one warning. They stop a run only if no box was ever left.
    """

    task = "count the dropped boxes"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._limits = run.options.limits
        self._budget = SkipBudget()
        self._has_kept_a_box = self._has_warned = False

    def after_step(self, result: StepResult) -> Iterator[Finding]:
        self._has_kept_a_box = self._has_kept_a_box or result.has_boxes
        cost = result.cost if result.only_dropped_boxes else 0.0
        if not (cost or self._budget.recent):
            return
        self._budget = self._budget.spend(result.position.step, cost)
        exceeded = self._budget.exceeded(*self._limits) if cost else None
        is_fatal = not self._has_kept_a_box and self._budget.in_a_row > self._limits[0]
        if not exceeded or (self._has_warned and not is_fatal):
            return
        self._has_warned, latest = True, result.costly()[-1]
        finding = Finding(
            Code.SKIP_LIMIT,
            Action.NONE,
            "many boxes are dropped",
            (f"{exceeded[0]}.", f"The latest, {latest.subject}:", *latest.details),
            advise(latest.advice),
            Location(latest.location.files),
            facts=Facts(diverged=False),
        )
        if latest.code is Code.BOX_CLIPPED:
            fix = "The pipeline leaves few boxes to learn from. Check its crops and shifts."
            finding = finding.with_advice(fix)
        if is_fatal:
            finding = replace(
                finding, action=Action.STOP, subject="a run with no box to learn from"
            )
        yield finding


class FixedScale(Observer):
    """A fixed loss scale never backs off. Losing steps to it is a warning, losing all a stop."""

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
