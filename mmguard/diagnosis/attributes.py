"""Find the plain attributes of modules that have changed, for a replay to set them too."""

from __future__ import annotations

import re

import torch

# Libraries of layers, which keep their state in buffers.
_STATELESS = re.compile(r"torch\.nn\.|\w+\.cnn\.bricks\.")


def is_library_layer(module: torch.nn.Module) -> bool:
    return bool(_STATELESS.match(type(module).__module__))


class Attributes:
    """Remembers the numbers, flags and texts that a model's modules hold when this is made."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = {n: m for n, m in model.named_modules() if not is_library_layer(m)}
        self._first = {name: _plain_attributes(module) for name, module in self._modules.items()}

    def changes(self) -> dict[str, dict[str, object]]:
        """Return those that have been set since, by module."""
        changed = {
            name: dict(_plain_attributes(module) - self._first[name])
            for name, module in self._modules.items()
        }
        return {name: values for name, values in changed.items() if values}


def _plain_attributes(module: torch.nn.Module) -> set[tuple[str, object]]:
    return {(name, value) for name, value in vars(module).items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str)
