"""Take a skipped batch out of an OptimizerHook's gradient accumulation."""

from __future__ import annotations

from typing import Any, Callable

import torch

from mmguard.patches import Patch, Patches


class Windows:
    """As under MMEngine, a skipped batch takes no place in its window: the next batch does.

    The cumulative hooks count with the runner's iteration. So they are shown a run that is
    shorter by the batches skipped so far.
    """

    def __init__(self, runner: Any, hook: Any) -> None:
        self._runner = runner
        self._hook = hook
        self._size = getattr(hook, "cumulative_iters", 1)
        self._skipped = 0
        self._earlier: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def parameters(self) -> list[torch.Tensor]:
        return [p for group in self._runner.optimizer.param_groups for p in group["params"]]

    def shifted(self) -> Patches:
        runner, skipped = self._runner, self._skipped
        if not skipped:
            return Patches()
        counts = {"_iter": runner.iter - skipped, "_max_iters": runner.max_iters - skipped}
        return Patches(Patch(runner, name, count) for name, count in counts.items())

    def save(self) -> None:
        """Copy the gradients that wait for this batch."""
        if (self._runner.iter - self._skipped) % self._size:
            parameters = self.parameters()
            self._earlier = [(p, None if p.grad is None else p.grad.clone()) for p in parameters]

    def undo(self) -> None:
        self._runner.optimizer.zero_grad()
        for parameter, gradient in self._earlier:
            parameter.grad = gradient

    def release(self) -> None:
        self._earlier = []

    def shorten_run(self, update: Callable[[Any], None]) -> None:
        """Plan for one batch less, so that the last window is still averaged and applied."""
        if self._size == 1:
            return
        runner, size = self._runner, self._size
        done, total = runner.iter - self._skipped, runner.max_iters - self._skipped - 1
        self._skipped += 1
        self._hook.divisible_iters, self._hook.remainder_iters = total // size * size, total % size
        if not done % size:
            return
        left = total - done // size * size  # from the start of the open window
        if left < size:
            for parameter in self.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_((left + 1) / left)
        if done == total:  # replay the window's end, with a loss that adds nothing
            nothing = torch.zeros((), device=self.parameters()[0].device, requires_grad=True)
            with self.shifted(), Patch(runner, "outputs", {**runner.outputs, "loss": nothing}):
                update(runner)
