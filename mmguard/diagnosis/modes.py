"""Torch's ways to see every operation, which came with torch 1.13."""

from __future__ import annotations

import functools
import re
from contextlib import ExitStack
from importlib import import_module
from typing import Any, Callable

import torch

from mmguard.patches import Patches

TORCH = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
HAS_MODES = TORCH >= (1, 13)

FunctionMode: Any = object
DispatchMode: Any = object
if HAS_MODES:
    FunctionMode = import_module("torch.overrides").TorchFunctionMode
    _dispatch = import_module("torch.utils._python_dispatch")
    DispatchMode = _dispatch.TorchDispatchMode


@functools.lru_cache(maxsize=None)
def sees_subscripts() -> bool:
    """Return whether a function mode is shown ``x[tensor]``. In torch 2.1 and before, it is not."""
    seen = []

    class Probe(FunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(getattr(func, "__name__", ""))
            return func(*args, **kwargs or {})

    index = torch.zeros(1, dtype=torch.long, device="cpu")
    with Probe():
        index[index]
    return "__getitem__" in seen  # under a dispatch mode it sees that mode's calls in any case


def is_innermost(mode: Any) -> bool:
    """Return whether a function mode could be left now."""
    return import_module("torch.overrides")._get_current_function_mode() is mode


def allow_undispatched(patches: Patches) -> None:
    """Let the legal calls through that raise under any dispatch mode, in some versions of torch."""
    names = ["as_subclass", "record_stream", *["__new__"] * (not sees_subscripts())]
    for name in names:
        patches.wrap(torch.Tensor, name, _without_dispatch_modes)


def _without_dispatch_modes(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        while _dispatch._get_current_dispatch_mode() is not None:
            stack.enter_context(_dispatch._pop_mode_temporarily())
        return stock(*args, **kwargs)
