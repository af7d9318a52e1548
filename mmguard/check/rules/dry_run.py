"""Do once what the run will do: a batch through the pipeline, the model and the metric."""

from __future__ import annotations

import copy
import time
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np
import torch

from mmguard.advice import FIX_THE_SAMPLE, RunProgress
from mmguard.boundary import ignoring_errors
from mmguard.check import pipelines
from mmguard.check.failures import Failure, as_failure
from mmguard.check.project import Project, cached
from mmguard.check.real_steps import Enough, Training, train
from mmguard.check.runner import ERRORS_FIRST, Needs, check
from mmguard.check.shortcuts import TiledConvolutions, normalise_random_layers
from mmguard.config.dialects import SPLITS
from mmguard.config.tree import entries, type_name
from mmguard.diagnosis import nonfinite
from mmguard.diagnosis.accounts import Accounts
from mmguard.diagnosis.checker import OpChecker, OpError
from mmguard.diagnosis.error_context import describe_overwritten
from mmguard.diagnosis.evidence import FailedStep, SeenBatch, gather
from mmguard.diagnosis.isolation import RandomState, sandbox
from mmguard.diagnosis.reruns import Rerun, passes
from mmguard.diagnosis.stock_code import is_users_addition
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
_STEPS = 2  # some errors need what the first step has left behind
_MOST_STEPS, _SECONDS = 16, 10  # while a parameter has had no gradient
# Pixels of a batch of more than two. For each million, backward keeps 2 GB in a ResNet-50.
_WITH_BACKWARD, _FORWARD_ONLY = 0.3e6, 7e6


class Batches(NamedTuple):
    """The first of ``batches`` is small enough for backward. The last has the ``indices``."""

    findings: list[Finding]
    batches: list[Any]
    indices: list[int]
    loaded: int


class Ran(NamedTuple):
    """In training there are ``accounts``, and else the model's ``outputs`` for the last batch."""

    given: Batches
    outputs: Any = None
    accounts: Accounts | None = None
    hooks: Iterable[object] = ()


class _NotFinite(Exception):
    """A loss or a gradient of the step."""


@check("the runner", Needs.SAMPLES, splits=["train"])
def runner_builds(project: Project, split: str) -> Iterable[Finding]:
    _build_runner(project)
    return ()


@check("a {} batch", Needs.SAMPLES, splits=SPLITS, after=[runner_builds])
def batch_runs(project: Project, split: str) -> Iterable[Finding]:
    return run_batch(project, split).given.findings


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
def _build_runner(project: Project) -> None:
    train(project, None)


@cached
def run_batch(project: Project, split: str) -> Ran:
    given = _first_batches(project, split)
    if not given.batches:
        return Ran(given)
    adapter = project.adapter()
    adapter.model.train(adapter.training)  # some return None
    normalise_random_layers(adapter.model)
    if adapter.training:
        try:
            _build_runner(project.original or project)
        except Failure:
            project.omit("a training step", ERRORS_FIRST)
            return Ran(given)
    steps = _Steps(given.batches)
    with _failing(adapter, split):
        try:
            with TiledConvolutions():
                if adapter.training:
                    train(project, steps.feed)
                else:
                    steps.predict(project, split)
        except Exception as error:
            if isinstance(error, (OpError, _NotFinite)) or nonfinite.check_error(error):
                raise _diagnose(project, split, steps.latest) from error
            if "modified by an inplace operation" in str(error) and not project.original:
                vars(error)["forward_lines"] = _forward_lines(adapter, steps.latest)
            raise
    if steps.is_done:
        part = "" if len(given.indices) == given.loaded else f"{len(given.indices)} of "
        project.note(f"Ran {part}{counted(given.loaded, f'{split} sample')} through the model.")
    return Ran(given, steps.outputs, steps.accounts, steps.hooks)


