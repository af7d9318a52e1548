"""Distinguish a framework's code from the user's, whose conventions the guard cannot know."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
import sysconfig
from typing import Any

import torch

from mmguard.targets.rules import POINT_CLOUD
from mmguard.targets.suspicions import INSTANCE_CODES, Symptom

_FRAMEWORKS = re.compile(r"(torch\w*|mm\w+|detectron2|fvcore|MinkowskiEngine)\.|mmguard$")
_SPARSE_KERNELS = re.compile(r"MinkowskiEngine|spconv|torchsparse|mmcv\.ops\.sparse")
_SEES_ONLY_INPUTS = re.compile(r"(^|[._])(backbone|neck)($|\.)")


def is_fault_for(model: torch.nn.Module, symptom: Symptom) -> bool:
    """Return whether a detector's code alone shows that this is a fault."""
    if symptom.value == POINT_CLOUD:  # a sparse convolution may crash its process on it
        kinds = {base for module in model.modules() for base in type(module).__mro__}
        return any(_SPARSE_KERNELS.match(kind.__module__) for kind in kinds)
    return symptom.code in INSTANCE_CODES and reads_targets_as_stock(model)


def reads_targets_as_stock(model: torch.nn.Module) -> bool:
    """Return whether only a framework's installed code sees the boxes and labels."""
    return all(
        _is_stock_module(module)
        for name, module in model.named_modules()
        if not _SEES_ONLY_INPUTS.search(name)
    )


def is_from(function: Any, *packages: str) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(packages)


def is_users_own(value: Any) -> bool:
    """Return whether a function, or an object's class, comes from no installed library.

    A checkout of a framework counts as the user's: most forks add their code to one.
    """
    defined = value if inspect.isroutine(value) else type(value)
    return not _is_installed(getattr(defined, "__module__", None) or "builtins")


def _is_stock_module(module: torch.nn.Module) -> bool:
    parts = module, *vars(module).values(), *module._forward_pre_hooks.values()
    return bool(_FRAMEWORKS.match(type(module).__module__)) and not any(map(is_users_own, parts))


@functools.lru_cache(maxsize=None)
def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if module.partition(".")[0] in ("mmguard", "torch", *sys.builtin_module_names):
        return True
    if file is None:
        return False
    is_standard = file.startswith(sysconfig.get_path("stdlib"))
    return is_standard or bool({"site-packages", "dist-packages"} & set(file.split(os.sep)))
