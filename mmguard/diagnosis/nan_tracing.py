"""Follow NaN and infinity from the operation that made them to the failure.

Every tensor that is not finite carries its ``NanOrigin``, and hands it on to the results that are
not finite either. What never reaches the failure, such as a mask's infinity, is thus never blamed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Iterable

import torch
from torch import Tensor

from mmguard.diagnosis.bounds import show_shape
from mmguard.diagnosis.graph import Graph, floats, is_plain
from mmguard.diagnosis.isolation import CollectiveCalled
from mmguard.diagnosis.modes import DispatchMode
from mmguard.diagnosis.sites import Site

GIVEN = "an input or a stored tensor"  # as the operation of what no operation made
_ALLOCATES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These take only a shape from their first argument.
_OVERWRITES = {
    *_ALLOCATES,
    "copy",
    "fill",
    "zero",
    "normal",
    "uniform",
    "bernoulli",
    "random",
    "exponential",
}
_OVERWRITES |= {f"new_{name}" for name in ("zeros", "ones", "full")}
_OVERWRITES |= {f"{name}_like" for name in ("zeros", "ones", "full", "rand", "randn")}
# Not sums: a mask may add a huge constant on purpose.
_AMPLIFIES = {"convolution", "addmm", "mm", "bmm", "mul", "pow", "exp"}
_POLES = {"div", "reciprocal", "log", "log2", "log10", "log1p", "rsqrt", "logit", "atanh"}

# Which of several births a result is put down to: the highest, and of those the first.
_CONSTANT, _FIXED, _LEARNED, _NAN = range(4)


@dataclass(frozen=True)
class Operand:
    shape: str
    low: float  # of its finite values
    high: float
    zeros: int

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


@dataclass(frozen=True)
class NanOrigin:
    """An operation whose result was not finite, though no fault had reached it.

    Attributes:
        node: The autograd node that was running, if this was in backward.
        learned: Whether the result depends on the weights.
        constant: Whether the value was written as such, as a mask's is, and not computed.
        overflow: Whether the result was only too large for its type.
    """

    operation: str
    site: Site
    node: str
    operands: tuple[Operand, ...]
    dtype: str
    bad: int
    size: int
    nan: bool
    learned: bool
    constant: bool
    overflow: bool
    order: int

    @property
    def precedence(self) -> tuple[int, int]:
        if self.site.in_safe_op or (self.constant and not self.nan):
            return _CONSTANT, -self.order
        return _NAN if self.nan else _LEARNED if self.learned else _FIXED, -self.order


class Tracer(DispatchMode):
    """Sees every operation of one forward and backward pass. It waits for the device at each.

    Attributes:
        peak: The largest magnitude that the weights led to in forward; infinite after an overflow.
        latest: The birth of the latest fault that any operation was given.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.peak = 0.0
        self.latest: NanOrigin | None = None
        self.graph = Graph()
        self._origins: dict[int, NanOrigin] = {}  # by storage, which views share
        self._learned = {_storage(weight) for weight in weights if is_plain(weight)}
        self._made: set[int] = set()
        self._count = 0

    def origin_of(self, tensors: Iterable[Tensor]) -> NanOrigin | None:
        keys = (_storage(t) for t in tensors if is_plain(t) and not _is_finite(t))
        origin = _foremost(self._origins[key] for key in keys if key in self._origins)
        return self.latest if origin is None or origin.site.in_safe_op else origin

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        space, _, name = func._schema.name.partition("::")
        if "c10d" in space:
            raise CollectiveCalled(name)
        if _is_view(func) and not name.startswith("lift"):
            return func(*args, **kwargs)
        name = name.strip("_")
        inputs = list(floats([*args[name in _OVERWRITES :], *kwargs.values()]))
        if name.startswith("lift"):  # torch.tensor(...) and torch.from_numpy(...)
            inputs = []
        faulty = [tensor for tensor in inputs if not _is_finite(tensor)]
        inherited = _foremost(map(self._explain, faulty))
        if inherited and inherited.precedence[0] > _CONSTANT:
            self.latest = inherited
        learned = any(_storage(tensor) in self._learned for tensor in inputs)
        # An operation that works in place has lost its input by the time the result is known.
        before = [t.clone() for t in inputs] if func._schema.is_mutable else inputs
        result = func(*args, **kwargs)
        if name in _ALLOCATES and isinstance(result, Tensor) and is_plain(result):
            result.zero_()  # lest what was in that memory be taken for a fault
        # BatchNorm updates its statistics without declaring so.
        changed = list(floats([result, *(args[3:5] if "batch_norm" in name else ())]))
        scalars = [a for a in (*args, *kwargs.values()) if isinstance(a, float)]
        given = {_storage(tensor) for tensor in floats(args)}
        for output in changed:
            key = _storage(output)
            if key not in given:
                self._origins.pop(key, None)
                self._learned.discard(key)
                self._made.add(key)
            if learned:
                self._learned.add(key)
            if not _is_finite(output):
                origin = inherited
                if origin is None or _outranks(output, faulty, scalars, origin):
                    origin = self._new_origin(name, before, scalars, output, learned)
                self._origins[key] = _foremost([origin, self._origins.get(key, origin)]) or origin
                if origin.learned and origin.overflow and not origin.site.in_safe_op:
                    self.peak = math.inf
            elif learned and name in _AMPLIFIES and not self.graph.node:
                self.peak = max(self.peak, float(output.detach().abs().max()))
        return result

    def _explain(self, tensor: Tensor) -> NanOrigin:
        """Return a tensor's origin. One without was written by compiled code, or was given."""
        key = _storage(tensor)
        if key not in self._origins:
            compiled = key in self._made
            name = "a compiled op" if compiled else GIVEN
            own = replace(self._new_origin(name, [], [], tensor, compiled), constant=not compiled)
            self._origins[key] = (compiled and self.latest) or own  # its inputs were not seen
        return self._origins[key]

    def _new_origin(
        self, name: str, inputs: list[Tensor], scalars: list[float], output: Tensor, learned: bool
    ) -> NanOrigin:
        self._count += 1
        operands = tuple(map(_measure, inputs))
        nan = bool(output.isnan().any())
        constant = not inputs or not all(map(math.isfinite, scalars))
        huge = max((o.peak for o in operands), default=0) > torch.finfo(output.dtype).max ** 0.25
        at_pole = name in _POLES and operands and operands[-1].zeros
        at_pole = at_pole or name.startswith("log") or (name == "div" and 0 in scalars)
        at_pole = at_pole or (name == "pow" and operands and operands[0].zeros and not huge)
        overflow = bool(inputs) and not (constant or at_pole) and (huge or not nan)
        return NanOrigin(
            name,
            self.graph.site(),
            self.graph.node,
            operands,
            str(output.dtype).rpartition(".")[2],
            int((~output.isfinite()).sum()),
            output.numel(),
            nan,
            learned,
            constant,
            overflow,
            self._count,
        )


def _outranks(
    output: Tensor, faulty: list[Tensor], scalars: list[float], origin: NanOrigin
) -> bool:
    """Return whether an operation made a NaN itself, out of infinities that were meant."""
    if origin.precedence[0] > _CONSTANT or origin.site.in_safe_op:
        return False
    return bool(output.isnan().any()) and not any(tensor.isnan().any() for tensor in faulty)


def _foremost(origins: Iterable[NanOrigin]) -> NanOrigin | None:
    return max(origins, key=lambda origin: origin.precedence, default=None)


def _is_view(func: Any) -> bool:
    returns = func._schema.returns
    return any(r.alias_info is not None and not r.alias_info.is_write for r in returns)


def _is_finite(tensor: Tensor) -> bool:
    total = tensor.detach().sum(dtype=torch.promote_types(tensor.dtype, torch.float32))
    return math.isfinite(total) or bool(tensor.isfinite().all())


def _storage(tensor: Tensor) -> int:
    return tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()


def _measure(tensor: Tensor) -> Operand:
    values = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
    finite = values[values.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    return Operand(show_shape(tensor), low, high, int((values == 0).sum()))
