"""MMDetection's rules for weighing and reducing a loss."""

from __future__ import annotations

from typing import Union

import torch
from torch import Tensor

from mmguard.ops.common import working_type
from mmguard.ops.errors import ReductionError, ShapeError

Factor = Union[float, Tensor, None]

REDUCTIONS = ("none", "mean", "sum")
_EPS = torch.finfo(torch.float32).eps


def check_reduction(reduction: str, avg_factor: Factor, source: str) -> None:
    if reduction not in REDUCTIONS and reduction != "elementwise_mean":  # torch's old name
        raise ReductionError(
            f"{source}: reduction is {reduction!r}; expected 'none', 'mean' or 'sum'"
        )
    if reduction == "sum" and avg_factor is not None:
        raise ReductionError(f"{source}: avg_factor cannot be used with reduction='sum'")


def scaling(
    reduction: str, avg_factor: Factor, count: int, loss_weight: float
) -> tuple[float, Tensor | None]:
    """Return the number that multiplies each of ``count`` losses, and a tensor that divides them.

    A kernel applies the number at no cost. A divisor of 0 counts as 1.
    """
    if reduction in ("none", "sum"):
        return loss_weight, None
    if avg_factor is None:
        return loss_weight / max(count, 1), None
    if isinstance(avg_factor, Tensor):
        avg_factor = avg_factor.to(working_type(avg_factor))
        return loss_weight, avg_factor + _EPS + (avg_factor == 0)
    return loss_weight / (float(avg_factor) + _EPS + (avg_factor == 0)), None


def broadcast_weight(weight: Tensor, shape: torch.Size, source: str) -> Tensor:
    """Return a weight for each of the losses, which have ``shape``."""
    if weight.shape == shape:
        return weight
    spare = max(weight.dim() - len(shape), 0)
    sizes = zip(reversed(weight.shape), reversed((1,) * spare + tuple(shape)))
    if any(size not in (1, wanted) for size, wanted in sizes):
        raise ShapeError(f"{source}: weights {tuple(weight.shape)} do not fit {tuple(shape)}")
    return weight.reshape(weight.shape[spare:]).expand(shape)
