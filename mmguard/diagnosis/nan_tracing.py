"""Follow NaN and infinity from the operation that made them to the failure.

Every tensor that is not finite carries its ``NanOrigin``, and hands it on to the results that are
not finite either. So a value that never reaches the failure, such as a mask's, is never blamed.
"""

from __future__ import annotations

import math
import re
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from mmguard.diagnosis.calls import Args, Keywords
from mmguard.diagnosis.isolation import CollectiveCalled
from mmguard.diagnosis.nan_origin import (
    GIVEN,
    NanOrigin,
    Operand,
    floats,
    is_finite,
    is_huge,
    is_plain,
    new_nodes,
)
from mmguard.diagnosis.sites import Site, current_site
from mmguard.old_torch.before_1_13 import DispatchMode, FunctionMode
from mmguard.old_torch.before_2_2 import mode_sees_subscripts
from mmguard.patches import Patches

if TYPE_CHECKING:
    from torch._ops import OpOverload
    from torch.autograd.graph import Node

_ALLOCATES = re.compile(r"empty_like|(new_)?empty(_strided)?")
# These take only a shape from their first argument.
_OVERWRITES = re.compile(
    rf"{_ALLOCATES.pattern}|copy|fill|zero|normal|uniform|bernoulli|random|exponential|"
    r"new_(zeros|ones|full)|(zeros|ones|full|rand|randn)_like"
)
# Not sums: a mask may add a huge constant on purpose.
_AMPLIFIES = {"convolution", "addmm", "mm", "bmm", "mul", "pow", "exp"}
_POLES = {"div", "reciprocal", "log", "log2", "log10", "log1p", "rsqrt", "logit", "atanh"}

# Their further results are saved for backward. Those hold infinities, or uninitialised padding.
_KEEPS_NOTES = re.compile(r"(attention|ctc_loss)(?!.*backward)")

# If a result has several origins, the highest of these is blamed, and then the earliest.
_CONSTANT, _FIXED, _LEARNED, _NAN = range(4)


class OperationTracer(DispatchMode):
    """A ``NanTracer`` that sees every operation of the code that the frame ``base`` calls."""

    def __init__(self, weights: Iterable[Tensor], base: FrameType | None = None) -> None:
        super().__init__()
        self.peak = 0.0
        self.latest: NanOrigin | None = None
        self.graph = _NodeSites(base)
        self._origins: dict[int, NanOrigin] = {}  # by storage, which views share
        self._learned = {_storage(weight) for weight in weights if is_plain(weight)}
        self._made: set[int] = set()
        self._notes: set[int] = set()
        self._count = 0

    @contextmanager
    def forward(self) -> Iterator[None]:
        with Patches() as patches, self, self.graph:
            _allow_undispatched(patches)
            yield

    @contextmanager
    def backward(self) -> Iterator[None]:
        self.graph.follow_backward()
        with Patches() as patches, self:
            _allow_undispatched(patches)
            yield

    def release(self) -> None:
        self.graph.release()

    def origin_of(self, tensors: Iterable[Tensor]) -> NanOrigin | None:
        keys = (_storage(t) for t in tensors if is_plain(t) and not is_finite(t))
        origin = _most_to_blame(self._origins[key] for key in keys if key in self._origins)
        return self.latest if origin is None or origin.site.in_safe_op else origin

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Keywords | None = None
    ) -> object:
        kwargs = kwargs or {}
        space, _, name = func._schema.name.partition("::")
        if "c10d" in space:
            raise CollectiveCalled(name)
        if _is_view(func) and not name.startswith("lift"):
            return func(*args, **kwargs)
        name = name.strip("_")
        read = args[1:] if _OVERWRITES.fullmatch(name) else args
        inputs = list(floats([*read, *kwargs.values()]))
        if name.startswith("lift"):  # torch.tensor(...) and torch.from_numpy(...)
            inputs = []
        inputs = [tensor for tensor in inputs if _storage(tensor) not in self._notes]
        faulty = [tensor for tensor in inputs if not is_finite(tensor)]
        inherited = _most_to_blame(map(self._explain, faulty))
        if inherited and _precedence(inherited)[0] > _CONSTANT:
            self.latest = inherited
        learned = any(_storage(tensor) in self._learned for tensor in inputs)
        # An operation that works in place has lost its input by the time the result is known.
        before = [t.clone() for t in inputs] if func._schema.is_mutable else inputs
        result = func(*args, **kwargs)
        if _ALLOCATES.fullmatch(name) and isinstance(result, Tensor) and is_plain(result):
            result.zero_()  # old values in that memory could look like a fault
        results = list(floats([result]))
        self._notes.difference_update(map(_storage, results))
        if _KEEPS_NOTES.search(name):
            self._notes.update(map(_storage, results[1:]))
            del results[1:]
        # BatchNorm updates its statistics without declaring so.
        changed = [*results, *floats(args[3:5] if "batch_norm" in name else ())]
        scalars = [a for a in (*args, *kwargs.values()) if isinstance(a, (int, float))]
        given = {_storage(tensor) for tensor in floats(args)}
        for output in changed:
            key = _storage(output)
            if key not in given:
                self._origins.pop(key, None)
                self._learned.discard(key)
                self._made.add(key)
            if learned:
                self._learned.add(key)
            if not is_finite(output):
                origin = inherited
                if origin is None or _outranks(output, faulty, origin):
                    origin = self._new_origin(name, before, scalars, output, learned)
                self._origins[key] = (
                    _most_to_blame([origin, self._origins.get(key, origin)]) or origin
                )
                if origin.learned and origin.overflow and not origin.site.in_safe_op:
                    self.peak = math.inf
            elif learned and name in _AMPLIFIES and not self.graph.node:
                self.peak = max(self.peak, float(output.detach().abs().max()))
        return result

    def _explain(self, tensor: Tensor) -> NanOrigin:
        """Return a tensor's origin. If none is known, it is an input or compiled code wrote it."""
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
        operands = tuple(map(Operand.of, inputs))
        origin = NanOrigin.of(output, name, self.graph.site(), learned)
        origin = replace(origin, node=self.graph.node, operands=operands, order=self._count)
        constant = not inputs or not all(map(math.isfinite, scalars))
        huge = is_huge(operands, output.dtype)
        at_pole = name in _POLES and operands and operands[-1].zeros
        at_pole = at_pole or name.startswith("log") or (name == "div" and 0 in scalars)
        at_pole = at_pole or (name == "pow" and operands and operands[0].zeros and not huge)
        overflow = bool(inputs) and not (constant or at_pole) and (huge or not origin.nan)
        return replace(origin, constant=constant, overflow=overflow)


