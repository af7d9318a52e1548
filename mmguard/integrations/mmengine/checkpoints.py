"""Guard the checkpoints that MMEngine writes."""

from __future__ import annotations

from functools import partial
from typing import Any

from mmengine.hooks import CheckpointHook

from mmguard.integrations.mmdet.checkpoints import guard_saving
from mmguard.integrations.mmengine.adapter import latest_checkpoint
from mmguard.training.run import GuardedRun


def guard_checkpoints(runner: Any, run: GuardedRun) -> None:
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook):
            latest = partial(latest_checkpoint, runner, hook)
            guard_saving(run, hook, "_save_checkpoint", latest)
            if hook.save_best:
                guard_saving(run, hook, "_save_best_checkpoint", latest)
