"""Before torch 2.4, each device has its own functions for the state of autocast."""

from __future__ import annotations

from typing import Any

import torch


def autocast_dtypes() -> dict[str, torch.dtype]:
    """Return the devices for which autocast is on now, each with its type."""
    api: Any = torch
    if hasattr(api, "get_autocast_dtype"):
        return {d: api.get_autocast_dtype(d) for d in ("cpu", "cuda") if api.is_autocast_enabled(d)}
    has_types = hasattr(api, "autocast")  # from torch 1.10
    dtypes = {}
    if has_types and api.is_autocast_cpu_enabled():
        dtypes["cpu"] = api.get_autocast_cpu_dtype()
    if api.is_autocast_enabled():
        dtypes["cuda"] = api.get_autocast_gpu_dtype() if has_types else torch.float16
    return dtypes
