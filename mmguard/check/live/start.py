"""Run the checks that only read, for a run that is about to begin, and log what they find.

No dataset, transform, config, model or metric is called. Experiments are left to ``mmguard check``.
"""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from typing import Iterable, Sequence, cast

import numpy as np

from mmguard.check.live.project import LiveProject, image_paths
from mmguard.check.live.rules import channel_order, loaded_weights, metric_images
from mmguard.check.result import details, merged
from mmguard.check.runner import Check, Needs, all_checks, run_checks
from mmguard.check.search.paste import with_paste
from mmguard.config.files import parse_lineage
from mmguard.findings import Action, Code, Facts, Finding, Location, Severity, advise
from mmguard.integrations.mmdet.datasets import mixes_images
from mmguard.report.problems import advice_lines
from mmguard.report.text import render
from mmguard.targets.annotation_index import ADJECTIVES
from mmguard.targets.samples import Sample
from mmguard.training.guard import Guard
from mmguard.training.policy import Policy

_LOGGED_NOTES = {Code.LEARNING_RATE, Code.LR_SCHEDULE, Code.VAL_IS_TRAIN, Code.LOW_MAP}
_LOGGED_NOTES |= {Code.PARAMETER_UNTRAINED, Code.LOSS_UNUSED}
_GOES_ON = "Each batch is still checked."
# Findings that say that the loader leaves boxes out.
_OF_LOST_BOXES = {Code.DATA_EMPTY, Code.BOX_FILTERED, Code.BOX_FORMAT, Code.BOX_DEGENERATE}
_OF_LOST_BOXES |= {Code.BOX_OUTSIDE, Code.ANNOTATION_FORM}
_MANY = 0.25  # of the boxes: if so many seem lost, the first batches will show whether they are


class LiveCheck:
    """Some findings wait for the first batches.

    Attributes:
        doubtful: They stand unless a batch has boxes that they call lost. The files were read as
            the stock loader reads them, but that may have been edited.
        crowded: They wait for the number of anchors.
    """

    def __init__(self, guard: Guard, project: LiveProject) -> None:
        self._guard, self.project = guard, project
        self.doubtful: list[Finding] = []
        self.crowded: list[Finding] = []
        self._box_counts: dict[str, int] = {}  # by training image, if many boxes seem lost

    def before_training(self) -> None:
        project, runner = self.project, self.project.runner
        with self._guard.boundary.optional("check the config", _GOES_ON):
            project.file = parse_lineage(project.framework.live_file(runner) or "")
        only_reading = all_checks(Needs.SETTINGS, Needs.ANNOTATIONS, Needs.SCHEDULE)
        findings = self._run([*only_reading, metric_images, channel_order, loaded_weights])
        for item in findings:
            if item.code is Code.LEARNING_RATE and item.config_fixes and self._guard.run:
                self._guard.run.advised_lr.update(item.config_fixes[0].changes)
        self.crowded = [item for item in findings if item.code is Code.IMAGE_CROWDED]
        lost = [item for item in findings if item.code in _OF_LOST_BOXES]
        if lost and runner.iter < runner.max_iters:
            self._count_boxes()
            self.doubtful = lost if self._box_counts else []
        project.release()
        self.report([f for f in findings if f not in self.crowded + self.doubtful], may_stop=True)

    def check_checkpoint(self) -> None:
        """For a test, or for a run that resumes past its end and so never begins to train."""
        findings = self._run([loaded_weights])
        self.project.release()
        self.report(findings, may_stop=True)

    def see(self, samples: Sequence[Sample]) -> None:
        """Withdraw the doubtful findings if a sample has more boxes than they leave it."""
        if not self.doubtful:
            return
        if mixes_images(self.project.dataset("train")) and any(self._box_counts.values()):
            return  # the boxes may be those of other images
        for sample in samples:
            expected = self._box_counts.get(os.path.normpath(sample.file or ""))
            if expected is not None and sum(map(len, sample.instances)) > expected:
                self.doubtful = []

    def report(self, findings: Iterable[Finding], may_stop: bool = False) -> None:
        """Report what the guard would not find by itself. Only ``on_fault='raise'`` stops."""
        stop, project, reporter = None, self.project, self._guard.reporter
        for item in findings:
            # A stray box in the validation set does no harm to the run.
            is_stray = item.code in ADJECTIVES and "train" not in item.location.splits
            if item.action is not Action.NONE or is_stray:
                continue
            item = with_paste(project, item)
            if may_stop and not stop and item.severity is Severity.ERROR:
                stop = Policy(self._guard.options.on_fault).stop_for(_for_the_log(item))
                if stop:
                    continue
            log_finding(self._guard, item)
        steps = project.notes + project.omissions()
        project.notes, project.unchecked = [], {}
        if steps:
            reporter.log.note("mmguard has checked the set-up:", *steps, level=logging.DEBUG)
        if stop:
            reporter.stop(replace(stop, subject=f"the start: {stop.subject}"))

    def _run(self, checks: Sequence[Check]) -> list[Finding]:
        """Checkpoints and schedulers come in many forms, so an error there is only noted."""
        crashes = [outcome for outcome in run_checks(self.project, checks) if outcome.crash]
        if crashes:
            with self._guard.boundary.optional(f"check {crashes[0].title}", _GOES_ON):
                raise cast(Exception, crashes[0].crash)
        return merged(self.project.findings)

    def _count_boxes(self) -> None:
        for table in self.project.tables():
            if table.source.trains and table.used.sum() <= (1 - _MANY) * table.listed.sum():
                counts = np.bincount(table.image[table.used], minlength=len(table.files))
                self._box_counts.update(zip(image_paths(table), counts.tolist()))


def log_finding(guard: Guard, item: Finding) -> None:
    """Of the notes, only a few are worth a place in a run's log."""
    reporter = guard.reporter
    if item.severity is not Severity.NOTE:
        reporter.report(_for_the_log(item))
    elif item.code in _LOGGED_NOTES and item.code not in guard.options.silence:
        reporter.log.note(*render(_for_the_log(item), reporter.position).split("\n  "))


def _for_the_log(item: Finding) -> Finding:
    """Return it without its cases, and with its advice in lines."""
    advice, *rest = advice_lines(item.with_advice(item.advice.replace("\n", " "))) or [""]
    facts = Facts(count=item.count, severity=item.severity.value, splits=list(item.location.splits))
    location = Location(item.location.files)
    return Finding(
        item.code,
        Action.NONE,
        item.subject,
        tuple(details(item)),
        advise(advice),
        location,
        facts,
        tuple(rest),
    )
