"""mmguard keeps MMDetection training alive through bad data and NaNs, and names the cause.

Importing it registers its hook and its safe ops, at once or when their host is loaded. It
imports neither torch nor any ``mm*`` package by itself.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import _mmguard_boot
from mmguard.findings import GuardError

__version__ = "0.1.0"
__all__ = [
    "GuardError",
    "NanGuardHook",
    "SafeAxisAlignedIoULoss",
    "SafeBboxOverlaps2D",
    "SafeCIoULoss",
    "SafeDIoULoss",
    "SafeFocalLoss",
    "SafeGIoULoss",
    "SafeIoULoss",
    "SafeQualityFocalLoss",
    "checked_ops",
]


def __getattr__(name: str) -> Any:
    if name == "checked_ops":
        return import_module("mmguard.diagnose.checker").checked_ops
    if name in __all__:
        adapter = _hook_adapter() if name == "NanGuardHook" else "safe_ops"
        return getattr(import_module(f"mmguard.hosts.{adapter}"), name)
    raise AttributeError(f"module 'mmguard' has no attribute {name!r}")


def _hook_adapter() -> str:
    """MMEngine may be installed beside MMCV 1.x, so it is MMCV that tells the generation."""
    if "mmcv" not in sys.modules and find_spec("mmcv") is None:
        return "engine"
    return "mmcv1" if import_module("mmcv").__version__.startswith("1.") else "engine"


_mmguard_boot.register()
