"""See what a backbone really gets."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, ContextManager, NamedTuple, Sequence

import numpy as np
import torch

from mmguard.patches import Patches
from mmguard.targets.samples import as_array

WATCHED_IMAGES = 6


class InputWatch:
    """Notes what the backbone gets, and what its first BatchNorm gets if that is frozen."""

    def __init__(
        self, model: torch.nn.Module, optional: Callable[[], ContextManager[None]] = nullcontext
    ) -> None:
        self.backbone, self._optional = backbone_of(model), optional
        layers = () if self.backbone is None else self.backbone.modules()
        norms = (layer for layer in layers if getattr(layer, "running_var", None) is not None)
        self.norm: Any = next(norms, None)
        self._images: list[torch.Tensor] = []
        self._variances: list[torch.Tensor] = []

    def start(self, patches: Patches) -> None:
        if self.backbone is not None:
            patches.wrap(self.backbone, "forward", self._see_images)
        if self.norm is not None:
            patches.wrap(self.norm, "forward", self._see_features)

    def images(self) -> list[np.ndarray]:
        return list(map(as_array, self._images))

    def gains(self) -> list[float]:
        """Return the spread of each image's features, over that which the layer has stored."""
        if len(self._variances) != len(self._images) or not self._images:
            return []
        stored = self.norm.running_var.float()
        gains = (torch.stack(self._variances).sum(1) / stored.sum()).sqrt()
        return [] if bool((stored == 1).all()) else gains.tolist()

    def _see_images(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._optional():
            self._images += pixel_grids(args, WATCHED_IMAGES - len(self._images))
        return stock(*args, **kwargs)

    def _see_features(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._optional():
            count = 0 if self.norm.training else len(self._images) - len(self._variances)
            self._variances += [grid.var((1, 2)) for grid in pixel_grids(args, count)]
        return stock(*args, **kwargs)


def backbone_of(model: torch.nn.Module) -> torch.nn.Module | None:
    return next((part for name, part in model.named_modules() if name.endswith("backbone")), None)


def pixel_grids(args: Sequence[Any], count: int) -> list[torch.Tensor]:
    """Copy a grid of the pixels of a batch's first images."""
    if count <= 0 or not (args and torch.is_tensor(args[0]) and args[0].dim() == 4):
        return []
    step = max(1, max(args[0].shape[2:]) // 128)
    return list(args[0].detach()[:count, :, ::step, ::step].to(torch.float32, copy=True))


class Pixels(NamedTuple):
    """Statistics with a value for each channel."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, images: Sequence[np.ndarray]) -> Pixels:
        """Each image has its channels first. A grid of its pixels stands for it."""
        steps = [max(1, max(image.shape[1:]) // 128) for image in images]
        grids = [i[:, ::n, ::n].reshape(len(i), -1) for i, n in zip(images, steps)]
        values = np.concatenate([g for g in grids if len(g) == len(grids[0])], 1).astype(float)
        return cls(values.min(1), values.max(1), values.mean(1), values.std(1))

    @property
    def spread(self) -> float:
        return float(self.std.max())

    @property
    def reach(self) -> float:
        return float(max(-self.low.min(), self.high.max()))

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.3g}" for value in row) for row in (self.mean, self.std))
        return f"values from {self.low.min():.3g} to {self.high.max():.3g}, mean {mean}, std {std}"
