"""Stand in front of a live object's methods, and step aside again without a trace."""

from __future__ import annotations

from typing import Any, Callable

_ABSENT = object()


class Patch:
    """Shadows one attribute of one instance while applied. Its class is left alone."""

    def __init__(self, target: object, name: str, replacement: Any) -> None:
        self._slots = vars(target)
        self._name = name
        self._replacement = replacement
        self._shadowed: Any = _ABSENT

    def apply(self) -> None:
        current = self._slots.get(self._name, _ABSENT)
        if current is not self._replacement:
            self._shadowed = current
            self._slots[self._name] = self._replacement

    def remove(self, *error: object) -> None:
        if self._slots.get(self._name, _ABSENT) is not self._replacement:
            return
        if self._shadowed is _ABSENT:
            del self._slots[self._name]
        else:
            self._slots[self._name] = self._shadowed

    __enter__ = apply
    __exit__ = remove


def around(target: object, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Make a patch that turns ``target.name(...)`` into ``wrapper(original, ...)``."""
    original = getattr(target, name)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return Patch(target, name, replacement)
