"""Before torch 1.10, autocast means float16 on a GPU, and a few functions are missing."""

from __future__ import annotations

from typing import Any, ContextManager

import torch
from torch import Tensor

AUTOCASTS_TO_BFLOAT16 = hasattr(torch, "autocast")
Autocast: type = getattr(torch, "autocast", torch.cuda.amp.autocast)


def autocast(device_type: str, enabled: bool = True, **options: Any) -> ContextManager[object]:
    if hasattr(torch, "autocast"):
        return torch.autocast(device_type, enabled=enabled, **options)
    return torch.cuda.amp.autocast(enabled)


def aminmax(values: Tensor) -> tuple[Tensor, Tensor]:
    return torch.aminmax(values) if hasattr(torch, "aminmax") else (values.min(), values.max())
