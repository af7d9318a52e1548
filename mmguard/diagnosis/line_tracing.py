"""Find the line and the module at which a NaN or an infinity began, without a dispatch mode.

As a debugger would, it looks at the local variables after each line. The first that is not finite
is the suspect, until its function returns only finite values, as one that masks does. In backward,
the origin is the first autograd node that makes finite gradients NaN or infinite.
"""

from __future__ import annotations

import math
import sys
import weakref
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from mmguard.diagnosis.nan_origin import (
    GIVEN,
    UNTRACED,
    NanOrigin,
    Operand,
    floats,
    is_finite,
    is_huge,
    new_nodes,
)
from mmguard.diagnosis.sites import Site, current_site, is_ours

if TYPE_CHECKING:
    from torch.autograd.graph import Node


class LineTracer:
    """A ``NanTracer`` for the code that the frame ``base`` calls."""

    def __init__(self, base: FrameType) -> None:
        self.peak = 0.0
        self.latest: NanOrigin | None = None
        self._is_settled = False  # the suspect has reached a value that has a gradient
        self._base: FrameType | None = base
        self._seen: dict[int, tuple[weakref.ref[Tensor], object, bool]] = {}
        self._sites: dict[Node, Site] = {}

    @contextmanager
    def forward(self) -> Iterator[None]:
        debugger = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(debugger)

    @contextmanager
    def backward(self) -> Iterator[None]:
        self.latest = None
        for node, site in self._sites.items():
            node.register_hook(partial(self._after_node, node.name(), site))
        yield

    def origin_of(self, tensors: Iterable[Tensor]) -> NanOrigin | None:
        """A hook on a gradient, or BatchNorm's update of its statistics, leaves no suspect."""
        faulty = next((tensor for tensor in floats(tensors) if not is_finite(tensor)), None)
        if self.latest or faulty is None:
            return self.latest
        origin = NanOrigin.of(faulty, UNTRACED, Site(), learned=True)
        return replace(origin, overflow=not origin.nan)

    def release(self) -> None:
        self._sites, self._base = {}, None

    def _on_call(self, frame: FrameType, *_: object) -> Callable[..., Any] | None:
        caller = frame.f_back
        if caller is None or (is_ours(frame) and is_ours(caller)):
            return None
        before, arguments = (self.latest, self._is_settled), _tensors(frame.f_locals.values())
        self._look(arguments, caller, caller.f_lineno, inherits=False)
        if is_ours(frame):
            return None
        inherits, line = not all(map(self._is_finite, arguments)), frame.f_lineno

        def on_event(frame: FrameType, event: str, value: object) -> Callable[..., Any]:
            nonlocal line
            results = _tensors([value]) if event == "return" else []
            self._look([*_tensors(frame.f_locals.values()), *results], frame, line, inherits)
            line = frame.f_lineno
            if results and all(map(self._is_finite, results)):
                self.latest, self._is_settled = before
                if frame.f_code.co_name.startswith("forward"):
                    peaks = (float(t.detach().abs().max()) for t in results if t.requires_grad)
                    self.peak = max([self.peak, *peaks])
            return on_event

        return on_event

    def _look(self, tensors: list[Tensor], frame: FrameType, line: int, inherits: bool) -> None:
        """Attribute new tensors to that line. ``inherits``: an argument was already not finite."""
        site = None
        for tensor in filter(self._is_new, tensors):
            is_faulty = not self._is_finite(tensor)
            if not (is_faulty or tensor.grad_fn):
                continue
            site = site or current_site(self._base, start=frame, line=line)
            nodes = list(new_nodes(tensor, self._sites))
            self._sites.update(dict.fromkeys(nodes, site))
            if is_faulty and not self._is_settled:
                self._is_settled = tensor.requires_grad
                if self.latest is None or (self._is_settled and not inherits):
                    self.latest = self._origin(tensor, tensors, site, nodes)

    def _origin(
        self, result: Tensor, beside: list[Tensor], site: Site, nodes: list[Node]
    ) -> NanOrigin:
        learned = result.requires_grad
        origin = NanOrigin.of(result, UNTRACED, site, learned)
        if isinstance(result, torch.nn.Parameter):
            return replace(origin, operation=GIVEN, constant=True)
        if origin.nan and any(map(_is_empty_mean, nodes)):
            return replace(origin, operation="mean")
        overflow = is_huge(map(Operand.of, beside), result.dtype)
        self.peak = math.inf if overflow and learned else self.peak
        return replace(origin, overflow=overflow)

    def _after_node(
        self, node: str, site: Site, results: Sequence[object], given: Sequence[object]
    ) -> None:
        if self.latest is None and all(map(is_finite, floats(given))):
            for result in (result for result in floats(results) if not is_finite(result)):
                overflow = is_huge(map(Operand.of, floats([given, results])), result.dtype)
                origin = NanOrigin.of(result, UNTRACED, site, learned=True)
                self.latest = replace(origin, node=node, overflow=overflow)

    def _is_new(self, tensor: Tensor) -> bool:
        known = self._seen.get(id(tensor))
        return not (known and known[0]() is tensor and known[1] == _state(tensor))

    def _is_finite(self, tensor: Tensor) -> bool:
        if self._is_new(tensor):
            self._seen[id(tensor)] = weakref.ref(tensor), _state(tensor), is_finite(tensor)
        return self._seen[id(tensor)][2]


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """Check exact types, because an object may be only half built."""
    found: list[Any] = []
    for value in values:
        items = list(dict.values(value)) if issubclass(type(value), dict) else [value]
        for item in items:
            found += item if type(item) in (list, tuple) else [item]
    nested = (item for items in found if type(items) in (list, tuple) for item in items)
    plain = Tensor, torch.nn.Parameter
    return list(floats(item for item in (*found, *nested) if type(item) in plain))


def _state(tensor: Tensor) -> object:
    return tensor._version, tensor.requires_grad  # an autograd.Function's result gets that late


def _is_empty_mean(node: Any) -> bool:
    return node.name() == "MeanBackward0" and not node(torch.ones(())).numel()
