"""What the safe ops share: precision, tile sizes, bounds and MMDetection's reductions."""

from __future__ import annotations

from typing import Union

import torch

from mmguard.findings import GuardError

Factor = Union[float, torch.Tensor, None]

_EPS = torch.finfo(torch.float32).eps


def working_type(*tensors: torch.Tensor) -> torch.dtype:
    """Return float32, unless an input has more."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def tile_size(tensor: torch.Tensor) -> int:
    """Return the elements to work on at once: what fits a CPU's cache, or keeps a GPU busy."""
    return 2**17 if tensor.device.type == "cpu" else 2**25


def max_slope(dtype: torch.dtype) -> float:
    """Return a bound on a derivative, such that a loss weight on top of it still fits ``dtype``.

    What a GradScaler multiplies in may overflow, as it must for the scaler to adapt.
    """
    return 1e4 if dtype == torch.float16 else 1e25


def within(tensor: torch.Tensor | None, low: float, high: float) -> bool:
    """Return whether all values are known to be in range. Off the CPU, that would cost a wait."""
    if tensor is None or not tensor.numel():
        return True
    if tensor.device.type != "cpu" or not hasattr(torch, "aminmax"):
        return False
    tensor = tensor.detach() if tensor.requires_grad else tensor
    least, most = torch.aminmax(tensor.float() if tensor.element_size() == 2 else tensor)
    return low <= least.item() and most.item() <= high


def divisor(reduction: str, avg_factor: Factor, count: int) -> float | torch.Tensor:
    """Return what MMDetection divides the sum of ``count`` losses by; 1 where that would be 0."""
    if reduction not in ("none", "mean", "sum"):
        raise GuardError(f"reduction is {reduction!r}; expected 'none', 'mean' or 'sum'")
    if avg_factor is None or reduction == "none":
        return max(count, 1) if reduction == "mean" else 1
    if reduction == "sum":
        raise GuardError("avg_factor cannot be used with reduction='sum'")
    if isinstance(avg_factor, torch.Tensor):
        avg_factor = avg_factor.to(working_type(avg_factor))
    return avg_factor + _EPS + (avg_factor == 0)
