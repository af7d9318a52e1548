"""The whole check, from a config file."""

from __future__ import annotations

import argparse
import io
import os
import sys
import traceback
from contextlib import contextmanager, redirect_stderr
from importlib import import_module
from typing import Any, Iterator, NoReturn, Sequence

import torch

from mmguard.findings import GuardError, one_line
from mmguard.integrations import installed_generation
from mmguard.integrations.mmdet.adapter import quietly
from mmguard.integrations.mmdet.preflight.config import check_config
from mmguard.integrations.mmdet.preflight.data_stage import DataStage
from mmguard.integrations.mmdet.preflight.dry_run import Skipped
from mmguard.integrations.mmdet.preflight.job import Job
from mmguard.integrations.mmdet.preflight.model_stage import ModelStage
from mmguard.patches import Patches
from mmguard.preflight.images import ProgressCallback
from mmguard.preflight.review import Review


def check(
    file: str,
    overrides: Sequence[str],
    checkpoint: str | None,
    quick: bool,
    progress: ProgressCallback,
) -> Review:
    """Raises ``GuardError`` if the config cannot be checked."""
    with quietly(), _offline():
        try:
            setup = import_module(f"mmguard.integrations.{installed_generation()}.setup")
        except ImportError as error:
            raise GuardError(f"a check needs MMDetection's environment: {error}") from error
        try:
            job = Job(setup, _read(setup, file, overrides), Review(file), quick, progress)
            job.review.add(check_config(setup, job.config))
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


def _read(setup: Any, file: str, overrides: Sequence[str]) -> Any:
    sys.path.append(os.getcwd())  # for custom_imports
    try:
        config, parsed = setup.read_config(file), argparse.Namespace()
        setup.DictAction(["--cfg-options"], "values")(None, parsed, overrides)
        config.merge_from_dict(parsed.values)
        config = setup.activate(config)
    except Exception as error:
        _release(error)
        raise GuardError(
            f"cannot read {file}: {type(error).__name__}: {one_line(error)}"
        ) from error
    if not list(setup.splits(config)):
        key, other = setup.OTHER_GENERATION
        hint = f" It is for {other}; check it in such an environment." if key in config else ""
        raise GuardError(f"{file} has no dataset to check.{hint}")
    return config


def _release(error: BaseException | None) -> None:
    """MMCV 1.x leaves a temporary file in these frames, which prints a traceback as it goes."""
    with redirect_stderr(io.StringIO()):
        while error:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__


@contextmanager
def _offline() -> Iterator[None]:
    """Stop the downloads that a model starts by itself, past ``without_pretraining``."""

    def refuse(url: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise Skipped(f"it would download {url}")

    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_OFFLINE="1")
    with Patches().set(torch.hub, "download_url_to_file", refuse):
        yield
