"""Read what a dataset holds without calling it.

A call in the main process may open a file, whose position all later workers would then share.
"""

from __future__ import annotations

import inspect
import pickle
from types import FunctionType
from typing import Any, Iterator

import numpy as np


def held(owner: object, name: str) -> Any:
    """Return an attribute, or None if it is absent or only a property could give it."""
    value = inspect.getattr_static(owner, name, None)
    return None if hasattr(type(value), "__get__") else value


def defined_in(owner: object, method: str) -> str:
    """Return the module whose code the method is, or "" if there is no such method."""
    function = inspect.getattr_static(owner, method, None)
    if not isinstance(function, FunctionType):
        return "" if function is None else "unknown"
    module = str(function.__globals__.get("__name__"))  # ``__module__`` may be a wrapped one's
    if module.startswith("mmengine.") and hasattr(function, "__wrapped__"):  # @force_full_init
        return str(getattr(function.__wrapped__, "__globals__", {}).get("__name__"))
    return module


def listed(records: object) -> list[Any]:
    """A sequence of another class may fetch its records on demand."""
    if type(records) is not list:
        raise LookupError("the records are not held in a list")
    return records


def unpickled(data: object, ends: object) -> Iterator[Any]:
    """Return the records that a framework keeps as one array of bytes."""
    content, start = np.asarray(data).data, 0
    for end in np.asarray(ends).tolist():
        yield pickle.loads(content[start:end])
        start = end
