"""Undo what a forward pass does to what modules keep outside their buffers.

That is counters, queues, plain tensors and helper objects. In some versions of YOLOX a counter
times a barrier, and ranks that left a step at different points would no longer meet at it.
"""

from __future__ import annotations

from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from itertools import chain, compress
from operator import is_not
from types import SimpleNamespace
from typing import Any, Callable, Collection, Iterable, NamedTuple

import numpy as np
import torch

from mmguard.diagnosis.stock_code import is_from, is_library_layer, is_users_own
from mmguard.training.tensor_copies import TensorCopies, has_values

_DICTS = dict, OrderedDict, defaultdict, Counter
_COLLECTIONS = list, deque, set
_NAMESPACES = SimpleNamespace, Namespace
_IMMUTABLE = {bool, int, float, str, bytes, type(None)}
_TORCHS_OWN = frozenset(vars(torch.nn.Module())) - {"training"}
_DEPTH = 4
_MOST_ITEMS = 100_000  # a larger container holds data, such as annotations
_ABSENT = object()


class PlainState:
    """It follows containers, and objects of the user's own classes, a few levels deep.

    Some containers get new objects in every step, as the anchor heads' sampling results do. Those
    have a scan of their own, so that the rest of the model need not be scanned again.

    Attributes:
        hidden_modules: Modules that are kept where ``model.modules()`` does not see them.
    """

    def __init__(self, list_modules: Callable[[], list[torch.nn.Module]]) -> None:
        self._list_modules = list_modules  # the model itself comes first
        self._notes: list[_Note] = []
        self._scan_all(changing=())

    def _scan_all(self, changing: Collection[int]) -> None:
        modules = self._modules = self._list_modules()
        roots = [(vars(module), _DEPTH + 1) for module in modules if not is_library_layer(module)]
        self._steady = _Scan(modules[0], roots, {id(m): m for m in modules}, changing)
        self._scan_changing()

    def _scan_changing(self) -> None:
        steady, model = self._steady, self._modules[0]
        changing = self._changing = _Scan(model, steady.left_out, dict(steady.seen))
        self.hidden_modules = steady.hidden_modules + changing.hidden_modules
        self._containers = steady.containers + changing.containers
        self._arrays = steady.arrays + changing.arrays
        self._copies = TensorCopies(steady.tensors + changing.tensors)
        self._saved: list[Any] = []
        self._saved_arrays: list[np.ndarray] = []

    def save(self) -> None:
        while self._notes:
            self._notes.pop().take_back()
        if self._steady.has_new_parts() or _has_new_parts(self._modules, self._list_modules()):
            pairs = zip(self._containers, self._saved)
            renewed = [now for now, saved in pairs if _has_new_parts(_items(saved), _items(now))]
            self._scan_all(changing=set(map(id, renewed + self._changing.containers)))
        elif self._changing.has_new_parts():
            self._scan_changing()
        if not self._copies.save():
            self._scan_changing()
            self._copies.save()
        self._saved_arrays = []
        self._saved_arrays = [array.copy() for array in self._arrays]
        self._saved = [container.copy() for container in self._containers]

    def restore(self) -> None:
        for container, saved in zip(self._containers, self._saved):
            self._notes += _notes_in(container, saved)
            if isinstance(container, dict):
                _restore_dict(container, saved)
            else:
                _refill(container, saved)
        for array, saved in zip(self._arrays, self._saved_arrays):
            array[...] = saved
        self._copies.restore()

    def lend_notes(self) -> None:
        """Call this after ``restore``. Until the next step, hooks can read what forward left."""
        for note in self._notes:
            note.lend()


