"""Read a file of ``torch.save`` that someone else wrote, and run no code that it names.

A pickle can call whatever it can name. So it is given only constructors of data, by their exact
names, and a placeholder for all else. None of them opens a file, imports, or unpickles again.
"""

from __future__ import annotations

import builtins
import pickle
import re
from collections import OrderedDict, defaultdict
from contextlib import suppress
from importlib import import_module
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

_BUILTINS = "bool bytearray bytes complex dict float frozenset int list range set slice str tuple"
_PYTHON_2 = dict(xrange="range", long="int", unicode="str")  # as protocol 2 spells them
_OF_TORCH = re.compile(
    r"torch\.(Tensor|Size|device|[A-Z]\w+Storage)|torch\.storage\.(Untyped|Typed)Storage|"
    r"torch\.nn\.parameter\.Parameter|torch\._?tensor\._rebuild_from_type(_v2)?|"
    r"torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?)"
)
# Modules whose classes only hold data.
_DATA_MODULES = re.compile(
    r"(mm(engine|det|det3d|seg|rotate|pretrain|cls|pose)|detectron2)\.structures(\.[a-z]\w*)+|"
    r"mmdet\.core\.mask\.structures|mmdet3d\.core\.(bbox\.structures|points)\.[a-z]\w*|"
    r"mmcv\.parallel\.data_container|torchvision\.tv_tensors\._[a-z]\w*"
)
CONFIG_CLASSES = {"mmengine.config.config.ConfigDict", "mmcv.utils.config.ConfigDict"}


class Unpickled(NamedTuple):
    content: Any
    refused: list[str]  # the names for which it has placeholders


def load_restricted(path: Path) -> Unpickled:
    refused: list[str] = []
    unpickler = type("Unpickler", (_Unpickler,), {"refused": refused})
    module = SimpleNamespace(__name__=__name__, Unpickler=unpickler)
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            raise pickle.UnpicklingError("it is damaged, or in an old format that needs --trust")
        file.seek(0)
        try:
            # Not torch.load: it runs TorchScript, and in torch 1.13 it ignores the pickle module.
            content = torch.serialization._load(torch._C.PyTorchFileReader(file), "cpu", module)
        except Exception:
            if not refused:
                raise
            content = None  # a placeholder was not enough
    return Unpickled(content, list(dict.fromkeys(refused)))


class _Placeholder:
    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, *args: object) -> None:
        pass

    __call__ = __setitem__ = append = extend = add = __setstate__


def _empty_array(*_: object) -> np.ndarray:
    """Stands for numpy's constructors, as one that takes a buffer can be made to read pointers."""
    return np.empty(0)


def _dtype(code: str, *_: object) -> np.dtype:
    if not (isinstance(code, str) and re.fullmatch(r"[biufcSUO]\d+", code)):
        raise pickle.UnpicklingError(f"it has an array of the unusual type {code!r}")
    return np.dtype(code)


def _scalar(dtype: np.dtype, content: bytes) -> object:
    return np.frombuffer(content, dtype)[0] if content else dtype.type()  # refuses objects


def _latin1(text: str, encoding: str) -> bytes:
    return str.encode(text, "latin1")


_SUBSTITUTES: dict[str, object] = {
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": defaultdict,
    "types.SimpleNamespace": SimpleNamespace,
    "_codecs.encode": _latin1,
    "numpy.dtype": _dtype,
    "numpy.ndarray": _empty_array,
    **{f"numpy.{core}.multiarray._reconstruct": _empty_array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    **{f"{module}.PosixPath": PurePosixPath for module in ("pathlib", "pathlib._local")},
    **{f"{module}.WindowsPath": PureWindowsPath for module in ("pathlib", "pathlib._local")},
}


def _allowed(module: str, name: str) -> object:
    full_name = f"{module}.{name}"
    if not name.isidentifier():
        return None
    if module in ("builtins", "__builtin__"):
        name = _PYTHON_2.get(name, name)
        return getattr(builtins, name) if name in _BUILTINS.split() else None
    if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
        return vars(torch)[name]
    with suppress(ImportError, AttributeError):
        if _OF_TORCH.fullmatch(full_name) or full_name in CONFIG_CLASSES:
            return getattr(import_module(module), name)
        if _DATA_MODULES.fullmatch(module):
            found = getattr(import_module(module), name)
            is_defined_there = isinstance(found, type) and found.__module__ == module
            return found if is_defined_there else None
    return _SUBSTITUTES.get(full_name)


class _Unpickler(pickle._Unpickler):
    """Only the pure Python unpickler lets a subclass check which object gets a state."""

    refused: list[str]
    stack: list[Any]

    def find_class(self, module: str, name: str) -> object:
        found = _allowed(module, name)
        if found is None:
            self.refused.append(f"{module}.{name}".replace("__builtin__", "builtins"))
        return _Placeholder if found is None else found

    def load_build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype):  # its code says all but the byte order
            if state[1] == ">" or any(state[2:5]):
                raise pickle.UnpicklingError("it has an array of an unusual type")
            self.stack.pop()
        elif callable(target) and not isinstance(target, _Placeholder):
            raise pickle.UnpicklingError("it tries to change a class or a function")
        else:
            super().load_build()  # type: ignore[misc]

    dispatch: ClassVar[dict[int, Any]] = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: load_build}
