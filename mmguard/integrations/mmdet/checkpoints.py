"""What saving a checkpoint has in common on both generations."""

from __future__ import annotations

from typing import Callable

from mmguard.distributed.heartbeat import SAVING
from mmguard.threads import in_this_thread
from mmguard.training.checkpoints import may_have_diverged, restore_buffers_of_open_step, saving
from mmguard.training.run import GuardedRun
from mmguard.training.safe_saves import SafeSaves


def guard_runner(run: GuardedRun, runner: object, saves: SafeSaves) -> None:
    """Every hook saves by this method, and so does a user's own code."""

    def save(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        restore_buffers_of_open_step(run)
        with run.status.phase(SAVING):
            return stock(*args, **kwargs)

    run.patches.wrap(runner, "save_checkpoint", saves.write)
    run.patches.wrap(runner, "save_checkpoint", in_this_thread(save))


def guard_saving(
    run: GuardedRun, hook: object, method: str, latest: Callable[[], str | None]
) -> None:
    """Check the live state before a hook that saves does anything. ``latest`` is its newest file.

    A check of the checkpoint itself is too late: by then the hook may have deleted the oldest
    file, which with ``max_keep_ckpts=1`` is the only good one. For the same reason, no file is
    deleted while the weights are finite but may have diverged.
    """

    def save(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        with saving(run, latest), run.patches.scope() as patches:
            if may_have_diverged(run):
                patches.set(hook, "max_keep_ckpts", -1)
            return stock(*args, **kwargs)

    run.patches.wrap(hook, method, save)
