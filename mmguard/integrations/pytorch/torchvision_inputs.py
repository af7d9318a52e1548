"""See in a run's first steps whether a torchvision detector gets the batch's targets unchanged.

Its format is then known. ``loss_fn`` may convert the boxes or map the labels on their way.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Mapping, Sequence

import torch

from mmguard.integrations.pytorch.batches import targets_of
from mmguard.patches import Patches

_STEPS = 3


class TorchvisionInputs:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._steps = 0
        self._is_same: dict[str, bool] = {}

    def arrives_unchanged(self, key: str) -> bool:
        return self._is_same.get(key, False)

    def watch(self, patches: Patches, batch: object) -> None:
        """Call this before a step, and close ``patches`` after it."""
        self._steps += 1
        if self._steps <= _STEPS:
            given = {key: _values(targets_of(batch), key) for key in ("boxes", "labels")}
            patches.wrap(self._model, "forward", partial(self._forward, given))

    def _forward(
        self,
        given: dict[str, list[bytes]],
        stock: Callable[..., object],
        *args: object,
        **kwargs: object,
    ) -> object:
        targets = targets_of((None, args[1] if len(args) > 1 else kwargs.get("targets")))
        for key, values in given.items():
            if any(values):
                is_same = values == _values(targets, key)
                self._is_same[key] = is_same and self._is_same.get(key, True)
        return stock(*args, **kwargs)


def _values(targets: Sequence[Mapping[str, Any]], key: str) -> list[bytes]:
    tensors = (target[key] for target in targets if torch.is_tensor(target.get(key)))
    return [tensor.detach().float().cpu().numpy().tobytes() for tensor in tensors]
