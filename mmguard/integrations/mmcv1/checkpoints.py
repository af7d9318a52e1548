"""Guard the checkpoints that MMCV 1.x writes, and keep the guard's state in them."""

from __future__ import annotations

from functools import partial
from typing import Callable

import mmcv
from mmcv.fileio.file_client import HardDiskBackend
from mmcv.runner import BaseRunner, CheckpointHook, EvalHook, checkpoint

from mmguard.integrations.mmcv1.adapter import latest_checkpoint
from mmguard.integrations.mmdet.checkpoints import guard_runner, guard_saving
from mmguard.training.checkpoints import require_finite_checkpoint
from mmguard.training.run import GuardedRun
from mmguard.training.safe_saves import SafeSaves


def guard_checkpoints(runner: BaseRunner, run: GuardedRun) -> None:
    """Its ``CheckpointHook`` deletes only after it has saved. ``EvalHook`` deletes first."""
    backends = [HardDiskBackend] if hasattr(HardDiskBackend, "put") else []
    saves = SafeSaves(run.reporter.report_once, [checkpoint], backends, [mmcv])
    run.patches.wrap(EvalHook, "_save_ckpt", saves.rotate)
    guard_runner(run, runner, saves)
    run.patches.wrap(runner, "save_checkpoint", partial(_save_with_state, runner, run))
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook):
            guard_saving(run, hook, "_save_checkpoint", partial(latest_checkpoint, runner))


def _save_with_state(
    runner: BaseRunner, run: GuardedRun, stock: Callable[..., None], *args: object, **kwargs: object
) -> None:
    require_finite_checkpoint(run)
    with run.patches.scope() as patches:
        patches.set(runner, "meta", {**(runner.meta or {}), "mmguard": run.state.dump()})
        stock(*args, **kwargs)
