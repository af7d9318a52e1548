"""The whole check of a config: run the checks, try their fixes, and gather the result."""

from __future__ import annotations

import ast
import itertools
import os
import shlex
import traceback
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

import torch

from mmguard.boundary import ignoring_errors
from mmguard.check.checkpoints import without_downloads
from mmguard.check.page.overview import gather_overview
from mmguard.check.project import Project
from mmguard.check.result import Result, merged
from mmguard.check.runner import Needs, all_checks, run_checks
from mmguard.check.search.paste import with_paste
from mmguard.check.search.trials import Trials
from mmguard.config.dialects import Config
from mmguard.data.probes import ProgressCallback, no_progress
from mmguard.data.summary import DatasetSummary, summarise
from mmguard.diagnosis.isolation import replaying
from mmguard.findings import Finding, GuardError, Severity, counted, listing, quote
from mmguard.integrations.mmdet.adapter import quietly
from mmguard.integrations.mmdet.classes import configured_hook
from mmguard.integrations.mmdet.config_files import open_config
from mmguard.integrations.mmdet.framework import Framework, installed_framework
from mmguard.integrations.versions import require_framework
from mmguard.patches import Patches

_NOT_IF_QUICK = Needs.IMAGES, Needs.TARGETS, Needs.SAMPLES


class Request(NamedTuple):
    """The command's arguments. ``config`` stands in for the content of ``file``."""

    file: str
    overrides: Sequence[str] = ()
    checkpoint: str | None = None
    quick: bool = False
    ignore: Collection[str] = ()
    gpus: int | None = None
    strict: bool = False
    verbose: bool = False
    page: bool = False
    box_formats: Sequence[tuple[str, str]] = ()  # by annotation file, where "" stands for all
    decisions: str = ""
    config: Config | None = None
    progress: ProgressCallback = no_progress
    overfit: bool = False


def check_config_file(request: Request) -> Result:
    """Raises ``GuardError`` if the config cannot be checked."""
    with checking(request) as framework:
        result = check_project(open_project(framework, request), request)
        offer_conversion(result, request, {})
        return result


@contextmanager
def checking(request: Request) -> Iterator[Framework]:
    """Give the framework, silent and offline. It and the random state are put back afterwards."""
    with quietly(), without_downloads(), replaying(None, torch.device("cpu")):
        require_framework("a check")
        try:
            framework = installed_framework()
        except ImportError as error:
            raise GuardError(f"a check needs MMDetection's environment: {error}") from error
        try:
            # Research code often calls cuda() on what it makes.
            with framework.isolated(), Patches().set(torch.Tensor, "cuda", lambda x, *_, **__: x):
                yield framework
        except (GuardError, OSError):
            raise
        except Exception as error:
            origin = traceback.extract_tb(error.__traceback__)[-1]
            raise GuardError(
                f"cannot check {request.file}, probably because a setting has an unusual type: "
                f"{quote(error)}\nRaised at {origin.filename}:{origin.lineno}: {origin.line}"
            ) from error


def open_project(framework: Framework, request: Request) -> Project:
    file = request.file
    failed = _import_as_the_script_does()
    config, lineage = open_config(framework, file, request.overrides, request.config)
    config.setdefault("work_dir", os.path.join("work_dirs", Path(file).stem))
    project = Project(
        framework,
        config,
        lineage,
        request.checkpoint,
        request.gpus,
        request.quick,
        request.progress,
        request.overfit,
    )
    for name, error in failed.items():
        project.omit(name, f"tools/train.py cannot import it ({error})")
    return project


def _import_as_the_script_does() -> dict[str, str]:
    """Many forks register their classes by an import in tools/train.py. Return those that fail."""
    names: list[str] = []
    failed = {}
    with ignoring_errors():
        for node in ast.parse(Path("tools/train.py").read_bytes()).body:
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.append(node.module)
    for name in names:
        package = name.partition(".")[0]
        if os.path.isdir(package) or os.path.isfile(f"{package}.py"):
            try:
                import_module(name)
            except Exception as error:  # the config may not need it
                failed[name] = quote(error)
    return failed


def check_project(project: Project, request: Request) -> Result:
    outcomes = []
    checks = [item for item in all_checks() if not (project.quick and item.needs in _NOT_IF_QUICK)]
    for outcome in run_checks(project, checks):
        if outcome.crash:
            raise outcome.crash
        outcomes.append(outcome)
    if project.quick:
        project.note("With --quick, no image was opened and no batch was run.")
    else:
        project.notes.insert(0, f"Looked at {counted(len(project.images), 'data file')}.")
    findings = [
        with_paste(project, _for_training(project, item))
        for item in merged(Trials(project, outcomes).findings())
    ]
    ignored = _ignored_codes(project, request)
    hidden = [str(item.code) for item in findings if item.code in ignored]
    omitted = project.omissions()
    if hidden:
        omitted.append(
            f"Ignored {counted(len(hidden), 'finding')}: {listing(dict.fromkeys(hidden), 12)}."
        )
    return Result(
        request.file,
        merged(item for item in findings if item.code not in ignored),
        _summaries(project),
        project.notes,
        omitted,
        ignored,
        request.strict,
        request.verbose,
        gather_overview(project) if request.page else None,
    )


def offer_conversion(result: Result, request: Request, originals: Mapping[str, str]) -> None:
    """Add the command that converts the boxes. ``originals`` has the user's file for each copy."""
    formats = dict(request.box_formats)
    for file, name in filter(None, (item.facts.box_format for item in result.findings)):
        formats[originals.get(file, file)] = name
    folders = (
        f"converted_{number}" if number > 1 else "converted" for number in itertools.count(1)
    )
    words = ["mmguard", "check", request.file]
    words += ["--cfg-options", *request.overrides] if request.overrides else []
    words += ["--checkpoint", request.checkpoint] if request.checkpoint else []
    words += ["--fix", next(folder for folder in folders if not os.path.lexists(folder))]
    for file, name in formats.items():
        words += ["--box-format", f"{file}={name}" if file else name]
    offer = "If that is the format, this command converts a copy:\n" + " ".join(
        map(shlex.quote, words)
    )
    result.findings = [
        item.with_advice(f"{item.advice} {offer}") if item.facts.box_format else item
        for item in result.findings
    ]


def _for_training(project: Project, found: Finding) -> Finding:
    """Training never touches the test split, so an error there is only a warning."""
    trains = "train" in project.splits and not project.checkpoint
    if trains and found.location.splits == ("test",) and found.severity is Severity.ERROR:
        return replace(found, severity=Severity.WARNING)
    return found


def _ignored_codes(project: Project, request: Request) -> set[str]:
    silenced = configured_hook(project.config).get("silence")
    return {
        *request.ignore,
        *map(str, silenced if isinstance(silenced, (list, tuple, set)) else ()),
    }


def _summaries(project: Project) -> list[DatasetSummary]:
    """Validation and test share one, if they have the same file and the same counts."""
    kept: list[DatasetSummary] = []
    for summary in map(summarise, project.tables()):
        splits = project.same_splits(summary.splits[0])
        alike = (
            n for n, old in enumerate(kept) if old[1:] == summary[1:] and "train" not in old.splits
        )
        index = next(alike, None)
        if index is None:
            kept.append(summary._replace(splits=splits))
        else:
            kept[index] = summary._replace(splits=tuple(dict.fromkeys(kept[index].splits + splits)))
    return kept
