"""Keep the latest steps at hand, to diagnose a fault and save its incident."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

from mmguard.diagnosis.diagnoser import Diagnoser
from mmguard.diagnosis.history import HistoryPoint
from mmguard.diagnosis.recorder import IncidentRecorder
from mmguard.findings import Finding, Fix, Position
from mmguard.targets.samples import Sample
from mmguard.training.context import RunContext
from mmguard.training.observers import Observer
from mmguard.training.result import StepResult


class DiagnosisObserver(Observer):
    """``fix_for_weights`` finds out why the weights diverged, with the batches that it is given."""

    task = "diagnose faults"

    def __init__(self, run: RunContext, fix_for_weights: Callable[[Sequence[Any]], Fix]) -> None:
        super().__init__(run)
        adapter, options, log = run.integration, run.options, run.reporter.log
        self.diagnoser = Diagnoser(
            adapter, options, log, run.boundary, self._is_known, fix_for_weights
        )
        self.recorder = IncidentRecorder(
            adapter,
            self.diagnoser,
            options,
            adapter.label_space,
            log,
            run.boundary,
            run.policy.stop_for,
        )

    def before_step(self, position: Position, batch: Any) -> None:
        self.diagnoser.begin_step(batch)

    def before_forward(self, batch: Any, samples: Sequence[Sample]) -> None:
        self.diagnoser.before_forward(batch, samples)

    def after_step(self, result: StepResult) -> Iterable[Finding]:
        numbers = result.numbers
        point = HistoryPoint(result.position.step, numbers.loss, numbers.grad_norm, self._run.lr())
        self.diagnoser.end_step(point, passed=not result.skipped)
        return ()

    def after_rollback(self) -> None:
        self.diagnoser.after_rollback()

    def _is_known(self, finding: Finding) -> bool:
        return self._run.state.faults.knows(finding)
