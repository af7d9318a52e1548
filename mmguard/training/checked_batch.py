"""A step's batch, once it has been checked and repaired."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple, Sequence

from mmguard.distributed.step_votes import StepFindings
from mmguard.findings import Action, Finding, Position
from mmguard.targets.batch_check import BatchReport, check_batch
from mmguard.targets.samples import Sample
from mmguard.targets.suspicions import Experience, Suspicion, Symptom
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


def check_and_repair(
    run: GuardedRun, position: Position, data: Any, load_failures: Sequence[Finding]
) -> CheckedBatch:
    if isinstance(data, MissingBatch):
        return CheckedBatch(data, findings=(*load_failures, *data.failures), cost=1.0)
    batch = CheckedBatch(data)
    with run.boundary.optional("check this batch", "Its loss and gradients are still checked."):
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


def report_on(
    integration: Integration, samples: Sequence[Sample], experience: Experience
) -> BatchReport:
    space, advice = integration.label_space, integration.advice
    return check_batch(samples, space, integration.annotations, advice, experience)


def _check(run: GuardedRun, position: Position, data: Any) -> CheckedBatch:
    integration = run.integration
    samples, findings = integration.read_batch(data), []
    report = report_on(integration, samples, run.model.experience)
    if report.findings or report.suspicions:
        space = integration.label_space
        integration.follow_head()
        if integration.label_space != space:
            report = report_on(integration, samples, run.model.experience)
    if report.findings:
        findings = run.diagnosis.recorder.reserve_bad_data(report.findings)
    if report.has_repairs:
        data = integration.editable(data)
        findings += report.repair(integration.read_batch(data))
        samples = integration.read_batch(data)
    has_boxes = any(len(instances) for sample in samples for instances in sample.instances)
    return CheckedBatch(
        data, samples, tuple(findings), report.suspicions, report.dropped, report.cost, has_boxes
    )