class _NodeSites(FunctionMode):
    """Notes where each autograd node was made, because backward has no Python stack.

    Enter it for forward, then call ``follow_backward``. It reads the stack up to ``base``.

    Attributes:
        node: The name of the node that is running, if this is backward.
    """

    def __init__(self, base: FrameType | None) -> None:
        super().__init__()
        self.node = ""
        self._sites: dict[Node, Site] = {}
        self._functions: dict[object, Site] = {}
        self._running: Site | None = None
        self._base = base

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Keywords | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        if not torch.is_grad_enabled():
            self._note_functions()
        made = [args[0]] if getattr(func, "__name__", "") == "__setitem__" else [result]
        site = None
        for tensor in floats(made):
            for node in new_nodes(tensor, self._sites):
                site = site or self.site()
                self._sites[node] = self._functions.get(node, site)
        return result

    def site(self) -> Site:
        here = current_site(self._base)
        if self._running is None:
            return here
        return self._running._replace(line=here.line) if here.line else self._running

    def follow_backward(self) -> None:
        for node, site in self._sites.items():
            node.register_prehook(partial(self._run, node.name(), site))

    def release(self) -> None:
        self._sites, self._functions, self._base = {}, {}, None

    def _note_functions(self) -> None:
        """An ``autograd.Function``, such as a checkpoint, has its node as its first argument."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._base:
            if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
                node = frame.f_locals.get(frame.f_code.co_varnames[0])
                if isinstance(node, BackwardCFunction) and node not in self._functions:
                    self._functions[node] = current_site(self._base, start=frame)
            frame = frame.f_back

    def _run(self, node: str, site: Site, gradients: object) -> None:
        self.node, self._running = node, site


def _precedence(origin: NanOrigin) -> tuple[int, int]:
    if origin.site.in_safe_op or (origin.constant and not origin.nan):
        return _CONSTANT, -origin.order
    if origin.nan:
        return _NAN, -origin.order
    return (_LEARNED if origin.learned else _FIXED), -origin.order


def _outranks(output: Tensor, faulty: list[Tensor], origin: NanOrigin) -> bool:
    """Return whether an operation made a NaN itself, from infinities that were intended."""
    if _precedence(origin)[0] > _CONSTANT or origin.site.in_safe_op:
        return False
    return bool(output.isnan().any()) and not any(tensor.isnan().any() for tensor in faulty)


def _most_to_blame(origins: Iterable[NanOrigin]) -> NanOrigin | None:
    return max(origins, key=_precedence, default=None)


def _is_view(func: OpOverload) -> bool:
    returns = func._schema.returns
    return any(r.alias_info is not None and not r.alias_info.is_write for r in returns)


def _storage(tensor: Tensor) -> int:
    return tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()


def _allow_undispatched(patches: Patches) -> None:
    """Some legal calls raise under any dispatch mode. Run those outside the modes."""
    patches.wrap(Tensor, "as_subclass", _without_dispatch_modes)
    patches.wrap(Tensor, "record_stream", _without_dispatch_modes)
    if not mode_sees_subscripts():  # the same versions of torch
        patches.wrap(Tensor, "__new__", _without_dispatch_modes)


def _without_dispatch_modes(
    stock: Callable[..., object], *args: object, **kwargs: object
) -> object:
    modes = torch.utils._python_dispatch
    with ExitStack() as stack:
        while modes._get_current_dispatch_mode() is not None:
            stack.enter_context(modes._pop_mode_temporarily())
        return stock(*args, **kwargs)
