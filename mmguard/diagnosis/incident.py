"""The incident folder: a report for people, and all that a replay needs."""

from __future__ import annotations

import io
import json
import pickle
import platform
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence, TypeVar

import torch

from mmguard.advice import RunProgress
from mmguard.boundary import is_from_signal
from mmguard.diagnosis.evidence import FailedStep, SeenBatch
from mmguard.diagnosis.history import HistoryPoint
from mmguard.diagnosis.isolation import RandomState
from mmguard.findings import Finding, GuardError, Position
from mmguard.old_torch.before_1_13 import LOAD_ANY_CLASS
from mmguard.report.text import REPORT, printable, replay_command

FORMAT_VERSION = 1
PREFIX = "incident_"
SUMMARY, BATCH, MODEL, WEIGHTS = "incident.json", "batch.pt", "model.pt", "weights.pt"
_Content = TypeVar("_Content")


class RunSetting(NamedTuple):
    """What the run was like. The names are stored keys; see docs/reference/formats.md."""

    host: str
    device: str
    precision: str | None
    checkpoint: str | None
    classes: Sequence[str]
    mixed: bool
    imports: Sequence[str]
    num_classes: int | None = None
    ignore_labels: Sequence[int] = ()

    @property
    def modules_to_import(self) -> Sequence[str]:
        """They register the model's classes. Without a framework, the user's file builds it."""
        return () if self.host == "pytorch" else self.imports


class IncidentSummary(NamedTuple):
    """The part of an incident that can be read without unpickling anything."""

    finding: Finding
    position: Position
    setting: RunSetting
    history: Sequence[HistoryPoint]
    progress: RunProgress


@dataclass(frozen=True)
class Incident:
    """Only plain values and the framework's own classes are stored, never a class of mmguard's.

    Attributes:
        config: What builds the model, if anything does.
        attributes: The plain attributes that the run has changed, by module.
    """

    finding: Finding
    position: Position
    step: FailedStep
    setting: RunSetting
    config: Any
    attributes: Mapping[str, Mapping[str, object]]

    def files(self, page: str, packages: Sequence[str]) -> dict[str, bytes]:
        """Return the folder's files, except for the weights."""
        step = self.step
        summary = {
            "format": FORMAT_VERSION,
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "finding": self.finding.dump(),
            "position": self.position._asdict(),
            "progress": step.progress.dump(),
            "versions": versions(packages),
            **self.setting._asdict(),
            "history": step.history,
        }
        try:
            model = _serialise({"config": self.config, "attributes": self.attributes})
        except (pickle.PicklingError, AttributeError, TypeError):  # a config that holds a lambda
            model = _serialise({"config": None, "attributes": self.attributes})
        batches = {"failed": _dump(step.failed), "good": step.good and _dump(step.good)}
        return {
            REPORT: page.encode("utf-8", "backslashreplace"),
            SUMMARY: json.dumps(summary).encode(),
            BATCH: _serialise(batches),
            MODEL: model,
        }

    @classmethod
    def of(cls, summary: IncidentSummary, batches: Any, model: Any) -> Incident:
        """Put it together from the content of its files."""
        failed, good = _load(batches["failed"]), batches["good"] and _load(batches["good"])
        step = FailedStep(failed, good, summary.history, summary.progress)
        finding, position, setting = summary[:3]
        return cls(finding, position, step, setting, model["config"], model["attributes"])


