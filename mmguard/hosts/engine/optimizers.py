"""Check around one OptimWrapper's backward and step, and take a skipped batch back out of it."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch

from mmguard.guard.run import Guard


class OptimizerWatch:
    """Follows one wrapper through an iteration.

    With gradient accumulation, a skipped batch takes no place in its window: the next batch does.
    Every update thus averages as many batches as configured, and no good batch is lost.

    Attributes:
        busy: Whether backward or the step has begun and not returned.
        checked: Whether any check ran in this iteration.
        stepped: Whether the weights changed in this iteration.
    """

    def __init__(self, wrapper: Any, guard: Guard, terms: Mapping[str, torch.Tensor]) -> None:
        self.wrapper = wrapper
        self._guard = guard
        self._terms = terms
        self.begin()

    def begin(self) -> None:
        self.busy = self.checked = self.stepped = False
        self._count = getattr(self.wrapper, "_inner_count", 0)
        self._pending = self._count % getattr(self.wrapper, "_accumulative_counts", 1) != 0
        self._ran_backward = False
        self._earlier: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def backward(self, stock: Callable[..., Any], loss: torch.Tensor, *args: Any, **kw: Any) -> Any:
        self.checked = True
        self._guard.checks.before_backward(loss, self._terms)
        if self._pending and not self._ran_backward:
            self._earlier = [(p, _clone(p.grad)) for p in self._parameters()]
        self._ran_backward = self.busy = True
        result = stock(loss, *args, **kw)
        self.busy = False
        if hasattr(self.wrapper, "_inner_count") and not self.wrapper.should_update():
            # A scaler judges the gradients at the end of the window.
            self._guard.checks.after_backward([] if self._scaler() else self._parameters())
        return result

    def step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.checked = self._ran_backward = True  # a model may call loss.backward() by itself
        if scaler := self._scaler():
            overflowed = self._guard.checks.after_scaled_backward(self._parameters(), scaler)
            self._guard.state.counters.overflows += overflowed
        else:
            self._guard.checks.after_backward(self._parameters())
        self.stepped = self.busy = True
        result = stock(*args, **kwargs)
        self.busy = False
        return result

    def undo(self) -> None:
        """Leave the wrapper as if this batch had never come."""
        if self.stepped:
            return
        if self._earlier:
            for parameter, gradient in self._earlier:
                parameter.grad = gradient
        elif self._ran_backward:
            self.wrapper.zero_grad()
        self.wrapper._inner_count = self._count
        if getattr(self.wrapper, "_global_step", 0) < 0:
            self.wrapper._global_step = 0  # or the scheduler warns that it was stepped too early

    def shorten_run(self) -> None:
        """Plan for one batch less, so that the last window is still averaged and applied."""
        wrapper = self.wrapper
        if self.stepped or getattr(wrapper, "_max_counts", -1) <= 0:
            return
        old_size = self._window_size()
        wrapper._max_counts -= 1
        wrapper._remainder_counts = wrapper._max_counts % wrapper._accumulative_counts
        if not self._pending:
            return
        for parameter in self._parameters():
            if parameter.grad is not None and old_size != self._window_size():
                parameter.grad.mul_(old_size / self._window_size())
        if wrapper.should_update():
            wrapper.step()
            wrapper.zero_grad()

    def release(self) -> None:
        self._earlier = []

    def _window_size(self) -> int:
        full, end = self.wrapper._accumulative_counts, self.wrapper._max_counts
        return min(full, end - self._count // full * full)

    def _parameters(self) -> list[torch.Tensor]:
        return [p for group in self.wrapper.optimizer.param_groups for p in group["params"]]

    def _scaler(self) -> Any:
        scaler = getattr(self.wrapper, "loss_scaler", None)
        return scaler if scaler is not None and scaler.is_enabled() else None


def _clone(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient.clone()
