"""What lasts from step to step: the counters, the limits, and the decisions between two steps."""

from __future__ import annotations

from collections import deque
from dataclasses import asdict, replace
from os.path import exists
from typing import Any, ContextManager, Mapping, NoReturn, Sequence

from mmguard.advice import RunProgress
from mmguard.boundary import ErrorBoundary, shielded
from mmguard.diagnosis.attributes import Attributes
from mmguard.diagnosis.checker import OpChecker
from mmguard.diagnosis.diagnoser import STILL_GUARDED, Diagnoser
from mmguard.diagnosis.distributed_diagnosis import FaultContext, diagnose_fault
from mmguard.diagnosis.history import HistoryPoint
from mmguard.diagnosis.nonfinite import check_state
from mmguard.diagnosis.recorder import IncidentRecorder
from mmguard.distributed.ballots import Ballot
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.distributed.rank_faults import is_broken_link
from mmguard.distributed.step_votes import StepFindings
from mmguard.findings import BATCH_CODES, NUMERIC_CODES, Action, Code, Finding, Position
from mmguard.options import Options
from mmguard.patches import Patches
from mmguard.rollback.controller import RollbackController
from mmguard.targets.samples import Sample
from mmguard.training.amp import FixedScaleBudget, Scaler
from mmguard.training.buffers import Buffers
from mmguard.training.integration import Integration
from mmguard.training.memory import MemoryMonitor
from mmguard.training.policy import Policy
from mmguard.training.reporter import Reporter
from mmguard.training.result import StepResult
from mmguard.training.skip_budget import SkipBudget
from mmguard.training.skip_limit import explain_limit
from mmguard.training.state import RunState
from mmguard.training.step_checks import StepChecks

_TRACEABLE = NUMERIC_CODES | {Code.INDEX_RANGE, Code.TARGET_RANGE}


