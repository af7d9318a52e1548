"""One package a framework. Nothing outside this package imports an ``mm*`` package."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def installed_generation() -> str:
    """Name the package for this environment's MMDetection: "mmengine" or "mmcv1".

    MMEngine may be installed beside MMCV 1.x, so it is MMCV that tells the generation.
    """
    if "mmcv" not in sys.modules and find_spec("mmcv") is None:
        return "mmengine"
    has_runner = import_module("mmcv").__version__.startswith(("0.", "1."))
    return "mmcv1" if has_runner else "mmengine"


def has_mmcv_runner() -> bool:
    """Return whether MMCV 1.x is installed, without importing it."""
    loaded = sys.modules.get("mmcv")
    spec = getattr(loaded, "__spec__", None) if "mmcv" in sys.modules else find_spec("mmcv")
    folders = (spec and spec.submodule_search_locations) or ()
    return any(os.path.isfile(os.path.join(path, "runner", "__init__.py")) for path in folders)
