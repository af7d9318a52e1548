"""The cheap test that every iteration pays for: many tensors, one read from the device."""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping

import torch
from torch._utils import _flatten_dense_tensors

# Up to this many values, copying them into one tensor costs less than a call for each tensor.
FEW_VALUES = 1_000_000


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


def finite_norm(
    gradients: list[torch.Tensor],
    others: list[torch.Tensor],
    few_values: bool,
    scale: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> float | None:
    """Return the gradients' norm, if the sum of squares of all values is finite in float32.

    A norm proves that they are finite. None is a reason to look closer, no more: it is also the
    answer for huge values, and for tensors that are sparse or on several devices. ``scale`` is a
    GradScaler's method of that name, if the gradients are scaled.
    """
    tensors = gradients + others
    if not tensors:
        return 0.0
    try:
        vector = _flatten_dense_tensors(tensors) if few_values else _norms(tensors)
        vector = (vector.abs() if vector.is_complex() else vector).float()
        split = len(vector) - (sum(map(torch.numel, others)) if few_values else len(others))
        numbers = [part.dot(part) for part in (vector[:split], vector[split:])]
        numbers += [scale(vector.new_ones(())).reshape(())] if scale else []
        read = torch.stack(numbers)
    except RuntimeError:
        return None
    squares, rest, *factor = read.tolist()  # host sync
    return math.sqrt(squares) / (sum(factor) or 1) if math.isfinite(squares + rest) else None


def _norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    fused = hasattr(torch, "_foreach_norm")
    return torch.stack(torch._foreach_norm(tensors) if fused else [t.norm() for t in tensors])
