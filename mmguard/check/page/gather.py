"""Gather what the page shows besides the findings, once the experiments have run."""

from __future__ import annotations

from typing import NoReturn

from mmguard.check.data_stage import DataStage
from mmguard.check.page.overview import Overview, split_statistics
from mmguard.check.page.samples import show_samples
from mmguard.check.project import Failure, Skipped
from mmguard.check.runner import Job
from mmguard.findings import quote


def gather_overview(job: Job, data: DataStage) -> Overview:
    """It adds no finding. A part that cannot be had is left out, with the reason."""
    rehearsal, overview = job.rehearsal, Overview(gpus=job.rehearsal.gpus or 1)
    twins = [split for split in rehearsal.splits if split not in data.splits]
    for split in data.splits:
        tables = [table for table in data.tables if table.source.split == split]
        if tables:
            title = ", ".join([split, *twins * (split == "val")])
            overview.splits.append(split_statistics(title, tables))
    try:
        overview.curve = rehearsal.once("curve", lambda: _unstepped(job))
    except (Skipped, Failure) as error:
        overview.no_curve = _reason(error)
    try:
        _require_samples(job)
        tables = [table for table in data.tables if table.source.trains]
        overview.samples, overview.no_preprocessor = show_samples(rehearsal, tables)
    except Exception as error:  # what the user's code holds is not always what mmguard expects
        overview.no_samples = _reason(error)
    if not (overview.no_curve or (overview.curve and overview.curve.points)):
        overview.curve, overview.no_curve = None, "the config has no learning rate or no schedule"
    return overview


def _unstepped(job: Job) -> NoReturn:
    _require_training(job)
    if job.rehearsal.checkpoint:
        raise Skipped("--checkpoint checks a test, and no training")
    raise Skipped("the errors come first")


def _require_samples(job: Job) -> None:
    _require_training(job)
    if job.quick:
        raise Skipped("--quick opens no image")
    if not job.rehearsal.has_dataset("train"):
        raise Skipped("the errors keep the training dataset from being built")


def _require_training(job: Job) -> None:
    if "train" not in job.rehearsal.splits:
        raise Skipped("the config has no training dataset")


def _reason(error: Exception) -> str:
    if isinstance(error, Failure):
        return error.problem.subject
    return str(error) if isinstance(error, Skipped) else f"it raised {quote(error)}"
