"""Guard the checkpoints that MMEngine writes."""

from __future__ import annotations

from functools import partial
from typing import Callable

from mmengine.fileio import LocalBackend
from mmengine.hooks import CheckpointHook, checkpoint_hook
from mmengine.runner import runner as runner_module

from mmguard.integrations.mmdet.checkpoints import guard_runner, guard_saving
from mmguard.integrations.mmengine.adapter import latest_checkpoint
from mmguard.patches import Patches
from mmguard.training.run import GuardedRun
from mmguard.training.safe_saves import SafeSaves

# Wrapped on the class, so that a subclass finds the usual files before and after its super() call.
_ROTATING = ("_save_checkpoint", "_save_checkpoint_with_step", "_save_best_checkpoint")


def guard_checkpoints(runner: runner_module.Runner, run: GuardedRun) -> SafeSaves:
    saves = SafeSaves(run.reporter.report_once, [checkpoint_hook], [LocalBackend])
    guard_runner(run, runner, saves)
    for method in _ROTATING:
        if hasattr(CheckpointHook, method):
            run.patches.wrap(CheckpointHook, method, saves.rotate)
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook):
            if hasattr(hook, "_save_checkpoint_with_step"):  # an override's own deletes do not wait
                run.patches.wrap(hook, "_save_checkpoint_with_step", saves.write)
            latest = partial(latest_checkpoint, runner, hook)
            guard_saving(run, hook, "_save_checkpoint", latest)
            if hook.save_best:
                guard_saving(run, hook, "_save_best_checkpoint", latest)
    return saves


def guard_the_next_write(saves: SafeSaves) -> None:
    """For a save by hand after training, when every patch is gone. The write removes this one."""

    def write_once(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        patches.close()
        return saves.write(stock, *args, **kwargs)

    patches = Patches().wrap(runner_module, "save_checkpoint", write_once)
