"""Distinguish a framework's code from the user's, whose conventions the guard cannot know."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys

import torch

from mmguard.findings import Code
from mmguard.targets.rules import POINT_CLOUD
from mmguard.targets.suspicions import INSTANCE_CODES, Symptom

_FRAMEWORKS = re.compile(r"(torch\w*|mm\w+|detectron2|fvcore|spconv)\.|Minkowski|mmguard$")
SPARSE_KERNELS = r"MinkowskiEngine|spconv|torchsparse|\w+\.ops\.sparse"
INSTALLED = re.compile(r".*[/\\](site|dist)-packages[/\\]")
OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_USERS = os.path.dirname(os.__file__), OUR_FOLDER, "<frozen"
_SEES_ONLY_INPUTS = re.compile(r"(^|[._])(backbone|neck)($|\.)")
# Libraries of layers, which keep their state in buffers. The last two have the BatchNorm that
# takes the place of SyncBN on one GPU.
_STATELESS = re.compile(
    r"torch\.nn\.|\w+\.cnn\.bricks\.|mmengine\.model\.utils$|mmcv\.cnn\.utils\.sync_bn$"
)


def is_fault_for(model: torch.nn.Module, symptom: Symptom) -> bool:
    """Return whether a detector's code alone shows that this is a fault."""
    if symptom.value == POINT_CLOUD:  # a sparse convolution may crash its process on it
        return has_layers_from(model, SPARSE_KERNELS)
    if symptom.code not in INSTANCE_CODES:
        return False
    is_of_the_frame = symptom.code is Code.BOX_OUTSIDE  # a backbone may enlarge the image
    named = model.named_modules()
    return _are_stock(
        [m for name, m in named if is_of_the_frame or not _SEES_ONLY_INPUTS.search(name)]
    )


def _are_stock(modules: list[torch.nn.Module]) -> bool:
    """Return whether they run only a framework's installed code, with helpers such as assigners."""
    helpers = {type(value) for module in modules for value in vars(module).values()}
    kinds = {*map(type, modules), *(kind for kind in helpers if is_from(kind, "mm", "detectron2"))}
    return all(map(_is_stock_class, kinds)) and not any(map(_has_parts_of_the_users, modules))


def has_layers_from(model: torch.nn.Module, packages: str) -> bool:
    """``packages`` is a pattern for the start of a module's name. Subclasses count too."""
    kinds = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    return any(re.match(packages, kind.__module__) for kind in kinds)


def is_library_layer(module: torch.nn.Module) -> bool:
    return bool(_STATELESS.match(type(module).__module__))


def is_users_file(file: str) -> bool:
    return not (file.startswith(_NOT_THE_USERS) or INSTALLED.match(file))


def is_from(function: object, *packages: str) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(packages)


def is_users_own(value: object) -> bool:
    """Return whether a function, or an object's class, comes from no installed library.

    A checkout of a framework counts as the user's: most forks add their code to one.
    """
    if inspect.isfunction(value):  # functools.wraps copies __module__, but not the globals
        return not _is_installed(value.__globals__.get("__name__", ""))
    defined = value if inspect.isroutine(value) else type(value)
    return not _is_installed(getattr(defined, "__module__", None) or "builtins")


def is_users_addition(value: object) -> bool:
    """The same, without what is in a checkout of a framework, and so may be stock."""
    return is_users_own(value) and not is_from(value, "mm")


def _has_parts_of_the_users(module: torch.nn.Module) -> bool:
    parts = module, *vars(module).values(), *module._forward_pre_hooks.values()
    return any(map(is_users_own, parts))


def _is_stock_class(kind: type) -> bool:
    """The user may have replaced one of its methods, or a function of its Python module."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("torch.nn.")]
    files = (sys.modules.get(base.__module__) for base in bases)
    items = (item for owner in (*bases, *filter(None, files)) for item in vars(owner).values())
    functions = filter(inspect.isfunction, items)
    return bool(_FRAMEWORKS.match(kind.__module__)) and not any(map(is_users_own, functions))


@functools.lru_cache(maxsize=None)
def _is_installed(module: str) -> bool:
    if module.partition(".")[0] in ("mmguard", "torch", *sys.builtin_module_names):
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and not is_users_file(file)
