"""The cheap test that every iteration pays for: many tensors, one read from the device."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from mmguard.boundary import is_from_signal
from mmguard.old_torch.before_1_13 import HAS_FOREACH_NORM

# Up to this many values, copying them into one tensor costs less than a call for each tensor.
FEW_VALUES = 1_000_000
_JOINED_VALUES = 2**24
_LARGEST = torch.finfo(torch.float32).max


def read_losses(total: torch.Tensor, terms: Mapping[str, Any]) -> tuple[float, dict[str, float]]:
    """Return the total and its terms as numbers, less any that would need a read of its own."""
    total = total.sum() if total.dim() else total
    numbers = {name: value for name, value in terms.items() if isinstance(value, float)}
    tensors = {
        name: value
        for name, value in terms.items()
        if isinstance(value, torch.Tensor) and not value.dim() and value.device == total.device
    }
    with torch.no_grad():
        value, *parts = torch.stack([total, *tensors.values()]).tolist()  # host sync
    return value, {**numbers, **dict(zip(tensors, parts))}


class Screened(NamedTuple):
    """``norm`` is that of the unscaled gradients.

    It is NaN if a value is, and infinite if a value is or their sum of squares exceeds float32.
    """

    norm: float
    others_are_finite: bool
    scale: float


def screen(
    gradients: list[Tensor],
    others: list[Tensor],
    few_values: bool,
    scale: Callable[[Tensor], Tensor] | None = None,
) -> Screened | None:
    """Return None for tensors that are sparse, or on several devices.

    ``scale`` is a GradScaler's method of that name. Its factor is taken out before the squaring, as
    under bfloat16 it keeps doubling until it is near the limit of float32.
    """
    if not (gradients or others):
        return Screened(0.0, True, 1.0)
    try:
        like = (gradients or others)[0]
        factor = [scale(like.new_ones((), dtype=torch.float32)).reshape(())] if scale else []
        if few_values or factor or not (gradients and HAS_FOREACH_NORM):
            vectors = _joined(gradients, few_values)
        else:
            vectors = iter([_real(torch.stack(torch._foreach_norm(gradients)))])
        unscaled = (vector / factor[0] if factor else vector for vector in vectors)
        squares = [vector.dot(vector) for vector in unscaled]
        zeros = [vector.dot(torch.zeros_like(vector)) for vector in _joined(others, few_values)]
        read = torch.stack([*squares, *zeros, *factor])
    except RuntimeError as error:
        if is_from_signal(error):
            raise
        return None
    numbers = read.tolist()  # host sync
    value = numbers.pop() if factor else 1.0
    total = sum(numbers[: len(squares)])
    norm = math.inf if total > _LARGEST else math.sqrt(total)
    return Screened(norm, math.isfinite(sum(numbers[len(squares) :])), value)


def sums_of_squares(tensors: list[Tensor]) -> list[Tensor]:
    """Return a few numbers that change with the tensors' values. They stay on the device."""
    return [vector.dot(vector) for vector in _joined(tensors, few_values=False)]


def _joined(tensors: list[Tensor], few_values: bool) -> Iterator[Tensor]:
    """Return their values in a few vectors, each small enough to be no load on the memory."""
    start = size = 0
    for end, tensor in enumerate(() if few_values else tensors):
        if size and size + tensor.numel() > _JOINED_VALUES:
            yield _real(_flatten_dense_tensors(tensors[start:end]))
            start, size = end, 0
        size += tensor.numel()
    if tensors:
        yield _real(_flatten_dense_tensors(tensors[start:]))


def _real(vector: Tensor) -> Tensor:
    if vector.dtype is torch.float32:
        return vector
    return (vector.abs() if vector.is_complex() else vector).float()
