"""Do once what the run will do: a batch through the pipeline, the model and the metric."""

from __future__ import annotations

import copy
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Iterable, Iterator, NamedTuple

import numpy as np
import torch

from mmguard.advice import FIX_THE_SAMPLE, RunProgress
from mmguard.boundary import ignoring_errors
from mmguard.check import pipelines
from mmguard.check.failures import Failure, as_failure
from mmguard.check.project import Project, cached
from mmguard.check.real_steps import take_steps
from mmguard.check.runner import Needs, check
from mmguard.check.shortcuts import TiledConvolutions, normalise_random_layers
from mmguard.config.dialects import SPLITS
from mmguard.config.tree import entries
from mmguard.diagnosis import nonfinite
from mmguard.diagnosis.checker import OpChecker, OpError
from mmguard.diagnosis.error_context import describe_overwritten
from mmguard.diagnosis.evidence import FailedStep, SeenBatch, gather
from mmguard.diagnosis.isolation import RandomState, sandbox
from mmguard.diagnosis.reruns import Rerun, passes
from mmguard.diagnosis.verdict import explain
from mmguard.errors import advice_for
from mmguard.findings import Action, Code, Finding, Severity, counted
from mmguard.integrations.mmdet.adapter import DetectorAdapter
from mmguard.integrations.mmdet.built_datasets import impatient
from mmguard.integrations.mmdet.datasets import mixes_images
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.integrations.mmdet.pipeline import describe_failure
from mmguard.ops.alarms import AlarmListener, read_alarms
from mmguard.report.problems import problem
from mmguard.targets.annotation_index import AnnotationIndex
from mmguard.targets.batch_check import check_batch
from mmguard.targets.image_targets import stray_values
from mmguard.targets.suspicions import INSTANCE_CODES, Experience

_SPARE_TRIES = 6
# Pixels of a batch of more than two. For each million, backward keeps 2 GB in a ResNet-50.
_WITH_BACKWARD, _FORWARD_ONLY = 0.3e6, 7e6


class Batches(NamedTuple):
    """The first of ``batches`` is small enough for backward. The last has the ``indices``."""

    findings: list[Finding]
    batches: list[Any]
    indices: list[int]
    loaded: int


class Prediction(NamedTuple):
    indices: list[int]
    batch: Any
    outputs: Any


@check("a {} batch", Needs.SAMPLES, splits=SPLITS)
def batch_runs(project: Project, split: str) -> Iterable[Finding]:
    return run_batch(project, split)[0]


@check("the pipeline of the last epochs", Needs.SAMPLES, splits=["train"], requires=batch_runs)
def later_pipeline(project: Project, split: str) -> Iterator[Finding]:
    """RTMDet's recipe switches to another pipeline for its last epochs."""
    for path, key, steps in entries(project.config.get("custom_hooks"), "custom_hooks"):
        if key != "switch_pipeline":
            continue
        try:
            run_batch(project.changed({f"{project.key_of(split)}.pipeline": steps}), split)
        except Failure as failure:
            subject = f"once the pipeline is switched, {failure.finding.subject}"
            found = replace(failure.finding, subject=subject, severity=Severity.ERROR)
            yield found.at(settings=(path,)).with_advice(
                "Make the same changes as in the first pipeline."
            )


@cached
def run_batch(project: Project, split: str) -> tuple[list[Finding], Prediction | None]:
    findings, batches, indices, loaded = first_batches(project, split)
    if not batches:
        return findings, None
    adapter = project.adapter()
    adapter.training = split == "train"
    for batch in batches:
        is_first = batch is batches[0]
        try:
            with _failing(adapter, split):
                outputs = _step(project, split, adapter, batch, backward=is_first)
        except Failure as failure:
            may_differ = is_first and adapter.training and failure.finding.code is Code.STEP_ERROR
            if may_differ and not project.original and _is_otherwise_in_the_runner(project, batch):
                raise Skipped("mmguard cannot run this model outside its runner") from failure
            raise
    part = "" if len(indices) == loaded else f"{len(indices)} of "
    project.note(f"Ran {part}{counted(loaded, f'{split} sample')} through the model.")
    return findings, Prediction(indices, batch, outputs) if outputs else None


