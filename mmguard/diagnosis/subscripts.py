"""Stand in for a tensor's ``x[i]`` and ``x[i] = v``, which no function mode sees before torch 2.2.

Python takes a class for a sequence once it is given a ``__getitem__``, and goes on doing so after
that is deleted. torch and NumPy would then refuse ``torch.tensor([a, b])`` for scalars a and b. So
the two slots that say so are cleared again. Their place is the same in every CPython 3.
"""

from __future__ import annotations

from ctypes import c_void_p, sizeof
from typing import Any, Callable

import torch

from mmguard.boundary import ErrorBoundary
from mmguard.patches import Patch, Wrap

_TP_AS_SEQUENCE = object.__basicsize__ + 11 * sizeof(c_void_p)
SLOTS = {"__getitem__": 3, "__setitem__": 5}  # sq_item and sq_ass_item


class _SubscriptWrap(Wrap):
    def apply(self, boundary: ErrorBoundary | None = None) -> None:
        self._was_stock = self.name not in vars(torch.Tensor)
        super().apply(boundary)
        self.clear_slot(torch.Tensor)

    def remove(self) -> None:
        super().remove()
        self.clear_slot(torch.Tensor)

    def clear_slot(self, cls: Any) -> None:
        """A class that has the method from any Python code but ours is a sequence without us."""
        others = (base for base in cls.__mro__ if base not in torch.Tensor.__mro__)
        if self._was_stock and not any(self.name in vars(base) for base in others):
            methods = c_void_p.from_address(id(cls) + _TP_AS_SEQUENCE).value
            if methods:
                c_void_p.from_address(methods + SLOTS[self.name] * sizeof(c_void_p)).value = None
            for subclass in type.__subclasses__(cls):
                self.clear_slot(subclass)


def subscript_patches(wrapper_for: Callable[[str], Callable[..., Any]]) -> list[Patch]:
    wraps = [_SubscriptWrap(torch.Tensor, name, wrapper_for(name)) for name in SLOTS]

    def init_subclass(cls: Any, **options: Any) -> None:
        super(torch.Tensor, cls).__init_subclass__(**options)
        for wrap in wraps:
            wrap.clear_slot(cls)

    return [*wraps, Patch(torch.Tensor, "__init_subclass__", classmethod(init_subclass))]
