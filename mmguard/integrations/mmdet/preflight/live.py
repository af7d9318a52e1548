"""The cheap part of the check, on the objects of a run that is about to begin.

It opens no image, draws no random number and changes nothing.
"""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import Any, Iterator

import torch

from mmguard.annotations.source import Form, Metric, Source
from mmguard.findings import Action, Code, as_stop
from mmguard.integrations import installed_generation
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.preflight import sources
from mmguard.integrations.mmdet.preflight.config import check_config, describe_model, model_settings
from mmguard.preflight.dataset_checker import DatasetChecker
from mmguard.preflight.review import Review
from mmguard.preflight.review_text import as_finding
from mmguard.report.problems import Severity
from mmguard.report.text import render
from mmguard.targets.annotation_index import ADJECTIVES
from mmguard.training.run import GuardedRun


def check_live(
    runner: Any, model: torch.nn.Module, dataset: Any, num_classes: int | None
) -> Review:
    setup = import_module(f"mmguard.integrations.{installed_generation()}.setup")
    config, review = setup.live_config(runner), Review()
    review.add(check_config(setup, config, runner.world_size, _has_statistics(model)))
    facts = describe_model(model_settings(config), num_classes, model)
    parts = list(_describe(setup, config, "train", dataset, Metric()))
    for validation in setup.live_validation(runner):
        parts += _describe(setup, config, "val", *validation)
    checker = DatasetChecker(review, facts, [source for source, _ in parts])
    for source, dataset in parts:
        if source.form is not Form.OTHER:
            checker.read(source, getattr(getattr(dataset, "coco", None), "dataset", None))
    checker.compare()
    return review


def report_review(review: Review, run: GuardedRun) -> None:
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
            if item.code is Code.LEARNING_RATE and item.code.value not in run.options.silence:
                run.reporter.log.note(*render(finding, None).split("\n  "))
        elif item.facts.leaves_nothing:
            stop = stop or as_stop(finding, "there is nothing to learn from")
        elif item.severity is Severity.ERROR and run.policy.stop_for(finding) and not stop:
            stop = run.policy.stop_for(finding)
        else:
            run.reporter.report(finding)
    if stop:
        run.reporter.stop(replace(stop, subject=f"the start: {stop.subject}"))


def _describe(
    setup: Any, config: Any, split: str, whole: Any, metric: Metric
) -> Iterator[tuple[Source, Any]]:
    datasets, stray = leaves_of(whole), sources.stray_classes({}, config)
    for number, dataset in enumerate(datasets, 1):
        key_path = f"the {split} dataset" + f", part {number}" * (len(datasets) > 1)
        try:
            settings = {**setup.live_settings(dataset), "pipeline": sources.live_pipeline(dataset)}
            source = setup.describe(split, key_path, type(dataset), settings)
        except (AttributeError, TypeError):  # a dataset need be no more than a list
            source = Source(split, key_path, type(dataset).__name__, Form.OTHER, "", ())
        scored_by = metric if source.form is Form.COCO else Metric()
        yield replace(source, metric=scored_by, stray_classes=stray), dataset


def _has_statistics(model: torch.nn.Module) -> bool:
    """Return whether weights have been loaded in some way that the config does not show."""
    frozen = (module for module in model.modules() if getattr(module, "norm_eval", False))
    buffers = (item for module in frozen for item in module.named_buffers())
    return any(name.endswith("running_mean") and bool(value.any()) for name, value in buffers)
