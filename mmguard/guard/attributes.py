"""Undo what a forward pass assigns to its modules' plain attributes.

Some models count their iterations so. In YOLOX on MMDetection 2.x that count times a barrier, and
ranks that left a step at different points would no longer meet at it.
"""

from __future__ import annotations

from typing import Any

import torch

_STATELESS = ("torch.nn.", "mmcv.cnn.")
_ABSENT = object()


class Attributes:
    """A shallow copy: a list or a tensor that is changed in place stays changed."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules = (m for m in model.modules() if not type(m).__module__.startswith(_STATELESS))
        self._slots = [vars(module) for module in modules]
        self._saved: list[dict[str, Any]] = []

    def save(self) -> None:
        self._saved = list(map(dict.copy, self._slots))

    def restore(self) -> None:
        for slots, saved in zip(self._slots, self._saved):
            for name in {*slots, *saved}:
                old, new = saved.get(name, _ABSENT), slots.get(name, _ABSENT)
                if old is new or callable(old) or callable(new):  # methods that are stood in for
                    continue
                if old is _ABSENT:
                    del slots[name]
                else:
                    slots[name] = old