def _is_otherwise_in_the_runner(project: Project, batch: object) -> bool:
    """A model may need its hooks, or its own ``train_step``. The runner may also know the cause."""
    try:
        accounts = take_steps(project, batch)
    except Failure as failure:
        return failure.finding.code in (Code.LOSS_UNUSED, Code.PARAMETER_UNTRAINED)
    except Skipped:
        return False
    return bool(accounts and accounts.updates)


@cached
def first_batches(project: Project, split: str) -> Batches:
    dataset = project.sample_pool(split)
    if not len(dataset):
        raise Skipped("it is empty")
    project.progress(f"Running a {split} batch on the CPU", 0, 0)
    pipelines.seed_all(0)
    size = min(project.dialect.batch_setting(project.config, split)[1], len(dataset))
    loaded, findings = _load_samples(project, split, dataset, size)
    adapter, samples = project.adapter(), list(loaded.values())
    adapter.training = split == "train"
    with _failing(adapter, split):
        images = (
            i for s in adapter.list_samples(project.collate(split, samples)) for i in s.images
        )
        pixels = max([1, *(image[0].numel() for image in images)])
        whole, most = (
            min(len(samples), max(2, int(n / pixels))) for n in (_FORWARD_ONLY, _WITH_BACKWARD)
        )
        whole = most if project.original else whole
        counts = sorted({most, whole}) if adapter.training else [whole]
        batches = [project.collate(split, samples[:count]) for count in counts]
        for batch in batches:
            unfit = _repair(project, adapter, batch) if adapter.training else None
            if unfit:
                return Batches([*findings, unfit], [], [], 0)
    return Batches(findings, batches, list(loaded)[:whole], len(samples))


