"""Keep DistributedDataParallel's own state alike on ranks that left a step at different points."""

from __future__ import annotations

from typing import Any, Iterable

import torch
import torch.distributed as dist

_STATE = ("require_forward_param_sync", "require_backward_grad_sync", "num_iterations")


def is_ddp(wrapper: torch.nn.Module) -> bool:
    """Return whether a wrapper is DistributedDataParallel over the whole model, and no more."""
    return "reducer" in vars(wrapper)


def unknown_wrapper(wrapper: torch.nn.Module) -> str:
    """Say why no step can be undone on several ranks, unless the wrapper is DDP."""
    return "" if is_ddp(wrapper) else f"a step under {type(wrapper).__name__} cannot be undone"


class DdpState:
    def __init__(self, wrapper: torch.nn.Module) -> None:
        self._wrapper = wrapper
        self._saved: dict[str, object] = {}

    def save(self) -> None:
        slots = vars(self._wrapper)
        self._saved = {name: slots[name] for name in _STATE if name in slots}

    def restore(self) -> None:
        vars(self._wrapper).update(self._saved)


def rebuild_buckets(wrapper: Any) -> None:
    """Do now, on all ranks, the one-off broadcast that would open the next forward pass.

    It is made in C++, where the collective log cannot see it. This raises if some parameter got no
    gradient, as that forward pass would.
    """
    if wrapper.reducer._rebuild_buckets():
        wrapper._has_rebuilt_buckets = True


def average_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """Average gradients that were accumulated without synchronising. This is a collective."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32)
    used = used.to(parameters[0].device)
    dist.all_reduce(used)
    for parameter, is_used in zip(parameters, used.tolist()):
        if is_used:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(gradient.div_(dist.get_world_size()))
            parameter.grad = gradient
