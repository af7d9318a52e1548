"""The cheap test that every iteration pays for: many tensors, one read from the device."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch._utils import _flatten_dense_tensors

# On a CPU, copying a tensor below this size costs less than a call of its own.
_SMALL = 16384


@torch.no_grad()
def look_sound(large: Sequence[torch.Tensor], small: Sequence[torch.Tensor] = ()) -> bool:
    """Say whether the sum of squares of all values is finite in float32.

    True proves that they are finite. False is a reason to look closer, no more: it is also the
    answer for huge values, and for tensors that are sparse or on several devices.
    """
    if large and not large[0].is_cuda:
        small = [*small, *(tensor for tensor in large if tensor.numel() < _SMALL)]
        large = [tensor for tensor in large if tensor.numel() >= _SMALL]
    try:
        tensors = [*large, _flatten_dense_tensors(small)] if small else list(large)
        if not tensors:
            return True
        norms = _norms(tensors)
        total = norms[0] if len(norms) == 1 else torch.stack(norms).float().square().sum()
    except RuntimeError:
        return False
    return math.isfinite(total.item())  # host sync


def _norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if hasattr(torch, "_foreach_norm"):
        return list(torch._foreach_norm(tensors))
    return [tensor.norm() for tensor in tensors]
