"""Before torch 2.4, the state of autocast and of the compiler is read by other functions."""

from __future__ import annotations

from typing import Any, Callable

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


def _never() -> bool:
    return False


# TorchDynamo knows these functions, and treats their result as True while it traces.
is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_compiling", getattr(torch._utils, "is_compiling", _never)
)
