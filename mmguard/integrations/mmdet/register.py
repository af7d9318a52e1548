"""Register the safe ops. Where MMDetection is too old for them, each says so when it is made."""

from __future__ import annotations

from importlib import import_module

import mmguard
from mmguard.integrations import installed_generation
from mmguard.integrations.versions import refusing_class, too_old_for_safe_ops

_NAMES = [name for name in mmguard.__all__ if name.startswith("Safe")]
_REFUSING = {
    name: refusing_class(name, too_old_for_safe_ops(name), "mmdet.models.builder", "LOSSES")
    for name in _NAMES
    if too_old_for_safe_ops(name)
}
_SAFE_OPS = None if _REFUSING else import_module("mmguard.integrations.mmdet.safe_ops")
if installed_generation() == "mmengine":  # it is in the root already; this adds ``mmdet.Name``
    import_module("mmdet.registry").OPTIM_WRAPPER_CONSTRUCTORS.register_module(
        module=mmguard.MergedGroupsConstructor, force=True
    )


def __getattr__(name: str) -> type:
    if name not in _NAMES:
        raise AttributeError(name)
    return _REFUSING.get(name) or getattr(_SAFE_OPS, name)
