"""Copies of the latest batches, in host memory, for trials."""

from __future__ import annotations

from typing import Deque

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


class KeptBatches(Deque[KeptBatch]):
    def add(self, batch: object) -> None:
        """Hold as many as fit, and always the latest."""
        self.append(KeptBatch(batch))
        while len(self) > KEPT or (len(self) > 1 and sum(kept.size for kept in self) > _MAX_BYTES):
            self.popleft()
