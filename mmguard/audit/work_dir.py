"""Choose a work folder's config and checkpoint, and find the folder that it was trained from."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from mmguard.audit.split import Trend
from mmguard.config.dialects import Config, dialect_of
from mmguard.config.read import read_config
from mmguard.explain.checkpoint_file import read_checkpoint
from mmguard.explain.checkpoints import (
    OTHER_RUN,
    Checkpoint,
    inspect_checkpoint,
    list_checkpoints,
    score_of,
)
from mmguard.explain.folder import WorkDir, read_work_dir
from mmguard.explain.launch import find_config
from mmguard.explain.run import Run, latest_run
from mmguard.explain.verdicts import IN_WARMUP, verdicts
from mmguard.findings import GuardError, listing
from mmguard.integrations.mmdet.sources import ann_file_of, leaves
from mmguard.report.text import shell_word

_GIVE_BOTH = "Give both files: mmguard audit CONFIG CHECKPOINT"
_RESULTS = "coco_instances_results.json", "predictions.json"  # of Detectron2 and of Ultralytics


class Choice(NamedTuple):
    """``notes`` say why these were chosen."""

    config: Path
    checkpoint: Path
    notes: Sequence[str] = ()
    trend: Trend = Trend.UNKNOWN


def choose_files(path: Path, checkpoint: Path | None) -> Choice:
    """``path`` is a work folder or a config."""
    for given in (path, checkpoint):
        if given and not given.exists():
            raise GuardError(f"{given} does not exist")
    if checkpoint and not checkpoint.is_file():
        raise GuardError(f"{checkpoint} is not a file. Give a checkpoint, such as epoch_12.pth.")
    if not path.is_dir():
        if path.suffix == ".pth" or not checkpoint:
            raise GuardError(f"{path} is not a work folder. {_GIVE_BOTH}")
        return Choice(path, checkpoint)
    folder = WorkDir(path, (), {}, (), None)
    with suppress(GuardError):  # people hand on a config and its weights without the logs
        folder = read_work_dir(path)
    runs = list(_runs(folder))
    results = [file for name in _RESULTS for up in ("", "*/") for file in path.glob(up + name)]
    if runs[0].last.is_detectron2 if runs else results:
        raise GuardError(
            f"{path} is not a run of MMDetection, so give its annotations and its results:\n"
            "mmguard audit --annotations FILE --predictions "
            + (shell_word(results[0]) if results else _RESULTS[0])
        )
    if checkpoint:
        return Choice(_config(folder.path, runs[0] if runs else None), checkpoint)
    passed: list[str] = []
    tried: list[Run | None] = [*runs] or [None]
    for run in tried:
        for one, why in _ranked(folder, run):
            if not one.flaw:
                notes = [f"{one.path.name} was audited because it is {why}."]
                if run and len(runs) > 1:
                    notes.append(f"Of the folder's runs, it is from that of {run.last.name}.")
                config = _config(folder.path, run)
                if run and run.last.config and not find_config(folder.path, run.last)[0]:
                    notes.append(f"{config.name} differs from the config in that run's log.")
                notes += dict.fromkeys(passed)
                return Choice(config, one.path, notes, _trend(run) if run else Trend.UNKNOWN)
            if one.flaw != OTHER_RUN or run is runs[-1]:
                passed.append(f"{one.path.name} was passed over: it {one.flaw}.")
    reasons = list(dict.fromkeys(passed))[:5]
    inside = sorted({str(file.parent) for file in path.glob("*/*.pth")})
    hint = f"These folders have checkpoints: {listing(inside, 10)}" if inside else _GIVE_BOTH
    raise GuardError("\n".join([f"found no usable checkpoint in {path}", *reasons, hint]))


def earlier_checkpoint(checkpoint: Path) -> Path | None:
    """Of those beside it with at most half its training, return the nearest to a quarter."""
    found = re.search(r"(epoch|iter)_(\d+)", checkpoint.resolve().name)
    if not found:
        return None
    files, length = checkpoint.parent.glob(f"{found[1]}_*.pth"), int(found[2])
    numbers = {file: file.stem.partition("_")[2] for file in files}
    shares = {file: int(n) / length for file, n in numbers.items() if n.isdecimal() and length}
    early = (file for file, share in shares.items() if share <= 0.5)
    return min(early, key=lambda file: abs(shares[file] - 0.25), default=None)


def training_folder(settings: Config, config: Path, overrides: Sequence[str]) -> Path | None:
    """Return a folder above the config, if the data's relative paths lead from there, not here."""
    values = (Path(option.partition("=")[2]) for option in overrides)
    if any(value.name and not value.is_absolute() and os.path.exists(value) for value in values):
        return None
    datasets = dialect_of(settings).datasets(settings)
    parts = leaves([datasets.get("train"), datasets.get("val")], "")
    files = [ann_file_of(part) for _, part in parts]
    folders = Path.cwd(), *config.parents
    best = max(folders, key=lambda up: sum(os.path.exists(up / file) for file in files))
    return None if best == Path.cwd() else best


