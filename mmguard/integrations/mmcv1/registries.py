"""Look classes up in the registries of MMDetection 2.x."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Iterator, Mapping

_REGISTRIES = {
    "mmdet.models.builder": ["MODELS"],
    "mmdet.datasets.builder": ["DATASETS", "PIPELINES"],
    "mmdet.core.bbox.builder": ["BBOX_ASSIGNERS", "BBOX_SAMPLERS", "BBOX_CODERS"],
    "mmdet.core.anchor.builder": ["ANCHOR_GENERATORS"],
    "mmcv.runner": ["HOOKS", "OPTIMIZERS", "RUNNERS"],
}


def registered_names() -> list[str]:
    return [name for table in _tables() for name in table]


def registered_class(settings: Mapping[str, Any]) -> Any:
    name: Any = settings.get("type")
    return next((table[name] for table in _tables() if name in table), name)


def _tables() -> Iterator[Mapping[str, Any]]:
    for module, names in _REGISTRIES.items():
        yield from (getattr(import_module(module), name).module_dict for name in names)
