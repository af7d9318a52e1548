"""Copies of the latest batches, in host memory, for trials."""

from __future__ import annotations

from collections import deque
from typing import Iterator

from mmguard.diagnosis.copies import Copier

KEPT = 20  # batches
_MAX_BYTES = 256e6


class KeptBatch:
    """``size`` counts the bytes of all its tensors and arrays, whatever its layout."""

    def __init__(self, batch: object) -> None:
        copier = Copier(lambda tensor: tensor.to("cpu", copy=True))
        self._batch = copier(batch)
        self._devices = {id(own): tensor.device for tensor, own in copier.tensors}
        self.size = copier.size

    def copy(self) -> object:
        """Return the batch as it came, with each tensor on its own device."""
        return Copier(lambda own: own.to(self._devices[id(own)], copy=True))(self._batch)


class KeptBatches:
    """It holds as many as fit, and always the latest."""

    def __init__(self) -> None:
        self._batches: deque[KeptBatch] = deque(maxlen=KEPT)

    def add(self, batch: object) -> None:
        self._batches.append(KeptBatch(batch))
        while len(self._batches) > 1 and sum(kept.size for kept in self._batches) > _MAX_BYTES:
            self._batches.popleft()

    def clear(self) -> None:
        self._batches.clear()

    def __iter__(self) -> Iterator[KeptBatch]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)
