"""A step's batch: checked and repaired before the step, and blamed if the step fails."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, Collection, NamedTuple, Sequence

from mmguard.diagnosis.reruns import Rerun, passes
from mmguard.distributed.step_votes import StepFindings
from mmguard.findings import Action, Finding, Position
from mmguard.targets.batch_check import BatchReport, check_batch
from mmguard.targets.samples import Sample
from mmguard.targets.suspicions import BOX_CODES, Experience, Suspicion, Symptom, is_among
from mmguard.training.dataloader import MissingBatch
from mmguard.training.integration import Integration
from mmguard.training.result import StepResult
from mmguard.training.run import GuardedRun


class CheckedBatch(NamedTuple):
    """``cost`` is the share of its samples or of its instances that was lost."""

    data: Any
    samples: Sequence[Sample] = ()
    findings: tuple[Finding, ...] = ()
    suspicions: Sequence[Suspicion] = ()
    dropped: int = 0
    cost: float = 0.0
    has_boxes: bool = True

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(file for sample in self.samples for file in sample.files)

    @property
    def symptoms(self) -> list[Symptom]:
        return [suspicion.symptom for suspicion in self.suspicions]


class BlamedBatch(NamedTuple):
    """A failed step's probable cause. Each of the ``repairs`` is a set of symptoms to take out."""

    finding: Finding
    repairs: Sequence[Collection[Symptom]]


def check_and_repair(
    run: GuardedRun, position: Position, data: Any, load_failures: Sequence[Finding]
) -> CheckedBatch:
    if isinstance(data, MissingBatch):
        return CheckedBatch(data, findings=(*load_failures, *data.failures), cost=1.0)
    batch = CheckedBatch(data)
    with run.boundary.optional("check this batch", "Its loss and gradients still are."):
        batch = _check(run, position, data)
    if not load_failures:
        return batch
    share = len(load_failures) / (len(batch.samples) + len(load_failures))
    return batch._replace(findings=(*load_failures, *batch.findings), cost=max(batch.cost, share))


def check_without_step(
    run: GuardedRun, position: Position, data: Any, load_failures: Sequence[Finding]
) -> None:
    """Drop invalid instances, and only warn of the rest, where the guard cannot reach the step."""
    run.before_step(position, data)
    batch = check_and_repair(run, position, data, load_failures)
    findings = tuple(
        replace(finding, action=Action.NONE) if finding.action is Action.SKIP else finding
        for finding in batch.findings
    )
    handled = tuple(run.handler.handle(StepFindings(findings)))
    run.after_step(StepResult(position, False, handled, dropped=batch.dropped, cost=batch.cost))


def blame_batch(
    run: GuardedRun, batch: CheckedBatch, failure: str, refused: Collection[float]
) -> BlamedBatch | None:
    """Name what was suspected as the cause of a failed step, if it may be.

    ``refused`` has the values that the operation checker found out of range.
    """
    blamed = run.model.experience.blame(batch.suspicions, refused)
    if not blamed:
        return None
    symptoms = list(dict.fromkeys(suspicion.symptom for suspicion in blamed))
    finding = blamed[0].describe(symptoms)
    repairs = [[symptom] for symptom in symptoms if symptom.code in BOX_CODES]
    if is_among(symptoms[0], refused):
        repairs = [symptoms]
    else:
        finding = replace(finding, details=(*finding.details, "That probably made the step fail."))
    return BlamedBatch(replace(finding, evidence=(*finding.evidence, failure)), repairs)


def try_repairs(run: GuardedRun, repairs: Sequence[Collection[Symptom]]) -> None:
    """Run a failed batch with each repair. One that makes it pass is made in all later batches."""
    step = (
        run.diagnosis.diagnoser.failed_step(run.progress())
        if run.diagnosis.diagnoser.is_enabled
        else None
    )
    untried = [
        symptoms
        for symptoms in repairs
        if not run.model.experience.tried_repairs.issuperset(symptoms)
    ]
    if not (step and untried):
        return
    integration, (batch, random, _) = run.integration, step.failed
    for symptoms in untried:
        repaired = copy.deepcopy(batch)
        samples = integration.read_batch(repaired)
        report = _report(integration, samples, run.model.experience.supposing(symptoms))
        if not report.has_repairs or report.repair(samples):
            continue
        run.model.experience.tried_repairs.update(symptoms)
        if passes(integration, Rerun(batch, random)):  # the cause has gone, so it was another
            run.model.experience.note_harmless(symptoms)
        elif passes(integration, Rerun(repaired, random)):
            run.model.experience.note_harmful(symptoms)


def _report(
    integration: Integration, samples: Sequence[Sample], experience: Experience
) -> BatchReport:
    space, advice = integration.label_space, integration.advice
    return check_batch(samples, space, integration.annotations, advice, experience)


def _check(run: GuardedRun, position: Position, data: Any) -> CheckedBatch:
    integration = run.integration
    samples, findings = integration.read_batch(data), []
    report = _report(integration, samples, run.model.experience)
    if report.findings:
        findings = run.diagnosis.recorder.reserve_bad_data(
            report.findings, position, run.progress()
        )
    if report.has_repairs:
        data = integration.editable(data)
        findings += report.repair(integration.read_batch(data))
        samples = integration.read_batch(data)
    has_boxes = any(len(instances) for sample in samples for instances in sample.instances)
    return CheckedBatch(
        data, samples, tuple(findings), report.suspicions, report.dropped, report.cost, has_boxes
    )
