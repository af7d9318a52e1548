"""One copy of some tensors, made with few kernels, and kept off the GPU where it is large."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Collection, Iterable, Iterator

import torch
from torch._utils import _flatten_dense_tensors

from mmguard.old_torch.before_1_9 import is_lazy

_LARGE = 16e6  # bytes of a tensor that is copied by itself
_ON_THE_DEVICE = 256e6  # bytes, past which copies go to the host's memory
_shape, _dimensions = attrgetter("shape"), attrgetter("ndim")


class TensorCopies:
    """``save`` replaces the copy that it made before."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._parts: list[_Group | _Single] = []
        groups: dict[Any, list[torch.Tensor]] = {}
        total = 0
        for tensor in sorted({id(t): t for t in tensors}.values(), key=_size):
            total += _size(tensor)
            if _size(tensor) > _LARGE or total > _ON_THE_DEVICE:
                self._parts.append(_Single(tensor, on_host=total > _ON_THE_DEVICE))
            else:
                kind = tensor.dtype, tensor.device, min(tensor.dim(), 2)
                groups.setdefault(kind, []).append(tensor)
        self._parts += map(_Group, groups.values())

    @torch.no_grad()
    def save(self) -> bool:
        """Return False if a tensor has changed its shape, so that a new instance is needed."""
        for part in self._parts:
            if not part.fits():
                return False
            part.save()
        return True

    @torch.no_grad()
    def restore(self, only: Collection[int] | None = None) -> None:
        """``only`` has the ids of the tensors to restore, if not all."""
        for tensor, value in self.saved():
            if only is not None and id(tensor) not in only:
                continue
            if tensor.shape != value.shape or tensor.dtype != value.dtype:
                tensor.data = value.to(tensor.device, copy=True)
            elif tensor.device != value.device or not torch.equal(tensor, value):
                # Only then, as an expanded constant cannot be written to. Through .data, as the
                # graph of a step that goes on may hold the tensor.
                (tensor if only is None else tensor.data).copy_(value)

    def saved(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Return each tensor with its copy."""
        for part in self._parts:
            yield from part.saved()

    @torch.no_grad()
    def digest(self) -> list[torch.Tensor]:
        """Return a few small tensors that are not finite if any present value is not."""
        return [part.digest() for part in self._parts]


def has_values(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or is_lazy(tensor):
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)


class _Group:
    """Tensors alike in data type, device and dimensions, which one kernel can copy."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._shapes = [tensor.shape for tensor in tensors]
        self._copy: torch.Tensor | None = None

    def fits(self) -> bool:
        return list(map(_shape, self._tensors)) == self._shapes

    def save(self) -> None:
        self._copy = None
        self._copy = _join(self._tensors, len(self._shapes[0]))

    def saved(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        if self._copy is None:
            return ()
        values = self._copy.split([shape.numel() for shape in self._shapes])
        return zip(self._tensors, map(torch.Tensor.view, values, self._shapes))

    def digest(self) -> torch.Tensor:
        dimensions = set(map(_dimensions, self._tensors))
        return _join(self._tensors, dimensions.pop() if len(dimensions) == 1 else None)


class _Single:
    def __init__(self, tensor: torch.Tensor, on_host: bool) -> None:
        self._tensor = tensor
        self._device = torch.device("cpu") if on_host else tensor.device
        self._copy: torch.Tensor | None = None

    def fits(self) -> bool:
        return self._copy is None or self._copy.shape == self._tensor.shape

    def save(self) -> None:
        if self._copy is None:
            self._copy = torch.empty_like(self._tensor, device=self._device)
        self._copy.copy_(self._tensor)

    def saved(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        return () if self._copy is None else [(self._tensor, self._copy)]

    def digest(self) -> torch.Tensor:
        return self._tensor.sum().reshape(1)


def _join(tensors: list[torch.Tensor], dimensions: int | None) -> torch.Tensor:
    """Return a new vector of their values. That is quicker if all have 0 or 1 ``dimensions``."""
    if dimensions == 0:
        return torch.stack(tensors)
    if dimensions == 1:
        return torch.cat(tensors)
    flat = _flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat  # one tensor comes back as a view


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