class IncidentArchive:
    """Keeps the incidents of a work folder, those of earlier runs included, within ``limit`` bytes.

    It never deletes one.
    """

    def __init__(self, folder: Path, limit: float) -> None:
        self._folder = folder
        self._limit = limit

    def require_room(self, size: int) -> float:
        """Return the bytes left after ``size``. Only a tenth of the free space may be used."""
        self._folder.mkdir(parents=True, exist_ok=True)
        used = sum(map(_size, self._folder.glob(f"*{PREFIX}*")))
        left = min(self._limit - used, shutil.disk_usage(self._folder).free / 10) - size
        if left <= 0:
            raise OSError(
                f"the incidents in {self._folder} have reached max_incident_gb, or the disk is "
                "nearly full"
            )
        return left

    def new_path(self, name: str, taken: Collection[Path]) -> Path:
        suffixes = chain([""], (f"_{number}" for number in count(2)))
        paths = (self._folder / f"{PREFIX}{name}{suffix}" for suffix in suffixes)
        return next(path for path in paths if not (path.exists() or path in taken))

    def add(
        self, path: Path, files: Mapping[str, bytes], weights: Mapping[str, torch.Tensor]
    ) -> None:
        """Write all or nothing. The weights are left out if only they do not fit."""
        room = self.require_room(sum(map(len, files.values())))
        if weights and sum(t.numel() * t.element_size() for t in weights.values()) < room:
            on_cpu = {name: tensor.cpu() for name, tensor in weights.items()}
            files = {**files, WEIGHTS: _serialise({"state_dict": on_cpu})}
        unfinished = path.with_name(f".{path.name}.partial")
        try:
            unfinished.mkdir(exist_ok=True)
            for name, content in files.items():
                (unfinished / name).write_bytes(content)
            unfinished.rename(path)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)

    def remove_unfinished(self) -> None:
        """Remove the partial folders of a job that was killed. No rank may be writing now."""
        for path in self._folder.glob(f".{PREFIX}*.partial"):
            shutil.rmtree(path, ignore_errors=True)


def read_summary(folder: Path) -> IncidentSummary:
    shown = printable(str(folder))
    try:
        stored = json.loads((folder / SUMMARY).read_bytes())
        if stored["format"] != FORMAT_VERSION:
            raise GuardError(
                f"{shown} has format {stored['format']!r}; this release reads {FORMAT_VERSION}. "
                "Upgrade mmguard."
            )
        return IncidentSummary(
            Finding.load(stored["finding"]),
            Position(**stored["position"]),
            RunSetting(**{key: stored[key] for key in RunSetting._fields if key in stored}),
            [HistoryPoint(*point) for point in stored["history"]],
            RunProgress.load(stored["progress"]),
        )
    except (FileNotFoundError, NotADirectoryError):
        inside = sorted(folder.glob(f"{PREFIX}*")) + sorted(folder.glob(f"mmguard/{PREFIX}*"))
        commands = "".join(f"\n{replay_command(path)}" for path in inside)
        hint = commands and f" To replay the incidents in it, run:{commands}"
        raise GuardError(f"{shown} is not an incident folder: it has no {SUMMARY}.{hint}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        why = f"{type(error).__name__}: {error}"
        raise GuardError(f"{Path(shown, SUMMARY)} is damaged: {why}") from None


def versions(packages: Sequence[str]) -> dict[str, str]:
    names = "mmguard", "torch", *packages
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    return {"python": platform.python_version(), **{k: str(v) for k, v in loaded.items() if v}}


def load(path: Path) -> Any:
    """Unpickle a file of the user's own. That can run any code."""
    return read_with(partial(torch.load, map_location="cpu", **LOAD_ANY_CLASS), path)


def read_with(read: Callable[[Path], _Content], path: Path) -> _Content:
    try:
        return read(path)
    except Exception as error:
        if is_from_signal(error):
            raise
        shown = printable(str(path))
        raise GuardError(f"cannot read {shown}: {type(error).__name__}: {error}") from error


def _serialise(content: object) -> bytes:
    """Serialise in memory, so that a partial folder exists for as short a time as possible."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def _dump(seen: SeenBatch) -> dict[str, object]:
    return {**seen._asdict(), "random": dict(seen.random._asdict())}


def _load(stored: Mapping[str, Any]) -> SeenBatch:
    return SeenBatch(stored["batch"], RandomState(**stored["random"]), stored["loss"])


def _size(folder: Path) -> int:
    with suppress(FileNotFoundError, NotADirectoryError):  # another rank may be renaming it
        return sum(file.stat().st_size for file in folder.iterdir())
    return 0
