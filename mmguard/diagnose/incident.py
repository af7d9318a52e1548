"""The incident folder: a report for people, and all that a replay needs."""

from __future__ import annotations

import json
import pickle
import platform
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, Mapping

import torch

from mmguard.checks.common_cause import Progress
from mmguard.diagnose.alone import RandomState
from mmguard.diagnose.evidence import Attempted, Case
from mmguard.diagnose.history import Point
from mmguard.findings import Finding, GuardError, Position
from mmguard.report.text import REPORT

FORMAT_VERSION = 1
PREFIX = "incident_"
FACTS, BATCH, MODEL, WEIGHTS = "incident.json", "batch.pt", "model.pt", "weights.pt"
_FIELDS = {"finding", "position", "progress", "history", "host", "device", "precision", "imports"}
_FIELDS |= {"checkpoint", "classes", "mixed"}
_PACKAGES = ("mmguard", "torch", "mmengine", "mmcv", "mmdet", "mmdet3d")


@dataclass
class Incident:
    """Only plain values and the host's own classes are stored, never a class of mmguard's.

    Attributes:
        setting: What the run was like, in JSON types. docs/formats.md has the fields.
        model: The ``config`` that builds the model, and the ``attributes`` that the run changed.
    """

    finding: Finding
    position: Position
    case: Case
    setting: dict[str, Any]
    model: dict[str, Any]

    def write(self, folder: Path) -> None:
        case = self.case
        facts = {
            "format": FORMAT_VERSION,
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "finding": self.finding.dump(),
            "position": self.position._asdict(),
            "progress": case.progress._asdict(),
            "versions": versions(),
            **self.setting,
            "history": case.history,
        }
        (folder / FACTS).write_text(json.dumps(facts))
        save({"failed": _dump(case.failed), "good": case.good and _dump(case.good)}, folder / BATCH)
        try:
            save(self.model, folder / MODEL)
        except (pickle.PicklingError, AttributeError, TypeError):  # a config that holds a lambda
            save({**self.model, "config": None}, folder / MODEL)

    @classmethod
    def read(cls, folder: Path, facts: Mapping[str, Any]) -> Incident:
        """Unpickle the folder, whose ``facts`` come from ``read_facts``. That can run any code."""
        batches, position = load(folder / BATCH), Position(**facts["position"])
        case = Case(
            _load(batches["failed"]),
            batches["good"] and _load(batches["good"]),
            [Point(*point) for point in facts["history"]],
            Progress(**facts["progress"]),
        )
        finding = Finding.load(facts["finding"])
        return cls(finding, position, case, dict(facts), load(folder / MODEL))


class Archive:
    """Keeps the incidents of a work folder, those of earlier runs included, within ``limit`` bytes.

    It never deletes one.
    """

    def __init__(self, folder: Path, limit: float) -> None:
        self._folder = folder
        self._limit = limit

    def room(self) -> float:
        """Give the bytes that may be written: a tenth of the free space at most."""
        self._folder.mkdir(parents=True, exist_ok=True)
        used = sum(map(_size, self._folder.glob(f"*{PREFIX}*")))
        return min(self._limit - used, shutil.disk_usage(self._folder).free / 10)

    def place_for(self, name: str) -> Path:
        path, number = self._folder / f"{PREFIX}{name}", 1
        while path.exists():
            path = self._folder / f"{PREFIX}{name}_{(number := number + 1)}"
        return path

    def add(
        self, path: Path, incident: Incident, page: str, weights: Mapping[str, Any] | None
    ) -> None:
        """Write all or nothing. The weights are left out if only they do not fit."""
        room, partial = self.room(), path.with_name(f".{path.name}.partial")
        try:
            if room > 0:
                partial.mkdir(exist_ok=True)
                (partial / REPORT).write_text(page, encoding="utf-8", errors="backslashreplace")
                incident.write(partial)
            if (room := room - _size(partial)) <= 0:
                raise OSError(
                    f"the incidents in {self._folder} have reached max_incident_gb, or the disk is "
                    "nearly full"
                )
            if weights and sum(t.numel() * t.element_size() for t in weights.values()) < room:
                save({"state_dict": {k: t.cpu() for k, t in weights.items()}}, partial / WEIGHTS)
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def read_facts(folder: Path) -> dict[str, Any]:
    try:
        facts = json.loads((folder / FACTS).read_bytes())
        version = facts["format"]
        if version == FORMAT_VERSION and (missing := _FIELDS - set(facts)):
            raise KeyError(min(missing))
    except (FileNotFoundError, NotADirectoryError):
        inside = sorted(folder.glob(f"{PREFIX}*")) + sorted(folder.glob(f"mmguard/{PREFIX}*"))
        hint = "".join(f"\n  mmguard replay {path}" for path in inside)
        hint = hint and f" It holds these:{hint}"
        raise GuardError(f"{folder} is no incident folder: it has no {FACTS}.{hint}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise GuardError(f"{folder / FACTS} is damaged: {type(error).__name__}: {error}") from None
    if version != FORMAT_VERSION:
        raise GuardError(
            f"{folder} is of format {version!r}; this release reads {FORMAT_VERSION}. "
            "Upgrade mmguard."
        )
    return facts


def versions() -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    return {"python": platform.python_version(), **{k: str(v) for k, v in loaded.items() if v}}


def save(content: Any, path: Path) -> None:
    with open(path, "wb") as file:  # so that a full disk is an OSError
        torch.save(content, file)


def load(path: Path) -> Any:
    read = partial(torch.load, map_location="cpu")
    if "weights_only" in signature(torch.load).parameters:
        read = partial(read, weights_only=False)
    try:
        return read(path)
    except Exception as error:
        raise GuardError(f"cannot read {path}: {type(error).__name__}: {error}") from error


def _dump(attempted: Attempted) -> dict[str, Any]:
    return {**attempted._asdict(), "random": attempted.random._asdict()}


def _load(stored: Mapping[str, Any]) -> Attempted:
    return Attempted(stored["batch"], RandomState(**stored["random"]), stored["loss"])


def _size(folder: Path) -> int:
    with suppress(FileNotFoundError, NotADirectoryError):  # another rank may be renaming it
        return sum(file.stat().st_size for file in folder.iterdir())
    return 0
