"""Before torch 2.2, no function mode sees ``x[i]`` and ``x[i] = v``. So the methods are wrapped.

That has a side effect. Once ``__getitem__`` is assigned to a class, CPython treats the class as a
sequence, even after the method is deleted. torch and NumPy would then refuse
``torch.tensor([a, b])`` for scalars a and b. No Python API undoes that, so this file uses ctypes to
clear the two pointers in the class (``sq_item`` and ``sq_ass_item``).

It writes only on the tested versions of CPython, and only where it finds the very pointer that
CPython's own API reports. On any other interpreter it wraps nothing: subscripts are then not
checked, and the first line of the log says so.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any, NamedTuple

import torch

from mmguard.boundary import ErrorBoundary
from mmguard.old_torch.before_1_13 import HAS_MODES, FunctionMode, WrapperFor
from mmguard.patches import Patch, Wrap


class _Slot(NamedTuple):
    number: int  # for PyType_GetSlot
    place: int  # in the struct PySequenceMethods


SUBSCRIPTS = {"__getitem__": _Slot(44, 3), "__setitem__": _Slot(39, 5)}
_TESTED_PYTHONS = {(3, 7), (3, 8), (3, 9), (3, 10), (3, 11)}  # torch 2.1 runs on no later one
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_TP_AS_SEQUENCE = object.__basicsize__ + 11 * _POINTER


@functools.lru_cache(maxsize=None)
def mode_sees_subscripts() -> bool:
    """Try it, as a pre-release of torch 2.2 may behave either way."""
    if not HAS_MODES:
        return False
    seen = []

    class Probe(FunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(getattr(func, "__name__", ""))
            return func(*args, **kwargs or {})

    index = torch.zeros(1, dtype=torch.long, device="cpu")
    with Probe():
        index[index]
    return "__getitem__" in seen


def can_check_subscripts() -> bool:
    return mode_sees_subscripts() or _can_clear_slots()


def subscript_patches(wrapper_for: WrapperFor) -> list[Patch]:
    if mode_sees_subscripts() or not _can_clear_slots():
        return []
    wraps = [_SubscriptWrap(torch.Tensor, name, wrapper_for(name)) for name in SUBSCRIPTS]

    def init_subclass(cls: Any, **options: Any) -> None:
        super(torch.Tensor, cls).__init_subclass__(**options)
        for wrap in wraps:
            wrap.clear_slots(cls)

    return [*wraps, Patch(torch.Tensor, "__init_subclass__", classmethod(init_subclass))]


class _SubscriptWrap(Wrap):
    def apply(self, boundary: ErrorBoundary | None = None) -> None:
        self._was_stock = self.name not in vars(torch.Tensor)
        super().apply(boundary)
        self.clear_slots(torch.Tensor)

    def remove(self) -> None:
        super().remove()
        self.clear_slots(torch.Tensor)

    def clear_slots(self, cls: type) -> None:
        """A class that gets the method from other Python code is a sequence anyway: leave it."""
        others = (base for base in cls.__mro__ if base not in torch.Tensor.__mro__)
        if self._was_stock and not any(self.name in vars(base) for base in others):
            pointer = _verified_pointer(cls, SUBSCRIPTS[self.name])
            if pointer is not None:
                pointer.value = None
            for subclass in type.__subclasses__(cls):
                self.clear_slots(subclass)


def _can_clear_slots() -> bool:
    """Look for the slots in a spare class, because wrapping ``Tensor`` cannot be undone without."""
    if sys.implementation.name != "cpython" or sys.version_info[:2] not in _TESTED_PYTHONS:
        return False
    spare = type("Spare", (), dict.fromkeys(SUBSCRIPTS, lambda *_: None))
    return all(_verified_pointer(spare, slot) is not None for slot in SUBSCRIPTS.values())


def _verified_pointer(cls: Any, slot: _Slot) -> ctypes.c_void_p | None:
    """Return the slot's memory, if it is inside the class and holds what CPython says it holds."""
    table = ctypes.c_void_p.from_address(id(cls) + _TP_AS_SEQUENCE).value or 0
    address = table + slot.place * _POINTER
    if not id(cls) < address <= id(cls) + type(cls).__basicsize__ - _POINTER:
        return None
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    reported = signature(("PyType_GetSlot", ctypes.pythonapi))(cls, slot.number)
    pointer = ctypes.c_void_p.from_address(address)
    return pointer if reported and pointer.value == reported else None