class GuardedRun:
    """A ``StepTransaction`` calls ``before_step``, ``handle_findings`` and ``after_step``.

    On several ranks each acts on the findings of all, so their counters and budgets stay alike and
    they stop together.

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
            integration, options, log, boundary, lambda finding: state.faults.knows(finding)
        )
        self.recorder = IncidentRecorder(
            integration, self.diagnoser, options, space, log, boundary, policy.stop_for
        )
        self.rollback = RollbackController(
            state.rollback,
            integration.train_state,
            integration.optimizers,
            options.max_rollbacks if options.rollback else None,
            not policy.cannot_skip,
            self.voters,
            boundary,
        )
        self.good_checkpoint: str | None = None
        self.last_result: StepResult | None = None
        self.step_files: Sequence[str] = ()
        self._fixed_scale = FixedScaleBudget(options.limits, integration.advice)
        self._costly: deque[StepResult] = deque()  # those that the budget still counts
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
        with self._optional("watch for a collapse"):
            self.rollback.before_step(position.step, self.integration.changes_objective(position))
        with self.boundary.optional("diagnose faults", STILL_GUARDED):
            self.diagnoser.begin_step(batch)

    def before_forward(self, batch: Any, samples: Sequence[Sample]) -> OpChecker | None:
        """Return the operation checker, if this step runs under it."""
        self.step_files = [file for sample in samples for file in sample.files]
        with self.boundary.optional("diagnose faults", STILL_GUARDED):
            self.diagnoser.before_forward(batch, samples)
            return self.diagnoser.new_checker()
        return None

    def handle_findings(
        self, found: StepFindings, own_fault: Finding | None = None
    ) -> list[Finding]:
        """Diagnose and report them, and return them as they were told. The step must be undone."""
        if not found.findings:
            return []
        try:
            return self._handle(list(found.findings), found.agreed, own_fault)
        finally:
            self.recorder.flush()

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
            point = HistoryPoint(step, numbers.loss, numbers.grad_norm, self.rollback.lr())
            self.diagnoser.end_step(point, passed=not result.skipped)
        if not result.rolled_back:
            self._spend(result)
        with self._optional("watch for a collapse"):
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
            self.rollback.cap_lr(patches)
        return patches

    def check_memory(self) -> None:
        warning = self.memory.check_peak()
        if warning:
            self.reporter.report(warning)

    def count_scaled_step(self, scaler: Scaler, overflowed: bool) -> None:
        self.state.counters.overflows += overflowed
        stop = self._fixed_scale.count(scaler, overflowed) if scaler.fixed else None
        if stop:
            self.stop_all(stop)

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
            finding = Finding(Code.STEP_ERROR, Action.NONE, subject, hint, batch=files)
            assert position is not None
            self.reporter.report(
                self.recorder.reserve_error(error, finding, position, self.progress())
            )
            self.recorder.flush()
            self.summarise()

    def require_finite(self, parts: Mapping[str, Any], subject: str, fix: str = "") -> None:
        """Stop if the nested tensors of ``parts``, such as a checkpoint's, are not finite."""
        with self.boundary.optional("check the weights", "Each step is still checked."):
            self.buffers.exempt_masks()
            finding = self._check_state(parts, subject, fix)
            if finding:
                self.reporter.stop(finding)

    def phase(self, name: str) -> ContextManager[Any]:
        """Enclose work that the other ranks may have to wait long for."""
        patches = self.patches.scope()
        return patches.set(self.coordinator.status, "phase", name) if self.coordinator else patches

    def progress(self) -> RunProgress:
        path = self.good_checkpoint
        kept = path if path and ("://" in path or exists(path)) else None
        return RunProgress(self._steps_done > self.state.counters.skipped, self.rollback.lr(), kept)

    def summarise(self) -> None:
        """A guard that is entered for each epoch does so only after those with a fault."""
        self.state.summarised = self.state.faults.entries()
        if self.state.summarised != self._summarised and self.reporter.speaks(
            agreed=self.voters is not None
        ):
            with self.boundary.optional("write the summary", "The findings are in the log."):
                self.reporter.log.summarise(asdict(self.state.counters), self.state.faults)

    def _watch_model(self) -> None:
        model = self._model = self.integration.model
        self.buffers = Buffers(model, self.integration.excluded_buffers)
        self.attributes = Attributes(model)
        self.checks = StepChecks(model, self.buffers, self.boundary)
        self.memory = MemoryMonitor(model)

    def _handle(
        self, findings: list[Finding], agreed: bool, own_fault: Finding | None
    ) -> list[Finding]:
        handled = []
        if any(finding.code in NUMERIC_CODES for finding in findings):
            ruin = self._check_weights(agreed)
            if ruin:
                handled.append(self._roll_back(ruin, agreed and self.options.rollback))
                findings = [finding for finding in findings if finding.code not in NUMERIC_CODES]
        for finding in findings:
            if finding.code in _TRACEABLE:
                with self._optional("diagnose faults"):
                    finding = self._diagnose(finding, own_fault)
            self._act_on(finding, agreed, only_if_new=True)
            handled.append(finding)
        return handled

    def _check_weights(self, agreed: bool) -> Finding | None:
        """Weights may have gone bad on one rank alone, and all ranks must then act alike."""
        weights = {"weights": dict(self.integration.model.named_parameters())}
        ruin = None
        with self.boundary.optional("check the weights", "Each step is still checked."):
            ruin = self._check_state(weights, "weights that are not finite")
        if not (agreed and self.voters):
            return ruin
        assert self.reporter.position is not None
        ballots = self.voters.vote(Ballot(self.reporter.position.step, "the weights", fault=ruin))
        return next((ballot.fault for ballot in ballots if ballot.fault), None)

    def _diagnose(self, finding: Finding, own_fault: Finding | None) -> Finding:
        position = self.reporter.position
        assert position is not None
        over_limit = self.state.budget.spend(position.step, 1.0).exceeded(*self.options.limits)
        ends_run = bool(self.policy.stop_for(finding) or over_limit)
        context = FaultContext(position, self.progress(), own_fault, ends_run)
        return diagnose_fault(finding, context, self.diagnoser, self.recorder, self.voters)

    def _act_on(self, finding: Finding, agreed: bool, only_if_new: bool = False) -> None:
        stop = self.policy.stop_for(finding)
        if stop:
            self.reporter.stop(stop, agreed)
        with self.boundary.optional("report a fault", "It has been acted on."):
            if self.state.faults.add(finding) or not only_if_new:
                self.reporter.report(finding, agreed)
            elif finding.code in BATCH_CODES:
                # Its batch shares a file with an earlier fault's, which may be chance.
                self.reporter.record(finding, agreed)

    def _spend(self, result: StepResult) -> None:
        state, cost = self.state, 1.0 if result.skipped else result.cost
        if cost or state.budget.recent:
            state.budget = state.budget.spend(result.position.step, cost)
        if not cost:
            return
        self._costly.append(result)
        while len(self._costly) > len(state.budget.recent):
            self._costly.popleft()
        exceeded = state.budget.exceeded(*self.options.limits)
        if exceeded:
            how, since = exceeded
            faults = [f for r in self._costly if r.position.step >= since for f in r.costly()]
            limit = explain_limit(how, faults, self.progress(), self.integration.advice)
            if not limit.facts.diverged:
                self.reporter.stop(limit, result.agreed)
            self._roll_back(limit, result.agreed)

    def _watch_losses(self, result: StepResult) -> None:
        numbers, agreed = result.numbers, self.voters is not None
        terms = {} if result.skipped else numbers.terms
        self.rollback.add(terms, numbers.grad_norm, result.has_boxes)
        advice = self.integration.advice
        alarm = self.rollback.judge(result.position.step, result.skipped, self.progress, advice)
        if alarm and alarm.code is Code.COLLAPSE:
            self._roll_back(alarm, agreed)
        elif alarm:
            self._act_on(alarm, agreed)

    def _roll_back(self, finding: Finding, agreed: bool) -> Finding:
        """Act on weights that have gone bad: go back if that is wanted, else warn or stop."""
        assert self.reporter.position is not None
        counters = self.state.counters
        finding = self.rollback.answer(finding, self.reporter.position.step, counters.rollbacks)
        if finding.action is Action.ROLLBACK:
            counters.rollbacks += 1
            self.state.budget = SkipBudget()
            self._costly.clear()
            self.diagnoser.after_rollback()
        self._act_on(finding, agreed)
        return finding

    def _check_state(self, parts: Mapping[str, Any], subject: str, fix: str = "") -> Finding | None:
        finding = check_state(parts, subject, fix, exempt=self.buffers.unbounded)
        if finding is None or fix:
            return finding
        return replace(finding, fix=self.integration.advice.for_nonfinite_state())

    def _optional(self, task: str) -> ContextManager[Any]:
        """For a part in which the ranks vote: one that left it out would fall out of step."""
        if self.voters:
            return self.boundary.essential()
        return self.boundary.optional(task, STILL_GUARDED)
