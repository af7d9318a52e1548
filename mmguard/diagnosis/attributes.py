"""Find the plain attributes of modules that have changed, for a replay to set them too."""

from __future__ import annotations

import re
from typing import Any

import torch

# Libraries of layers, which keep their state in buffers.
_STATELESS = re.compile(r"torch\.nn\.|\w+\.cnn\.bricks\.")
_ABSENT = object()


def is_library_layer(module: torch.nn.Module) -> bool:
    return bool(_STATELESS.match(type(module).__module__))


class Attributes:
    def __init__(self, model: torch.nn.Module) -> None:
        named = model.named_modules()
        modules = {n: m for n, m in named if not is_library_layer(m)}
        self._names = list(modules)
        self._slots = [vars(module) for module in modules.values()]
        self._saved: list[dict[str, Any]] = []

    def save(self) -> None:
        self._saved = list(map(dict.copy, self._slots))

    def changes(self) -> dict[str, dict[str, Any]]:
        """Return the numbers, flags and the like that were set since ``save``, by module."""
        changed = (
            {
                k: v
                for k, v in slots.items()
                if _is_plain(v) and not _equals(saved.get(k, _ABSENT), v)
            }
            for slots, saved in zip(self._slots, self._saved)
        )
        return {name: values for name, values in zip(self._names, changed) if values}


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str)


def _equals(old: Any, new: Any) -> bool:
    return _is_plain(old) and old == new
