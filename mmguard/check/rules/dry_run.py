"""Do once what the run will do: a batch through the pipeline, the model and the metric."""

from __future__ import annotations

import copy
import random
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Collection, Iterator, Sequence

import numpy as np
import torch

from mmguard.advice import RunProgress
from mmguard.check import pipelines
from mmguard.check.project import Failure, Rehearsal, Skipped, failure
from mmguard.check.shortcuts import TiledConvolutions
from mmguard.config.tree import entries
from mmguard.diagnosis import nonfinite
from mmguard.diagnosis.checker import OpChecker, OpError
from mmguard.diagnosis.evidence import FailedStep, SeenBatch, gather
from mmguard.diagnosis.isolation import RandomState, sandbox
from mmguard.diagnosis.reruns import Rerun, passes
from mmguard.diagnosis.verdict import explain
from mmguard.errors import advice_for
from mmguard.findings import Action, Code, Finding, Severity, counted
from mmguard.integrations.mmdet.classes import configured_hook, find_label_space
from mmguard.integrations.mmdet.datasets import leaves_of, mixes_images
from mmguard.integrations.mmdet.pipeline import describe_failure
from mmguard.ops.alarms import AlarmListener, read_alarms
from mmguard.targets.annotation_index import AnnotationIndex
from mmguard.targets.batch_check import check_batch
from mmguard.targets.image_targets import stray_values
from mmguard.targets.suspicions import INSTANCE_CODES, Experience

_SPARE_TRIES = 6
# Pixels of a batch of more than two. For each million, backward keeps 2 GB in a ResNet-50.
_WITH_BACKWARD, _FORWARD_ONLY = 0.3e6, 7e6


def dry_run(
    rehearsal: Rehearsal, split: str, known: Collection[str] = (), scores: bool = False
) -> Iterator[Finding]:
    """``known`` has the files whose faults have been reported already.

    With ``scores``, the metric gets the model's own predictions too.
    """
    problems, predicted = rehearsal.once(
        ("batch", split), lambda: _run_batch(rehearsal, split, known)
    )
    yield from problems
    if scores and predicted:
        _score(rehearsal, split, *predicted)


def check_later_pipeline(rehearsal: Rehearsal) -> Iterator[Finding]:
    """RTMDet's recipe switches to another pipeline for its last epochs."""
    hooks = entries(rehearsal.config.get("custom_hooks"), "custom_hooks")
    for path, steps in ((path, value) for path, key, value in hooks if key == "switch_pipeline"):
        trial = rehearsal.changed({f"{rehearsal.key_of('train')}.pipeline": steps})
        try:
            list(dry_run(trial, "train"))
        except Failure as error:
            subject = f"once the pipeline is switched, {error.problem.subject}"
            fix = "Change it as you changed the first pipeline."
            yield (
                replace(error.problem, subject=subject, severity=Severity.ERROR)
                .at(settings=(path,))
                .with_advice(fix)
            )


def _run_batch(
    rehearsal: Rehearsal, split: str, known: Collection[str]
) -> tuple[list[Finding], Any]:
    """Also return the indices, the batch and the outputs of a prediction."""
    dataset, setup = pipelines.pool_of(rehearsal, split), rehearsal.setup
    if not len(dataset):
        raise Skipped("it is empty")
    rehearsal.progress(f"Running a {split} batch on the CPU", 0, 0)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    size = min(setup.dialect.batch_setting(rehearsal.config, split)[1], len(dataset))
    loaded, problems = _load_samples(rehearsal, split, dataset, size, known)
    adapter = rehearsal.adapter()
    adapter.training = split == "train"
    samples, stage = list(loaded.values()), "training step" if adapter.training else "prediction"
    with _failing(rehearsal, split, f"the dry run's {stage} fails"):
        batch = setup.collate(rehearsal.config, split, copy.deepcopy(samples))
        pixels = max(
            1, *(image[0].numel() for s in adapter.list_samples(batch) for image in s.images), 1
        )
        whole, most = (
            min(len(samples), max(2, int(n / pixels))) for n in (_FORWARD_ONLY, _WITH_BACKWARD)
        )
        whole = most if rehearsal.original else whole
        for count in dict.fromkeys([most, whole]) if adapter.training else [whole]:
            batch = setup.collate(rehearsal.config, split, copy.deepcopy(samples[:count]))
            unfit = _repair(rehearsal, adapter, batch) if adapter.training else None
            if unfit:
                return [*problems, unfit], None
            outputs = _step(rehearsal, split, adapter, batch, backward=count == most)
    part = "" if whole == len(samples) else f"{whole} of "
    rehearsal.steps.append(
        f"Ran {part}{counted(len(samples), f'{split} sample')} through the model."
    )
    return problems, outputs and (list(loaded)[:whole], batch, outputs)


def normalise_random_layers(model: torch.nn.Module) -> None:
    """Let BatchNorm use the batch where it has no statistics, as they were not downloaded.

    Random layers without normalisation can overflow, which says nothing of the real run.
    """
    for module in model.modules():
        variance = getattr(module, "running_var", None)
        if model.training and variance is not None and bool((variance == 1).all()):
            module.training = True