def import_folders(settings: Config, config: Path) -> Iterator[Path]:
    """Return the folders above the config that hold one of its ``custom_imports``."""
    custom = settings.get("custom_imports")
    modules = custom.get("imports") if isinstance(custom, dict) else None
    for module in modules if isinstance(modules, (list, tuple)) else [modules]:
        if isinstance(module, str):
            path = module.replace(".", "/")
            for up in config.parents:
                if (up / f"{path}.py").is_file() or (up / path / "__init__.py").is_file():
                    yield up


def _runs(folder: WorkDir) -> Iterator[Run]:
    """From the newest. If the user gave the folder of one start, only its run."""
    starts = [start for start in folder.starts if start.trains]
    if folder.asked in starts:
        yield latest_run(starts[: starts.index(folder.asked) + 1], folder.path.resolve().name)
        return
    while starts:
        run = latest_run(starts, folder.path.resolve().name)
        yield run
        starts = [start for start in starts if start not in run.starts]


def _trend(run: Run) -> Trend:
    """It is flat if the last third of the validations brought nothing."""
    if {IN_WARMUP, "still-improving"} & {found.code for found in verdicts(run, True, False)}:
        return Trend.RISING
    scores = [one.score or 0 for one in run.scores]
    is_flat = len(scores) >= 4 and max(scores) <= 1.01 * max(scores[: 2 * len(scores) // 3])
    return Trend.FLAT if is_flat else Trend.UNKNOWN


def _ranked(folder: WorkDir, run: Run | None) -> Iterator[tuple[Checkpoint, str]]:
    """Return the checkpoints from the best, each with what speaks for it."""
    files = (Checkpoint(path, None) for path in folder.path.glob("*.pth") if path.is_file())
    found = list_checkpoints(folder, run) if run else list(files)
    scores = {one: score_of(one, run) if run else None for one in found}

    def rank(one: Checkpoint) -> tuple[bool, bool, float, list[int]]:
        numbers = [one.step] if one.step else list(map(int, re.findall(r"\d+", one.path.name)))
        return one.is_of_best_score, "bbox" in one.path.name, scores[one] or 0, numbers

    for one in sorted(reversed(found), key=rank, reverse=True):
        why = "the last usable one"
        if len(found) == 1:
            why = "the only checkpoint"
        elif one.is_of_best_score:
            why = "the one that save_best kept"
        elif scores[one] is not None:
            why = f"the usable one with the best mAP in the log ({scores[one]:.3f})"
        flaw = (inspect_checkpoint(one, folder, run, ()) if run else read_checkpoint(one.path)).flaw
        yield one._replace(flaw=flaw), why


def _config(folder: Path, run: Run | None) -> Path:
    """Where the run's own config is gone, the folder's only one is the best guess."""
    own = find_config(folder, run.last)[0] if run else None
    configs = [file for file in folder.glob("*.py") if {"model", "_base_"} & set(read_config(file))]
    if not own and len(configs) != 1:
        what = f"several configs ({listing(f.name for f in configs)})" if configs else "no config"
        raise GuardError(f"found {what} in {folder}. {_GIVE_BOTH}")
    return own or configs[0]
