"""Copy a model or a batch with all the state that it reaches.

``copy.deepcopy`` is not enough. It shares functions, so a hook or a ``loss_fn`` that holds the
model would still use the live one. It fails on a lock or on a tensor that has a gradient function.
And it lets a class choose what its copies share.
"""

from __future__ import annotations

import copyreg
import dis
import logging
import re
import sys
import threading
import types
import weakref
from enum import Enum
from functools import lru_cache
from typing import Any, Callable, Iterator, NoReturn

import numpy as np
import torch

from mmguard.boundary import ignoring_errors
from mmguard.diagnosis.stock_code import is_users_file
from mmguard.old_torch.before_1_9 import is_lazy

# Constants, code, and services of the process. A dataset is only read, and may be very large.
_SHARED = (
    *(type(None), type(...), type(NotImplemented), int, float, complex, str, bytes, range, Enum),
    *(type, types.ModuleType, types.CodeType, property, np.number, np.bool_, np.dtype, np.ufunc),
    *(logging.Logger, torch.jit.ScriptFunction, torch.cuda.Stream, torch.utils.data.Dataset),
    torch.autograd.Function,  # a layer may hold one, only to call its static methods
)
_SHARED_PACKAGES = re.compile(
    r"(torch|typing|re)$|torch\._(ops|dynamo|C\._distributed)|torch\.distributed\.distributed_c10d"
    r"|mmguard(?!\.patches)\b"
)
_LARGEST = 1e9  # bytes of one array or tensor that is no weight. It may be a whole dataset.
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_LOCKS = {type(new()): new for new in (threading.Lock, threading.RLock)}


class LiveStateUsed(BaseException):
    """A copy needs something that it cannot have. The model's ``except Exception`` misses this."""


class Unavailable:
    """Stands for what cannot be copied, such as an open file. Only using it is an error."""

    def __init__(self, kind: type, is_large: bool = False) -> None:
        self.__name = f"a {kind.__name__} object{' of over 1 GB' if is_large else ''}"

    def __getattr__(self, *_: object, **__: object) -> NoReturn:
        raise LiveStateUsed(f"it uses {self.__name}, which cannot be copied")

    __call__ = __iter__ = __next__ = __len__ = __getitem__ = __setitem__ = __getattr__
    __enter__ = __exit__ = __eq__ = __getattr__
    __hash__ = object.__hash__


