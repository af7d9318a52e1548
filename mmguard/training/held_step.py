"""Let a step that the user wrote run to its end after a fault, without an update.

Such a step may have more to do: put back weights that a hook has changed for one forward pass,
unfreeze a part, or set a value that a hook reads. Leaving it early would cut those pairs in half.
"""

from __future__ import annotations

import math
from collections import deque
from numbers import Real
from typing import Any, Iterable, Mapping

import torch

from mmguard.findings import Finding
from mmguard.old_torch.before_1_9 import is_lazy
from mmguard.training.screen import sums_of_squares


class StepHold:
    """The step sees its loss and gradients as they are, so its own tests work as without the guard.

    Attributes:
        is_on: The step will be undone, and no optimizer may step any more.
        fault: Why, unless the fault is another rank's.
        has_ended: The user's code has run to its end.
    """

    def __init__(self) -> None:
        self.is_on = self.has_ended = False
        self.fault: Finding | None = None
        self._numbers: list[tuple[object, str, Any]] = []
        self._scales: list[tuple[object, str, Any]] = []

    def save(self, owners: Iterable[object], scalers: Iterable[object]) -> None:
        """Copy the numbers that the step keeps for itself, such as a history of gradient norms."""
        self._numbers = _copy_numbers(owners)
        self._scales = [slot for slot in _copy_numbers(scalers) if torch.is_tensor(slot[2])]

    def restore(self) -> None:
        """Only numbers that got NaN go back: the others may be the end of a pair."""
        spoiled = [
            (owner, name, saved)
            for owner, name, saved in self._numbers
            if _is_finite(saved) and not _is_finite(vars(owner).get(name))
        ]
        for owner, name, saved in (*spoiled, *self._scales):
            vars(owner)[name] = saved


def _copy_numbers(owners: Iterable[object]) -> list[tuple[object, str, Any]]:
    return [(owner, name, _copy(value)) for owner in owners for name, value in vars(owner).items()]


def _copy(value: Any) -> Any:
    if type(value) is torch.Tensor:
        return value.detach().clone()
    return value.copy() if type(value) in (list, deque, dict) else value


def _is_finite(value: Any) -> bool:
    if type(value) in (list, deque, dict):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    if type(value) is torch.Tensor:
        return value.is_sparse or bool(value.isfinite().all())
    return not isinstance(value, Real) or math.isfinite(value)


class WeightsAfterStep:
    """Tells whether other code, such as a hook, has changed the weights between two steps."""

    def __init__(self) -> None:
        self._weights: list[torch.Tensor] = []
        self._sums: list[torch.Tensor] = []

    def note(self, weights: Iterable[torch.Tensor]) -> None:
        self._weights = [w for w in weights if w.requires_grad and not is_lazy(w)]
        self._sums = sums_of_squares([weight.detach() for weight in self._weights])

    def differ_from(self, copies: Mapping[int, torch.Tensor]) -> bool:
        """``copies`` are from the start of the next step, by the ``id`` of their weight."""
        sums = sums_of_squares([copies.get(id(w), w).detach() for w in self._weights])
        return not all(map(torch.equal, sums, self._sums))
