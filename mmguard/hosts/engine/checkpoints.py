"""Keep non-finite state out of checkpoints."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from mmengine.hooks import CheckpointHook

from mmguard.guard.run import Guard
from mmguard.hosts.engine.optimizers import members
from mmguard.hosts.patches import Patch, around

_PARTS = ("state_dict", "ema_state_dict", "optimizer")


def live_state(runner: Any, model: torch.nn.Module) -> dict[str, Any]:
    """Give what a checkpoint would hold now, without copying it."""
    averages = [hook.ema_model.state_dict() for hook in runner.hooks if hasattr(hook, "ema_model")]
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    moments = {
        names.get(id(parameter), str(id(parameter))): state
        for item in members(runner.optim_wrapper)
        for parameter, state in getattr(item.optimizer, "state", {}).items()
    }
    # Not state_dict(): under FSDP that is a collective.
    weights = dict([*model.named_parameters(), *model.named_buffers()])
    average = {name: value for state in averages for name, value in state.items()}
    return {"weights": weights, "EMA": average, "optimizer state": moments}


def saved_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {f"checkpoint's {key}": checkpoint[key] for key in _PARTS if key in checkpoint}


def guard_checkpoint_hooks(runner: Any, model: torch.nn.Module, guard: Guard) -> list[Patch]:
    """Make patches that check before a CheckpointHook does anything.

    ``before_save_checkpoint`` alone is too late: by then the hook has deleted the oldest file,
    which with ``max_keep_ckpts=1`` is the only good one. For the same reason, no file is deleted
    while the weights are finite but may have diverged.
    """

    def checked(hook: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        guard.require_finite(live_state(runner, model), "checkpoint")
        if guard.doubts_weights():
            with Patch(hook, "max_keep_ckpts", -1):
                stock(*args, **kwargs)
        else:
            stock(*args, **kwargs)
            guard.sound_checkpoint = getattr(hook, "last_ckpt", None)

    return [
        around(hook, name, partial(checked, hook))
        for hook in runner.hooks
        if isinstance(hook, CheckpointHook)
        for name in ("_save_checkpoint", "_save_best_checkpoint")
        if name == "_save_checkpoint" or hook.save_best
    ]
