"""Open an incident for a replay. Without trust, find what it would import, open or run."""

from __future__ import annotations

import builtins
import os
import re
import sys
from importlib.util import find_spec
from numbers import Number
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from mmguard.config.read import ABSENT
from mmguard.diagnosis.incident import (
    BATCH,
    MODEL,
    SUMMARY,
    WEIGHTS,
    Incident,
    IncidentSummary,
    load,
    read_with,
)
from mmguard.findings import GuardError, quote
from mmguard.integrations.mmdet.adapter import without_pretraining
from mmguard.integrations.mmdet.recorded_config import recorded_settings
from mmguard.replay.unpickling import CONFIG_CLASSES, load_restricted
from mmguard.report.text import printable

_SCOPES = r"mm(det|det3d|seg|yolo|rotate|pretrain|cls|pose)"
_STOCK_MODULE = re.compile(
    rf"({_SCOPES}\.(models|core|datasets|engine|ops)|mmcv\.(cnn|ops|runner)|mmengine\.model|"
    r"torch\.nn|torchvision\.(models|ops)|detectron2\.(layers|modeling)|"
    r"mmguard\.(ops|hosts|integrations\.mmdet\.safe_ops))(\.(?!__)\w+)*|"
    rf"mmguard|{_SCOPES}"
)
_WORDS = re.compile(r"([\w +-]|(?<=\d)\.(?=\d))*")  # cannot be a path, an address or an expression
# Under these keys even a single word names something to load, from the disk or from a model hub.
_NAMES_A_SOURCE = re.compile(
    r"pretrain|checkpoint|ckpt|config|(^|_)(path|file|dir|url|repo|weights)$|(^|model_)name$"
)


class IncidentReader(NamedTuple):
    """Without trust, it refuses an incident that names any code but the framework's."""

    folder: Path
    is_trusted: bool

    def incident(self, summary: IncidentSummary) -> Incident:
        if self.is_trusted:
            return Incident.of(summary, load(self.folder / BATCH), load(self.folder / MODEL))
        names = [BATCH, MODEL, WEIGHTS] if (self.folder / WEIGHTS).exists() else [BATCH, MODEL]
        files = {name: read_with(load_restricted, self.folder / name) for name in names}
        foreign = [f"{name}: {item}" for name, file in files.items() for item in file.refused]
        try:
            incident = Incident.of(summary, files[BATCH].content, files[MODEL].content)
            foreign += _foreign_code(incident)
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            if not foreign:
                shown = printable(str(self.folder))
                raise GuardError(f"{shown} is damaged: {printable(quote(error))}") from None
        if foreign:
            raise GuardError(
                "this incident names code or files that are not part of torch or the framework. "
                "Nothing was run. If you trust whoever made it, replay it with --trust.\n"
                + "\n".join(f"  {printable(item)}" for item in foreign)
            )
        return incident

    def weights(self, path: Path) -> object:
        """Read a checkpoint that the incident names. Only its tensors are needed."""
        return load(path) if self.is_trusted else read_with(load_restricted, path).content


def _foreign_code(incident: Incident) -> Iterator[str]:
    """Name each thing that needs ``--trust``, with the file that has it."""
    for name in incident.setting.modules_to_import:
        if not _STOCK_MODULE.fullmatch(str(name)):
            yield f"{SUMMARY}: the module {name}"
    found = list(_unsafe(incident.attributes, "attributes", ""))
    # Detectron2's config is YAML, and its models only look names up in tables.
    if incident.config and incident.setting.host != "detectron2":
        found += _in_config(recorded_settings(incident.config))
    yield from (f"{MODEL}: {item}" for item in found)


def _in_config(config: dict[str, Any]) -> Iterator[str]:
    for name in config.pop("custom_imports"):
        if not _STOCK_MODULE.fullmatch(str(name)):
            yield f"the module {name}, in custom_imports"
    config["model"] = without_pretraining(config.get("model"))  # as it will be built
    yield from _unsafe(config, "", "")


def _unsafe(value: Any, path: str, key: str) -> Iterator[str]:
    kind = type(value)
    if kind is dict or f"{kind.__module__}.{kind.__name__}" in CONFIG_CLASSES:
        for name, item in dict.items(value):
            yield from _unsafe(item, f"{path}.{name}".lstrip("."), str(name))
    elif kind in (list, tuple, set):
        for number, item in enumerate(value):
            yield from _unsafe(item, f"{path}[{number}]", key)
    elif kind is str:
        if not _is_harmless(value, key):
            yield f"{path} = {value!r}"
    elif not (value is None or value is ABSENT or isinstance(value, (Number, range))):
        yield f"{path}, which is a {kind.__name__}"


def _is_harmless(text: str, key: str) -> bool:
    if key in ("_scope_", "default_scope"):  # a registry imports the package of that name
        return bool(re.fullmatch(f"{_SCOPES}|mmengine", text))
    if key == "type":  # a registry imports a name that it does not know, and NMS evaluates it
        name = re.sub(rf"^{_SCOPES}\.", "", text)
        is_python = name in sys.modules or name in vars(builtins)
        return name.isidentifier() and not is_python and find_spec(name) is None
    is_a_source = bool(text and _NAMES_A_SOURCE.search(key)) or os.path.isfile(text)
    return bool(_WORDS.fullmatch(text)) and not is_a_source
