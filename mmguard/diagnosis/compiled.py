"""Keep the guard out of ``torch.compile``'s way.

Code that runs under a torch mode is compiled again for that mode. Every compiled function is
entered through one function of TorchDynamo, so the guard wraps that function to notice it.
"""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch

from mmguard.patches import Patches


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def has_compiled_method(module: torch.nn.Module) -> bool:
    """Return whether calling the module, or one of its methods, enters compiled code."""
    methods = (value for name, value in vars(module).items() if name != "train_step")
    return "_orig_mod" in module._modules or any(map(is_compiled, methods))


def not_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep compiled code from tracing into a function that it calls."""
    return sys.modules["torch._dynamo"].disable(function)


def before_compiled_code(patches: Patches, action: Callable[[], None]) -> None:
    """Call ``action`` once, just before compiled code is first entered."""
    scope = patches.scope()

    def enter(stock: Callable[[object], object], callback: object) -> object:
        if callback:  # None and False switch TorchDynamo off
            scope.close()
            action()
        return stock(callback)

    _wrap_entry(scope, enter)


def run_eagerly(patches: Patches) -> None:
    """Have compiled functions run as plain Python."""
    _wrap_entry(patches, lambda stock, callback: stock(None))


def _wrap_entry(patches: Patches, wrapper: Callable[..., object]) -> None:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    for name in ("_maybe_set_eval_frame", "set_eval_frame"):
        if hasattr(frames, name):
            patches.wrap(frames, name, wrapper)
            return
