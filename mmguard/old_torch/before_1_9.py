"""Torch 1.8 cannot clamp to tensors, and its TCP store is slow to delete a key."""

from __future__ import annotations

from torch import Tensor

from mmguard.old_torch import TORCH

CLAMPS_TO_TENSORS = TORCH >= (1, 9)
# Each deletion would take 40 ms, so the guard leaves its keys in the store.
DELETES_KEYS_QUICKLY = TORCH >= (1, 9)


def clamp(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return values.clamp(low, high) if CLAMPS_TO_TENSORS else values.max(low).min(high)
