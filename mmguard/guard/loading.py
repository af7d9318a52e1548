"""Find out which weights a checkpoint left as they were."""

from __future__ import annotations

import re
from typing import Any, Mapping, Sequence

import torch


class LoadWatch:
    """Build it just before ``stored`` is loaded into the model, and ask it afterwards.

    Modules may rename keys as they load, so a weight that was written to counts as loaded too.
    """

    def __init__(self, model: torch.nn.Module, stored: Mapping[str, Any]) -> None:
        shapes = {_bare(key): getattr(value, "shape", None) for key, value in stored.items()}
        self._doubtful = [
            (_bare(name), weight, weight._version, shapes.get(_bare(name)))
            for name, weight in model.named_parameters()
            if shapes.get(_bare(name)) != weight.shape
        ]

    def wrong_shapes(self) -> dict[str, tuple[Sequence[int], Sequence[int]]]:
        return {
            name: (stored, weight.shape)
            for name, weight, version, stored in self._doubtful
            if weight._version == version and stored is not None
        }

    def missing(self) -> dict[str, torch.Tensor]:
        return {
            name: weight
            for name, weight, version, stored in self._doubtful
            if weight._version == version and stored is None
        }


def _bare(name: str) -> str:
    return re.sub(r"^(module\.)+", "", name)
