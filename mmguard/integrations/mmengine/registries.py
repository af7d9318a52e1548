"""Look classes up in MMEngine's registries."""

from __future__ import annotations

from typing import Any, Mapping

from mmengine import registry

_KINDS = "MODELS LOOPS TASK_UTILS TRANSFORMS DATASETS METRICS HOOKS OPTIMIZERS PARAM_SCHEDULERS"
_KINDS += " DATA_SAMPLERS"


def registered_names() -> list[str]:
    """Those of another scope than the default one have it as a prefix."""
    default, names = registry.DefaultScope.get_current_instance(), []
    for root in (getattr(registry, kind) for kind in _KINDS.split()):
        names += root.module_dict
        for scope, child in root.children.items():
            is_default = default and scope == default.scope_name
            names += [name if is_default else f"{scope}.{name}" for name in child.module_dict]
    return names


def registered_class(settings: Mapping[str, Any]) -> Any:
    name = settings.get("type")
    if not isinstance(name, str):
        return name
    for kind in _KINDS.split():
        with getattr(registry, kind).switch_scope_and_registry(settings.get("_scope_")) as scoped:
            found = scoped.get(name)
        if found:
            return found
    return name
