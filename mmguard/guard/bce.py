"""Keep binary cross-entropy's range check from ending a GPU run.

On a CPU, a NaN score makes it raise an error that can be skipped. On a GPU the same check is a
device-side assert, after which nothing in the process can use the GPU again.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.nn.functional as F


class BceFence:
    """While entered, gives ``F.binary_cross_entropy`` values in range, and notes any that weren't.

    Values in range, and their gradients, pass unchanged. Nothing here waits for the device.
    """

    def __init__(self) -> None:
        self.stand_in: Callable[..., Any] = self._fenced
        self._extremes: list[torch.Tensor] = []
        self._stock = F.binary_cross_entropy

    def __enter__(self) -> None:
        self._stock = F.binary_cross_entropy
        F.binary_cross_entropy = self.stand_in

    def __exit__(self, *error: object) -> None:
        F.binary_cross_entropy = self._stock
        self._extremes = []

    def breach(self) -> torch.Tensor | None:
        """Give a scalar that is NaN if a value was out of range so far; None if none was seen."""
        if not self._extremes:
            return None
        extremes = torch.stack(self._extremes)
        return (extremes * (1 - extremes)).sqrt().sum()

    def _fenced(self, input: torch.Tensor, target: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._stock(self._in_range(input), self._in_range(target), *args, **kwargs)

    def _in_range(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() == 0 or not tensor.is_floating_point():
            return tensor
        safe = tensor.clone()
        values = safe.data  # behind autograd's back, so that backward has no more work to do
        self._extremes += (values.min(), values.max())
        values.nan_to_num_(0.0).clamp_(0, 1)
        return safe
