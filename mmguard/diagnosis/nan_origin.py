"""Where a NaN or an infinity began, as both tracers report it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Container, ContextManager, Iterable, Iterator

import torch
from torch import Tensor
from typing_extensions import Protocol

from mmguard.diagnosis.bounds import show_shape
from mmguard.diagnosis.sites import Site

if TYPE_CHECKING:
    from torch.autograd.graph import Node

# Values of ``NanOrigin.operation``: no operation made the value; only its line is known.
GIVEN, UNTRACED = "an input or a stored tensor", "an operation"


@dataclass(frozen=True)
class Operand:
    shape: str
    low: float  # of its finite values
    high: float
    zeros: int

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @classmethod
    def of(cls, tensor: Tensor) -> Operand:
        values = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
        finite = values[values.isfinite()]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
        return cls(show_shape(tensor), low, high, int((values == 0).sum()))


@dataclass(frozen=True)
class NanOrigin:
    """The first operation whose result was not finite.

    Attributes:
        node: The autograd node that was running, if this was in backward.
        learned: Whether the result depends on the weights.
        constant: Whether the value was written as such, as a mask's is, and not computed.
        overflow: Whether the result was only too large for its type.
    """

    operation: str
    site: Site
    dtype: str
    bad: int
    size: int
    nan: bool
    learned: bool
    node: str = ""
    operands: tuple[Operand, ...] = ()
    constant: bool = False
    overflow: bool = False
    order: int = 0

    @classmethod
    def of(cls, result: Tensor, operation: str, site: Site, learned: bool) -> NanOrigin:
        dtype, bad = str(result.dtype).rpartition(".")[2], int((~result.isfinite()).sum())
        return cls(operation, site, dtype, bad, result.numel(), bool(result.isnan().any()), learned)


class NanTracer(Protocol):
    """Follows one forward and backward pass, and waits for the device all the time.

    Attributes:
        peak: The largest magnitude that the weights led to in forward; infinite after an overflow.
        latest: The origin of the latest fault that was passed on.
    """

    peak: float
    latest: NanOrigin | None

    def forward(self) -> ContextManager[None]: ...

    def backward(self) -> ContextManager[None]: ...

    def origin_of(self, tensors: Iterable[Tensor]) -> NanOrigin | None: ...

    def release(self) -> None:
        """Free the autograd graph."""


def is_huge(operands: Iterable[Operand], dtype: torch.dtype) -> bool:
    """Return whether a product of a few such values overflows."""
    return max((operand.peak for operand in operands), default=0) > torch.finfo(dtype).max ** 0.25


def is_finite(tensor: Tensor) -> bool:
    total = tensor.detach().sum(dtype=torch.promote_types(tensor.dtype, torch.float32))
    return math.isfinite(total) or bool(tensor.isfinite().all())


def new_nodes(tensor: Tensor, known: Container[object]) -> set[Node]:
    """Return the autograd nodes that lead to a tensor, back to those that are ``known``."""
    found: set[Node] = set()
    pending = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if not (node is None or node in known or node in found):
            found.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    return found


def floats(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from floats(value)
        elif isinstance(value, Tensor) and is_plain(value):
            yield value


def is_plain(tensor: Tensor) -> bool:
    usual = tensor.layout == torch.strided and tensor.device.type != "meta"
    return usual and tensor.is_floating_point() and tensor.numel() > 0
