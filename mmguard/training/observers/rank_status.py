"""Tell the other ranks what this one is doing, so that a long wait is not taken for a stall."""

from __future__ import annotations

from contextlib import contextmanager
from typing import ContextManager, Iterable, Iterator

from mmguard.findings import Finding, Position
from mmguard.training.context import RunContext
from mmguard.training.observers import Observer
from mmguard.training.result import StepResult


class RankStatus(Observer):
    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._idle_phase = ""
        self._between_steps = run.patches.scope()

    def boundary(self) -> ContextManager[object]:
        return self._run.boundary.essential()

    def before_step(self, position: Position, batch: object) -> None:
        if self._run.coordinator:
            self._between_steps.close()
            self._run.coordinator.enter_step()

    def after_step(self, result: StepResult) -> Iterable[Finding]:
        self.leave_step()
        return ()

    def leave_step(self) -> None:
        coordinator = self._run.coordinator
        if coordinator:
            coordinator.status.in_step = False
            if self._idle_phase:
                self._between_steps.set(coordinator.status, "phase", self._idle_phase)

    def set_phase_between_steps(self, name: str) -> None:
        """For a loop of which the guard sees only the steps: no wait for the rest is a stall."""
        self._idle_phase = name
        self.leave_step()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Enclose work that the other ranks may have to wait long for."""
        coordinator = self._run.coordinator
        if coordinator is None:
            yield
            return
        outer = coordinator.status.phase
        coordinator.say_busy(True)
        with self._run.patches.scope().set(coordinator.status, "phase", name):
            yield
        coordinator.say_busy(bool(outer))