def _load_samples(
    rehearsal: Rehearsal, split: str, dataset: Any, count: int, known: Collection[str]
) -> tuple[dict[int, Any], list[Finding]]:
    """Take them from both ends, as a concatenation may need one of each part."""
    samples: dict[int, Any] = {}
    failures: list[tuple[Finding, Exception]] = []
    for attempt in range(min(len(dataset), count + _SPARE_TRIES)):
        index = (attempt // 2 if attempt % 2 == 0 else -1 - attempt // 2) % len(dataset)
        try:
            with pipelines.impatient(dataset):
                samples[index] = dataset[index]
        except Exception as error:
            failures.append((describe_failure(error, index), error))
        if len(samples) == count or (not samples and len(failures) == _SPARE_TRIES):
            break
    new = [item for item in failures if not (samples and set(item[0].location.files) & set(known))]
    if not new:
        return samples, []
    first, cause = new[0]
    found = replace(
        replace(first, subject=f"the pipeline fails on {first.subject}"), severity=Severity.ERROR
    )
    if samples and split == "train" and len(failures) < len(samples):
        return samples, [replace(found, severity=Severity.WARNING).at(splits=(split,))]
    if not samples:
        subject = f"{first.facts.transform or 'the pipeline'} fails on every sample that was tried"
        fix = "That is a mistake in the config, and no fault of a sample."
        own = "" if first.advice.startswith("Fix the sample") else first.advice
        fix = f"{fix} {advice_for(cause) or own}".rstrip()
        found = (
            replace(found, subject=subject, action=Action.NONE)
            .at(files=(), batch=())
            .with_advice(fix)
        )
    text = f"{' '.join(first.details[:1])} {type(cause).__name__}"
    raise Failure(found.at(splits=(split,)), text, rehearsal.key_of(split), (0, len(samples)))


def _repair(rehearsal: Rehearsal, adapter: Any, batch: Any) -> Finding | None:
    """Take bad boxes out first, as the hook does. Return a fault of the batch that remains."""
    dataset, hook = rehearsal.dataset("train"), configured_hook(rehearsal.config)
    options = hook.get("num_classes"), hook.get("ignore_labels", ())
    space = find_label_space(adapter.model, rehearsal.model, leaves_of(dataset)[0], *options)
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
    found = replace(
        replace(unfit, subject=f"the dry run cannot use {unfit.subject}"), severity=severity
    )
    return found.at(splits=("train",))


def _step(rehearsal: Rehearsal, split: str, adapter: Any, batch: Any, backward: bool) -> Any:
    """Return the predictions. Only a fault is run again in full, to be sure of it and trace it."""
    state, listener = RandomState.read(), AlarmListener()
    normalise_random_layers(adapter.model.train(adapter.training))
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
            if not (isinstance(error, OpError) or nonfinite.check_error(error)):
                raise
            is_sound = False
    if is_sound:
        return None
    subject = f"the dry run's {'training step' if adapter.training else 'prediction'} fails"
    if rehearsal.original:
        raise Failure(Finding(Code.LOSS_NONFINITE, Action.NONE, subject), "", "model", (2,))
    case = FailedStep(SeenBatch(batch, state), None, (), RunProgress())
    evidence = gather(adapter, case)
    fault = evidence.first.fault
    if fault is None:
        return None
    if (fault.facts.operation, fault.facts.value) == ("one_hot", -1):
        raise Skipped("its focal loss takes the label -1 only on a GPU")
    files = tuple(file for sample in evidence.samples for file in sample.files)
    mixed = mixes_images(rehearsal.dataset(split))
    fault = explain(
        adapter,
        case,
        evidence,
        replace(fault, subject=subject).at(batch=files),
        lambda: mixed,
    )
    found = replace(replace(fault, details=fault.details + fault.evidence), severity=Severity.ERROR)
    module = fault.facts.module or (fault.facts.nan_origin or {}).get("module")
    raise Failure(found.at(splits=(split,)), "", f"model.{module}", (2,))


def _score(
    rehearsal: Rehearsal, split: str, indices: Sequence[int], batch: Any, outputs: Any
) -> None:
    try:
        scorer = rehearsal.scorer(split)
    except Skipped:
        return
    if scorer.reason_to_skip():
        return
    key = rehearsal.setup.dialect.metric_key.format(split)
    try:
        scorer.score_outputs(indices, batch, outputs)
    except Exception as error:
        subject, where = (
            "the metric fails, after all inference",
            dict(settings=(key,), splits=(split,)),
        )
        found = failure(error, Code.METRIC_ERROR, subject, key, depth=(3,), **where)
        if isinstance(found, Failure) and not scorer.is_stock:
            doubt = "It was given a single batch, which a metric of your own may not expect."
            details = (*found.problem.details, doubt)
            found.problem = replace(found.problem, severity=Severity.WARNING, details=details)
        raise found from error


@contextmanager
def _failing(rehearsal: Rehearsal, split: str, subject: str) -> Iterator[None]:
    """Count the modules that are entered, which says how far a failing step has come."""
    calls: list[None] = []
    handle = torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: calls.append(None))
    try:
        yield
    except Exception as error:
        model, where = rehearsal.adapter().model, dict(splits=(split,), depth=(1, len(calls)))
        raise failure(error, Code.STEP_ERROR, subject, "model", model, **where) from error
    finally:
        handle.remove()
