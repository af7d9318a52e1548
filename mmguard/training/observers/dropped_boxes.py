"""Boxes that are flat or off their image do no harm once they are dropped, however many."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable

from mmguard.findings import Action, Code, Facts, Finding, Location, advise
from mmguard.training.context import RunContext
from mmguard.training.observers import Observer
from mmguard.training.result import StepResult
from mmguard.training.skip_budget import SkipBudget


class DroppedBoxes(Observer):
    """Past a skip limit they earn one warning. They stop a run only if no box was ever left."""

    task = "count the dropped boxes"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._limits = run.options.limits
        self._budget = SkipBudget()
        self._has_kept_a_box = self._has_warned = False

    def after_step(self, result: StepResult) -> Iterable[Finding]:
        self._has_kept_a_box = self._has_kept_a_box or result.has_boxes
        cost = result.cost if result.only_dropped_boxes else 0.0
        if not (cost or self._budget.recent):
            return ()
        self._budget = self._budget.spend(result.position.step, cost)
        exceeded = self._budget.exceeded(*self._limits) if cost else None
        is_fatal = not self._has_kept_a_box and self._budget.in_a_row > self._limits[0]
        if not exceeded or (self._has_warned and not is_fatal):
            return ()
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
        return [finding]
