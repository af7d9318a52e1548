"""Keep non-finite state out of checkpoints."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping

import torch

from mmguard.guard.ranks.pulse import SAVING
from mmguard.guard.run import Guard
from mmguard.patches import Patch, around


def live_state(model: torch.nn.Module, optimizers: Iterable[Any]) -> dict[str, Any]:
    """Give what a checkpoint would hold now, without copying it."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    moments = {
        names.get(id(parameter), str(id(parameter))): state
        for optimizer in optimizers
        for parameter, state in getattr(optimizer, "state", {}).items()
    }
    # Not state_dict(): under FSDP that is a collective.
    weights = dict([*model.named_parameters(), *model.named_buffers()])
    return {"weights": weights, "optimizer state": moments}


def guard_saving(
    hook: Any,
    method: str,
    guard: Guard,
    state: Callable[[], Mapping[str, Any]],
    latest: Callable[[], str | None],
) -> Patch:
    """Make a patch that checks ``state`` before a hook that saves does anything.

    A check of the checkpoint itself is too late: by then the hook may have deleted the oldest
    file, which with ``max_keep_ckpts=1`` is the only good one. For the same reason, no file is
    deleted while the weights are finite but may have diverged. ``latest`` gives the newest file.
    """

    def checked(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        with guard.chore(SAVING):
            guard.require_finite(state(), "checkpoint")
            if guard.doubts_weights():
                with Patch(hook, "max_keep_ckpts", -1):
                    stock(*args, **kwargs)
            else:
                stock(*args, **kwargs)
                if not guard.state.watch.absence:
                    guard.sound_checkpoint = latest()

    return around(hook, method, checked)
