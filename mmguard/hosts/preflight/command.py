"""The whole check, from a config file."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from contextlib import contextmanager
from importlib import import_module
from typing import Any, Iterator, NoReturn, Sequence

import torch

from mmguard import _hook_adapter
from mmguard.checks.preflight.images import Progress
from mmguard.findings import GuardError
from mmguard.hosts.bench import quietly
from mmguard.hosts.preflight.config import check_config
from mmguard.hosts.preflight.data_stage import DataStage
from mmguard.hosts.preflight.dry_run import Skipped
from mmguard.hosts.preflight.job import Job, one_line
from mmguard.hosts.preflight.model_stage import ModelStage
from mmguard.patches import Patch
from mmguard.report.review import Review


def check(
    file: str, overrides: Sequence[str], checkpoint: str | None, quick: bool, progress: Progress
) -> Review:
    """Raises ``GuardError`` if the config cannot be checked."""
    with quietly(), _offline():
        try:
            host = import_module(f"mmguard.hosts.{_hook_adapter()}.setup")
        except ImportError as error:
            raise GuardError(f"a check needs MMDetection's environment: {error}") from error
        try:
            job = Job(host, _read(host, file, overrides), Review(file), quick, progress)
            job.review.add(check_config(host, job.config))
            data, model = DataStage(job), ModelStage(job)
            data.read()
            data.compare()
            model.load(checkpoint)
            model.run(data.built)
        except GuardError:
            raise
        except Exception as error:
            origin = traceback.extract_tb(error.__traceback__)[-1]
            raise GuardError(
                f"cannot check {file}, probably for a setting of an unusual type: "
                f"{type(error).__name__}: {one_line(error)}\n"
                f"Raised at {origin.filename}:{origin.lineno}: {origin.line}"
            ) from error
    return job.review


def _read(host: Any, file: str, overrides: Sequence[str]) -> Any:
    sys.path.append(os.getcwd())  # for custom_imports
    try:
        config, parsed = host.read_config(file), argparse.Namespace()
        host.DictAction(["--cfg-options"], "values")(None, parsed, overrides)
        config.merge_from_dict(parsed.values)
        config = host.activate(config)
    except Exception as error:
        _release(error)
        raise GuardError(
            f"cannot read {file}: {type(error).__name__}: {one_line(error)}"
        ) from error
    if not list(host.splits(config)):
        key, other = host.OTHER_GENERATION
        hint = f" It is for {other}; check it in such an environment." if key in config else ""
        raise GuardError(f"{file} has no data set to check.{hint}")
    return config


def _release(error: BaseException | None) -> None:
    """MMCV 1.x leaves a temporary file in these frames, which prints a traceback as it goes."""
    with Patch(sys, "unraisablehook", lambda _: None):
        while error:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__


@contextmanager
def _offline() -> Iterator[None]:
    """Stop the downloads that a model starts by itself, past ``without_pretraining``."""

    def refuse(url: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise Skipped(f"it would download {url}")

    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_OFFLINE="1")
    with Patch(torch.hub, "download_url_to_file", refuse):
        yield
