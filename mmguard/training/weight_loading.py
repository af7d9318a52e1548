"""Find out which weights a checkpoint left as they were."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import torch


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

    def unfit(self) -> list[torch.Tensor]:
        """Return the weights that have another shape in the checkpoint."""
        return [doubt.weight for _, doubt in self._unloaded() if doubt.stored_shape is not None]

    def missing(self) -> dict[str, torch.Tensor]:
        return {name: d.weight for name, d in self._unloaded() if d.stored_shape is None}

    def _unloaded(self) -> Iterator[tuple[str, _Doubt]]:
        return ((name, d) for name, d in self._doubts.items() if d.weight._version == d.version)


def _bare(name: str) -> str:
    return re.sub(r"^(module\.)+", "", name)
