"""After a step has failed, decide whether what was suspected of its batch is the cause."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Collection, NamedTuple

from mmguard.diagnosis.checker import OpError
from mmguard.diagnosis.evidence import FailedStep, SeenBatch
from mmguard.diagnosis.reruns import Rerun, loss_of, may_be_about_an_input
from mmguard.findings import NUMERIC_CODES, Action, Code, Finding, quote
from mmguard.targets.batch_check import reorder_instances
from mmguard.targets.suspicions import BOX_CODES, Symptom, is_among
from mmguard.training.checked_batch import CheckedBatch, report_on
from mmguard.training.oom import is_out_of_memory
from mmguard.training.run import GuardedRun

_PROBABLY = "That probably made the step fail."
_NEEDS_ITS_BOXES = (
    "The step raised an error after the drop, so it may need all of its boxes. From now on, no box "
    "is dropped."
)


class Abort(NamedTuple):
    """Why this rank left the step. A fault of the batch is among the batch's findings."""

    fault: Finding | None
    is_own: bool
    symptom: Finding | None = None  # how the step failed, where ``fault`` blames its batch


class SuspectBatch:
    """One step's batch.

    Attributes:
        finding: What the failure is put down to, if the batch is blamed.
    """

    def __init__(self, run: GuardedRun, batch: CheckedBatch) -> None:
        self.finding: Finding | None = None
        self._run = run
        self._batch = batch
        self._experience = run.model.experience
        self._repairs: list[list[Symptom]] = []  # each is a set of symptoms to take out
        self._is_certain = False

    @property
    def has_untried_symptoms(self) -> bool:
        return any(map(self._experience.is_untried, self._batch.symptoms))

    def abort_for(self, fault: Finding | None) -> Abort:
        """``fault`` is what a check of the step found. It is None for another rank's."""
        if fault and fault.code in {*NUMERIC_CODES, Code.TARGET_RANGE}:
            return self._abort(fault, self._blame(" ".join(fault.details)))
        return self._abort(fault, None)

    def abort_for_error(self, error: Exception, fault: Finding | None, can_undo: bool) -> Abort:
        """``fault`` is what the error was recognised as, if anything."""
        blamed = None
        if can_undo and not is_out_of_memory(error):
            if fault:
                refused = error.values if isinstance(error, OpError) else ()
                blamed = self._blame(" ".join(fault.details), refused)
            elif may_be_about_an_input(error):
                blamed = self._blame(quote(error)) or self._blame_drop(quote(error))
        return self._abort(fault, blamed)

    def test_blame(self, abort: Abort) -> Abort:
        """Go back to the step's own fault, if reruns show that the batch was blamed wrongly."""
        boundary = self._run.boundary
        with boundary.optional("try a repair", "Such batches are skipped.", any_error=True):
            if self._is_cleared_by_reruns() and abort.symptom:
                return abort._replace(fault=abort.symptom)
        return abort

    def _abort(self, fault: Finding | None, blamed: Finding | None) -> Abort:
        files = self._batch.files
        fault = fault and self._run.integration.advice.complete(fault.at(batch=files))
        if blamed:
            return Abort(blamed.at(batch=files), is_own=True, symptom=fault)
        return Abort(fault, is_own=fault is not None)

    def _blame(self, failure: str, refused: Collection[float] = ()) -> Finding | None:
        """``refused`` has the values that the operation checker found out of range."""
        with self._run.boundary.optional("name a batch's fault", "The step's failure is reported."):
            blamed = self._experience.blame(self._batch.suspicions, refused)
            if blamed:
                symptoms = list(dict.fromkeys(suspicion.symptom for suspicion in blamed))
                found = blamed[0].describe(symptoms)
                self._is_certain = is_among(symptoms[0], refused)
                self._repairs = [[symptom] for symptom in symptoms if symptom.code in BOX_CODES]
                if self._is_certain:
                    self._repairs = [symptoms]
                else:
                    found = replace(found, details=(*found.details, _PROBABLY))
                self.finding = replace(found, evidence=(*found.evidence, failure))
        return self.finding

    def _blame_drop(self, failure: str) -> Finding | None:
        """For an error: the model may stack its boxes, and so need equally many for each image."""
        drop = next((f for f in self._batch.findings if f.action is Action.DROP), None)
        if not (drop and self._batch.dropped):
            return None
        self._experience.may_repair = False
        subject, details = "the batch", (_NEEDS_ITS_BOXES,)
        return replace(
            drop, action=Action.SKIP, subject=subject, details=details, evidence=(failure,)
        )

    def _is_cleared_by_reruns(self) -> bool:
        """Run the batch again, as it was and with each repair. The step must be undone.

        A repair that makes it pass is made in later batches too.
        """
        run, experience = self._run, self._experience
        diagnoser = run.diagnosis
        untried = [each for each in self._repairs if not experience.tried_repairs.issuperset(each)]
        step = diagnoser.failed_step() if untried and diagnoser.is_enabled else None
        if step is None:
            return False
        if self._loss(step.failed) is not None:  # the cause has gone, so it was another
            experience.note_harmless([symptom for each in untried for symptom in each])
            return True
        still_fail = [self._try_repair(step, symptoms) is False for symptoms in untried]
        return all(still_fail) and not self._is_certain

    def _try_repair(self, step: FailedStep, symptoms: list[Symptom]) -> bool | None:
        """Return whether the batch passes without these symptoms, or None if they cannot go."""
        integration, experience = self._run.integration, self._experience
        repaired = step.failed._replace(batch=copy.deepcopy(step.failed.batch))
        samples = integration.read_batch(repaired.batch)
        report = report_on(integration, samples, experience.supposing(symptoms))
        if not report.has_repairs or report.repair(samples):
            return None
        passes = is_safe = self._loss(repaired) is not None
        if passes and report.cuts:
            verdicts = (self._ignores_order(seen) for seen in (repaired, step.good) if seen)
            ignores_order = next((verdict for verdict in verdicts if verdict is not None), None)
            if ignores_order is None:  # a later batch may tell
                return True
            is_safe = ignores_order
        experience.tried_repairs.update(symptoms)
        if is_safe:
            experience.note_harmful(symptoms)
        return passes

    def _ignores_order(self, seen: SeenBatch) -> bool | None:
        """A model that looks up a row for each box outside the batch depends on their order.

        A drop would give it the wrong rows. Return None if no sample has boxes to reorder.
        """
        turned = seen._replace(batch=copy.deepcopy(seen.batch))
        if not reorder_instances(self._run.integration.read_batch(turned.batch)):
            return None
        loss, other = self._loss(seen), self._loss(turned)
        return loss is not None and other is not None and math.isclose(loss, other, rel_tol=1e-5)

    def _loss(self, seen: SeenBatch) -> float | None:
        return loss_of(self._run.integration, Rerun(seen.batch, seen.random))
