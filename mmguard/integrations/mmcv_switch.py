"""``MMGUARD=1`` on MMCV before 2.0: the hook where it can run, and else the operation checker.

It stands outside ``mmcv1``, which cannot be imported on the oldest releases.
"""

from __future__ import annotations

import logging
from collections import Counter
from typing import TYPE_CHECKING, Callable
from weakref import WeakKeyDictionary, WeakSet

from mmcv import parallel

from mmguard.boundary import ErrorBoundary, warn_to
from mmguard.findings import GuardError
from mmguard.integrations.versions import too_old
from mmguard.options import Options
from mmguard.patches import Patches

if TYPE_CHECKING:
    from mmcv.runner import BaseRunner
    from torch.nn import Module

    from mmguard.diagnosis.checker import OpChecker

_WRAPPERS = "MMDataParallel", "MMDistributedDataParallel"
_STEPS = "forward", "train_step", "val_step"
_LOG = logging.getLogger("mmdet")  # without a handler of its own, it writes to stderr
_PATCHES = Patches()
_HOOKED: WeakSet[Module] = WeakSet()  # the models of runners with the hook
_BATCHES: WeakKeyDictionary[Module, Counter[bool]] = WeakKeyDictionary()  # by whether it trains


def switch_on() -> None:
    _PATCHES.close()
    if not too_old():
        from mmcv.runner import BaseRunner

        from mmguard.integrations.mmdet.hook import prefer_the_users

        _PATCHES.wrap(BaseRunner, "__init__", _start_runner)
        _PATCHES.wrap(BaseRunner, "register_hook", prefer_the_users)
    for kind in (getattr(parallel, name) for name in _WRAPPERS):
        for step in filter(lambda name: hasattr(kind, name), _STEPS):
            _PATCHES.wrap(kind, step, _run_batch)


def _start_runner(
    stock: Callable[..., None], runner: BaseRunner, *args: object, **kwargs: object
) -> None:
    from mmguard.integrations.mmcv1 import NanGuardHook
    from mmguard.integrations.mmdet.hook import add_by_switch

    stock(runner, *args, **kwargs)
    _HOOKED.add(runner.model)
    add_by_switch(runner, NanGuardHook())


def _run_batch(
    stock: Callable[..., object], model: Module, *args: object, **kwargs: object
) -> object:
    """Run a model's first batches under the checker, in training and in evaluation each."""
    checker = None
    if model not in _HOOKED:
        boundary = ErrorBoundary(lambda finding: warn_to(_LOG, finding))
        with boundary.optional("check each operation", "The run is unguarded."):
            checker = _next_checker(model, boundary)
    if checker is None:
        return stock(model, *args, **kwargs)
    try:
        with checker:
            return stock(model, *args, **kwargs)
    except GuardError as error:
        if _LOG.hasHandlers():  # no runner logs the error that ends it
            _LOG.error("%s", error)
        raise


def _next_checker(model: Module, boundary: ErrorBoundary) -> OpChecker | None:
    is_new, limit = model not in _BATCHES, int(Options.checked_iterations)
    batches = _BATCHES.setdefault(model, Counter())
    batches[model.training] += 1
    if batches[model.training] > limit:
        return None
    obstacle = _obstacle(model)
    if is_new:
        reason = too_old() or "This script builds no hooks."
        does = f"only checks the operations of the model's first {limit} batches"
        does = f"is off, as {obstacle}" if obstacle else does
        _LOG.warning("mmguard %s. Nothing is skipped or repaired. %s", does, reason)
    if obstacle:
        return None
    from mmguard.diagnosis.checker import OpChecker

    return OpChecker(model.module, boundary)


def _obstacle(model: Module) -> str:
    import torch

    if tuple(map(int, torch.__version__.split(".")[:2])) < (1, 8):
        return f"it needs torch 1.8 or later, and this is {torch.__version__}"
    if len(getattr(model, "device_ids", None) or ()) > 1:
        return "it cannot see into the threads of DataParallel on several GPUs"
    return ""
