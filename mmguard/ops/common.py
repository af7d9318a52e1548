"""What the safe ops share: precision, tile sizes, and the shortcuts that only a CPU can take.

Reading a value from any other device would cost a wait, so there nothing is known about the input.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmguard.old_torch.before_1_10 import aminmax


def on_cpu(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def working_type(first: Tensor, second: Tensor | None = None) -> torch.dtype:
    """Return float32, unless an input has more."""
    wide = first.dtype == torch.float64 or (second is not None and second.dtype == torch.float64)
    return torch.float64 if wide else torch.float32


def tile_size(tensor: Tensor) -> int:
    """Return the elements to work on at once: what fits a CPU's cache, or keeps a GPU busy."""
    return 2**17 if on_cpu(tensor) else 2**25


def max_slope(dtype: torch.dtype) -> float:
    """Return a bound on a derivative, such that a loss weight on top of it still fits ``dtype``.

    What a GradScaler multiplies in may overflow, as it must for the scaler to adapt.
    """
    return 1e4 if dtype == torch.float16 else 1e25


def within(tensor: Tensor | None, low: float, high: float) -> bool:
    """Return whether all values are known to be in range."""
    if tensor is None or not tensor.numel():
        return True
    if not on_cpu(tensor):
        return False
    tensor = tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor.float() if tensor.element_size() == 2 else tensor
    least, most = aminmax(tensor)
    return low <= least.item() and most.item() <= high


def finite(*tensors: Tensor | None) -> bool:
    """Return whether all values are known to be finite. A sum is the quickest pass that tells."""
    for tensor in tensors:
        if tensor is not None:
            if not on_cpu(tensor):
                return False
            tensor = tensor.detach() if tensor.requires_grad else tensor
            if not math.isfinite((tensor.float() if tensor.element_size() == 2 else tensor).sum()):
                return False
    return True


def most_nonzero(tensor: Tensor) -> int:
    """Return how many values may be other than 0: on a CPU, just those that are."""
    return int(tensor.count_nonzero()) if on_cpu(tensor) else tensor.numel()


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Do what ``once_differentiable`` does, without its cost in an ordinary backward pass."""
    refusing = once_differentiable(backward)

    @functools.wraps(backward)
    def choose(ctx: Any, upstream: Tensor) -> Any:
        return (refusing if torch.is_grad_enabled() else backward)(ctx, upstream)

    return choose
