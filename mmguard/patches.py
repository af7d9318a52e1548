"""Replace attributes of live objects for a while, and leave no trace.

Every patch belongs to a ``Patches``, which removes it on closing. While one is applied, a copy or
a pickle of its object is that of the object without it.
"""

from __future__ import annotations

from types import MethodType, ModuleType
from typing import Any, Callable

from mmguard.boundary import ErrorBoundary

_ABSENT = object()


class Patch:
    """Sets ``target.name`` to ``value``. It can be applied again after it was removed."""

    def __init__(self, target: object, name: str, value: Any) -> None:
        self.target = target
        self.name = name
        self.value = value
        self.is_applied = False
        self.shadowed: Any = _ABSENT

    def apply(self, boundary: ErrorBoundary | None = None) -> None:
        if not self.is_applied:
            self.shadowed = _live(vars(self.target).get(self.name, _ABSENT))
            self.is_applied = True
            _CleanCopies.register(self)
            _write(self.target, self.name, self.value)

    def remove(self) -> None:
        """Where other code has set the attribute since, its value stays."""
        if self.is_applied:
            self.is_applied = False
            _CleanCopies.unregister(self)
            self.lift()

    def lift(self) -> None:
        if vars(self.target).get(self.name, _ABSENT) is self.value:
            _write(self.target, self.name, _live(self.shadowed))


class Wrap(Patch):
    """Turns ``target.name(...)`` into ``wrapper(stock, ...)``, where ``stock`` is what was there.

    Args:
        decorate: Applied to the stand-in, as ``torch._dynamo.disable`` must be.
    """

    def __init__(
        self,
        target: object,
        name: str,
        wrapper: Callable[..., Any],
        decorate: Callable[[Any], Any] = lambda stand_in: stand_in,
    ) -> None:
        self._stand_in = _StandIn(self, wrapper)
        super().__init__(target, name, decorate(self._stand_in))

    def apply(self, boundary: ErrorBoundary | None = None) -> None:
        if self.is_applied:
            return
        found = vars(self.target).get(self.name, _ABSENT)
        if _live(found) is not found:  # a removed stand-in that other code has put back
            _write(self.target, self.name, _live(found))
        self._stand_in.stock, self._stand_in.boundary = getattr(self.target, self.name), boundary
        super().apply()


class Patches:
    """Owns patches, and the scopes made from it. Closing it removes them all, latest first.

    Args:
        boundary: Keeps the wrappers' own errors from the code that calls them.
    """

    def __init__(self, boundary: ErrorBoundary | None = None) -> None:
        self._boundary = boundary
        self._held: list[Patch | Patches] = []
        self._parent: Patches | None = None

    def add(self, *patches: Patch) -> Patches:
        for patch in patches:
            self._hold(patch)
            patch.apply(self._boundary)
        return self

    def set(self, target: object, name: str, value: Any) -> Patches:
        return self.add(Patch(target, name, value))

    def wrap(self, target: object, name: str, wrapper: Callable[..., Any]) -> Patches:
        return self.add(Wrap(target, name, wrapper))

    def scope(self) -> Patches:
        """Return an owner for patches that end earlier. It can be closed and used again."""
        child = Patches(self._boundary)
        child._parent = self
        return child

    def close(self) -> None:
        held, self._held = self._held, []
        if self._parent and self in self._parent._held:
            self._parent._held.remove(self)
        for item in reversed(held):
            if isinstance(item, Patches):
                item.close()
            else:
                item.remove()

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        return Patches, ()  # a copy owns nothing

    def _hold(self, item: Patch | Patches) -> None:
        if self._parent and not self._held:
            self._parent._hold(self)
        self._held.append(item)


class _StandIn:
    """Looks like the function that it replaces, and only calls that once its patch is removed."""

    def __init__(self, patch: Patch, wrapper: Callable[..., Any]) -> None:
        self.patch = patch
        self.wrapper = wrapper
        self.stock: Any = wrapper
        self.boundary: ErrorBoundary | None = None

    def __call__(*args: Any, **kwargs: Any) -> Any:
        self, args = args[0], args[1:]  # any keyword is the stock function's
        if not self.patch.is_applied:
            return self.stock(*args, **kwargs)
        if self.boundary is None:
            return self.wrapper(self.stock, *args, **kwargs)
        return self.boundary.intercept(self.wrapper, self.stock, args, kwargs)

    def __eq__(self, other: object) -> bool:  # ``__torch_function__`` looks functions up
        return other is self or other == self.stock

    def __hash__(self) -> int:
        return hash(self.stock)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return self.stock if name == "__wrapped__" else getattr(self.stock, name)


class _CleanCopies:
    """Stands in for an instance's ``__reduce_ex__``, which ``copy`` and ``pickle`` both call."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._patches: list[Patch] = []

    @classmethod
    def register(cls, patch: Patch) -> None:
        target = patch.target
        if isinstance(target, (type, ModuleType)):  # copied and pickled by name
            return
        slots = vars(target)
        own = slots.get("__reduce_ex__")
        if not isinstance(own, cls) or own._target is not target:
            own = slots["__reduce_ex__"] = cls(target)
            if hasattr(type(target), "__deepcopy__"):
                slots["__deepcopy__"] = own._deepcopy
        own._patches.append(patch)

    @classmethod
    def unregister(cls, patch: Patch) -> None:
        own = vars(patch.target).get("__reduce_ex__")
        if isinstance(own, cls) and patch in own._patches:
            own._patches.remove(patch)
            if not own._patches:
                own._hide()

    def __call__(self, protocol: int) -> Any:
        def reduce() -> Any:
            parts = self._target.__reduce_ex__(protocol)
            live = vars(self._target)
            return tuple(dict(part) if part is live else part for part in parts)

        return self._unpatched(reduce)

    def _deepcopy(self, memo: dict[int, Any]) -> Any:
        return self._unpatched(lambda: self._target.__deepcopy__(memo))

    def _unpatched(self, work: Callable[[], Any]) -> Any:
        slots = vars(self._target)
        patched = dict(slots)
        try:
            self._hide()
            for patch in reversed(self._patches):
                patch.lift()
            return work()
        finally:
            slots.update(patched)

    def _hide(self) -> None:
        for name in ("__reduce_ex__", "__deepcopy__"):
            vars(self._target).pop(name, None)


def _live(value: Any) -> Any:
    """Look past stand-ins whose patches were removed while another covered them."""
    while isinstance(value, _StandIn) and not value.patch.is_applied:
        value = value.patch.shadowed
    return value


def _write(target: object, name: str, value: Any) -> None:
    """Go past an instance's ``__setattr__``, which may register, convert or refuse a value."""
    if isinstance(target, type) and value is _ABSENT:
        delattr(target, name)
    elif isinstance(target, type):
        setattr(target, name, value)
    elif value is _ABSENT:
        del vars(target)[name]
    else:
        vars(target)[name] = value
