"""Before 1.13, torch has no modes that show every call. So each checked function is wrapped.

A NaN is then traced by source lines, in ``diagnosis/line_tracing.py``. A few smaller features are
missing too.
"""

from __future__ import annotations

import functools
import inspect
import os
from importlib import import_module
from typing import Any, Callable, Iterable
from urllib.parse import urlparse

import torch
import torch.nn.functional as F

from mmguard.old_torch import TORCH
from mmguard.patches import Wrap

WrapperFor = Callable[[str], Callable[..., Any]]  # takes the name of a function

HAS_MODES = TORCH >= (1, 13)
HAS_FOREACH_NORM = hasattr(torch, "_foreach_norm")
# Options for ``torch.load`` that let it unpickle any class, which was once the only way.
LOAD_ANY_CLASS: dict[str, Any] = {}
if "weights_only" in inspect.signature(torch.load).parameters:
    LOAD_ANY_CLASS["weights_only"] = False
# Before torch 1.11, embedding_bag reads past the end of its table on a CPU.
CPU_CHECKS_EMBEDDING_IDS = TORCH >= (1, 11)

FunctionMode: Any = object
DispatchMode: Any = object
if HAS_MODES:
    FunctionMode = import_module("torch.overrides").TorchFunctionMode
    DispatchMode = import_module("torch.utils._python_dispatch").TorchDispatchMode


def is_capturing_a_graph() -> bool:
    is_capturing = getattr(torch.cuda, "is_current_stream_capturing", None)
    return bool(is_capturing and torch.cuda.is_available() and is_capturing())


def default_store() -> tuple[str, int, float]:
    """Return the host, port and usual timeout of the job's store, where torch hides them."""
    timeout = torch.distributed.constants.default_pg_timeout.total_seconds()
    url = urlparse(torch.distributed.distributed_c10d._default_pg_init_method or "")
    if url.hostname and url.port:  # tcp://, as in Detectron2's launch()
        return url.hostname, url.port, timeout
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout


def torch_wraps(names: Iterable[str], wrapper_for: WrapperFor) -> list[Wrap]:
    """Wrap the tensor methods and the builtins of these names."""
    if HAS_MODES:
        return []
    wraps = []
    for name in names:
        if hasattr(torch.Tensor, name):
            wraps.append(Wrap(torch.Tensor, name, wrapper_for(name)))
        # Only the builtins: torch's Python functions call those, however they were imported.
        for module in (torch, torch._C._nn, F):
            if torch.jit._builtins._find_builtin(getattr(module, name, ())):
                wraps.append(_builtin_wrap(module, name, wrapper_for))
    return wraps


def torchvision_wraps(names: Iterable[str], wrapper_for: WrapperFor) -> list[Wrap]:
    if HAS_MODES:
        return []
    try:
        return [_builtin_wrap(torch.ops.torchvision, name, wrapper_for) for name in names]
    except (AttributeError, RuntimeError):  # torchvision is not imported, or has no compiled ops
        return []


@functools.lru_cache(maxsize=None)
def _builtin_wrap(module: object, name: str, wrapper_for: WrapperFor) -> Wrap:
    """Have TorchScript treat the wrapper as the builtin. It uses ids, so the cache must keep it."""
    builtin = torch.jit._builtins._find_builtin(getattr(module, name))
    wrap = Wrap(module, name, wrapper_for(name))
    torch.jit._builtins._register_builtin(wrap.value, builtin)
    return wrap
