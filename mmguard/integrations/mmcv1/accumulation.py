"""Take a skipped batch out of an OptimizerHook's gradient accumulation."""

from __future__ import annotations

import torch
from mmcv.runner import BaseRunner, OptimizerHook

from mmguard.patches import Patches
from mmguard.training.backup import parameters_of


class Accumulation:
    """As under MMEngine, a skipped batch takes no place in its window: the next batch does.

    The cumulative hooks count with the runner's iteration. So they are shown a run that is
    shorter by the batches skipped so far. Any other hook sees the real iteration, as it may count
    other things with it, together with other hooks.
    """

    def __init__(self, runner: BaseRunner, hook: OptimizerHook | None) -> None:
        self._runner = runner
        self._hook: OptimizerHook = hook  # used only if it accumulates
        self._size = getattr(hook, "cumulative_iters", 1)
        self._skipped = 0

    def is_mid_window(self) -> bool:
        return bool((self._runner.iter - self._skipped) % self._size)

    def shift(self, patches: Patches) -> None:
        runner, skipped = self._runner, self._skipped
        if skipped:
            patches.set(runner, "_iter", runner.iter - skipped)
            patches.set(runner, "_max_iters", runner.max_iters - skipped)

    def shorten_plan(self, patches: Patches) -> None:
        """Plan for one batch less, so that the last window is still averaged and applied."""
        if self._size == 1:
            return
        runner, hook, size = self._runner, self._hook, self._size
        done, total = runner.iter - self._skipped, runner.max_iters - self._skipped - 1
        self._skipped += 1
        hook.divisible_iters, hook.remainder_iters = total // size * size, total % size
        if not done % size:
            return
        parameters = parameters_of([runner.optimizer])
        left = total - done // size * size  # from the start of the open window
        if left < size:
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_((left + 1) / left)
        if done == total:  # replay the window's end, with a loss that adds nothing
            nothing = torch.zeros((), device=parameters[0].device, requires_grad=True)
            self.shift(patches)
            patches.set(runner, "outputs", {**runner.outputs, "loss": nothing})
            type(hook).after_train_iter(hook, runner)
