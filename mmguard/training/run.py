"""What lasts from step to step: the parts of a guarded run, and its bookkeeping."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import asdict
from os.path import exists
from typing import Any, ContextManager, Iterator, Mapping, NoReturn, Sequence

from torch import Tensor

from mmguard.advice import RunProgress
from mmguard.boundary import ErrorBoundary, shielded
from mmguard.diagnosis.checker import OpChecker
from mmguard.diagnosis.diagnoser import STILL_GUARDED, Diagnoser
from mmguard.diagnosis.history import HistoryPoint
from mmguard.diagnosis.recorder import IncidentRecorder
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.distributed.rank_faults import is_broken_link
from mmguard.findings import Action, Code, Finding, Fix, Location, Position, quote
from mmguard.options import Options
from mmguard.patches import Patches
from mmguard.report.ending import RunEnding
from mmguard.rollback.controller import RollbackController
from mmguard.rollback.fixes import Fixes
from mmguard.rollback.watch import CollapseWatch
from mmguard.targets.samples import Sample
from mmguard.targets.suspicions import Experience, Symptom
from mmguard.training.amp import FixedScaleBudget, Scaler
from mmguard.training.buffers import Buffers
from mmguard.training.cleaning import Cleaning
from mmguard.training.handler import FindingHandler
from mmguard.training.integration import Integration
from mmguard.training.memory import MemoryMonitor
from mmguard.training.moving_weights import MovingWeights
from mmguard.training.plain_state import PlainState
from mmguard.training.policy import Policy
from mmguard.training.positives import PositivesWatch, lacks_box_loss
from mmguard.training.reporter import Reporter
from mmguard.training.result import StepResult
from mmguard.training.state import RunState
from mmguard.training.step_checks import StepChecks


class GuardedRun:
    """A ``StepTransaction`` calls ``before_step``, ``handler.handle`` and ``after_step``.

    Attributes:
        coordinator: The other ranks, if there are any and they share a store.
        voters: The same, if they can skip together.
        good_checkpoint: The latest that was written while the run was healthy.
    """

    def __init__(
        self,
        integration: Integration,
        options: Options,
        policy: Policy,
        state: RunState,
        reporter: Reporter,
        boundary: ErrorBoundary,
        patches: Patches,
        coordinator: RankCoordinator | None,
    ) -> None:
        log, space = reporter.log, integration.label_space
        self.integration = integration
        self.options = options
        self.policy = policy
        self.state = state
        self.reporter = reporter
        self.boundary = self._boundary = boundary
        self.patches = patches
        self.coordinator = coordinator
        self.voters = None if policy.cannot_skip else coordinator
        self._watch_model()
        self.diagnoser = Diagnoser(
            integration,
            options,
            log,
            boundary,
            lambda finding: state.faults.knows(finding),
            self._remedy_for_weights,
        )
        self.recorder = IncidentRecorder(
            integration, self.diagnoser, options, space, log, boundary, policy.stop_for
        )
        can_undo, limit = not policy.cannot_skip, options.max_rollbacks
        self.watch = CollapseWatch(
            state.rollback,
            integration,
            options.rollback and can_undo,
            self.voters,
            boundary,
            self._note,
        )
        self.fixes = Fixes(integration, state.rollback, self.progress)
        self.rollback = RollbackController(
            self.watch,
            integration,
            self.fixes,
            limit if options.rollback else None,
            can_undo,
            self.voters,
        )
        self.handler = FindingHandler(self)
        self.good_checkpoint: str | None = None
        self.last_result: StepResult | None = None
        self.step_files: Sequence[str] = ()
        self._fixed_scale = FixedScaleBudget(options.limits, integration.advice)
        self._positives = PositivesWatch(
            integration.annotations, integration.advice, bool(state.rollback.monitor.has_box_loss)
        )
        self._batch_size = 0
        self._steps_done = 0
        self._summarised = state.summarised
        self._idle_phase = ""
        self._between_steps = patches.scope()

    def follow_model(self) -> None:
        """Call this first in a step. The user may have put another model in its place."""
        if self.integration.model is not self._model:
            self._watch_model()

    def before_step(self, position: Position, batch: Any) -> None:
        self.reporter.position, self._steps_done, self.step_files = position, position.step - 1, ()
        self.reporter.forget_stop()
        if self.coordinator:
            self._between_steps.close()
            self.coordinator.enter_step()
        with self.optional("watch for a collapse"):
            self.watch.before_step(position.step, self.integration.changes_objective(position))
        with self.boundary.optional("diagnose faults", STILL_GUARDED):
            self.diagnoser.begin_step(batch)

    def before_forward(
        self, batch: Any, samples: Sequence[Sample], is_suspect: bool
    ) -> OpChecker | None:
        """Return the operation checker, if this step runs under it."""
        self.step_files = [file for sample in samples for file in sample.files]
        self._batch_size = len(samples)
        with self.boundary.optional("watch for a collapse", STILL_GUARDED):
            self.watch.before_forward(batch)
        with self.boundary.optional("diagnose faults", STILL_GUARDED):
            self.diagnoser.before_forward(batch, samples)
            return self.diagnoser.new_checker(is_suspect)
        return None

    @shielded
    def after_step(self, result: StepResult) -> None:
        """Count the step. Stop or roll back if too much has been lost, or the loss collapsed."""
        step, numbers, counters = result.position.step, result.numbers, self.state.counters
        self.last_result, self._steps_done = result, step
        self.leave_step()
        counters.iterations += 1
        counters.skipped += result.skipped
        counters.dropped += result.dropped
        counters.replaced += sum(finding.action is Action.REPLACE for finding in result.findings)
        with self.boundary.optional("diagnose faults", STILL_GUARDED):
            point = HistoryPoint(step, numbers.loss, numbers.grad_norm, self.watch.lr())
            self.diagnoser.end_step(point, passed=not result.skipped)
        if not result.rolled_back:
            self.handler.spend(result)
        with self.optional("watch for a collapse"):
            self._watch_losses(result)

    def leave_step(self) -> None:
        if self.coordinator:
            self.coordinator.status.in_step = False
            if self._idle_phase:
                self._between_steps.set(self.coordinator.status, "phase", self._idle_phase)

    def set_phase_between_steps(self, name: str) -> None:
        """For a loop of which the guard sees only the steps: no wait for the rest is a stall."""
        self._idle_phase = name
        self.leave_step()

    def capping_lr(self) -> Patches:
        """Return a scope in which the optimizers step at the lr that a rollback has left."""
        patches = self.patches.scope()
        with self.boundary.optional("lower the learning rate", "It stays as scheduled."):
            self.rollback.cap_lr(patches, self._steps_done + 1)
        return patches

    def check_memory(self) -> None:
        warning = self.memory.check_peak()
        if warning:
            self.reporter.report(warning)

    def count_scaled_step(self, scaler: Scaler, overflowed: bool) -> None:
        self.state.counters.overflows += overflowed
        finding = self._fixed_scale.count(scaler, overflowed) if scaler.fixed else None
        if finding:
            self.handler.act_on(finding, agreed=self.voters is not None)

    def stop_all(self, finding: Finding) -> NoReturn:
        """Stop with a finding that every rank which votes has."""
        self.reporter.stop(finding, agreed=self.voters is not None)

    def report_error(
        self, error: Exception, unreported: Sequence[Finding], files: tuple[str, ...]
    ) -> None:
        """Add the batch's files to the log, for an error that passes through."""
        self.leave_step()
        if self.reporter.last_stop or (self.coordinator and is_broken_link(error)):
            return
        with self.boundary.optional("describe an error", "It follows.", any_error=True):
            for finding in unreported:
                self.reporter.report(finding)
            subject = f"the training step raised {type(error).__name__}, which cannot be skipped"
            hint, position = self.memory.hint(error), self.reporter.position
            details = (quote(error), *hint)
            finding = Finding(
                Code.STEP_ERROR, Action.NONE, subject, details, location=Location(batch=files)
            )
            assert position is not None
            self.reporter.report(
                self.recorder.reserve_error(error, finding, position, self.progress())
            )
            self.recorder.flush()
            self.summarise()

    def require_finite(self, parts: Mapping[str, Any], subject: str, fix: str = "") -> None:
        """Stop if the nested tensors of ``parts``, such as a checkpoint's, are not finite."""
        with self.boundary.optional("check the weights", "Each step is still checked."):
            finding = self.handler.check_state(parts, subject, fix)
            if finding:
                self.reporter.stop(finding)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Enclose work that the other ranks may have to wait long for."""
        coordinator = self.coordinator
        if coordinator is None:
            yield
            return
        outer = coordinator.status.phase
        coordinator.say_busy(True)
        with self.patches.scope().set(coordinator.status, "phase", name):
            yield
        coordinator.say_busy(bool(outer))

    def progress(self) -> RunProgress:
        path = self.good_checkpoint
        kept = path if path and ("://" in path or exists(path)) else None
        return RunProgress(self._steps_done > self.state.counters.skipped, self.watch.lr(), kept)

    def summarise(self, ending: RunEnding | None = None) -> None:
        """A guard that is entered for each epoch does so only after those with a fault or error."""
        state = self.state
        state.summarised = state.faults.entries()
        is_news = state.summarised != self._summarised or bool(ending and ending.error)
        if is_news and self.reporter.speaks(agreed=self.voters is not None):
            with self.boundary.optional("write the summary", "The findings are in the log."):
                counters = asdict(state.counters)
                self.reporter.log.summarise(counters, state.faults, ending, state.resumed_at)

    def _watch_model(self) -> None:
        model = self._model = self.integration.model
        self.buffers = Buffers(model, self.integration.excluded_buffers)
        self.plain_state = PlainState(model)
        checked = self.options.checked_iterations
        first_steps = 3 if isinstance(checked, str) else min(max(checked, 1), 3)
        self.moving_weights = MovingWeights(self._all_weights, first_steps)
        self.cleaning = Cleaning()
        self.checks = StepChecks(model, self.buffers, self.boundary, self._has_bfloat16)
        self.memory = MemoryMonitor(model)
        self.experience = Experience(self._is_declared_fault)
        self.tried_repairs: set[Symptom] = set()

    def _all_weights(self) -> Iterator[Tensor]:
        yield from self._model.parameters()
        for module in self.plain_state.hidden_modules:
            yield from (*module.parameters(), *module.buffers())

    def _is_declared_fault(self, symptom: Symptom) -> bool:
        is_given = symptom.code is Code.LABEL_RANGE and self.options.num_classes is not None
        return is_given or self.integration.is_declared_fault(symptom)

    def _has_bfloat16(self) -> bool:
        return self.integration.precision != "bfloat16" and self.integration.may_use_bfloat16()

    def _watch_losses(self, result: StepResult) -> None:
        terms = {} if result.skipped else result.numbers.terms
        # A batch without boxes rightly has no box loss, and says nothing of the usual level.
        if terms and (result.has_boxes or not lacks_box_loss(terms)):
            self.watch.add(terms, result.numbers.grad_norm)
        alarm = self.watch.judge(result.position.step, result.skipped)
        if alarm:
            self.handler.answer_collapse(alarm, agreed=self.voters is not None)
        if self.reporter.log.rank == 0:
            no_positives = self._positives.add(terms, result.has_boxes, self._batch_size)
            if no_positives:
                self.handler.act_on(no_positives, agreed=False)

    def _remedy_for_weights(self, batches: Sequence[Any]) -> Fix:
        return self.fixes.remedy(self.watch.find_cause(batches))

    def _note(self, *lines: str) -> None:
        is_wanted = Code.COLLAPSE.value not in self.options.silence
        if is_wanted and self.reporter.speaks(agreed=self.voters is not None):
            self.reporter.log.note(*lines)

    def optional(self, task: str) -> ContextManager[Any]:
        """For a part in which the ranks vote: one that left it out would fall out of step."""
        if self.voters:
            return self.boundary.essential()
        return self.boundary.optional(task, STILL_GUARDED)
