"""A guarded run: it counts the steps, and calls the observers around each."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, ContextManager, Mapping, Sequence

from mmguard.boundary import shielded
from mmguard.distributed.rank_faults import is_broken_link
from mmguard.findings import Action, Code, Finding, Position, quote
from mmguard.report.ending import RunEnding
from mmguard.targets.samples import Sample
from mmguard.training.context import RunContext
from mmguard.training.guarded_model import GuardedModel
from mmguard.training.handler import FindingHandler
from mmguard.training.observers import Observer
from mmguard.training.observers.diagnosis import DiagnosisObserver
from mmguard.training.observers.positives import PositivesWatch
from mmguard.training.observers.rank_status import RankStatus
from mmguard.training.observers.skip_limit import DroppedBoxes, FixedScale, SkipLimit
from mmguard.training.recovery import Recovery
from mmguard.training.repeats import Repeats
from mmguard.training.result import StepResult


@dataclass(eq=False)
class GuardedRun(RunContext):
    """A ``StepTransaction`` calls ``before_step``, ``handler.handle`` and ``after_step``."""

    def __post_init__(self) -> None:
        self.model = GuardedModel(self)
        self.status = RankStatus(self)
        self.recovery = Recovery(self)
        self.diagnosis = DiagnosisObserver(self, self.recovery.remedy)
        repeats = Repeats(self.options.silence)
        observers = (
            self.status,
            self.diagnosis,
            FixedScale(self),
            DroppedBoxes(self),
            SkipLimit(self, self.diagnosis, self.recovery, repeats),
            self.recovery.watch,
            PositivesWatch(self),
        )
        self.handler = FindingHandler(
            self, self.model, self.diagnosis, self.recovery, repeats, observers
        )
        self._before_step = _that_define("before_step", observers)
        self._before_forward = _that_define("before_forward", observers)
        self._after_step = _that_define("after_step", observers)
        self.last_result: StepResult | None = None
        self.step_files: Sequence[str] = ()
        self.has_open_step = False
        self.first_loss: float | None = None
        self._boundary = self.boundary
        self._summarised = self.state.summarised

    def before_step(self, position: Position, batch: Any) -> None:
        self.reporter.position, self.steps_done, self.step_files = position, position.step - 1, ()
        self.reporter.forget_stop()
        for observer, boundary in self._before_step:
            with boundary:
                observer.before_step(position, batch)

    def before_forward(self, batch: Any, samples: Sequence[Sample]) -> None:
        self.step_files = [file for sample in samples for file in sample.files]
        self.has_open_step = True
        for observer, boundary in self._before_forward:
            with boundary:
                observer.before_forward(batch, samples)

    @shielded
    def after_step(self, result: StepResult) -> None:
        """Count the step. This stops or rolls back if an observer finds the run lost."""
        counters = self.state.counters
        self.last_result, self.steps_done = result, result.position.step
        self.has_open_step = False
        self.first_loss = self.first_loss or result.numbers.loss
        counters.iterations += 1
        counters.skipped += result.skipped
        counters.dropped += result.dropped
        counters.replaced += sum(finding.action is Action.REPLACE for finding in result.findings)
        counters.overflows += sum(update.overflowed for update in result.scaled_updates)
        for observer, boundary in self._after_step:
            if self.boundary.is_off:
                return
            with boundary:
                for finding in observer.after_step(result):
                    self.handler.act_on(finding, observer.is_agreed(result))

    def report_error(
        self, error: Exception, unreported: Sequence[Finding], files: tuple[str, ...]
    ) -> None:
        """Add the batch's files to the log, for an error that passes through."""
        self.status.leave_step()
        if self.reporter.last_stop or (self.coordinator and is_broken_link(error)):
            return
        with self.boundary.optional("describe an error", "The error follows.", any_error=True):
            for finding in unreported:
                self.reporter.report(finding)
            subject = f"the training step raised {type(error).__name__}, which cannot be skipped"
            details, recorder = (
                (quote(error), *self.model.memory.hint(error)),
                self.diagnosis.recorder,
            )
            finding = Finding(Code.STEP_ERROR, Action.NONE, subject, details).at(batch=files)
            self.reporter.report(recorder.reserve_error(error, finding))
            recorder.flush()
            self.summarise()

    def require_finite(self, parts: Mapping[str, Any], subject: str, fix: str = "") -> None:
        """Stop if the nested tensors of ``parts``, such as a checkpoint's, are not finite."""
        with self.boundary.optional("check the weights", "Each step is still checked."):
            finding = self.model.check_state(parts, subject, fix)
            if finding:
                self.reporter.stop(finding)

    def summarise(self, ending: RunEnding | None = None) -> None:
        """A guard that is entered for each epoch does so only after those with a fault or error."""
        state = self.state
        state.summarised = state.faults.entries()
        has_changed = state.summarised != self._summarised or bool(ending and ending.error)
        if has_changed and self.reporter.speaks(agreed=self.voters is not None):
            with self.boundary.optional("write the summary", "The findings are in the log."):
                counters = asdict(state.counters)
                self.reporter.log.summarise(counters, state.faults, ending, state.resumed_at)


def _that_define(
    method: str, observers: Sequence[Observer]
) -> list[tuple[Observer, ContextManager[object]]]:
    """Return the observers that have work to do in this method, each with its boundary."""
    idle = getattr(Observer, method)
    return [(one, one.boundary()) for one in observers if getattr(type(one), method) is not idle]
