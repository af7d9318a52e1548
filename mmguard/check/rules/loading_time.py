"""What it costs to load a training sample, and where."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from mmguard.check import pipelines
from mmguard.check.project import Project
from mmguard.check.rules.dry_run import batch_runs
from mmguard.check.runner import Needs, check
from mmguard.findings import Code, Finding, Severity, listing
from mmguard.report.problems import problem

_LARGE = 4e6  # pixels of a file
_WASTEFUL, _VERY_WASTEFUL = 16, 100  # pixels of a file, for each that the network gets
_SLOW = 1.0  # seconds of CPU time for a sample


@check("the loading time", Needs.SAMPLES, Code.LOADING_SLOW, splits=["train"], after=[batch_runs])
def loading_time(project: Project, split: str) -> Iterator[Finding]:
    """Training will probably wait for its data. The message gives the CPU time of a sample, and
    the share of each transform.

    It is a note if files of 4 megapixels or more have 16 times the pixels that the network gets,
    and a warning from 100 times. It is also a note if a sample takes a second of CPU time.
    """
    found = pipelines.drawn(project, split)
    total = sum(found.seconds.values())
    if not (total and found.areas):
        return
    slowest = sorted(found.seconds, key=found.seconds.__getitem__, reverse=True)[:3]
    shares = listing(f"{found.seconds[name] / total:.0%} in {name}" for name in slowest)
    seconds = total / len(found.draws)
    loaded, given = np.median(found.areas), np.median([d.image[0].size for d in found.draws])
    severity, subject = Severity.NOTE, f"loading is slow, most of all in {slowest[0]}"
    advice = "Do that work once before training."
    if loaded >= max(_LARGE, _WASTEFUL * given):
        severity = Severity.WARNING if loaded >= _VERY_WASTEFUL * given else Severity.NOTE
        subject = f"files of {loaded / 1e6:.0f} megapixels become inputs of {given / 1e6:.2g}"
        advice = "Save smaller copies of the images, or tiles, and scale the annotations to them."
    elif seconds < _SLOW:
        return
    cost = f"A sample takes {seconds * 1000:,.0f} ms of CPU time here: {shares}."
    advice += " Or use more dataloader workers."
    yield problem(severity, Code.LOADING_SLOW, subject, cost, fix=advice, splits=(split,))
