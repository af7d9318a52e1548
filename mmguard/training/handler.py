"""Act on what a step has found: diagnose, report, count against the limits, roll back, or stop."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from mmguard.diagnosis.diagnoser import LASTING
from mmguard.diagnosis.distributed_diagnosis import FaultContext, diagnose_fault
from mmguard.diagnosis.nonfinite import check_state, is_norm_statistic
from mmguard.distributed.ballots import Ballot
from mmguard.distributed.step_votes import StepFindings
from mmguard.findings import (
    BATCH_CODES,
    NUMERIC_CODES,
    Action,
    Blame,
    Code,
    Finding,
    Fix,
    Position,
    limited,
    listing,
)
from mmguard.rollback.watch import FoundCollapse
from mmguard.training.dropped_boxes import DroppedBoxes
from mmguard.training.result import StepResult
from mmguard.training.skip_budget import WINDOW, SkipBudget
from mmguard.training.skip_limit import explain_limit

if TYPE_CHECKING:
    from mmguard.training.run import GuardedRun

_TRACEABLE = NUMERIC_CODES | {Code.INDEX_RANGE, Code.TARGET_RANGE}

_FAULTS_OF_DATA = {Code.INPUT_NONFINITE, Code.TARGET_NONFINITE}


class FindingHandler:
    """On several ranks each acts on the findings of all, so they stop or roll back together."""

    def __init__(self, run: GuardedRun) -> None:
        self._run = run
        self._costly: deque[StepResult] = deque()  # those that the budget still counts
        self._dropped_boxes = DroppedBoxes(run.options.limits)
        self._told: Finding | None = None  # the diagnosis of a cause that keeps failing batches
        self._last_numeric_fault = -WINDOW

    def handle(self, found: StepFindings, own_fault: Finding | None = None) -> list[Finding]:
        """Diagnose and report them, and return them as they were told. The step must be undone."""
        if not found.findings:
            return []
        try:
            return self._handle(list(found.findings), found.agreed, own_fault)
        finally:
            self._run.recorder.flush()

    def spend(self, result: StepResult) -> None:
        """Count what the step has lost. Stop or roll back if that is too much."""
        run, state, step = self._run, self._run.state, result.position.step
        too_many = self._dropped_boxes.count(result)
        if too_many:
            self.act_on(too_many, result.agreed)
        cost = 1.0 if result.skipped else 0.0 if result.only_dropped_boxes else result.cost
        if cost or state.budget.recent:
            state.budget = state.budget.spend(step, cost)
        if not cost:
            return
        self._costly.append(result)
        while len(self._costly) > len(state.budget.recent):
            self._costly.popleft()
        exceeded = state.budget.exceeded(*run.options.limits)
        if not exceeded:
            return
        how, since = exceeded
        faults = [f for r in self._costly if r.position.step >= since for f in r.costly()]
        if self._accept_buffers(faults, result.agreed):
            return
        told = self._told if result.has_numeric_fault else None
        limit = explain_limit(how, faults, told, run.progress(), run.integration.advice, self._why)
        if not limit.facts.diverged:
            run.reporter.stop(limit, result.agreed)
        self._roll_back(limit, result.agreed)

    def answer_collapse(self, alarm: FoundCollapse, agreed: bool) -> None:
        run, finding = self._run, alarm.finding
        fix = run.fixes.remedy(alarm.cause)
        details = (*filter(None, [fix.cause]), *finding.details)
        finding = replace(finding, details=details, fixes=(fix,))
        step, rollbacks = self._position().step, run.state.counters.rollbacks
        finding = run.rollback.answer_collapse(alarm._replace(finding=finding), step, rollbacks)
        self._conclude(finding, agreed)

    def act_on(self, finding: Finding, agreed: bool, only_if_new: bool = False) -> None:
        run = self._run
        stop = run.policy.stop_for(finding)
        if stop:
            run.reporter.stop(stop, agreed)
        with run.boundary.optional("report a fault", "It has been acted on."):
            is_new = run.state.faults.add(finding) or not only_if_new
            if self._is_news(finding, is_new):
                run.reporter.report(finding, agreed)
            elif finding.code in BATCH_CODES:
                # It has an earlier fault's cause, or shares a file with it, which may be chance.
                told = self._told if finding.code in NUMERIC_CODES else None
                fixes = told.fixes if told and not finding.facts.blame else finding.fixes
                run.reporter.record(replace(finding, fixes=fixes), agreed)

    def check_state(self, parts: Mapping[str, Any], subject: str, fix: str = "") -> Finding | None:
        run = self._run
        fix = fix or run.integration.advice.for_nonfinite_state(run.progress())
        return check_state(parts, subject, fix, exempt=run.buffers.users_own())

    def _handle(
        self, findings: list[Finding], agreed: bool, own_fault: Finding | None
    ) -> list[Finding]:
        run, handled, findings = self._run, [], _without_echoes(findings)
        if any(finding.code in NUMERIC_CODES for finding in findings):
            if self._position().step - self._last_numeric_fault > WINDOW:
                self._told = None
            run.watch.note_numeric_fault()
            ruin = self._check_weights(agreed)
            if ruin:
                handled.append(self._roll_back(ruin, agreed and run.options.rollback))
                findings = [finding for finding in findings if finding.code not in NUMERIC_CODES]
        for finding in findings:
            if finding.code in _TRACEABLE:
                with run.optional("diagnose faults"):
                    finding = self._diagnose(finding, own_fault)
            self.act_on(finding, agreed, only_if_new=True)
            handled.append(finding)
        return handled

    def _is_news(self, finding: Finding, is_new: bool) -> bool:
        """One cause is told once, whatever batches it goes on to fail and in whatever way."""
        if finding.code not in NUMERIC_CODES:
            return is_new
        step, blame, told = self._position().step, finding.facts.blame, self._told
        follows, self._last_numeric_fault = step == self._last_numeric_fault + 1, step
        if blame is Blame.DATA:
            return is_new
        if told or (follows and blame not in LASTING):
            return False
        if blame in LASTING and finding.code.value not in self._run.options.silence:
            self._told = finding
            return True
        return is_new

    def _check_weights(self, agreed: bool) -> Finding | None:
        """Weights may have gone bad on one rank alone, and all ranks must then act alike."""
        run, ruin = self._run, None
        weights = {"weights": dict(run.integration.model.named_parameters())}
        with run.boundary.optional("check the weights", "Each step is still checked."):
            ruin = self.check_state(weights, "weights that are not finite")
        if not (agreed and run.voters):
            return ruin
        ballots = run.voters.vote(Ballot(self._position().step, "the weights", fault=ruin))
        return next((ballot.fault for ballot in ballots if ballot.fault), None)

    def _diagnose(self, finding: Finding, own_fault: Finding | None) -> Finding:
        run, position = self._run, self._position()
        over_limit = run.state.budget.spend(position.step, 1.0).exceeded(*run.options.limits)
        ends_run = bool(run.policy.stop_for(finding) or over_limit)
        context = FaultContext(position, run.progress(), own_fault, ends_run, bool(self._told))
        return diagnose_fault(finding, context, run.diagnoser, run.recorder, run.voters)

    def _accept_buffers(self, faults: Sequence[Finding], agreed: bool) -> bool:
        """A step that keeps writing NaN or infinity to a buffer, under a finite loss, means to."""
        run, names = self._run, {name for fault in faults for name in fault.facts.tensors or ()}
        if {fault.code for fault in faults} != {Code.BUFFER_NONFINITE}:
            return False
        if any(map(is_norm_statistic, names)):
            return False
        run.buffers.exempt(names)
        run.state.budget = SkipBudget()
        self._costly.clear()
        outlook = "The model keeps writing NaN or infinity there, so that is probably meant."
        run.reporter.report(limited(f"no longer checks {listing(sorted(names))}", outlook), agreed)
        return True

    def _why(self) -> Fix:
        run = self._run
        return run.fixes.remedy(run.watch.find_cause(run.diagnoser.latest_batches()))

    def _roll_back(self, finding: Finding, agreed: bool) -> Finding:
        run, batches = self._run, self._run.diagnoser.latest_batches()
        step, rollbacks = self._position().step, run.state.counters.rollbacks
        return self._conclude(run.rollback.answer_stop(finding, step, rollbacks, batches), agreed)

    def _conclude(self, finding: Finding, agreed: bool) -> Finding:
        run = self._run
        if finding.action is Action.ROLLBACK:
            run.state.counters.rollbacks += 1
            run.state.budget, self._told = SkipBudget(), None
            self._costly.clear()
            run.diagnoser.after_rollback()
        self.act_on(finding, agreed)
        return finding

    def _position(self) -> Position:
        position = self._run.reporter.position
        assert position is not None
        return position


def _without_echoes(findings: list[Finding]) -> list[Finding]:
    """One rank's NaN reaches the others, through shared statistics or gradients."""
    codes = {finding.code for finding in findings if finding.action is Action.SKIP}
    if codes & _FAULTS_OF_DATA:
        return [finding for finding in findings if finding.code not in NUMERIC_CODES]
    if Code.LOSS_NONFINITE in codes:
        return [finding for finding in findings if finding.code is not Code.GRAD_NONFINITE]
    return findings