class Copier:
    """Copies each object once, so the copies refer to each other as the originals do.

    Args:
        copy_values: Returns the values of a tensor in new memory.

    Attributes:
        size: The bytes of all that it has copied.
        tensors: Each tensor that it has copied, with its copy.
        modules: The modules that it has made.
    """

    def __init__(self, copy_values: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> None:
        self.size = 0
        self.tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.modules: list[torch.nn.Module] = []
        self._copy_values = copy_values
        self._copies: dict[int, Any] = {}
        self._originals: list[object] = []  # keeps their ids from being used again
        self._members = lru_cache(None)(lambda kind: list(_stateful_members(kind)))
        self._globals: dict[int, dict[str, object]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        kind: type = type(value)
        if _is_shared(kind):
            self.size += sys.getsizeof(value) if kind in (bytes, str, float) else 0
            return value
        return self._note(value, self._copy(value))

    def _note(self, original: object, own: Any) -> Any:
        """Call this before an object's parts are copied, as they may refer back to it."""
        self._originals.append(original)
        return self._copies.setdefault(id(original), own)

    def _copy(self, value: Any) -> object:
        kind: Any = type(value)
        if kind is tuple:
            return tuple(map(self, value))
        if kind in weakref.ProxyTypes:
            return weakref.proxy(self(value.__repr__.__self__))
        if kind is weakref.ref:
            return value if value() is None else weakref.ref(self(value()))
        if kind is types.MappingProxyType:
            return kind(self(dict(value)))
        if issubclass(kind, _DICT_VIEWS):
            return list(map(self, value))
        if kind is types.MethodType:
            return kind(self(value.__func__), self(value.__self__))
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.BuiltinMethodType:  # such as ``bank.append``, or a function like ``len``
            method = getattr(type(value.__self__), value.__name__, None)
            return self._rebuilt(value) if type(method) is types.MethodDescriptorType else value
        if kind in _LOCKS:
            return _LOCKS[kind]()
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
            if value.nbytes > _LARGEST:
                return Unavailable(kind, is_large=True) if value.flags.writeable else value
            self.size += value.nbytes
            return value.copy(order="K")
        if issubclass(kind, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if issubclass(kind, torch.jit.ScriptModule):
            return self._scripted(value)
        if _owns_a_resource(kind):
            return Unavailable(kind)
        return self._instance(value) if _is_plain_class(kind) else self._rebuilt(value)

    def _tensor(self, tensor: torch.Tensor) -> object:
        if is_lazy(tensor):
            own = type(tensor)(tensor.requires_grad)
            own.data = tensor.data.clone()
            return own
        size = (tensor._values() if tensor.is_sparse else tensor).numel() * tensor.element_size()
        if size > _LARGEST and not isinstance(tensor, torch.nn.Parameter):
            return Unavailable(type(tensor), is_large=True)
        with torch.no_grad():
            own = self._copy_values(tensor)
        self.size += size
        if type(own) is not type(tensor):
            own = torch.Tensor._make_subclass(type(tensor), own)
        self.tensors.append((tensor, self._note(tensor, own)))
        vars(own).update({k: self(v) for k, v in vars(tensor).items() if k not in vars(own)})
        if tensor.requires_grad and tensor.is_leaf:
            own.requires_grad_()
            for hook in (tensor._backward_hooks or {}).values():
                own.register_hook(self(hook))
        return own

    def _scripted(self, module: Any) -> object:
        """A TorchScript module keeps its state outside Python."""
        own = module.__deepcopy__({})
        for part, own_part in zip(module.modules(), own.modules()):
            self._note(part, own_part)
            for name, tensor in (*part._parameters.items(), *part._buffers.items()):
                setattr(own_part, name, self(tensor))
        return own

    def _instance(self, value: object) -> object:
        """Ignore the class's own copy methods, because they may share or leave out state."""
        kind: Any = type(value)
        own = self._note(value, object.__new__(kind))
        if issubclass(kind, torch.nn.Module):
            self.modules.append(own)
        for slot in _slots(kind):
            try:
                item = slot.__get__(value)
            except AttributeError:  # it is not set
                continue
            slot.__set__(own, self(item))
        if kind.__dictoffset__:
            attributes = object.__getattribute__(own, "__dict__")
            attributes.update({name: self(item) for name, item in dict(vars(value)).items()})
            for name, member in self._members(kind):  # it would share these with its class
                if name not in attributes:
                    is_method = type(member) is types.FunctionType
                    attributes[name] = self(
                        types.MethodType(member, value) if is_method else member
                    )
        return own

    def _rebuilt(self, value: object) -> object:
        """Follow the protocol of pickle, which containers and compiled classes implement."""
        kind: Any = type(value)
        recipe = None
        with ignoring_errors():
            recipe = copyreg.dispatch_table.get(kind, lambda v: kind.__reduce_ex__(v, 4))(value)
        if recipe is None:
            return Unavailable(kind)
        if isinstance(recipe, str):  # the name of a global, such as a function with a cache
            return value
        build, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
        try:
            own = self._note(value, build(*self(arguments)))
            if state is not None and hasattr(kind, "__setstate__"):
                own.__setstate__(self(state))
            elif state is not None:
                attributes, slots = self(state if type(state) is tuple else (state, {}))
                for name, item in {**(attributes or {}), **slots}.items():
                    object.__setattr__(own, name, item)
        except LiveStateUsed:  # it is made of something that cannot be copied
            self._copies.pop(id(value), None)
            return Unavailable(kind)
        for item in list(items or ()):
            own.append(self(item))
        for key, item in list(pairs or ()):
            own[self(key)] = self(item)
        return own

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        """The copy has its own closure, and its own copies of the globals that it names."""
        if not _holds_state(function, set()):
            return function
        names, live = _global_names(function.__code__), function.__globals__
        scope = live
        if is_users_file(function.__code__.co_filename):
            scope = self._globals.setdefault(id(live), dict(live))
        closure = function.__closure__ or ()
        cells = tuple(self._note(cell, _empty_cell()) for cell in closure)
        own = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
        self._note(function, own)
        for cell, own_cell in zip(closure, cells):
            for item in _contents(cell):
                own_cell.cell_contents = self(item)
        scope.update({name: self(live[name]) for name in names if name in live})
        for name in ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__"):
            setattr(own, name, self(getattr(function, name)))
        return own


def class_data(kind: type) -> Iterator[tuple[type, str, object]]:
    """Yield what the user's classes, among ``kind`` and its bases, hold beside their methods."""
    return (item for item in _users_members(kind) if not hasattr(type(item[2]), "__get__"))


def _users_members(kind: type) -> Iterator[tuple[type, str, object]]:
    for base in kind.__mro__:
        file = getattr(sys.modules.get(base.__module__), "__file__", None)
        if is_users_file(file) if file else base.__module__ != "builtins":
            own = (item for item in vars(base).items() if not item[0].startswith(("__", "_abc_")))
            yield from ((base, name, member) for name, member in list(own))


@lru_cache(maxsize=4096)
def _is_shared(kind: type) -> bool:
    if issubclass(kind, (torch.nn.Module, torch.Tensor, torch.Generator)):
        return False
    is_marker, package = kind is object, str(kind.__module__)
    return is_marker or issubclass(kind, _SHARED) or bool(_SHARED_PACKAGES.match(package))


def _owns_a_resource(kind: type) -> bool:
    """A copy would close the original's file when it is deleted, or wait for a thread for ever."""
    if issubclass(kind, torch.nn.Module):
        return False
    return hasattr(kind, "__del__") or issubclass(kind, (threading.Thread, threading.Condition))


@lru_cache(maxsize=4096)
def _is_plain_class(kind: type) -> bool:
    """Return whether all of an instance's state is in its attributes."""
    try:
        return object.__new__(kind) is not None
    except TypeError:
        return False


@lru_cache(maxsize=4096)
def _slots(kind: type) -> list[types.MemberDescriptorType]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def _stateful_members(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield a class's containers and tensors, and its methods that name global state."""
    for base, name, member in _users_members(kind):
        is_data = not hasattr(type(member), "__get__")
        is_inherited = next(other for other in kind.__mro__ if name in vars(other)) is base
        may_hold = is_inherited and (is_data or type(member) is types.FunctionType)
        if may_hold and _holds_state(member, set()):
            yield name, member


def _holds_state(value: Any, seen: set[int]) -> bool:
    kind: type = type(value)
    if kind is tuple:
        return any(_holds_state(item, seen) for item in value)
    if kind is not types.FunctionType:
        return not _is_shared(kind)
    if id(value) in seen or (value.__module__ or "").startswith("mmguard."):
        return False
    seen.add(id(value))
    code, scope = value.__code__, value.__globals__
    held = [item for cell in value.__closure__ or () for item in _contents(cell)]
    held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if is_users_file(code.co_filename):
        if vars(value) or _assigns_outside(code):
            return True
        held += [scope[name] for name in _global_names(code) if name in scope]
    return any(_holds_state(item, seen) for item in held)


@lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> frozenset[str]:
    if not is_users_file(code.co_filename):
        return frozenset()
    return frozenset(op.argval for op in _operations(code) if op.opname.endswith("_GLOBAL"))


@lru_cache(maxsize=4096)
def _assigns_outside(code: types.CodeType) -> bool:
    """Return whether it sets a ``global`` or a ``nonlocal`` variable."""
    return any(
        op.opname == "STORE_GLOBAL"
        or (op.opname == "STORE_DEREF" and op.argval in code.co_freevars)
        for op in _operations(code)
    )


def _operations(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield its instructions, with those of its inner functions and comprehensions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _operations(constant)


def _empty_cell() -> types.CellType:
    value = None
    cell = (lambda: value).__closure__[0]  # type: ignore[index]  # Python 3.7 has no CellType
    del cell.cell_contents
    return cell


def _contents(cell: types.CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:  # the variable is not set yet
        return []
