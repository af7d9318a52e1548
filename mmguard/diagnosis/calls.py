"""Intercept the calls that have a rule in ``bounds``, before they run, on any torch.

| Calls | Seen through |
|---|---|
| torch's functions and methods | A function mode; before torch 1.13, a stand-in for each |
| Subscripts | That mode; before torch 2.2, a stand-in |
| Compiled extensions | A stand-in for each |

Neither way changes torch's choice of kernels or refuses a legal call, as a dispatch mode would.
"""

from __future__ import annotations

import functools
import sys
import threading
from contextlib import contextmanager, nullcontext
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import torch

from mmguard.diagnosis.bounds import EXTENSION, EXTENSION_RULES, TORCH_RULES, VISION_POOLS
from mmguard.old_torch import before_1_13
from mmguard.old_torch.before_1_13 import HAS_MODES, FunctionMode
from mmguard.old_torch.before_2_2 import SUBSCRIPTS, mode_sees_subscripts, subscript_patches
from mmguard.patches import Patch, Patches, Wrap

Args = Sequence[object]
Keywords = Mapping[str, object]
# Takes a function's name, the function, and its arguments.
Inspect = Callable[[str, Callable[..., object], Args, Keywords], None]


@contextmanager
def showing_calls(inspect: Inspect, with_mode: bool) -> Iterator[object]:
    """Show this thread's calls to ``inspect``. Yield the function mode, or None if there is none.

    Args:
        with_mode: False is quicker, and misses the calls that only the function mode would see.
    """
    mode = _Mode(inspect) if HAS_MODES and with_mode else None
    with _STAND_INS.showing(inspect), Patches() as patches, mode or nullcontext():
        if mode:
            patches.wrap(torch.overrides, "has_torch_function", _has_subclass)
        yield mode


class _Mode(FunctionMode):
    def __init__(self, inspect: Inspect) -> None:
        super().__init__()
        self._inspect = inspect
        self._names = set(TORCH_RULES)
        if not mode_sees_subscripts():
            self._names -= set(SUBSCRIPTS)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Keywords | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in self._names:
            self._inspect(name, func, args, kwargs)
        return func(*args, **kwargs)


class _StandIns:
    """The wrappers are shared by all threads, and stay while any thread uses them."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self._lock = threading.Lock()
        self._watches = 0
        self._patches = Patches()

    @contextmanager
    def showing(self, inspect: Inspect) -> Iterator[None]:
        outer, self._thread.inspect = getattr(self._thread, "inspect", None), inspect
        try:
            with self._lock:
                self._watches += 1
                if self._watches == 1:
                    self._patches.add(*_torch_wraps(), *_extension_wraps())
            yield
        finally:
            self._thread.inspect = outer
            with self._lock:
                self._watches -= 1
                if not self._watches:
                    self._patches.close()

    def call(*args: Any, **kwargs: Any) -> Any:
        (self, name, stock), args = args[:3], args[3:]  # any keyword is the stock function's
        inspect = getattr(self._thread, "inspect", None)
        if inspect is None:
            return stock(*args, **kwargs)
        self._thread.inspect = None  # a subclass or a mode makes the same call once more
        try:
            inspect(name, stock, args, kwargs)
            return stock(*args, **kwargs)
        finally:
            self._thread.inspect = inspect


_STAND_INS = _StandIns()


def _wrapper(name: str) -> Callable[..., object]:
    return functools.partial(_STAND_INS.call, name)


@functools.lru_cache(maxsize=None)
def _torch_wraps() -> list[Patch]:
    functions = TORCH_RULES.keys() - SUBSCRIPTS
    return [*subscript_patches(_wrapper), *before_1_13.torch_wraps(functions, _wrapper)]


def _extension_wraps() -> list[Wrap]:
    module = sys.modules.get(EXTENSION)
    wraps = [Wrap(module, n, _wrapper(n)) for n in EXTENSION_RULES if hasattr(module, n)]
    return wraps + before_1_13.torchvision_wraps(VISION_POOLS, _wrapper)


def _has_subclass(stock: object, arguments: Iterable[object]) -> bool:
    """Under a mode, torch's own answer is always True, which turns off fused attention."""
    plain = torch.Tensor, torch.nn.Parameter
    return any(isinstance(a, torch.Tensor) and type(a) not in plain for a in arguments)
