"""Undo what a forward pass does to a model's buffers.

Withholding the optimizer's step is not enough: BatchNorm, and losses such as GHM and Seesaw,
update their statistics in forward.
"""

from __future__ import annotations

from itertools import chain
from operator import is_
from typing import Any, Collection, Iterator

import torch
from torch._utils import _flatten_dense_tensors

from mmguard.diagnosis.nonfinite import is_lazy, is_norm_statistic, nonfinite_names


class _Group:
    """Buffers alike in data type, device and dimensions, which one kernel can copy."""

    def __init__(self, buffers: list[torch.Tensor], checked: bool) -> None:
        self.buffers = buffers
        self.checked = checked
        self.shapes = [buffer.shape for buffer in buffers]
        self.flat_shape = (sum(shape.numel() for shape in self.shapes),)
        self._dimensions = len(self.shapes[0])

    def copy(self) -> torch.Tensor:
        if self._dimensions < 2:
            return torch.cat(self.buffers) if self._dimensions else torch.stack(self.buffers)
        flat = _flatten_dense_tensors(self.buffers)
        return flat.clone() if len(self.buffers) == 1 else flat  # one tensor comes back as a view

    def split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        values = flat.split([shape.numel() for shape in self.shapes])
        return [value.view(shape) for value, shape in zip(values, self.shapes)]

    def fill(self, flat: torch.Tensor) -> None:
        for buffer, value in zip(self.buffers, self.split(flat)):
            if buffer.shape != value.shape:
                buffer.resize_(value.shape)
            if not torch.equal(buffer, value):  # an expanded constant cannot be set
                buffer.copy_(value)


class _Tables:
    """Tells quickly whether these modules' buffers, or submodules, are still the same objects."""

    def __init__(self, tables: list[Any]) -> None:
        # A plain dict's view is live, and quicker than an OrderedDict's.
        self._views = [dict.values(table) for table in tables if isinstance(table, dict) and table]
        self._scripted = [table for table in tables if not isinstance(table, dict)]
        self._held = self._read()

    def are_unchanged(self) -> bool:
        held = self._read()
        return len(held) == len(self._held) and all(map(is_, held, self._held))

    def _read(self) -> list[Any]:
        views = [table.values() for table in self._scripted]
        return list(chain(*self._views, *views))


class Buffers:
    """All buffers of a model. Modules may rebind them, so their slots are looked at each time.

    Args:
        excluded_buffers: Those that no forward pass touches, and that are too large to copy.

    Attributes:
        unbounded: Buffers that hold NaN or infinity on purpose, such as attention masks and
            placeholders: they got them outside a step, or with a new shape. They are restored like
            the others, but not checked.
    """

    def __init__(self, model: torch.nn.Module, excluded_buffers: Collection[str] = ()) -> None:
        self._model = model
        self._excluded = frozenset(excluded_buffers)
        self.unbounded = {name for name, b in model.named_buffers() if _has_placeholders(name, b)}
        # Parameters that belong to no layer may be masks, or never used.
        loose = (p for p in model.named_parameters() if not p[0].endswith(("weight", "bias")))
        self._idle = set(nonfinite_names(loose))
        self._saved: list[torch.Tensor] = []
        self._saves = 0
        self.rescan()

    def users_own(self) -> set[str]:
        """Name what may be NaN or infinite between steps, also as the copy in an EMA.

        What a step does to a buffer is checked and undone, so anything else there is meant.
        Only the statistics of a norm layer never are.
        """
        buffers = (name for name, _ in self._model.named_buffers() if name not in self._excluded)
        names = {name for name in buffers if not is_norm_statistic(name)} | self._idle
        return names | {f"ema_{name.replace('.', '_')}" for name in names}

    def exempt(self, names: Collection[str]) -> None:
        self.unbounded.update(names)
        self._saves = 0  # so that the next step forms its groups anew

    def rescan(self) -> None:
        """Take note of the modules that have buffers, and of what their slots hold."""
        modules = list(self._model.named_modules())
        self._owners = [(f"{name}." if name else "", module._buffers) for name, module in modules]
        self._slots = [(slots, *item) for _, slots in self._owners for item in slots.items()]
        self._buffer_tables = _Tables([slots for _, slots in self._owners])
        self._module_tables = _Tables([module._modules for _, module in modules])
        self._checked = dict(self.named())
        checked = {id(buffer) for buffer in self._checked.values()}
        groups: dict[Any, list[torch.Tensor]] = {}
        for _, name, buffer in self._slots:
            if _has_values(buffer) and name not in self._excluded:
                kind = (id(buffer) in checked, buffer.dtype, buffer.device, min(buffer.dim(), 2))
                groups.setdefault(kind, []).append(buffer)
        self._groups = [_Group(buffers, checked=kind[0]) for kind, buffers in groups.items()]

    def save(self) -> None:
        # Modules may register their first buffer in their first forward pass.
        is_known = self._saves > 1 and self._module_tables.are_unchanged()
        copies = self._copy(self._groups) if is_known else None
        if copies is not None:
            self._saved = copies
            return
        self._saves += 1
        self.rescan()
        self._saved = [group.copy() for group in self._groups]

    @torch.no_grad()
    def restore(self) -> None:
        for group, flat in zip(self._groups, self._saved):
            group.fill(flat)
        for slots, name, buffer in self._slots:
            slots[name] = buffer

    def values(self) -> list[torch.Tensor]:
        """Return the values that must stay finite, in as few tensors as is cheap."""
        copies = self._copy([group for group in self._groups if group.checked])
        return [buffer for _, buffer in self.named()] if copies is None else copies

    def named(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Return the buffers that must stay finite, with their names."""
        for prefix, slots in self._owners:
            for name, buffer in slots.items():
                exempt = prefix + name in self.unbounded or name in self._excluded
                if _is_float(buffer) and not exempt:
                    yield prefix + name, buffer

    def exempt_new_placeholders(self) -> None:
        """Add to ``unbounded`` those that this step found, made, or gave another shape."""
        saved = {
            id(buffer): value
            for group, flat in zip(self._groups, self._saved)
            for buffer, value in zip(group.buffers, group.split(flat))
        }
        for name, buffer in list(self.named()):
            before = saved.get(id(self._checked.get(name)))
            is_new = before is None or before.shape != buffer.shape
            if _has_placeholders(name, buffer) and (is_new or _has_placeholders(name, before)):
                self.exempt([name])

    def _copy(self, groups: list[_Group]) -> list[torch.Tensor] | None:
        """Copy the groups, unless a buffer was rebound or resized since they were formed."""
        if not self._buffer_tables.are_unchanged():
            return None
        try:
            copies = [group.copy() for group in groups]
        except RuntimeError:
            return None
        return copies if all(c.shape == g.flat_shape for c, g in zip(copies, groups)) else None


def _is_float(buffer: torch.Tensor | None) -> bool:
    return buffer is not None and buffer.is_floating_point() and _has_values(buffer)


def _has_values(buffer: torch.Tensor | None) -> bool:
    return buffer is not None and not buffer.is_sparse and not is_lazy(buffer)


def _has_placeholders(name: str, buffer: Any) -> bool:
    return _is_float(buffer) and not is_norm_statistic(name) and not buffer.isfinite().all()
