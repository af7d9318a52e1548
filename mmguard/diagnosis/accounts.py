"""What training steps did with each parameter and loss term. Nothing here changes the run."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import compress
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping, Sequence

import torch

from mmguard.diagnosis.nonfinite import read_all
from mmguard.diagnosis.stock_code import is_library_layer, is_users_own
from mmguard.patches import Patches


class Accounts:
    """Make it before the steps, ``watch`` them, and then call ``see_values``.

    Args:
        keep: Copies those values of a parameter by which a change is told.

    Attributes:
        parameters: The model's, by name.
        trainable: The names of those that required a gradient in any step.
        with_gradient: The names of those that had a gradient in any step.
        changed: The names of those that any step has changed.
        unregistered: The place of each parameter that has a gradient, and is neither in the model
            nor in an optimizer.
        terms: The tensors of each entry of the latest loss dict, without their graph.
        summed: The keys that backward reaches.
        unsummed: The keys that have a gradient, which backward does not reach.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        keep: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
    ) -> None:
        self._model, self._optimizers, self._keep = model, optimizers, keep
        self.parameters = dict(model.named_parameters())
        self.first_values = {n: keep(p.detach()) for n, p in self.parameters.items()}
        self.trainable: set[str] = set()
        self.with_gradient: set[str] = set()
        self.changed: set[str] = set()
        self.unregistered: list[str] = []
        self.terms: dict[str, list[torch.Tensor]] = {}
        self.summed: set[str] = set()
        self.unsummed: set[str] = set()
        self.updates, self.highest_lr = 0, 0.0

    @property
    def optimized(self) -> list[str]:
        held = self._held()
        return [name for name, value in self.parameters.items() if id(value) in held]

    @property
    def unreached(self) -> list[str]:
        """Those in the user's modules that should learn, and have had no gradient or change."""
        idle = self.trainable - self.with_gradient - self.changed  # a teacher's EMA changes
        return [name for name in self.parameters if name in idle and _is_users(self._model, name)]

    def watch(
        self, patches: Patches, optional: Callable[[], ContextManager[None]] = nullcontext
    ) -> None:
        def add_up(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            total = None
            try:
                total = stock(*args, **kwargs)
                return total
            finally:
                with optional():
                    if args and isinstance(args[0], dict) and torch.is_grad_enabled():
                        self.see_losses(args[0], total)

        def step(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
            result = stock(*args, **kwargs)  # which may call a closure that does the backward
            with optional():
                self.see_gradients()
            return result

        for name in ("parse_losses", "_parse_losses"):
            if hasattr(self._model, name):
                patches.wrap(self._model, name, add_up)
        for optimizer in self._optimizers:
            patches.wrap(optimizer, "step", step)

    def see_losses(self, losses: Mapping[str, object], total: object) -> None:
        """Call it before backward. ``total`` is the sum that the model has made of ``losses``."""
        graph = set(graph_of(_tensors(total)))
        for key, value in losses.items():
            self.terms[key] = [part.detach() for part in _tensors(value)]
            nodes = {part.grad_fn for part in _tensors(value) if part.grad_fn}
            if nodes:
                (self.summed if nodes & graph else self.unsummed).add(key)
        known = {*map(id, self.parameters.values()), *self._held()}
        leaves = (getattr(node, "variable", None) for node in graph)
        strays = (p for p in leaves if isinstance(p, torch.nn.Parameter) and id(p) not in known)
        self.unregistered = [_holder(self._model, stray) for stray in strays]

    def see_gradients(self) -> None:
        """Call it at an optimizer's step, before the gradients are cleared."""
        self.updates += 1
        self.trainable.update(n for n, p in self.parameters.items() if p.requires_grad)
        self.with_gradient.update(n for n, p in self.parameters.items() if p.grad is not None)
        rates = (float(group.get("lr") or 0) for group in self._groups())
        self.highest_lr = max([self.highest_lr, *rates])

    def see_values(self) -> None:
        """This waits once for the device."""
        differs = {}
        for name, value in self.parameters.items():
            now, first = self._keep(value.detach()), self.first_values[name]
            if now.shape == first.shape:
                differs[name] = (now != first).any()
            else:
                self.changed.add(name)
        self.changed.update(compress(differs, read_all(list(differs.values()))))

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _held(self) -> set[int]:
        return {id(value) for group in self._groups() for value in group["params"]}


def graph_of(tensors: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Return each node that backward would visit, the nearest first."""
    nodes = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


def _holder(model: torch.nn.Module, stray: torch.Tensor) -> str:
    """Name the plain list of layers that has this parameter."""
    for name, module in model.named_modules():
        for key, value in vars(module).items():
            for item in value if isinstance(value, (list, tuple)) else ():
                if isinstance(item, torch.nn.Module) and any(p is stray for p in item.parameters()):
                    return f"{name}.{key}".lstrip(".")
    return f"a tensor {tuple(stray.shape)}"


def _is_users(model: torch.nn.Module, parameter: str) -> bool:
    """Return whether the nearest module around it that is more than a layer is the user's."""
    around = [m for name, m in model.named_modules() if parameter.startswith(f"{name}.")]
    return is_users_own([model, *(m for m in around if not is_library_layer(m))][-1])


def _tensors(value: object) -> list[torch.Tensor]:
    parts = value if isinstance(value, (list, tuple)) else [value]
    return [part for part in parts if isinstance(part, torch.Tensor)]
