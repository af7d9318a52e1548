"""mmguard keeps MMDetection training alive through bad data and NaNs, and names the cause.

Importing it registers ``NanGuardHook`` with MMEngine, at once or when MMEngine is loaded. It
imports neither torch nor any ``mm*`` package by itself.
"""

from typing import Any

import _mmguard_boot
from mmguard.findings import GuardError

__version__ = "0.1.0"
__all__ = ["GuardError", "NanGuardHook"]


def __getattr__(name: str) -> Any:
    if name == "NanGuardHook":
        from mmguard.hosts.engine import NanGuardHook

        return NanGuardHook
    raise AttributeError(f"module 'mmguard' has no attribute {name!r}")


_mmguard_boot.register()
