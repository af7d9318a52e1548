"""Count what the steps have lost. Stop or roll back if that is too much."""

from __future__ import annotations

from collections import deque
from typing import Any, ContextManager, Iterator

from mmguard.diagnosis.diagnoser import Diagnoser
from mmguard.findings import Finding
from mmguard.training.context import RunContext
from mmguard.training.observers import Observer
from mmguard.training.observers.skip_causes import explain_limit
from mmguard.training.recovery import Recovery
from mmguard.training.repeats import Repeats
from mmguard.training.result import StepResult
from mmguard.training.skip_budget import SkipBudget


class SkipLimit(Observer):
    def __init__(
        self, run: RunContext, diagnoser: Diagnoser, recovery: Recovery, repeats: Repeats
    ) -> None:
        super().__init__(run)
        self._diagnoser = diagnoser
        self._recovery = recovery
        self._repeats = repeats
        self._costly: deque[StepResult] = deque()  # those that the budget still counts

    def boundary(self) -> ContextManager[Any]:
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
