"""Step MMEngine's real schedulers through a whole run, on an optimizer without a model."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import Any

import torch
from mmengine.optim import OptimWrapper, _ParamScheduler
from mmengine.registry import PARAM_SCHEDULERS
from mmengine.runner import Runner

from mmguard.config.dialects import Config
from mmguard.diagnosis.stock_code import is_from
from mmguard.integrations.mmdet.framework import Curve

# Each value depends on the one before, so none can be left out. A step takes about 5 microseconds.
_MOST_STEPS, _MOST_LIVE_STEPS = 1_000_000, 100_000
_POINTS = 2000
_BY_GROUP = "base_values", "_last_value"


def run_length(config: Config) -> tuple[str, int] | None:
    loop = config.get("train_cfg") or {}
    units = (unit for unit in ("epoch", "iter") if isinstance(loop.get(f"max_{unit}s"), int))
    return next(((unit, loop[f"max_{unit}s"]) for unit in units), None)


def configured_curve(config: Config, epoch_length: int, batch: int) -> Curve | None:
    length, settings = run_length(config), config.get("param_scheduler") or []
    lr = ((config.get("optim_wrapper") or {}).get("optimizer") or {}).get("lr")
    if not (length and isinstance(lr, (int, float))):
        return None
    scaling, (unit, end) = config.get("auto_scale_lr") or {}, length
    lr *= batch / scaling["base_batch_size"] if scaling.get("enable") else 1
    epochs, total = (end, end * epoch_length) if unit == "epoch" else (0, end)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr, momentum=0.9)
    defaults, schedulers = dict(optimizer=OptimWrapper(optimizer), epoch_length=epoch_length), []
    if not isinstance(settings, (list, tuple)):
        settings = [settings]
    for item in settings:
        item = {"end": (epochs or 1) if item.get("by_epoch", True) else total, **item}
        schedulers.append(PARAM_SCHEDULERS.build(copy.deepcopy(item), default_args=defaults))
    return _stepped(schedulers, optimizer.param_groups[0], total, epochs, _MOST_STEPS)


def live_curve(runner: Runner) -> Curve | None:
    """Step copies, which set only the highest learning rate. A resumed run was judged before."""
    originals, groups = runner.param_schedulers, getattr(runner.optim_wrapper, "param_groups", ())
    if not (isinstance(originals, list) and originals and groups) or runner.iter:
        return None
    code = [part for item in originals for part in (type(item), item.step, item._get_value)]
    if not all(is_from(part, "mmengine.") for part in code):  # any other may be the user's
        return None
    index = max(range(len(groups)), key=lambda n: groups[n].get("initial_lr", groups[n]["lr"]))
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    optimizer.param_groups[0].update({k: v for k, v in groups[index].items() if k != "params"})
    # A scheduler warns unless its optimizer has a counted step.
    vars(optimizer).update(_global_step=0, step=SimpleNamespace(_with_counter=True))
    schedulers = [copy.copy(item) for item in originals]
    for item in schedulers:
        state = copy.deepcopy({k: v for k, v in vars(item).items() if k != "optimizer"})
        state.update({key: state[key][index : index + 1] for key in _BY_GROUP if key in state})
        vars(item).update(state, optimizer=optimizer, verbose=False)
    epochs = 0 if hasattr(runner.train_loop, "dataloader_iterator") else runner.max_epochs
    return _stepped(
        schedulers, optimizer.param_groups[0], runner.max_iters, epochs, _MOST_LIVE_STEPS
    )


def _stepped(
    schedulers: list[_ParamScheduler], group: dict[str, Any], total: int, epochs: int, budget: int
) -> Curve:
    """Jump over the spans in which no scheduler is at work."""
    setting = [item for item in schedulers if getattr(item, "param_name", "lr") == "lr"]
    by_iteration = [item for item in setting if not item.by_epoch]
    by_epoch = [item for item in setting if item.by_epoch and not getattr(item, "need_val_args", 0)]
    epoch_length, gap = total // epochs if epochs else total, max(1, total // _POINTS)
    points, step = [(0, float(group["lr"]))], 0
    while step < total - 1 and budget > 0:
        active = [item for item in by_iteration if item.begin <= step + 1 < item.end]
        begins = [item.begin for item in by_iteration if item.begin > step]
        goal = (
            step + 1
            if active
            else min(total - 1, (step // epoch_length + 1) * epoch_length, *begins)
        )
        for item in by_iteration:
            if item.begin <= goal < item.end:
                item._global_step = goal - 1
                item.step()
        if goal % epoch_length == 0:
            for item in by_epoch:
                item.step()
        step, budget, lr = goal, budget - 1, float(group["lr"])
        is_turn = not active or step == total - 1 or any(step + 1 == item.end for item in active)
        if lr != points[-1][1] and (is_turn or step - points[-1][0] >= gap):
            points.append((step, lr))
    return Curve(points, group.get("initial_lr", group["lr"]), total, step + 1, epochs)
