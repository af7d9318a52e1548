"""The jobs beside the step itself. Each is one class with its own state."""

from __future__ import annotations

from typing import ContextManager, Iterable, Sequence

from mmguard.diagnosis.diagnoser import STILL_GUARDED
from mmguard.findings import Finding, Position
from mmguard.targets.samples import Sample
from mmguard.training.context import RunContext
from mmguard.training.result import StepResult


class Observer:
    """``GuardedRun`` calls these methods around each step, and acts on the findings.

    Attributes:
        task: What is left out if the observer fails. It follows "cannot" in the warning.
    """

    task = ""

    def __init__(self, run: RunContext) -> None:
        self._run = run

    def boundary(self) -> ContextManager[object]:
        """Return what encloses each call. It is asked for before the first step."""
        return self._run.boundary.optional(self.task, STILL_GUARDED)

    def is_agreed(self, result: StepResult) -> bool:
        """Return whether all ranks have this observer's findings."""
        return result.agreed

    def before_step(self, position: Position, batch: object) -> None:
        pass

    def before_forward(self, batch: object, samples: Sequence[Sample]) -> None:
        """The batch has been repaired by now. A step that is skipped at once does not get here."""

    def after_step(self, result: StepResult) -> Iterable[Finding]:
        return ()

    def after_rollback(self) -> None:
        pass
