"""Check what Detectron2's checkpointers write, and keep the guard's state in it."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from detectron2.engine.train_loop import TrainerBase
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer
from iopath.common import file_io

from mmguard.diagnosis.incident import load
from mmguard.training.checkpoints import may_have_diverged, saving
from mmguard.training.run import GuardedRun
from mmguard.training.safe_saves import SafeSaves

_KEY = "mmguard"


def checkpointer_of(trainer: TrainerBase) -> Checkpointer | None:
    """A ``SimpleTrainer`` has none but its hooks'."""
    held = (getattr(owner, "checkpointer", None) for owner in (trainer, *trainer._hooks))
    return next((item for item in held if isinstance(item, Checkpointer)), None)


def guard_checkpoints(run: GuardedRun) -> None:
    """By their classes, to reach also those that only a loop of the user's holds."""
    run.patches.wrap(Checkpointer, "save", SafeSaves(run.reporter.report_once, [file_io]).write)
    run.patches.wrap(Checkpointer, "save", partial(_save, run))
    run.patches.wrap(PeriodicCheckpointer, "step", partial(_step, run))


def resumed_state(trainer: TrainerBase) -> dict[str, Any] | None:
    """Return the guard's state from the checkpoint that the trainer resumes, if it has one.

    The file is read again, as hooks are often registered only after ``resume_or_load``.
    """
    checkpointer = checkpointer_of(trainer)
    if not (checkpointer and checkpointer.has_checkpoint()):
        return None
    content = load(checkpointer.path_manager.get_local_path(checkpointer.get_checkpoint_file()))
    return content.get(_KEY) if content.get("iteration") == trainer.iter - 1 else None


def _save(
    run: GuardedRun,
    stock: Callable[..., object],
    checkpointer: Checkpointer,
    *args: object,
    **kwargs: object,
) -> object:
    writes = checkpointer.save_dir and checkpointer.save_to_disk
    if not (writes and checkpointer.model is run.integration.model):
        return stock(checkpointer, *args, **kwargs)
    with saving(run, checkpointer.get_checkpoint_file):
        return stock(checkpointer, *args, **{_KEY: run.state.dump(), **kwargs})


def _step(
    run: GuardedRun,
    stock: Callable[..., object],
    periodic: PeriodicCheckpointer,
    *args: object,
    **kwargs: object,
) -> object:
    with run.patches.scope() as patches:
        if may_have_diverged(run):
            patches.set(periodic, "max_to_keep", None)
        return stock(periodic, *args, **kwargs)
