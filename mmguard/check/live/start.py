"""The rules on settings, files and loaded weights, for a run that is about to begin.

They only read. No dataset, transform, config, model or metric is called: experiments that do so
are left to ``mmguard check``.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from importlib import import_module
from typing import Any, Callable, Iterable, Mapping

import torch

from mmguard.boundary import is_from_signal
from mmguard.check.live.annotations import LiveAnnotations
from mmguard.check.live.split_watch import check_channel_order
from mmguard.check.live.weights import Loaded, check_loaded
from mmguard.check.project import Rehearsal
from mmguard.check.result import Review
from mmguard.check.rules.settings import check_config
from mmguard.check.rules.stepping import judge_curve
from mmguard.check.search.trials import with_paste
from mmguard.check.text import as_finding
from mmguard.config.files import parse_lineage
from mmguard.findings import Action, Code, Finding, Severity, quote
from mmguard.integrations import installed_generation
from mmguard.report.text import render
from mmguard.targets.annotation_index import ADJECTIVES
from mmguard.training.guard import Guard
from mmguard.training.policy import Policy

_LOGGED_NOTES = {Code.LEARNING_RATE, Code.LR_SCHEDULE, Code.VAL_IS_TRAIN}
_GOES_ON = "Each batch is still checked."


class LiveCheck:
    """``datasets`` has the built ones, by split.

    Attributes:
        annotations: Some of their findings wait for the first batches.
    """

    def __init__(
        self, guard: Guard, runner: Any, adapter: Any, datasets: Mapping[str, Any]
    ) -> None:
        setup = self._setup = import_module(f"mmguard.integrations.{installed_generation()}.setup")
        self.rehearsal = Rehearsal(setup, setup.live_config(runner), gpus=runner.world_size)
        self._guard, self._runner, self._model = guard, runner, adapter.model
        self.rehearsal.is_live = True
        self.rehearsal.give("adapter", adapter)
        for split, dataset in datasets.items():
            self.rehearsal.give(("dataset", split), dataset)
        self.annotations = LiveAnnotations(self.rehearsal)

    def before_training(self, loaded: Loaded | None) -> None:
        rehearsal, setup, runner = self.rehearsal, self._setup, self._runner
        review, optional = Review(), self._guard.boundary.optional
        with optional("check the config", _GOES_ON):
            rehearsal.file = parse_lineage(setup.live_file(runner) or "")
            review.add(check_config(rehearsal, bool(loaded) or _has_statistics(self._model)))
        with optional("check the datasets", _GOES_ON):
            validated = list(setup.live_validation(runner))
            self.annotations.read(self._guard.options.num_classes, validated)
            review.add(self.annotations.certain(has_batches=runner.iter < runner.max_iters))
            review.add(self.annotations.check_metric_file(setup.live_metric_images(runner)))
            for dataset, _ in validated:
                review.add(check_channel_order(rehearsal, dataset))
        review.add(self._attempt("the weights", lambda: self._check_weights(loaded, "train")))
        curve = setup.schedulers.live_curve
        review.add(self._attempt("the schedule", lambda: judge_curve(rehearsal, curve(runner))))
        self.report(review.problems, may_stop=True)

    def check_checkpoint(self, loaded: Loaded | None, split: str) -> None:
        """For a test, or for a run that resumes past its end and so never begins to train."""
        problems = self._attempt("the weights", lambda: self._check_weights(loaded, split))
        self.report(problems, may_stop=True)

    def report(self, problems: Iterable[Finding], may_stop: bool = False) -> None:
        """Report what the guard would not find by itself. Only ``on_fault='raise'`` stops."""
        stop, reporter, options = None, self._guard.reporter, self._guard.options
        for item in problems:
            # A stray box in the validation set does no harm to the run.
            is_stray = item.code in ADJECTIVES and "train" not in item.location.splits
            if item.action is not Action.NONE or is_stray:
                continue
            finding = as_finding(with_paste(self.rehearsal, item))
            as_stop = Policy(options.on_fault).stop_for(finding) if may_stop else None
            if item.severity is Severity.NOTE:
                if item.code in _LOGGED_NOTES and item.code.value not in options.silence:
                    reporter.log.note(*render(finding, reporter.position).split("\n  "))
            elif item.severity is Severity.ERROR and as_stop and not stop:
                stop = as_stop
            else:
                reporter.report(finding)
        steps, self.rehearsal.steps = self.rehearsal.steps, []
        if steps:
            reporter.log.note("mmguard has checked the set-up:", *steps, level=logging.DEBUG)
        if stop:
            reporter.stop(replace(stop, subject=f"the start: {stop.subject}"))

    def _check_weights(self, loaded: Loaded | None, split: str) -> Iterable[Finding]:
        length = self._setup.live_length(self._runner) if split == "train" else None
        self.rehearsal.give("length", length)
        return check_loaded(self.rehearsal, loaded, split)

    def _attempt(self, title: str, rule: Callable[[], Iterable[Finding]]) -> list[Finding]:
        """Checkpoints and schedulers come in many forms, and an unknown one is no fault."""
        try:
            return list(rule())
        except Exception as error:
            if is_from_signal(error):
                raise
            self.rehearsal.steps.append(f"Not checked: {title}, as it raised {quote(error)}.")
            return []


def _has_statistics(model: torch.nn.Module) -> bool:
    """Return whether weights have been loaded in some way that the config does not show."""
    frozen = (module for module in model.modules() if getattr(module, "norm_eval", False))
    buffers = (item for module in frozen for item in module.named_buffers())
    return any(name.endswith("running_mean") and bool(value.any()) for name, value in buffers)
