"""Torch 1.8 cannot clamp to tensors, has no lazy buffers, and is slow to delete a store's key."""

from __future__ import annotations

import torch
from torch import Tensor

from mmguard.old_torch import TORCH

CLAMPS_TO_TENSORS = TORCH >= (1, 9)
# Each deletion would take 40 ms, so the guard leaves its keys in the store.
DELETES_KEYS_QUICKLY = TORCH >= (1, 9)


def clamp(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return values.clamp(low, high) if CLAMPS_TO_TENSORS else values.max(low).min(high)


def is_lazy(tensor: Tensor) -> bool:
    """Return whether a parameter or a buffer gets its shape only in the first forward pass."""
    return isinstance(tensor, getattr(torch.nn.parameter, "UninitializedTensorMixin", ()))
