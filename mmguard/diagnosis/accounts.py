"""What training steps did with each parameter and loss term. Nothing here changes the run."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping, Sequence

import torch


class Accounts:
    """Make it before the first step, and show it each step's losses, gradients and result.

    Attributes:
        parameters: The model's, by name.
        with_gradient: The names of those that had a gradient in any step.
        changed: The names of those that any step has changed.
        unregistered: The shapes of parameters that have a gradient, and are neither in the model
            nor in an optimizer.
        terms: The tensors of each entry of the latest loss dict, without their graph.
        summed: The keys that backward reaches.
        unsummed: The keys that have a gradient, which backward does not reach.
    """

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.parameters = dict(model.named_parameters())
        self.first_values = {n: p.detach().clone() for n, p in self.parameters.items()}
        self._optimizers = optimizers
        self.with_gradient: set[str] = set()
        self.changed: set[str] = set()
        self.unregistered: list[tuple[int, ...]] = []
        self.terms: dict[str, list[torch.Tensor]] = {}
        self.summed: set[str] = set()
        self.unsummed: set[str] = set()
        self.updates, self.highest_lr = 0, 0.0

    @property
    def trainable(self) -> list[str]:
        return [name for name, value in self.parameters.items() if value.requires_grad]

    @property
    def optimized(self) -> list[str]:
        held = self._held()
        return [name for name, value in self.parameters.items() if id(value) in held]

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
        self.unregistered = sorted(tuple(stray.shape) for stray in strays)

    def see_gradients(self) -> None:
        """Call it at an optimizer's step, before the gradients are cleared."""
        self.updates += 1
        self.with_gradient.update(n for n, p in self.parameters.items() if p.grad is not None)
        rates = (float(group.get("lr") or 0) for group in self._groups())
        self.highest_lr = max([self.highest_lr, *rates])

    def see_values(self) -> None:
        pairs = self.parameters.items()
        self.changed.update(n for n, p in pairs if not torch.equal(p, self.first_values[n]))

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


def _tensors(value: object) -> list[torch.Tensor]:
    parts = value if isinstance(value, (list, tuple)) else [value]
    return [part for part in parts if isinstance(part, torch.Tensor)]