class _Steps:
    """Gives batches to the model's own steps. ``latest`` is what a diagnosis can run again."""

    def __init__(self, batches: list[Any]) -> None:
        self._batches, self.latest = batches, SeenBatch(batches[0], RandomState.read())
        self.outputs: Any = None
        self.accounts: Accounts | None = None
        self.hooks: Iterable[object] = ()
        self.is_done = False

    def predict(self, project: Project, split: str) -> None:
        loop = type_name(project.config.get(f"{split}_cfg") or {})
        if loop not in ("", "ValLoop", "TestLoop"):
            project.omit(loop, "mmguard runs only the model's step and the metric")
        with sandbox(project.adapter(), None) as twin, OpChecker(twin.model), torch.no_grad():
            batch = self._copy(self._batches[0])
            self.outputs = project.framework.evaluation_step(twin.model, split, batch)
        self.is_done = True

    def feed(self, training: Training) -> Iterator[object]:
        model, accounts, patches = training.adapter.model, training.accounts, training.patches
        self.accounts, self.hooks = accounts, training.hooks

        def train_step(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
            listener = AlarmListener()
            with listener, OpChecker(model), torch.set_grad_enabled(not self.is_done):
                try:
                    return stock(*args, **kwargs)
                finally:
                    if read_alarms(listener.alarms):
                        raise _NotFinite

        def backward(stock: Callable[..., object], loss: Any, *args: Any, **kwargs: Any) -> None:
            if not torch.isfinite(loss).all():
                raise _NotFinite
            if self.is_done:
                raise Enough
            stock(loss, *args, **kwargs)
            gradients = ((n, p.grad) for n, p in model.named_parameters() if p.grad is not None)
            if nonfinite.check_gradients(gradients):
                raise _NotFinite

        patches.wrap(model, "train_step", train_step).wrap(torch.Tensor, "backward", backward)
        began = time.monotonic()
        for step in range(_MOST_STEPS):  # a model may skip blocks at random
            if step >= _STEPS and not (accounts.unreached and time.monotonic() < began + _SECONDS):
                break
            normalise_random_layers(model)
            yield self._copy(self._batches[0])
            accounts.see_values()
            # A step from random weights may diverge, which says nothing of the real run.
            for name, value in accounts.first_values.items():
                accounts.parameters[name].data = value.clone()
        self.is_done = True
        yield from map(self._copy, self._batches[1:])  # too large for backward

    def _copy(self, batch: object) -> object:
        self.latest = SeenBatch(batch, RandomState.read())
        return copy.deepcopy(batch)


def _first_batches(project: Project, split: str) -> Batches:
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
    indices = _batched_together(dataset, count) if split == "train" else range(len(dataset))
    for attempt in range(min(len(indices), count + _SPARE_TRIES)):
        index = indices[attempt // 2 if attempt % 2 == 0 else -1 - attempt // 2]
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
    scope = project.key_of(split)
    if not samples:
        subject = f"{first.facts.transform or 'the pipeline'} fails on every sample that was tried"
        is_general = isinstance(cause, FileNotFoundError) or first.advice == FIX_THE_SAMPLE
        advice = (
            f"The mistake is in the config. {advice_for(cause) if is_general else first.advice}"
        )
        found = replace(found, subject=subject, action=Action.NONE).with_advice(advice.rstrip())
        found = found.at(files=(), batch=())
        emptier = pipelines.draw(project, split, [0]).emptied_by
        if emptier is not None:
            name = type(emptier).__name__
            subject = f"{name} returns None, which discards the sample, so none comes through"
            found = replace(found, subject=subject, details=found.details[:1])
            if is_users_addition(emptier):
                found, scope = found.with_advice(f"Have {name} end with 'return results'."), ""
    text = f"{' '.join(first.details[:1])} {type(cause).__name__}"
    raise Failure(found.at(splits=(split,)), text, scope, (0, len(samples)))


def _batched_together(dataset: Any, count: int) -> Sequence[int]:
    """The samplers of 2.x never put a wide and a tall image in one batch."""
    groups = getattr(dataset, "flag", None)
    if isinstance(groups, np.ndarray) and groups.shape == (len(dataset),):
        largest = max(np.flatnonzero(groups), np.flatnonzero(groups == 0), key=len)
        if len(largest) >= count:
            return largest.tolist()
    return range(len(dataset))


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
    found = replace(unfit, subject=f"mmguard cannot train on {unfit.subject}", severity=severity)
    return found.at(splits=("train",))


def _forward_lines(adapter: DetectorAdapter, seen: SeenBatch) -> list[str]:
    tracing = torch.autograd.set_detect_anomaly(True)
    with tracing, ignoring_errors(), sandbox(adapter, None) as twin, TiledConvolutions():
        return list(describe_overwritten(twin.losses(copy.deepcopy(seen.batch))[0], twin.model))
    return []


def _diagnose(project: Project, split: str, seen: SeenBatch) -> Exception:
    """Run a step with bad numbers again in full, to be sure of its fault and to trace it."""
    adapter = project.adapter()
    subject = _subject(adapter)
    if project.original:
        return Failure(problem(Severity.ERROR, Code.LOSS_NONFINITE, subject), "", "model", (2,))
    case = FailedStep(seen, None, (), RunProgress())
    evidence = gather(adapter, case)
    fault = evidence.first.fault
    if fault is None:
        return Skipped("a step had invalid numbers, but not when it was run again")
    if (fault.facts.operation, fault.facts.value) == ("one_hot", -1):
        return Skipped("its focal loss takes the label -1 only on a GPU")
    files = tuple(file for sample in evidence.samples for file in sample.files)
    mixed = mixes_images(project.dataset(split))
    fault = replace(fault, subject=subject).at(batch=files)
    fault = explain(adapter, case, evidence, fault, lambda: mixed)
    found = replace(fault, details=fault.details + fault.evidence, severity=Severity.ERROR)
    module = fault.facts.module or (fault.facts.nan_origin or {}).get("module")
    return Failure(found.at(splits=(split,)), "", f"model.{module}", (2,))


def _subject(adapter: DetectorAdapter) -> str:
    return f"a {'training step' if adapter.training else 'prediction'} fails"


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
