"""The cheap part of the check, on the objects of a run that is about to begin.

It opens no image, draws no random number and changes nothing.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from importlib import import_module
from typing import Any, Iterator

import torch

from mmguard.checks.annotations import ADJECTIVES
from mmguard.checks.preflight.source import Form, Metric, Source
from mmguard.checks.preflight.survey import Survey
from mmguard.findings import Action, Code, as_stop
from mmguard.guard.run import Guard
from mmguard.hosts.datasets import leaves_of
from mmguard.hosts.preflight import sources
from mmguard.hosts.preflight.config import check_config, describe_model, model_settings
from mmguard.report.review import Review, Severity
from mmguard.report.review_text import as_finding
from mmguard.report.text import render


def check_live(
    runner: Any, generation: str, model: torch.nn.Module, dataset: Any, num_classes: int | None
) -> Review:
    host = import_module(f"mmguard.hosts.{generation}.setup")
    config, review = host.live_config(runner), Review()
    review.add(check_config(host, config, runner.world_size, _has_statistics(model)))
    facts = describe_model(model_settings(config), num_classes, model)
    parts = list(_describe(host, config, "train", dataset, Metric()))
    for validation in host.live_validation(runner):
        parts += _describe(host, config, "val", *validation)
    survey = Survey(review, facts, [source for source, _ in parts])
    for source, dataset in parts:
        if source.form is not Form.OTHER:
            survey.read(source, getattr(getattr(dataset, "coco", None), "dataset", None))
    survey.compare()
    return review


def tell(review: Review, guard: Guard, logger: logging.Logger) -> None:
    """Report what the guard would not find by itself. Stop if nothing is left to train on."""
    stop = None
    for item in review.problems:
        # A stray box in the validation set does no harm to the run.
        is_stray = item.code in ADJECTIVES and "train" not in item.splits
        if item.action is not Action.NONE or is_stray:
            continue
        finding = as_finding(item)
        if item.severity is Severity.NOTE:
            # Only now is the number of GPUs known.
            if item.code is Code.LEARNING_RATE and item.code.value not in guard.options.silence:
                logger.info(render(finding, None))
        elif item.facts.get("futile"):
            stop = stop or as_stop(finding, "there is nothing to learn from")
        elif item.severity is Severity.ERROR and guard.options.on_fault == "raise" and not stop:
            stop = as_stop(finding, "on_fault is 'raise'")
        else:
            guard.report(finding)
    if stop:
        guard.stop(replace(stop, subject=f"the start: {stop.subject}"))


def _describe(
    host: Any, config: Any, split: str, whole: Any, metric: Metric
) -> Iterator[tuple[Source, Any]]:
    datasets, stray = leaves_of(whole), sources.stray_classes({}, config)
    for number, dataset in enumerate(datasets, 1):
        place = f"the {split} data set" + f", part {number}" * (len(datasets) > 1)
        try:
            settings = {**host.live_settings(dataset), "pipeline": sources.live_pipeline(dataset)}
            source = host.describe(split, place, type(dataset), settings)
        except (AttributeError, TypeError):  # a data set need be no more than a list
            source = Source(split, place, type(dataset).__name__, Form.OTHER, "", ())
        scored_by = metric if source.form is Form.COCO else Metric()
        yield replace(source, metric=scored_by, stray_classes=stray), dataset


def _has_statistics(model: torch.nn.Module) -> bool:
    """Say whether weights have been loaded in some way that the config does not show."""
    frozen = (module for module in model.modules() if getattr(module, "norm_eval", False))
    buffers = (item for module in frozen for item in module.named_buffers())
    return any(name.endswith("running_mean") and bool(value.any()) for name, value in buffers)
