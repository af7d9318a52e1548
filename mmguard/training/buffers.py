"""Undo what a forward pass does to a model's buffers.

Withholding the optimizer's step is not enough: BatchNorm, and losses such as GHM and Seesaw,
update their statistics in forward.
"""

from __future__ import annotations

import math
from itertools import chain
from operator import is_
from typing import Any, Collection, Iterator

import torch

from mmguard.diagnosis.nonfinite import is_norm_statistic, nonfinite_names
from mmguard.diagnosis.stock_code import is_library_layer
from mmguard.training.tensor_copies import TensorCopies, has_values


class _Tables:
    """Tells quickly whether these modules' buffers, or submodules, are still the same objects."""

    def __init__(self, tables: list[Any]) -> None:
        # A plain dict's view is live, and quicker than an OrderedDict's.
        self._views = [dict.values(t) for t in tables if isinstance(t, dict) and t]
        self._empty = [table for table in tables if isinstance(table, dict) and not table]
        self._scripted = [table for table in tables if not isinstance(table, dict)]
        self._held = self._read()

    def are_unchanged(self) -> bool:
        held = self._read()
        is_same = len(held) == len(self._held) and all(map(is_, held, self._held))
        return is_same and not any(self._empty)

    def _read(self) -> list[Any]:
        views = [table.values() for table in self._scripted]
        return list(chain(*self._views, *views))


class Buffers:
    """A model's buffers, and the frozen parameters that may serve as such.

    Modules may rebind them, so their slots are looked at each time.

    Args:
        excluded_buffers: Those that no forward pass touches, and that are too large to copy.

    Attributes:
        modules: All of the model's, as of the latest ``save``.
        unbounded: Buffers that hold NaN or infinity on purpose, such as attention masks and
            placeholders: they got them outside a step, or with a new shape. They are restored like
            the others, but not checked.
    """

    def __init__(self, model: torch.nn.Module, excluded_buffers: Collection[str] = ()) -> None:
        self._model = model
        self._excluded = frozenset(excluded_buffers)
        self.unbounded = {name for name, b in model.named_buffers() if _has_placeholders(name, b)}
        self._idle = set(nonfinite_names(self._loose_parameters()))
        self._saves = 0
        self.rescan()

    def users_own(self) -> set[str]:
        """Name what may be NaN or infinite between steps, also as the copy in an EMA.

        What a step does to a buffer is checked and undone, so anything else there is meant.
        Only the statistics of a norm layer never are.
        """
        buffers = (name for name, _ in self._model.named_buffers() if name not in self._excluded)
        names = {name for name in buffers if not is_norm_statistic(name)} | self._idle
        loose = dict(self._loose_parameters())
        names |= {name for name in nonfinite_names(loose.items()) if _is_mask(loose[name])}
        return names | {f"ema_{name.replace('.', '_')}" for name in names}

    def rescan(self) -> None:
        """Take note of the modules that have buffers, and of what their slots hold."""
        modules = list(self._model.named_modules())
        prefixed = [(f"{name}." if name else "", module) for name, module in modules]
        self._owners = [(prefix, module._buffers) for prefix, module in prefixed]
        self._owners += [(p, m._parameters) for p, m in prefixed if _has_frozen_state(m)]
        self._slots = [
            (slots, name, tensor)
            for _, slots in self._owners
            for name, tensor in slots.items()
            if not _is_trained(tensor)
        ]
        self.modules = [module for _, module in modules]
        weights = (module._parameters for module in self.modules if not is_library_layer(module))
        self._buffer_tables = _Tables([*(module._buffers for module in self.modules), *weights])
        self._module_tables = _Tables([module._modules for module in self.modules])
        self._checked = dict(self.named())
        checked = set(map(id, self._checked.values()))
        kept = [t for _, name, t in self._slots if has_values(t) and name not in self._excluded]
        self._checked_copies = TensorCopies(self._checked.values())
        self._other_copies = TensorCopies(t for t in kept if id(t) not in checked)

    def save(self) -> None:
        # A first forward pass may freeze weights, or give lazy ones their values.
        is_known = self._saves > 1 and self._module_tables.are_unchanged()
        if not (is_known and self._buffer_tables.are_unchanged() and self._copy()):
            self._saves += 1
            self.rescan()
            self._copy()

    def restore(self) -> None:
        self._checked_copies.restore()
        self._other_copies.restore()
        for slots, name, buffer in self._slots:
            slots[name] = buffer

    def nonfinite(self) -> list[str]:
        return nonfinite_names(self.named())

    def restore_nonfinite(self) -> None:
        """Put back only those that the step has left with NaN or infinity."""
        spoiled = {id(self._checked[name]) for name in self.nonfinite() if name in self._checked}
        self._checked_copies.restore(only=spoiled)
        for slots, name, buffer in self._slots:
            if id(buffer) in spoiled:
                slots[name] = buffer

    def values(self) -> list[torch.Tensor]:
        """Return the values that must stay finite, in as few tensors as is cheap."""
        if self._buffer_tables.are_unchanged():
            return self._checked_copies.digest()
        return TensorCopies(buffer for _, buffer in self.named()).digest()

    def named(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Return the buffers that must stay finite, with their names."""
        for prefix, slots in self._owners:
            for name, buffer in slots.items():
                exempt = prefix + name in self.unbounded or name in self._excluded
                if _is_float(buffer) and not exempt:
                    yield prefix + name, buffer

    def exempt_new_placeholders(self, is_first_step: bool) -> None:
        """Add to ``unbounded`` those that this step found, made, or gave another shape.

        What the first step writes under a finite loss is taken to be meant too.
        """
        saved = {id(buffer): value for buffer, value in self._checked_copies.saved()}
        for name, buffer in list(self.named()):
            before = saved.get(id(self._checked.get(name)))
            is_new = is_first_step or before is None or before.shape != buffer.shape
            if _has_placeholders(name, buffer) and (is_new or _has_placeholders(name, before)):
                self.unbounded.add(name)
                self._saves = 0  # so that the next step forms its groups anew

    def _loose_parameters(self) -> list[tuple[str, torch.nn.Parameter]]:
        """Parameters that belong to no layer may be masks, or never used."""
        return [p for p in self._model.named_parameters() if not p[0].endswith(("weight", "bias"))]

    def _copy(self) -> bool:
        return self._checked_copies.save() and self._other_copies.save()


def _has_frozen_state(module: torch.nn.Module) -> bool:
    """A frozen parameter outside a library's layer may be used as a buffer."""
    weights = (weight for weight in module._parameters.values() if weight is not None)
    return not is_library_layer(module) and not all(map(_is_trained, weights))


def _is_mask(tensor: torch.Tensor) -> bool:
    """Minus infinity beside finite values switches a branch of a softmax off."""
    return bool((tensor < math.inf).all() and tensor.isfinite().any())


def _is_trained(tensor: torch.Tensor | None) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad


def _is_float(buffer: Any) -> bool:
    return has_values(buffer) and buffer.is_floating_point() and not _is_trained(buffer)


def _has_placeholders(name: str, buffer: Any) -> bool:
    is_free = _is_float(buffer) and not is_norm_statistic(name)
    return is_free and bool(nonfinite_names([(name, buffer)]))