def _load_samples(
    project: Project, split: str, dataset: Any, count: int
) -> tuple[dict[int, Any], list[Finding]]:
    """Take them from both ends, as a concatenation may need one of each part."""
    samples: dict[int, Any] = {}
    failures: list[tuple[Finding, Exception]] = []
    for attempt in range(min(len(dataset), count + _SPARE_TRIES)):
        index = (attempt // 2 if attempt % 2 == 0 else -1 - attempt // 2) % len(dataset)
        try:
            with impatient(dataset):
                samples[index] = dataset[index]
        except Exception as error:
            failures.append((describe_failure(error, index), error))
        if len(samples) == count or (not samples and len(failures) == _SPARE_TRIES):
            break
    reported = {
        file for f in (project.original or project).findings if f.cases for file in f.location.files
    }
    new = [item for item in failures if not (samples and set(item[0].location.files) & reported)]
    if not new:
        return samples, []
    first, cause = new[0]
    found = replace(
        first, subject=f"the pipeline fails on {first.subject}", severity=Severity.ERROR
    )
    if samples and split == "train" and len(failures) < len(samples):
        return samples, [replace(found, severity=Severity.WARNING).at(splits=(split,))]
    if not samples:
        subject = f"{first.facts.transform or 'the pipeline'} fails on every sample that was tried"
        is_general = isinstance(cause, FileNotFoundError) or first.advice == FIX_THE_SAMPLE
        advice = (
            f"The mistake is in the config. {advice_for(cause) if is_general else first.advice}"
        )
        found = replace(found, subject=subject, action=Action.NONE).with_advice(advice.rstrip())
        found = found.at(files=(), batch=())
    text = f"{' '.join(first.details[:1])} {type(cause).__name__}"
    raise Failure(found.at(splits=(split,)), text, project.key_of(split), (0, len(samples)))


def _repair(project: Project, adapter: DetectorAdapter, batch: Any) -> Finding | None:
    """Take bad boxes out first, as the hook does. Return a fault of the batch that remains."""
    dataset, space = project.dataset("train"), project.label_space("train")
    for sample in adapter.list_samples(batch):  # another experiment reads and judges these
        for target, head in ((sample.semantic_mask, space.pixels), (sample.labels, space.images)):
            if target and head:
                is_stray = np.isin(target.values, stray_values(target.values, head))
                target.assign(np.where(is_stray, 0, target.values).astype(target.values.dtype))
    samples = adapter.list_samples(batch)
    annotations = AnnotationIndex(mixes_images=mixes_images(dataset))
    experience = Experience(lambda s: s.code in INSTANCE_CODES or adapter.is_declared_fault(s))
    report = check_batch(samples, space, lambda: annotations, adapter.advice, experience)
    findings = [*report.findings, *report.repair(samples)]
    unfit = next((item for item in findings if item.action is not Action.DROP), None)
    if unfit is None and report.suspicions and not passes(adapter, Rerun(batch, None)):
        blamed = experience.blame(report.suspicions, ())[0]
        unfit = blamed.describe([blamed.symptom])
    if unfit is None:
        return None
    severity = Severity.ERROR if unfit.action is Action.STOP else Severity.WARNING
    found = replace(unfit, subject=f"the dry run cannot use {unfit.subject}", severity=severity)
    return found.at(splits=("train",))


def _step(
    project: Project, split: str, adapter: DetectorAdapter, batch: Any, backward: bool
) -> Any:
    """Return the predictions. Only a fault is run again in full, to be sure of it and trace it."""
    state, listener = RandomState.read(), AlarmListener()
    adapter.model.train(adapter.training)  # some return None
    normalise_random_layers(adapter.model)
    with sandbox(adapter, state) as twin, TiledConvolutions(), listener:
        model = twin.model
        try:
            with OpChecker(model), torch.set_grad_enabled(adapter.training and backward):
                if adapter.training:
                    loss, terms = twin.losses(copy.deepcopy(batch))
                else:
                    return twin.predict(copy.deepcopy(batch))
            is_sound = not (read_alarms(listener.alarms) or nonfinite.check_loss(loss, terms))
            if is_sound and loss.requires_grad:
                loss.sum().backward()
                gradients = ((n, p.grad) for n, p in model.named_parameters() if p.grad is not None)
                is_sound = not nonfinite.check_gradients(gradients)
        except Exception as error:
            if "modified by an inplace operation" in str(error) and not project.original:
                with ignoring_errors(), torch.autograd.set_detect_anomaly(True):
                    loss = twin.losses(copy.deepcopy(batch))[0]
                    vars(error)["forward_lines"] = list(describe_overwritten(loss, model))
            if not (isinstance(error, OpError) or nonfinite.check_error(error)):
                raise
            is_sound = False
    if is_sound:
        return None
    subject = _subject(adapter)
    if project.original:
        raise Failure(problem(Severity.ERROR, Code.LOSS_NONFINITE, subject), "", "model", (2,))
    case = FailedStep(SeenBatch(batch, state), None, (), RunProgress())
    evidence = gather(adapter, case)
    fault = evidence.first.fault
    if fault is None:
        return None
    if (fault.facts.operation, fault.facts.value) == ("one_hot", -1):
        raise Skipped("its focal loss takes the label -1 only on a GPU")
    files = tuple(file for sample in evidence.samples for file in sample.files)
    mixed = mixes_images(project.dataset(split))
    fault = explain(
        adapter,
        case,
        evidence,
        replace(fault, subject=subject).at(batch=files),
        lambda: mixed,
    )
    found = replace(fault, details=fault.details + fault.evidence, severity=Severity.ERROR)
    module = fault.facts.module or (fault.facts.nan_origin or {}).get("module")
    raise Failure(found.at(splits=(split,)), "", f"model.{module}", (2,))


def _subject(adapter: DetectorAdapter) -> str:
    return f"the dry run's {'training step' if adapter.training else 'prediction'} fails"


@contextmanager
def _failing(adapter: DetectorAdapter, split: str) -> Iterator[None]:
    """Count the modules that are entered, which says how far a failing step has come."""
    calls: list[None] = []
    handle = torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: calls.append(None))
    try:
        yield
    except Exception as error:
        depth = 1, len(calls)
        raise as_failure(
            error, Code.STEP_ERROR, _subject(adapter), "model", split, depth, adapter.model
        ) from error
    finally:
        handle.remove()
