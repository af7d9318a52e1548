"""The whole check, from a config file."""

from __future__ import annotations

import io
import os
import shlex
import sys
import time
import traceback
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from importlib import import_module
from itertools import count
from typing import Any, Collection, Iterator, Mapping, NamedTuple, Sequence

from mmguard.check.data_stage import DataStage
from mmguard.check.experiments import run_experiments
from mmguard.check.project import Rehearsal
from mmguard.check.result import Review
from mmguard.check.rules.checkpoints import (
    without_downloads,
)
from mmguard.check.rules.images import ProgressCallback
from mmguard.check.rules.settings import check_config
from mmguard.check.runner import Job
from mmguard.check.search.trials import with_paste
from mmguard.config.dialects import MMDET2, MMDET3
from mmguard.config.tree import plain
from mmguard.errors import advice_for
from mmguard.findings import Finding, GuardError, Severity, one_line, quote
from mmguard.integrations import installed_generation
from mmguard.integrations.mmdet.adapter import quietly
from mmguard.integrations.mmdet.classes import configured_hook
from mmguard.integrations.mmdet.config_files import read_with_lineage
from mmguard.integrations.versions import require_framework

_REREAD_SECONDS = 15  # beyond which the annotations are not read again to try a fix


class Request(NamedTuple):
    """The command's arguments."""

    file: str
    overrides: Sequence[str] = ()
    checkpoint: str | None = None
    quick: bool = False
    ignore: Collection[str] = ()
    gpus: int | None = None
    page: bool = False
    box_formats: Sequence[tuple[str, str]] = ()  # by annotation file, where "" stands for all


def check(request: Request, progress: ProgressCallback) -> Review:
    """Raises ``GuardError`` if the config cannot be checked."""
    with checking(request) as setup:
        rehearsal = read_config(setup, request)
        rehearsal.progress = progress
        review = rehearse(rehearsal, request)
        offer_conversion(review, request, {})
        return review


def offer_conversion(review: Review, request: Request, originals: Mapping[str, str]) -> None:
    """Add the command that converts the boxes. ``originals`` has the user's file for each copy."""
    formats = dict(request.box_formats)
    for file, name in filter(None, (item.facts.box_format for item in review.problems)):
        formats[originals.get(file, file)] = name
    folders = (f"converted_{number}" if number > 1 else "converted" for number in count(1))
    words = ["mmguard", "check", request.file]
    words += ["--cfg-options", *request.overrides] if request.overrides else []
    words += ["--checkpoint", request.checkpoint] if request.checkpoint else []
    words += ["--fix", next(folder for folder in folders if not os.path.lexists(folder))]
    for file, name in formats.items():
        words += ["--box-format", f"{file}={name}" if file else name]
    offer = "If that is the format, this converts a copy:\n" + " ".join(map(shlex.quote, words))
    review.problems = [
        item.with_advice(f"{item.advice} {offer}") if item.facts.box_format else item
        for item in review.problems
    ]


@contextmanager
def checking(request: Request) -> Iterator[Any]:
    """Give the generation's ``setup``, with the framework silent and offline."""
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_OFFLINE="1")
    with quietly(), without_downloads():
        require_framework("a check")
        try:
            setup = import_module(f"mmguard.integrations.{installed_generation()}.setup")
        except ImportError as error:
            raise GuardError(f"a check needs MMDetection's environment: {error}") from error
        try:
            yield setup
        except (GuardError, OSError):
            raise
        except Exception as error:
            origin = traceback.extract_tb(error.__traceback__)[-1]
            raise GuardError(
                f"cannot check {request.file}, probably for a setting of an unusual type: "
                f"{type(error).__name__}: {one_line(error)}\n"
                f"Raised at {origin.filename}:{origin.lineno}: {origin.line}"
            ) from error


def check_without_data(rehearsal: Rehearsal) -> list[Finding]:
    job = Job(rehearsal, Review(), quick=True)
    DataStage(job).compare()
    return [*check_config(rehearsal), *job.review.problems]


def rehearse(rehearsal: Rehearsal, request: Request) -> Review:
    silenced = configured_hook(rehearsal.config).get("silence")
    silenced = silenced if isinstance(silenced, (list, tuple, set)) else ()
    review = Review(
        request.file, steps=rehearsal.steps, ignored={*request.ignore, *map(str, silenced)}
    )
    job = Job(rehearsal, review, request.quick, check_without_data)
    settings = job.confirmed(list(check_config(rehearsal)), check_config)
    began, data = time.monotonic(), DataStage(job)
    data.read()
    data.compare()
    if time.monotonic() - began - data.image_seconds < _REREAD_SECONDS:
        review.problems = job.confirmed(review.problems, _check_annotations)
    review.add(settings)
    run_experiments(job, data)
    if request.page:
        from mmguard.check.page.gather import gather_overview

        review.overview = gather_overview(job, data)
    if "train" in rehearsal.splits and not request.checkpoint:
        review.problems = [_for_training(item) for item in review.problems]
    review.problems = [with_paste(rehearsal, item) for item in review.problems]
    review.close()
    return review


def _check_annotations(rehearsal: Rehearsal) -> Iterator[Finding]:
    job = Job(rehearsal, Review(), quick=True)
    data = DataStage(job)
    data.read()
    data.compare()
    return iter(job.review.problems)


def _for_training(found: Finding) -> Finding:
    """Training never touches the test split."""
    is_apart = found.location.splits == ("test",) and found.severity is Severity.ERROR
    return replace(found, severity=Severity.WARNING) if is_apart else found


def read_config(setup: Any, request: Request) -> Rehearsal:
    sys.path.append(os.getcwd())  # for custom_imports
    file = request.file
    try:
        config, lineage = read_with_lineage(setup, file)
        config = plain(dict(setup.activate(setup.merge_options(config, request.overrides)).items()))
    except Exception as error:
        _release(error)
        lines = f"cannot read {file}: {quote(error)}", vars(error).get("config_line")
        raise GuardError("\n".join(filter(None, (*lines, advice_for(error))))) from error
    if not setup.dialect.datasets(config):
        other_dialect = MMDET2 if setup.dialect is MMDET3 else MMDET3
        keys, other = other_dialect.typical_keys, other_dialect.name
        is_other = any(key in config for key in keys)
        hint = f" It is for {other}; check it in such an environment." if is_other else ""
        raise GuardError(f"{file} has no dataset to check.{hint}")
    config.setdefault(
        "work_dir", os.path.join("work_dirs", os.path.splitext(os.path.basename(file))[0])
    )
    return Rehearsal(setup, config, lineage, request.checkpoint, request.gpus)


def _release(error: BaseException | None) -> None:
    """MMCV 1.x leaves a temporary file in these frames, which prints a traceback as it goes."""
    with redirect_stderr(io.StringIO()):
        while error:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
