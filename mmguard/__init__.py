"""mmguard keeps MMDetection training alive through bad data and NaNs, and names the cause.

Importing it registers its hook and its safe ops, at once or when their host is loaded. It
imports neither torch nor any ``mm*`` package by itself.
"""

from importlib import import_module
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
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        adapter = "engine" if name == "NanGuardHook" else "mmdet3"
        return getattr(import_module(f"mmguard.hosts.{adapter}"), name)
    raise AttributeError(f"module 'mmguard' has no attribute {name!r}")


_mmguard_boot.register()
