"""Run a full-size model on a CPU in a fraction of the time, with every shape as it really is."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import torch
from torch.nn import functional
from torch.nn.modules.utils import _pair

from mmguard.patches import Patches

_TILE = 16  # outputs a side
_LARGE = 1e8  # multiplications for an image


class TiledConvolutions(Patches):
    """Computes a large convolution on a corner of its input, and repeats the result.

    The network then works as on a crop of the image: with its real weights, scales and gradients.
    """

    def __enter__(self) -> TiledConvolutions:
        self.wrap(functional, "conv2d", self._convolve)
        return self

    def _convolve(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 7 or args[0].dim() != 4 or isinstance(args[4], str):
            return stock(*args, **kwargs)
        inputs, weight, _, strides, paddings, dilations, _ = args
        spans = [gap * (side - 1) for gap, side in zip(_pair(dilations), weight.shape[2:])]
        axes = list(zip(inputs.shape[2:], _pair(strides), _pair(paddings), spans))
        height, width = ((size + 2 * pad - span - 1) // step + 1 for size, step, pad, span in axes)
        if height * width * weight.numel() < _LARGE or min(height, width) <= _TILE:
            return stock(*args)
        rows, columns = (_TILE * step + span for _, step, _, span in axes)
        tile = stock(inputs[..., :rows, :columns], *args[1:])[..., :_TILE, :_TILE]
        tile = tile.index_select(2, torch.arange(height) % _TILE)
        return tile.repeat(1, 1, 1, -(-width // _TILE))[..., :width].contiguous()


def reuse_features(
    patches: Patches, model: torch.nn.Module, size: Sequence[int]
) -> dict[str, list[int]]:
    """Have the backbone, the neck and the dense heads answer every batch as they did the first.

    Batches are padded to one ``size``, as a larger neighbour in the batch would pad them.
    The result is filled with the widths of what each part gets.
    """
    canvas = list(size)
    known: dict[Any, Any] = {}
    widths: dict[str, list[int]] = {}

    def forward(name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = args[0] if len(args) == 1 and not kwargs else None
        if "backbone" in name and isinstance(given, torch.Tensor) and given.dim() == 4:
            sides = zip(canvas, given.shape[2:])
            canvas[:] = (own if own >= side else -(-side // 32) * 32 for side, own in sides)
            given = functional.pad(
                given, (0, canvas[1] - given.shape[3], 0, canvas[0] - given.shape[2])
            )
        parts = given if isinstance(given, (list, tuple)) else [given]
        if not all(isinstance(part, torch.Tensor) for part in parts):
            return stock(*args, **kwargs)
        key = name, *(part.shape for part in parts)
        widths[name] = [part.shape[-1] for part in parts]
        if key not in known:
            with torch.no_grad():
                known[key] = stock(given)
        return _cloned(known[key]) if "head" in name else known[key]

    for name in ("backbone", "neck", "bbox_head", "rpn_head"):
        if isinstance(getattr(model, name, None), torch.nn.Module):
            patches.wrap(getattr(model, name), "forward", partial(forward, name))
    # A teacher's maps must match the student's. It is often kept out of the model's children.
    for name, part in [*vars(model).items(), *model.named_children()]:
        if "teacher" in name and hasattr(model, "backbone") and hasattr(part, "backbone"):
            patches.wrap(part.backbone, "forward", partial(forward, f"{name}.backbone"))
    return widths


def _cloned(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_cloned, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def normalise_random_layers(model: torch.nn.Module) -> None:
    """Let BatchNorm use the batch where it has no statistics, as they were not downloaded.

    Random layers without normalisation can overflow, which says nothing of the real run.
    """
    for module in model.modules():
        variance = getattr(module, "running_var", None)
        if model.training and variance is not None and bool((variance == 1).all()):
            module.training = True
