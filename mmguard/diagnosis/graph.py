"""Find out, during backward, which line of the forward pass is being differentiated."""

from __future__ import annotations

import sys
from functools import partial
from types import FrameType
from typing import Any, Callable, Container, Iterable, Iterator

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from mmguard.diagnosis.sites import Site, current_site
from mmguard.old_torch.before_1_13 import FunctionMode


class NodeSites(FunctionMode):
    """Notes where each autograd node was made, because backward has no Python stack.

    Enter it for forward, then call ``follow_backward``. It reads the stack up to ``base``.

    Attributes:
        node: The name of the node that is running, if this is backward.
    """

    def __init__(self, base: FrameType | None) -> None:
        super().__init__()
        self.node = ""
        self._sites: dict[Any, Site] = {}
        self._functions: dict[Any, Site] = {}
        self._running: Site | None = None
        self._base = base

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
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
        frame: Any = sys._getframe(1)
        while frame is not None and frame is not self._base:
            if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
                node = frame.f_locals.get(frame.f_code.co_varnames[0])
                if isinstance(node, BackwardCFunction) and node not in self._functions:
                    self._functions[node] = current_site(self._base, start=frame)
            frame = frame.f_back

    def _run(self, node: str, site: Site, gradients: Any) -> None:
        self.node, self._running = node, site


def new_nodes(tensor: Tensor, known: Container[Any]) -> set[Any]:
    """Return the autograd nodes that lead to a tensor, back to those that are ``known``."""
    found, pending = set(), [tensor.grad_fn]
    while pending:
        node: Any = pending.pop()
        if not (node is None or node in known or node in found):
            found.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    return found


def floats(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from floats(value)
        elif isinstance(value, Tensor) and is_plain(value):
            yield value


def is_plain(tensor: Tensor) -> bool:
    usual = tensor.layout == torch.strided and tensor.device.type != "meta"
    return usual and tensor.is_floating_point() and tensor.numel() > 0
