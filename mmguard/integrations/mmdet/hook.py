"""What the hooks of the two generations have in common."""

from __future__ import annotations

import weakref
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping

from mmguard.boundary import ErrorBoundary, shielded, warn_to
from mmguard.integrations.mmdet.hook_checks import SetupChecks
from mmguard.integrations.mmdet.integration import DetectorIntegration
from mmguard.options import Options, takes_options
from mmguard.patches import Patches
from mmguard.report.finding_log import FindingLog
from mmguard.training.checkpoints import require_finite_start
from mmguard.training.guard import Guard
from mmguard.training.run import GuardedRun
from mmguard.training.state import RunState

if TYPE_CHECKING:
    from mmguard.integrations.mmdet.hook_checks import AnyRunner

NO_TRAIN_STEP = "cannot check or skip steps: the loop does not call the model's train_step"


@takes_options
class GuardHook(SetupChecks):
    """Survives bad data and non-finite numbers in training, or stops with their cause.

    A bad instance is dropped, a sample that does not load is replaced, and a batch with any other
    fault is skipped, on all ranks, as if it had never come. A healthy run is unchanged, bit for
    bit. Validation and test are watched, and nothing is skipped there.

    Args:
    """

    _is_by_switch = False

    def __init__(
        self,
        on_fault: str = Options.on_fault,
        num_classes: int | None = Options.num_classes,
        **options: object,
    ) -> None:
        given = dict(options, on_fault=on_fault, num_classes=num_classes)
        self._options = Options.parse("NanGuardHook", given)
        self._reset()

    def __getstate__(self) -> dict[str, object]:
        """A copy has the options, and no part in this hook's run."""
        return {k: v for k, v in vars(self).items() if k == "_options" or not k.startswith("_")}

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update(state)
        self._reset()

    @shielded
    def before_train_epoch(self, runner: AnyRunner) -> None:
        if self._run:
            self._run.model.buffers.rescan()

    def _reset(self) -> None:
        self._guard: Guard | None = None
        self._is_in_loop = False
        self._checkpoint = self._first_batches = self._to_compare = self._low_map = None
        self._boundary = ErrorBoundary()
        # For what the framework does before it calls any hook.
        self._early_patches = Patches(self._boundary)
        weakref.finalize(self, self._early_patches.close)

    @property
    def _run(self) -> GuardedRun | None:
        return self._guard.run if self._guard else None

    def _open(self, runner: AnyRunner) -> Guard | None:
        """Begin anew, with a guard that is switched on. A second hook of this kind gets none."""
        if self._guard:
            self._guard.patches.close()
        self._guard, self._boundary = None, ErrorBoundary(partial(warn_to, runner.logger))
        self._first_batches = self._to_compare = self._low_map = None
        with self._boundary.essential():
            if first_guard_hook(runner) not in (self, None):
                runner.logger.warning(
                    "mmguard: NanGuardHook is given twice; only the first is used"
                )
                self._early_patches.close()
                self._boundary.is_off = True
                return None
            folder, silence = Path(runner.work_dir or ".", "mmguard"), self._options.silenced
            log = FindingLog(folder, runner.logger, runner.timestamp, silence, runner.rank)
            self._guard = Guard(self._options, log)
            self._boundary = self._guard.boundary
        return self._guard

    def _close_on_error(
        self, stock: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """No hook is called when a runner raises, yet the patches must go and the ranks be told."""
        was_in_loop, self._is_in_loop = self._is_in_loop, True
        try:
            return stock(*args, **kwargs)
        except BaseException as error:
            if self._guard and not was_in_loop:
                self._guard.close(error)
            raise
        finally:
            self._is_in_loop = was_in_loop

    def _start_run(
        self,
        guard: Guard,
        runner: AnyRunner,
        integrate: Callable[[], DetectorIntegration],
        stored: Mapping[str, Any] | None,
        has_ema: bool = True,
    ) -> GuardedRun:
        """``stored`` is the guard's state from the checkpoint that the run resumes, if any."""
        self._early_patches.close()
        state = RunState()
        if stored:
            with guard.boundary.optional("read its stored state", "The counters start at 0."):
                state.load(stored)
        run = guard.start_run(integrate, state, runner.world_size, runner.model)
        require_finite_start(run, has_ema)
        if runner.iter and not state.monitor.excursion:
            run.good_checkpoint = run.integration.last_checkpoint()
        if self._options.check_first and runner.rank == 0:
            self._check_before_training(guard, runner, run)
        self._checkpoint = None
        return run


def first_guard_hook(runner: AnyRunner) -> GuardHook | None:
    hooks = getattr(runner, "hooks", ())
    return next((hook for hook in hooks if isinstance(hook, GuardHook)), None)


def add_by_switch(runner: AnyRunner, hook: GuardHook) -> None:
    """Give a runner the hook of ``MMGUARD=1``, unless it has one."""
    if first_guard_hook(runner) is None:
        hook._is_by_switch = True
        runner.register_hook(hook)


def prefer_the_users(
    stock: Callable[..., object], runner: AnyRunner, *args: object, **kwargs: object
) -> object:
    """Stand in for ``register_hook``: a hook with the user's options replaces the switch's."""
    result = stock(runner, *args, **kwargs)
    guards = [hook for hook in runner.hooks if isinstance(hook, GuardHook)]
    for hook in guards:
        if len(guards) > 1 and hook._is_by_switch and not hook._is_in_loop:
            runner.hooks.remove(hook)
            hook._early_patches.close()
    return result
