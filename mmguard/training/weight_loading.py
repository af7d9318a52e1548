"""Find out which weights a checkpoint left as they were."""

from __future__ import annotations

import math
import re
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import torch

_OF_THE_META = "iter", "epoch", "cfg", "config", "CLASSES", "dataset_meta"


class _Doubt(NamedTuple):
    weight: torch.Tensor
    version: int
    stored_shape: Sequence[int] | None


class LoadTracker:
    """Call ``expect`` just before each checkpoint is loaded into the model, and ask afterwards.

    Modules may rename keys as they load, so a weight that was written to counts as loaded too.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        statistics = (item for item in model.named_buffers() if ".running_" in item[0])
        self._doubts = {
            _bare(name): _Doubt(weight, weight._version, None)
            for name, weight in (*model.named_parameters(), *statistics)
        }
        self.total = len(self._doubts)

    def expect(self, stored: Mapping[str, Any]) -> None:
        for key, value in stored.items():
            name, shape = _bare(key), getattr(value, "shape", None)
            doubt = self._doubts.pop(name, None)
            if doubt and shape != doubt.weight.shape:
                self._doubts[name] = doubt._replace(stored_shape=shape)

    def wrong_shapes(self) -> dict[str, tuple[Sequence[int], Sequence[int]]]:
        return {
            name: (doubt.stored_shape, doubt.weight.shape)
            for name, doubt in self._unloaded()
            if doubt.stored_shape is not None
        }

    def missing(self) -> dict[str, torch.Tensor]:
        return {name: d.weight for name, d in self._unloaded() if d.stored_shape is None}

    def is_still_random(self, layer: torch.nn.Module) -> bool:
        """Return whether no checkpoint has filled a layer, and nothing else has either.

        It may have been loaded before, or past torch's count of writes. So this is only known of a
        trainable layer whose weights are still as torch's constructor has drawn them.
        """
        weight = vars(layer)["_parameters"].get("weight")
        is_plain = isinstance(layer, (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d))
        if not (is_plain and any(weight is doubt.weight for _, doubt in self._unloaded())):
            return False
        if not (weight.requires_grad and weight._version == 1 and weight.numel() > 1):
            return False
        values, bound = weight.detach().float(), 1 / math.sqrt(weight[0].numel())
        return bool(values.abs().max() <= 1.01 * bound and values.std() > 0.45 * bound)

    def _unloaded(self) -> Iterator[tuple[str, _Doubt]]:
        return ((name, d) for name, d in self._doubts.items() if d.weight._version == d.version)


def outline_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's names, shapes and settings. The outline shares no tensor with it."""
    meta = checkpoint.get("meta") or {}
    kept = {key: meta[key] for key in _OF_THE_META if key in meta}
    return {**_shapes(checkpoint, depth=3), "meta": _without_tensors(kept)}


def _shapes(node: Any, depth: int) -> Any:
    if isinstance(node, torch.Tensor):
        return torch.empty(()).expand(node.shape)
    if isinstance(node, Mapping) and depth:
        return {key: _shapes(value, depth - 1) for key, value in node.items()}
    return None


def _without_tensors(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _without_tensors(value) for key, value in node.items()}
    return None if isinstance(node, torch.Tensor) else node


def _bare(name: str) -> str:
    return re.sub(r"^(module\.)+", "", name)
