"""The least versions that mmguard's parts need, and how each part refuses an older one."""

from __future__ import annotations

import re
import sys
from importlib import import_module
from importlib.util import find_spec

from mmguard.findings import GuardError
from mmguard.integrations import installed_generation

# For the hook, and all that shares its code: by generation, the package and its least version.
_FRAMEWORK = {"mmcv1": ("mmcv", "1.3.1"), "mmengine": ("mmengine", "0.7.1")}

_SAFE_OPS = "mmdet", "2.3.0"  # the first with a twin for each


def too_old(what: str = "NanGuardHook", generation: str = "") -> str:
    """Say in one line that MMCV or MMEngine is too old for ``what``. Empty if it is not."""
    return _shortfall(what, *_FRAMEWORK[generation or installed_generation()])


def require_framework(what: str) -> None:
    """Raise that line as a ``GuardError``."""
    line = too_old(what)
    if line:
        raise GuardError(line)


def too_old_for_safe_ops(name: str) -> str:
    """The same for MMDetection and a safe op, which does not need what the hook needs."""
    return _shortfall(name, *_SAFE_OPS)


def refusing_class(name: str, line: str, module: str, registry: str) -> type:
    """Return a class that raises ``line`` when it is made. It joins the registry, if there is one.

    A program that does not ask for it thus hears nothing.
    """

    def refuse(self: object, *args: object, **kwargs: object) -> None:
        raise GuardError(line)

    made = type(name, (), {"__init__": refuse, "__doc__": line, "__module__": "mmguard"})
    # The arguments of register_module differ between old releases. This table does not.
    table = getattr(getattr(sys.modules.get(module), registry, None), "module_dict", {})
    table.setdefault(name, made)
    return made


def _shortfall(what: str, package: str, least: str) -> str:
    found = _version(package)
    if not _numbers(found) or _numbers(found) >= _numbers(least):
        return ""
    return f"{what} needs {package} {least} or later, and this is {package} {found}."


def _version(package: str) -> str:
    """Empty if unknown. A package that is still loading may not have ``__version__`` yet."""
    try:
        if find_spec(package) is None:
            return ""
        found = getattr(import_module(package), "__version__", None)
        return str(found or import_module(f"{package}.version").__version__)
    except (ImportError, AttributeError, ValueError):
        return ""


def _numbers(version: str) -> tuple[int, ...]:
    """A candidate or a fork's build, such as 1.0rc1+a1b2c3, counts as its release."""
    release = re.match(r"\d+(\.\d+)*", version)
    return (*map(int, release[0].split(".")), 0, 0)[:3] if release else ()
