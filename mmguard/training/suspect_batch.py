"""After a step has failed, decide whether what was suspected of its batch is the cause."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Collection

from mmguard.diagnosis.evidence import FailedStep, SeenBatch
from mmguard.diagnosis.reruns import Rerun, loss_of
from mmguard.findings import Action, Finding
from mmguard.targets.batch_check import reverse_instances
from mmguard.targets.suspicions import BOX_CODES, Symptom, is_among
from mmguard.training.checked_batch import CheckedBatch, report_on
from mmguard.training.run import GuardedRun

_PROBABLY = "That probably made the step fail."
_NEEDS_ITS_BOXES = (
    "The step raised an error after the drop, so it may need all of its boxes. From now on, no box "
    "is dropped."
)


class SuspectBatch:
    """One step's batch.

    Attributes:
        finding: What the failure is put down to, once ``blame`` has found something.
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

    def blame(self, failure: str, refused: Collection[float] = ()) -> Finding | None:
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

    def blame_drop(self, failure: str) -> Finding | None:
        """For an error: the model may stack its boxes, and so need equally many for each image."""
        drop = next((f for f in self._batch.findings if f.action is Action.DROP), None)
        if not (drop and self._batch.dropped):
            return None
        self._experience.may_repair = False
        subject, details = "the batch", (_NEEDS_ITS_BOXES,)
        return replace(
            drop, action=Action.SKIP, subject=subject, details=details, evidence=(failure,)
        )

    def is_cleared_by_reruns(self) -> bool:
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
        if not reverse_instances(self._run.integration.read_batch(turned.batch)):
            return None
        loss, other = self._loss(seen), self._loss(turned)
        return loss is not None and other is not None and math.isclose(loss, other, rel_tol=1e-5)

    def _loss(self, seen: SeenBatch) -> float | None:
        return loss_of(self._run.integration, Rerun(seen.batch, seen.random))
