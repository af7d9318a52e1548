"""Undo what a forward pass does to weights, as in a momentum encoder or a codebook.

Few models do that, and a copy of all weights in each step would be dear. A change through ``.data``
leaves no mark either. So the likeliest are always copied, as far as they are small, and checksums
that are taken now and then tell which others need a copy.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Callable, Iterable

import torch

from mmguard.diagnosis.nonfinite import read_all
from mmguard.diagnosis.stock_code import is_library_layer
from mmguard.training.tensor_copies import TensorCopies, has_values

_INTERVAL = 100  # steps
_ALWAYS_COPIED = 16e6  # bytes
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class MovingWeights:
    """Compares in the ``first_steps``, and then once in an interval."""

    def __init__(
        self,
        model: torch.nn.Module,
        weights: Callable[[], Iterable[torch.Tensor]],
        first_steps: int,
    ) -> None:
        self._weights = weights
        self._first_steps = first_steps
        self._steps = 0
        self._moving = _likely_to_move(model)
        self._copies = TensorCopies(())
        self._is_new = True
        self._before: list[tuple[torch.Tensor, torch.Tensor]] = []

    def save(self) -> None:
        self._steps += 1
        if self._moving and (self._is_new or not self._copies.save()):
            self._copies, self._is_new = TensorCopies(self._moving), False
            self._copies.save()
        self._before = []
        if self._steps <= self._first_steps or not self._steps % _INTERVAL:
            known = set(map(id, self._moving))
            others = (w for w in self._weights() if id(w) not in known and _has_checksum(w))
            self._before = [(weight, _checksum(weight)) for weight in others]

    def after_forward(self) -> None:
        before, self._before = self._before, []
        if not before:
            return
        differs = read_all([_checksum(weight) != checksum for weight, checksum in before])
        if any(differs):
            self._moving += [weight for (weight, _), moved in zip(before, differs) if moved]
            self._is_new = True

    def restore(self) -> None:
        self._copies.restore()


def _likely_to_move(model: torch.nn.Module) -> list[torch.Tensor]:
    """Return the frozen weights and those outside a library's layers, the latter first.

    Those that are both are kept with the buffers.
    """
    loose, frozen = [], []
    for module in model.modules():
        for weight in filter(_has_checksum, module.parameters(recurse=False)):
            if weight.requires_grad and not is_library_layer(module):
                loose.append(weight)
            elif not weight.requires_grad and is_library_layer(module):
                frozen.append(weight)
    sizes = accumulate(weight.numel() * weight.element_size() for weight in (*loose, *frozen))
    return [weight for weight, size in zip((*loose, *frozen), sizes) if size <= _ALWAYS_COPIED]


def _has_checksum(weight: torch.Tensor) -> bool:
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and has_values(weight) and weight.is_floating_point()


def _checksum(weight: torch.Tensor) -> torch.Tensor:
    """The sum of the bits, as no change is lost in its rounding."""
    integers = _INTEGERS[weight.element_size()]
    return weight.detach().view(integers).sum(dtype=integers)
