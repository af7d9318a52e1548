"""The scale of the images as the first convolution gets them, after any preprocessor."""

from __future__ import annotations

import math

import torch

_USUAL = 0.02, 10.0  # standard deviations; most models expect about 1
_RAW = 200.0  # the most for a model that expects pixels from 0 to 255


class InputScale:
    """Watches a model within a ``sandbox``, which removes its hooks again.

    Attributes:
        spread: The standard deviation of the latest input.
        rescales: Whether the model gets its input normalised to a mean of 0 and a std of 1.
    """

    def __init__(self, model: torch.nn.Module, rescales: bool = False) -> None:
        self.spread = math.nan
        self.rescales = rescales
        self._first: torch.nn.Module | None = None
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.register_forward_pre_hook(self._see)

    def _see(
        self, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]
    ) -> tuple[torch.Tensor, ...] | None:
        if self._first is None:
            self._first = module
        if module is not self._first or not inputs or inputs[0].requires_grad:
            return None
        values = inputs[0].double()
        self.spread = float(values.std())
        if not (self.rescales and 0 < self.spread < math.inf):
            return None
        return (((values - values.mean()) / self.spread).to(inputs[0].dtype), *inputs[1:])


def is_unusual(spread: float, takes_raw_pixels: bool) -> bool:
    low, high = _USUAL
    return 0 < spread < low or (_RAW if takes_raw_pixels else high) < spread < math.inf


def describe(spread: float) -> str:
    return f"The inputs are to blame: they reach the network with a std of {spread:.3g}, not 1."
