"""Let a step that the user wrote run to its end after a fault, with nothing to apply.

Such a step may have more to do: put back weights that a hook has changed for one forward pass,
unfreeze a part, or set a value that a hook reads. Leaving it early would cut those pairs in half.
"""

from __future__ import annotations

from typing import Iterable, Mapping

import torch
from torch.utils.hooks import RemovableHandle

from mmguard.findings import Finding
from mmguard.old_torch.before_1_9 import is_lazy
from mmguard.training.screen import sums_of_squares


class StepHold:
    """From ``begin`` to ``release`` all gradients are 0, so no NaN reaches the step's own state.

    Attributes:
        is_on: The step will be undone, and no optimizer may step any more.
        fault: Why, unless the fault is another rank's.
        has_ended: The user's code has run to its end.
    """

    def __init__(self) -> None:
        self.is_on = self.has_ended = False
        self.fault: Finding | None = None
        self._handles: list[RemovableHandle] = []

    def begin(self, fault: Finding | None, weights: Iterable[torch.Tensor]) -> None:
        self.is_on, self.fault = True, fault
        for weight in weights:
            if weight.grad is not None:
                weight.grad.detach().zero_()
            if weight.requires_grad and not is_lazy(weight):
                self._handles.append(weight.register_hook(torch.zeros_like))

    def release(self) -> None:
        while self._handles:
            self._handles.pop().remove()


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