class _Scan:
    """What can be reached from some containers, each of which comes with the depth to go to.

    Args:
        seen: What needs no visit, by its id. It is kept alive, so that no id is used again.
        leave_out: The ids of containers that are only listed, in ``left_out``.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        roots: Iterable[tuple[Any, int]],
        seen: dict[int, object],
        leave_out: Collection[int] = (),
    ) -> None:
        self._model = model
        self._leave_out = leave_out
        self.seen = seen
        self.left_out: list[tuple[Any, int]] = []
        self.hidden_modules: list[torch.nn.Module] = []
        self.containers: list[Any] = []
        self.arrays: list[np.ndarray] = []
        self.tensors: list[torch.Tensor] = []
        for container, depth in roots:
            self._visit_container(container, depth)
        self._views = list(map(_items, self.containers))
        self._held = list(chain(*self._views))

    def has_new_parts(self) -> bool:
        held, self._held = self._held, list(chain(*self._views))
        return _has_new_parts(held, self._held)

    def _visit(self, value: Any, depth: int) -> None:
        if type(value) in _IMMUTABLE or id(value) in self.seen or depth < 0:
            return
        self.seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            if has_values(value) and not value.requires_grad:  # else a weight or an activation
                self.tensors.append(value)
        elif type(value) is np.ndarray:
            if value.flags.writeable and value.flags.owndata:
                self.arrays.append(value)
        elif isinstance(value, torch.nn.Module):
            self.hidden_modules.append(value)
        elif type(value) in (*_DICTS, *_COLLECTIONS, tuple):
            self._visit_container(value, depth)
        elif (is_users_own(value) or type(value) in _NAMESPACES) and self._is_helper(value):
            self._visit_container(vars(value), depth)

    def _visit_container(self, container: Any, depth: int) -> None:
        if id(container) in self._leave_out:
            self.left_out.append((container, depth))
            return
        if len(container) > _MOST_ITEMS:
            return
        if not isinstance(container, tuple):
            self.containers.append(container)
        if depth > _DEPTH:  # a module's attributes
            container = [container[name] for name in container.keys() - _TORCHS_OWN]
        for item in list(_items(container)):
            self._visit(item, depth - 1)

    def _is_helper(self, value: Any) -> bool:
        """A trainer or a dataset that the model refers to has a life of its own."""
        if isinstance(value, (type, torch.utils.data.Dataset)) or not hasattr(value, "__dict__"):
            return False
        held = vars(value).values()
        return not any(isinstance(item, torch.utils.data.DataLoader) for item in held) and not any(
            isinstance(item, torch.nn.Module) and self._model in item.modules() for item in held
        )


class _Note(NamedTuple):
    """What forward put into an empty place, or an activation. A hook may read it, and clear it.

    For a list or a set, ``value`` has its items, and ``key`` is ``_ABSENT``.
    """

    container: Any
    key: Any
    value: Any
    before: Any

    def lend(self) -> None:
        if self.key is _ABSENT:
            _refill(self.container, self.value)
        else:
            self.container[self.key] = self.value

    def take_back(self) -> None:
        """It may be the first value of a lasting state, which a NaN would spoil for ever."""
        container = self.container
        if self.key is _ABSENT:
            if list(map(id, container)) == list(map(id, self.value)):
                container.clear()
        elif container.get(self.key, _ABSENT) is self.value:
            del container[self.key]
            if self.before is not _ABSENT:
                container[self.key] = self.before


def _items(container: Any) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container


def _has_new_parts(before: Collection[Any], now: Collection[Any]) -> bool:
    """The guard's own patches do not count."""
    if before is now:
        return False
    if len(before) != len(now):
        return True
    kinds = set(map(type, compress(now, map(is_not, before, now)))) - _IMMUTABLE
    return not all(is_from(kind, "mmguard.patches") for kind in kinds)


def _notes_in(container: Any, saved: Any) -> list[_Note]:
    if not isinstance(container, dict):
        return (
            [_Note(container, _ABSENT, container.copy(), saved)] if container and not saved else []
        )
    slots = (_Note(container, key, new, saved.get(key, _ABSENT)) for key, new in container.items())
    return [
        slot
        for slot in slots
        if slot.value is not slot.before
        and not callable(slot.value)
        and (_is_empty(slot.before) or _is_activation(slot.before))
    ]


def _is_empty(value: Any) -> bool:
    is_container = type(value) in (*_DICTS, *_COLLECTIONS, tuple)
    return value is None or value is _ABSENT or (is_container and not value)


def _is_activation(value: Any) -> bool:
    """Look also at the first item of a container, such as of a neck's outputs."""
    if type(value) in (*_DICTS, list, tuple):
        value = next(iter(_items(value)), None)
    return isinstance(value, torch.Tensor) and value.grad_fn is not None


def _refill(collection: Any, items: Any) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _restore_dict(slots: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for name in [*slots, *saved]:
        old, new = saved.get(name, _ABSENT), slots.get(name, _ABSENT)
        if old is new or callable(old) or callable(new):  # methods that are stood in for
            continue
        if old is _ABSENT:
            del slots[name]
        else:
            slots[name] = old
