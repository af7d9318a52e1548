"""Run one batch through the real pipeline and model, on a CPU, under the operation checker."""

from __future__ import annotations

import itertools
import re
from dataclasses import replace
from typing import Any, Callable, Collection

import torch

from mmguard.advice import RunProgress
from mmguard.diagnosis.evidence import FailedStep, SeenBatch, gather
from mmguard.diagnosis.isolation import RandomState
from mmguard.diagnosis.missing_values import without_filled_inputs
from mmguard.diagnosis.verdict import Context, explain
from mmguard.findings import Action, Code, Finding, one_line
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.pipeline import describe_failure
from mmguard.integrations.mmdet.preflight.job import raised
from mmguard.patches import Patches
from mmguard.report.problems import Problem, Severity
from mmguard.targets.annotation_index import AnnotationIndex
from mmguard.targets.batch_check import check_batch
from mmguard.targets.labels import LabelSpace
from mmguard.training.oom import is_out_of_memory

_TRIES, _DRAWS = 8, 100
_NEEDS_NETWORK = re.compile(r"it would download|huggingface\.co|[Oo]ffline mode")
_NEEDS_GPU = re.compile(r"(?i)\bcuda\b|\bgpus?\b|\bcpu\b.*not (found|supported)|not.* (on|for) cpu")


class Skipped(Exception):
    """The dry run cannot tell anything here. Its text says why."""


def load_samples(
    dataset: Any, count: int, known: Collection[str]
) -> tuple[list[Any], list[Problem]]:
    """Take them from both ends, as a concatenation may need one of each part.

    ``known`` has the files whose faults have been reported already.
    """
    samples: list[Any] = []
    failures: list[Finding] = []
    for attempt in range(_TRIES):
        index = (attempt // 2 if attempt % 2 == 0 else -1 - attempt // 2) % len(dataset)
        try:
            with _impatient(dataset):
                samples.append(dataset[index])
        except Exception as error:
            failures.append(describe_failure(error, index))
        if len(samples) == count:
            break
    new = [item for item in failures if not (samples and set(item.files) & set(known))]
    severity = Severity.WARNING if samples and count > 1 else Severity.ERROR
    return samples, [
        Problem.of(replace(item, subject=f"the pipeline fails on {item.subject}"), severity)
        for item in new[:1]
    ]


def run_batch(
    adapter: Any, collate: Callable[[], Any], space: LabelSpace, mixed: bool
) -> list[Problem]:
    """Raises ``Skipped``. As under the hook, bad boxes are dropped first.

    ``mixed`` says whether a sample is made of several images.
    """
    stage = "training step" if adapter.training else "prediction"
    adapter.model.train(adapter.training)
    _normalise_random_layers(adapter.model)
    try:
        batch = collate()
        samples = adapter.list_samples(batch)
        if adapter.training:
            annotations = AnnotationIndex(mixes_images=mixed)
            report = check_batch(samples, space, lambda: annotations, adapter.advice)
            findings = [*without_filled_inputs(report.findings, adapter, batch)]
            findings += report.repair(samples)
            unfit = [item for item in findings if item.action is not Action.DROP]
            if unfit:
                subject = f"the dry run cannot use {unfit[0].subject}"
                severity = Severity.ERROR if unfit[0].action is Action.STOP else Severity.WARNING
                return [Problem.of(replace(unfit[0], subject=subject), severity)]
        case = FailedStep(SeenBatch(batch, RandomState.read()), None, (), RunProgress())
        evidence = gather(adapter, case)
    except Exception as error:
        reason = beyond_this_machine(error)
        if reason:
            raise Skipped(reason) from error
        return [raised(error, Code.STEP_ERROR, f"the dry run's {stage} fails")]
    fault = evidence.first.fault
    if fault is None:
        return []
    if (fault.facts.operation, fault.facts.value) == ("one_hot", -1):
        raise Skipped("its focal loss takes the label -1 only on a GPU")
    files = tuple(file for sample in samples for file in sample.files)
    fault = replace(fault, subject=f"the dry run's {stage} fails", batch=files)
    fault = explain(adapter, case, evidence, fault, Context(lambda: mixed))
    return [Problem.of(replace(fault, details=fault.details + fault.evidence), Severity.ERROR)]


def beyond_this_machine(error: Exception) -> str:
    """Return the reason, if ``error`` comes from having no GPU or no network, and is no mistake."""
    if _NEEDS_NETWORK.search(str(error)):
        return "it would download weights"
    if is_out_of_memory(error) or _NEEDS_GPU.search(str(error)):
        return f"it does not run on this CPU ({one_line(error)})"
    return ""


def _impatient(dataset: Any) -> Patches:
    """Where a pipeline leaves nothing, datasets draw another sample: on 2.x, for ever."""
    draws = itertools.count(1)

    def draw(stock: Callable[..., int], *args: Any) -> int:
        if next(draws) > _DRAWS:
            raise ValueError(f"its pipeline left nothing of {_DRAWS} samples in a row")
        return stock(*args)

    patches = Patches()
    for part in leaves_of(dataset):
        if hasattr(part, "_rand_another"):
            patches.wrap(part, "_rand_another", draw)
    return patches


def _normalise_random_layers(model: torch.nn.Module) -> None:
    """Let BatchNorm use the batch where it has no statistics, as they were not downloaded.

    Random layers without normalisation can overflow, which says nothing of the real run.
    """
    for module in model.modules():
        variance = getattr(module, "running_var", None)
        if model.training and variance is not None and bool((variance == 1).all()):
            module.training = True
