"""Find what an incident's settings would import, open or run, beyond the frameworks' models."""

from __future__ import annotations

import builtins
import os
import re
import sys
from importlib.util import find_spec
from numbers import Number
from typing import Any, Iterator

from mmguard.config.read import ABSENT
from mmguard.diagnosis.incident import MODEL, SUMMARY, Incident
from mmguard.integrations.mmdet.adapter import without_pretraining
from mmguard.integrations.mmdet.recorded_config import recorded_settings
from mmguard.replay.unpickling import CONFIG_CLASSES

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


def foreign_code(incident: Incident) -> Iterator[str]:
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
