"""Undo what a forward pass does to a model's buffers.

Withholding the optimizer's step is not enough: BatchNorm, and losses such as GHM and Seesaw,
update their statistics in forward.
"""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch._utils import _flatten_dense_tensors


class Buffers:
    """All buffers of a model. They are looked up by name each time, since modules may rebind them.

    Attributes:
        unbounded: Buffers that hold infinities on purpose, such as attention masks, as judged by
            their state at the start. They are restored like the others, but not checked.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.unbounded = frozenset(
            name
            for name, buffer in model.named_buffers()
            if _is_float(buffer)
            and "running_" not in name
            and buffer.isinf().any()
            and not buffer.isnan().any()
        )
        self._saved: list[tuple[list[Any], torch.Tensor]] = []
        self._empty_slots: list[tuple[dict[str, Any], str]] = []
        self.rescan()

    def rescan(self) -> None:
        """Take note of modules that were added or replaced."""
        modules = self._model.named_modules()
        self._owners = [(f"{name}." if name else "", module._buffers) for name, module in modules]

    def save(self) -> None:
        """Copy the buffers, with one kernel for each data type."""
        groups: dict[Any, list[Any]] = {}
        self._empty_slots = []
        for _, slots in self._owners:
            for name, buffer in slots.items():
                if buffer is None:
                    self._empty_slots.append((slots, name))
                elif not buffer.is_sparse:
                    entry = (slots, name, buffer, buffer.shape)
                    groups.setdefault((buffer.dtype, buffer.device), []).append(entry)
        self._saved = [(group, _copy([entry[2] for entry in group])) for group in groups.values()]

    @torch.no_grad()
    def restore(self) -> None:
        for group, flat in self._saved:
            values = flat.split([shape.numel() for *_, shape in group])
            for (slots, name, buffer, shape), value in zip(group, values):
                if buffer.shape != shape:
                    buffer.resize_(shape)
                if not torch.equal(buffer, value.view(shape)):  # an expanded constant can't be set
                    buffer.copy_(value.view(shape))
                slots[name] = buffer
        for slots, name in self._empty_slots:
            slots[name] = None

    def checked(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Give the buffers that must stay finite, with their names."""
        for prefix, slots in self._owners:
            for name, buffer in slots.items():
                if _is_float(buffer) and prefix + name not in self.unbounded:
                    yield prefix + name, buffer


def _is_float(buffer: torch.Tensor | None) -> bool:
    return buffer is not None and buffer.is_floating_point() and not buffer.is_sparse


@torch.no_grad()
def _copy(tensors: list[torch.Tensor]) -> torch.Tensor:
    flat = _flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat  # a single tensor comes back as a view
