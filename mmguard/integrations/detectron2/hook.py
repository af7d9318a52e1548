"""The guard as a hook of Detectron2's trainers."""

from __future__ import annotations

import logging
import os
import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Callable

from detectron2.engine.train_loop import HookBase, TrainerBase
from detectron2.utils import comm

from mmguard.boundary import ErrorBoundary, shielded, warn_to
from mmguard.findings import limited
from mmguard.integrations.detectron2.advice import setting
from mmguard.integrations.detectron2.checkpoints import (
    checkpointer_of,
    guard_checkpoints,
    resumed_state,
)
from mmguard.integrations.detectron2.integration import (
    Detectron2Integration,
    config_of,
    stepper_of,
)
from mmguard.integrations.detectron2.train_step import Detectron2Step, unreachable_reason
from mmguard.options import Options, Valid, require
from mmguard.report.finding_log import FindingLog
from mmguard.training.checkpoints import require_finite_start
from mmguard.training.guard import Guard
from mmguard.training.state import RunState

_LOGGER = logging.getLogger("detectron2.mmguard")  # so that its lines reach log.txt
_FOLDER = Valid(lambda value: value is None or isinstance(value, (str, os.PathLike)), "a path")


class Detectron2Hook(HookBase):
    """What ``detectron2_hook`` returns."""

    def __init__(
        self, *, output_dir: str | os.PathLike[str] | None = None, **options: object
    ) -> None:
        require("detectron2_hook", "output_dir", output_dir, _FOLDER)
        self._output_dir = output_dir
        self._options = Options.parse("detectron2_hook", options, others=["output_dir"])
        self._guard: Guard | None = None
        self._boundary = ErrorBoundary()
        self._caught: RunState | None = None

    def before_train(self) -> None:
        if first_guard_hook(self.trainer) is self:
            self._begin(None)
        else:
            _LOGGER.warning("mmguard: detectron2_hook is given twice; only the first is used")

    def before_step(self) -> None:
        if self._caught:  # the user's loop has caught an error, and trains on
            self._begin(self._caught)

    def _begin(self, state: RunState | None) -> None:
        if self._guard:
            self._guard.patches.close()
        self._guard, self._caught = None, None
        self._boundary = ErrorBoundary(partial(warn_to, _LOGGER))
        self._close_on_error(self._start, state)

    @shielded
    def _start(self, state: RunState | None) -> None:
        trainer = self.trainer.register_hooks.__self__  # the hook has only a proxy
        why_not = unreachable_reason(trainer)
        if why_not:
            subject = f"cannot guard this run, as {why_not}"
            warn_to(_LOGGER, limited(subject, "It goes on unguarded."))
            return
        name, rank = comm.all_gather(datetime.now().strftime("%Y%m%d_%H%M%S"))[0], comm.get_rank()
        folder = Path(self._folder(trainer), "mmguard")
        log = FindingLog(folder, _LOGGER, name, self._options.silenced, rank)
        guard = self._guard = Guard(self._options, log)
        self._boundary = guard.boundary
        guard.early_notes.append(f"mmguard: this start is {name}")
        state = state or self._resumed(trainer)
        integrate = partial(Detectron2Integration, trainer, self._options)
        run = guard.start_run(integrate, state, comm.get_world_size(), stepper_of(trainer).model)
        assert isinstance(run.integration, Detectron2Integration)
        run.status.set_phase_between_steps("outside run_step")  # where it may evaluate, or save
        Detectron2Step(trainer, run, run.integration)
        guard_checkpoints(run)
        for method in ("before_step", "run_step", "after_step"):
            guard.patches.wrap(trainer, method, self._close_on_error)
        guard.patches.wrap(trainer, "after_train", partial(self._after_train, sys.exc_info()[1]))
        require_finite_start(run)
        if trainer.iter and not state.monitor.excursion:
            run.good_checkpoint = run.integration.last_checkpoint()

    def _folder(self, trainer: TrainerBase) -> str | os.PathLike[str]:
        configured = setting(config_of(trainer), "OUTPUT_DIR")
        checkpointer = checkpointer_of(trainer)
        return self._output_dir or configured or (checkpointer and checkpointer.save_dir) or "."

    def _resumed(self, trainer: TrainerBase) -> RunState:
        """The ranks must count alike, so all take what the first has read."""
        state, stored = RunState(), None
        if not trainer.iter:
            return state
        lost = "read its stored state", "The counters start at 0."
        with self._boundary.optional(*lost, any_error=True):
            stored = resumed_state(trainer) if comm.is_main_process() else None
        stored = comm.all_gather(stored)[0]
        if stored:
            with self._boundary.optional(*lost):
                state.load(stored)
        return state

    def _close_on_error(
        self, stock: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """A loop of the user's may call no hook after an error, yet the ranks must be told."""
        try:
            return stock(*args, **kwargs)
        except BaseException as error:
            guard, self._guard = self._guard, None
            if guard:
                self._caught = guard.run.state if guard.run and not guard.run.coordinator else None
                guard.close(error)
            raise

    def _after_train(self, earlier: BaseException | None, stock: Callable[[], None]) -> None:
        """Other hooks may still evaluate and save. The trainer calls this after an error too."""
        error, guard = sys.exc_info()[1], self._guard
        assert guard is not None
        if error is None or error is earlier:
            self._close_on_error(stock)
            self._guard = None
            return guard.close()
        self._guard = None
        try:
            guard.close(error)
        finally:
            stock()


def first_guard_hook(trainer: TrainerBase) -> Detectron2Hook | None:
    return next((hook for hook in trainer._hooks if isinstance(hook, Detectron2Hook)), None)
