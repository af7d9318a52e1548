"""The cheap test that every iteration pays for: many tensors, one read from the device."""

from __future__ import annotations

import math

import torch
from torch._utils import _flatten_dense_tensors

# Up to this many values, copying them into one tensor costs less than a call for each tensor.
FEW_VALUES = 1_000_000


def look_sound(tensors: list[torch.Tensor], few_values: bool) -> bool:
    """Say whether the sum of squares of all values is finite in float32.

    True proves that they are finite. False is a reason to look closer, no more: it is also the
    answer for huge values, and for tensors that are sparse or on several devices.
    """
    if not tensors:
        return True
    try:
        vector = (_flatten_dense_tensors(tensors) if few_values else _norms(tensors)).float()
        squares = vector.dot(vector)
    except RuntimeError:
        return False
    return math.isfinite(squares.item())  # host sync


def _norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    fused = hasattr(torch, "_foreach_norm")
    return torch.stack(torch._foreach_norm(tensors) if fused else [t.norm() for t in tensors])
