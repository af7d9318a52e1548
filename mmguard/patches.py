"""Stand in front of a live object's methods, and step aside again without a trace."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, List

_ABSENT = object()


class Patch:
    """Shadows one attribute of one instance while applied. Its class is left alone."""

    def __init__(self, target: object, name: str, replacement: Any) -> None:
        self._slots = vars(target)
        self._name = name
        self._replacement = replacement
        self._shadowed: Any = _ABSENT
        self._applied = False

    def apply(self) -> None:
        if not self._applied:
            self._applied = True
            self._shadowed = self._slots.get(self._name, _ABSENT)
            self._slots[self._name] = self._replacement

    def remove(self, *error: object) -> None:
        applied, self._applied = self._applied, False
        if not applied or self._slots.get(self._name, _ABSENT) is not self._replacement:
            return
        if self._shadowed is _ABSENT:
            del self._slots[self._name]
        else:
            self._slots[self._name] = self._shadowed

    __enter__ = apply
    __exit__ = remove


class Patches(List[Patch]):
    """Several patches that come and go together."""

    def apply(self) -> None:
        for patch in self:
            patch.apply()

    def remove_all(self, *error: object) -> None:
        for patch in reversed(self):
            patch.remove()

    __enter__ = apply
    __exit__ = remove_all


def around(target: object, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Make a patch that turns ``target.name(...)`` into ``wrapper(original, ...)``."""
    return Patch(target, name, partial(wrapper, getattr(target, name)))
