"""Check around MMEngine's backward and step, and take a skipped batch back out of them."""

from __future__ import annotations

import re
from typing import Any, Callable, Iterable, Mapping

import torch

from mmguard.guard.attempt import BACKWARD, STEP, Attempt
from mmguard.guard.ranks.replicas import average_gradients
from mmguard.guard.scaling import Scaler

# These keep the gradients elsewhere, or under a scale of their own.
_OPAQUE = re.compile("DeepSpeed|Apex|ColossalAI")


def members(optim_wrapper: Any) -> list[Any]:
    """Give the wrappers in an OptimWrapperDict, or the one wrapper."""
    return list(getattr(optim_wrapper, "optim_wrappers", {"": optim_wrapper}).values())


class OptimizerWatch:
    """Follows a run's optimizer wrappers through an iteration.

    They are checked and undone together, as one's backward may leave gradients with another.

    With gradient accumulation, a skipped batch takes no place in its window: the next batch does.
    Every update thus averages as many batches as configured, and no good batch is lost.

    Attributes:
        checked: Whether any check ran in this iteration.
        stepped: The wrappers that changed their weights in this iteration.
    """

    def __init__(self, wrappers: list[Any], attempt: Attempt, terms: Mapping[str, Any]) -> None:
        self.wrappers = wrappers
        kinds = [base.__name__ for wrapper in wrappers for base in type(wrapper).__mro__]
        self.sees_gradients = not any(map(_OPAQUE.match, kinds))
        self._attempt = attempt
        self._terms = terms
        self.reset()

    def reset(self) -> None:
        self.checked = self._has_gradients = False
        self.stepped: list[Any] = []
        self._counts = [getattr(wrapper, "_inner_count", 0) for wrapper in self.wrappers]
        self._earlier: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def release(self) -> None:
        self._earlier = []

    def backward(
        self, wrapper: Any, stock: Callable[..., Any], loss: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        self.checked = True
        planned = getattr(wrapper, "_max_counts", -1) > getattr(wrapper, "_inner_count", 0)
        self._attempt.check_loss(loss, self._terms, _window_size(wrapper) if planned else 1)
        return self._attempt.during(BACKWARD, self._backward, wrapper, stock, loss, *args, **kwargs)

    def step(self, wrapper: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.checked = self._has_gradients = True  # a model may call loss.backward() by itself
        scaler = Scaler.of(wrapper)
        alike = [wrapper] if scaler else [w for w in self.wrappers if not Scaler.of(w)]
        self._attempt.check_gradients(self._visible(alike), scaler, stepping=True)
        self.stepped.append(wrapper)
        return self._attempt.during(STEP, stock, *args, **kwargs)

    def undo(self) -> None:
        """Leave the wrappers as if this batch had never come, as far as they have not stepped."""
        for wrapper, count in zip(self.wrappers, self._counts):
            if self._has_gradients:
                wrapper.zero_grad()
            if wrapper not in self.stepped:
                wrapper._inner_count = count
            if getattr(wrapper, "_global_step", 0) < 0:
                wrapper._global_step = 0  # or the scheduler warns that it was stepped too early
        applied = {id(parameter) for parameter in _parameters(self.stepped)}
        for parameter, gradient in self._earlier:
            if id(parameter) not in applied:
                parameter.grad = gradient

    def shorten_run(self, several_ranks: bool) -> None:
        """Plan for one batch less, so that the last window is still averaged and applied."""
        for wrapper in self.wrappers:
            if wrapper in self.stepped or getattr(wrapper, "_max_counts", -1) <= 0:
                continue
            pending, old_size = _mid_window(wrapper), _window_size(wrapper)
            wrapper._max_counts -= 1
            wrapper._remainder_counts = wrapper._max_counts % wrapper._accumulative_counts
            if pending and _window_size(wrapper) != old_size:
                for parameter in _parameters([wrapper]):
                    if parameter.grad is not None:
                        parameter.grad.mul_(old_size / _window_size(wrapper))
            if pending and wrapper.should_update():
                if several_ranks:  # the batch that would have synchronised them was skipped
                    average_gradients(_parameters([wrapper]))
                wrapper.step()
                wrapper.zero_grad()

    def _backward(self, wrapper: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._has_gradients:
            accumulated = self._visible(filter(_mid_window, self.wrappers))
            self._earlier = [(p, None if p.grad is None else p.grad.clone()) for p in accumulated]
        self._has_gradients = True
        result = stock(*args, **kwargs)
        if _mid_window(wrapper):
            parameters = self._visible([wrapper])
            self._attempt.check_gradients(parameters, Scaler.of(wrapper), stepping=False)
        return result

    def _visible(self, wrappers: Iterable[Any]) -> list[torch.Tensor]:
        return _parameters(wrappers) if self.sees_gradients else []


def _mid_window(wrapper: Any) -> bool:
    """Say whether the wrapper holds gradients that wait for further batches."""
    return getattr(wrapper, "_accumulative_counts", 1) > 1 and not wrapper.should_update()


def _window_size(wrapper: Any) -> int:
    full = wrapper._accumulative_counts
    return min(full, wrapper._max_counts - wrapper._inner_count // full * full)


def _parameters(wrappers: Iterable[Any]) -> list[torch.Tensor]:
    return [p for w in wrappers for group in w.optimizer.param_groups for p in group["params"]]
