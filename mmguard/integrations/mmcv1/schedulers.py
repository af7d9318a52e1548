"""Ask MMCV's real lr hook for the learning rate all over a run, on an optimizer without a model."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import Any

import numpy as np
from mmcv.runner import BaseRunner, IterBasedRunner, LrUpdaterHook

from mmguard.config.dialects import Config
from mmguard.diagnosis.stock_code import is_from
from mmguard.integrations.mmdet.framework import Curve

_POINTS = 2000


def run_length(config: Config) -> tuple[str, int] | None:
    runner = config.get("runner") or dict(max_epochs=config.get("total_epochs"))
    units = (unit for unit in ("epoch", "iter") if isinstance(runner.get(f"max_{unit}s"), int))
    return next(((unit, runner[f"max_{unit}s"]) for unit in units), None)


def configured_curve(config: Config, epoch_length: int, batch: int) -> Curve | None:
    length, settings, hooks = run_length(config), config.get("lr_config"), []
    lr, scaling = (config.get("optimizer") or {}).get("lr"), config.get("auto_scale_lr") or {}
    if not (length and settings and isinstance(lr, (int, float))):
        return None
    lr *= batch / scaling.get("base_batch_size", batch) if scaling.get("enable") else 1
    unit, end = length
    settings = {**(dict(by_epoch=False) if unit == "iter" else {}), **copy.deepcopy(settings)}
    BaseRunner.register_lr_hook(
        SimpleNamespace(register_hook=lambda hook, **_: hooks.append(hook)), settings
    )
    return _sampled(hooks[0], lr, *((end * epoch_length, end) if unit == "epoch" else (end, 0)))


def live_curve(runner: BaseRunner) -> Curve | None:
    hook: Any = next((hook for hook in runner.hooks if isinstance(hook, LrUpdaterHook)), None)
    is_stock = hook and is_from(type(hook), "mmcv.") and is_from(hook.get_lr, "mmcv.")
    if not (is_stock and isinstance(hook.base_lr, list)) or runner.iter:
        return None
    twin = copy.deepcopy(hook)
    vars(twin).update({k: [] for k in ("lr_phases",) if k in vars(twin)})  # before_run fills it
    epochs = 0 if isinstance(runner, IterBasedRunner) else runner.max_epochs
    return _sampled(twin, max(twin.base_lr), runner.max_iters, epochs)


def _sampled(hook: LrUpdaterHook, lr: float, total: int, epochs: int) -> Curve:
    """These hooks work from the iteration's number, so a sample of iterations is enough."""
    group, epoch_length, points = dict(lr=lr), total // epochs if epochs else total, []
    runner: Any = SimpleNamespace(optimizer=SimpleNamespace(param_groups=[group]), epoch=0, iter=0)
    vars(runner).update(max_epochs=epochs, max_iters=total, data_loader=range(epoch_length))
    vars(runner).update(_max_epochs=epochs, _max_iters=total)
    hook.before_run(runner)
    hook.before_train_epoch(runner)
    steps = {
        *np.linspace(0, total - 1, _POINTS).astype(int).tolist(),
        *range(0, total, epoch_length),
    }
    for step in sorted(steps | {min(hook.warmup_iters or 0, total - 1)}):
        runner.iter = step
        if step // epoch_length != runner.epoch:
            runner.epoch = step // epoch_length
            hook.before_train_epoch(runner)
        hook.before_train_iter(runner)
        points.append((step, float(group["lr"])))
    return Curve(points, lr, total, total, epochs)
