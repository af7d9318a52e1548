"""Act on what a step has found: diagnose it, log it, and stop or roll back if need be."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from mmguard.distributed.ballots import Ballot
from mmguard.distributed.step_votes import StepFindings
from mmguard.findings import BATCH_CODES, NUMERIC_CODES, Action, Code, Finding
from mmguard.training.context import RunContext
from mmguard.training.guarded_model import GuardedModel
from mmguard.training.observers import Observer
from mmguard.training.observers.diagnosis import DiagnosisObserver
from mmguard.training.recovery import Recovery
from mmguard.training.repeats import Repeats

_TRACEABLE = NUMERIC_CODES | {Code.INDEX_RANGE, Code.TARGET_RANGE}
_FAULTS_OF_DATA = {Code.INPUT_NONFINITE, Code.TARGET_NONFINITE}


class FindingHandler:
    """On several ranks each acts on the findings of all, so they stop or roll back together."""

    def __init__(
        self,
        run: RunContext,
        model: GuardedModel,
        diagnosis: DiagnosisObserver,
        recovery: Recovery,
        repeats: Repeats,
        observers: Sequence[Observer],
    ) -> None:
        self._run = run
        self._model = model
        self._diagnosis = diagnosis
        self._recovery = recovery
        self._repeats = repeats
        self._observers = observers

    def handle(self, found: StepFindings, own_fault: Finding | None = None) -> list[Finding]:
        """Diagnose and report them, and return them as they were told. The step must be undone."""
        if not found.findings:
            return []
        try:
            return self._handle(_without_echoes(found.findings), found.agreed, own_fault)
        finally:
            self._diagnosis.recorder.flush()

    def act_on(self, finding: Finding, agreed: bool, only_if_new: bool = False) -> None:
        run, repeats = self._run, self._repeats
        if finding.action is Action.ROLLBACK:
            run.state.counters.rollbacks += 1
            repeats.lasting_cause = None
            for observer in self._observers:
                observer.after_rollback()
        stop = run.policy.stop_for(finding)
        if stop:
            run.reporter.stop(stop, agreed)
        with run.boundary.optional("report a fault", "It has been acted on."):
            is_new = run.state.faults.add(finding) or not only_if_new
            if repeats.is_worth_logging(finding, run.position.step, is_new):
                run.reporter.report(finding, agreed)
            elif finding.code in BATCH_CODES:
                # It has an earlier fault's cause, or shares a file with it, which may be chance.
                told = repeats.lasting_cause if finding.code in NUMERIC_CODES else None
                fixes = told.fixes if told and not finding.facts.blame else finding.fixes
                run.reporter.record(replace(finding, fixes=fixes), agreed)

    def _handle(
        self, findings: Sequence[Finding], agreed: bool, own_fault: Finding | None
    ) -> list[Finding]:
        run, handled = self._run, []
        if any(finding.code in NUMERIC_CODES for finding in findings):
            self._repeats.forget_if_old(run.position.step)
            self._recovery.watch.note_numeric_fault()
            ruin = self._check_weights(agreed)
            if ruin:
                batches = self._diagnosis.latest_batches()
                handled.append(self._recovery.try_rollback(ruin, batches))
                self.act_on(handled[0], agreed and run.options.rollback)
                findings = [finding for finding in findings if finding.code not in NUMERIC_CODES]
        for finding in findings:
            if finding.code in _TRACEABLE:
                with run.voting("diagnose faults"):
                    is_quiet = bool(self._repeats.lasting_cause)
                    finding = self._diagnosis.diagnose(finding, own_fault, is_quiet)
            self.act_on(finding, agreed, only_if_new=True)
            handled.append(finding)
        return handled

    def _check_weights(self, agreed: bool) -> Finding | None:
        """Weights may have gone bad on one rank alone, and all ranks must then act alike."""
        run, ruin = self._run, None
        weights = {"weights": dict(run.integration.model.named_parameters())}
        with run.boundary.optional("check the weights", "Each step is still checked."):
            ruin = self._model.check_state(weights, "weights that are not finite")
        if not (agreed and run.voters):
            return ruin
        ballots = run.voters.vote(Ballot(run.position.step, "the weights", fault=ruin))
        return next((ballot.fault for ballot in ballots if ballot.fault), None)


def _without_echoes(findings: Sequence[Finding]) -> Sequence[Finding]:
    """One rank's NaN reaches the others, through shared statistics or gradients."""
    codes = {finding.code for finding in findings if finding.action is Action.SKIP}
    if codes & _FAULTS_OF_DATA:
        return [finding for finding in findings if finding.code not in NUMERIC_CODES]
    if Code.LOSS_NONFINITE in codes:
        return [finding for finding in findings if finding.code is not Code.GRAD_NONFINITE]
    return findings
