"""mmguard keeps MMDetection training alive through bad data and NaNs, and names the cause.

Importing it registers its hook and its safe ops, at once or when their framework is loaded. It
imports neither torch nor any ``mm*`` package by itself.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any, Callable

import _mmguard_boot
from mmguard import options
from mmguard.findings import GuardError
from mmguard.integrations import installed_generation

__version__ = "0.2.0"
__all__ = [
    "FastCocoMetric",
    "GuardError",
    "MergedGroupsConstructor",
    "NanGuardHook",
    "SafeAxisAlignedIoULoss",
    "SafeBboxOverlaps2D",
    "SafeCIoULoss",
    "SafeDIoULoss",
    "SafeFocalLoss",
    "SafeGIoULoss",
    "SafeIoULoss",
    "SafeQualityFocalLoss",
    "TrainGuard",
    "audit",
    "check",
    "checked_ops",
    "detectron2_hook",
    "explain",
]

_CALLABLE_PACKAGES = "audit", "check", "explain"
_MODULES = {
    "FastCocoMetric": "integrations.mmdet.fast_coco",
    "TrainGuard": "integrations.pytorch.guard",
    "checked_ops": "diagnosis.checker",
    "detectron2_hook": "integrations.detectron2",
}


def _make_callable(package: str, function: Callable[..., object]) -> None:
    """``mmguard.check`` is the name of both a package and a function, and so are two others."""
    members = dict(__call__=staticmethod(function))
    sys.modules[package].__class__ = type("CallablePackage", (ModuleType,), members)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mmguard' has no attribute {name!r}")
    if name in _CALLABLE_PACKAGES:
        return import_module(f"mmguard.{name}")
    is_refused = name == "FastCocoMetric" and installed_generation() == "mmcv1"
    if is_refused or name in ("NanGuardHook", "MergedGroupsConstructor"):
        module = f"integrations.{installed_generation()}"
    else:
        module = _MODULES.get(name, "integrations.mmdet.register")
    return getattr(import_module(f"mmguard.{module}"), name)


# The public classes are pickled as ``mmguard.NAME``. Releases 0.1.0 and 0.2.0 pickled them under
# the modules that defined them. Those of these modules that no longer exist are aliases here.
for _name in ("", ".safe_ops", ".engine", ".engine.hook", ".mmcv1", ".mmcv1.hook"):
    sys.modules[f"mmguard.hosts{_name}"] = sys.modules[__name__]
sys.modules["mmguard.guard"] = sys.modules["mmguard.guard.options"] = options

_mmguard_boot.register()
