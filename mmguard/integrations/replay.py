"""Find the integration that can rebuild an incident's model."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Callable, NamedTuple, Optional, Sequence

from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.incident import MODEL, Incident, RunSetting
from mmguard.findings import GuardError, quote
from mmguard.integrations import installed_generation
from mmguard.integrations.versions import require_framework
from mmguard.report.text import printable
from mmguard.targets.labels import LabelSpace

# By the name that incidents store: the package, and what users call the framework.
_GENERATIONS = {"engine": ("mmengine", "MMDetection 3.x"), "mmcv1": ("mmcv1", "MMDetection 2.x")}


class RebuiltModel(NamedTuple):
    """An incident's model, with random weights.

    Attributes:
        is_changed: Whether the user has asked for another model than the run had.
        checkpoints: Where the run's weights may be, if the incident has none.
        notes: How it differs from the run's model on that run's device.
    """

    adapter: ModelAdapter
    space: LabelSpace
    is_changed: bool
    checkpoints: Sequence[Path] = ()
    notes: Sequence[str] = ()


# Takes the incident, its folder, and the file that ``--config`` names.
Rebuilder = Callable[[Incident, Path, Optional[Path]], RebuiltModel]


def rebuilder_for(setting: RunSetting, folder: Path) -> Rebuilder:
    if setting.host == "pytorch":
        return import_module("mmguard.integrations.pytorch.replay").rebuild
    if setting.host == "detectron2":
        if find_spec("detectron2") is None:
            raise _elsewhere(folder, "Detectron2")
        return import_module("mmguard.integrations.detectron2.replay").rebuild
    package, framework = _GENERATIONS.get(setting.host, ("", "another framework"))
    if package != installed_generation():
        raise _elsewhere(folder, framework)
    require_framework("a replay")
    return import_module("mmguard.integrations.mmdet.replay").rebuild


def _elsewhere(folder: Path, framework: str) -> GuardError:
    shown = printable(str(folder))
    return GuardError(f"{shown} is from {framework}. Replay it where that is installed.")


def cannot_build(file: Path | None, folder: Path, error: Exception) -> GuardError:
    return GuardError(
        f"cannot build the model of {printable(str(file or folder / MODEL))}: {quote(error)}\n"
        "If the model has classes of your own, add --trust and run the replay in the folder where "
        "you start training."
    )
