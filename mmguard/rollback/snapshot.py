"""A copy in host memory of all that training changes."""

from __future__ import annotations

from functools import partial
from itertools import chain, repeat
from operator import methodcaller
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import torch

from mmguard.diagnosis.nonfinite import is_norm_statistic
from mmguard.old_torch.before_1_9 import is_lazy

_LARGE_BUFFER = 128e6  # bytes
_COMPARED = 2**22  # values at a time


class TrainState(NamedTuple):
    """The live objects. ``modules`` are the model and any averages of it."""

    modules: Sequence[torch.nn.Module]
    optimizers: Sequence[torch.optim.Optimizer]
    scalers: Sequence[torch.cuda.amp.GradScaler]


class _Held(NamedTuple):
    values: torch.Tensor
    device: torch.device


class Snapshot:
    """It leaves out the optimizer's settings, so the schedule goes on from where it is.

    Args:
        earlier: Weights and buffers that have not changed since that one are shared with it.

    Attributes:
        left_out: The names of the large buffers, such as memory banks, which it does not hold.
    """

    def __init__(self, train_state: TrainState, earlier: Snapshot | None = None) -> None:
        self.left_out: list[str] = []
        self._weights: list[dict[str, torch.Tensor]] = []
        known = earlier._weights if earlier else []
        for module, before in zip(train_state.modules, chain(known, repeat({}))):
            self._weights.append(self._copy(module, before))
        self._moments = [_map(_hold, _state(optimizer)) for optimizer in train_state.optimizers]
        self._scales = [scaler.state_dict() for scaler in train_state.scalers]
        self._trained = _trained(train_state.modules[0])

    @torch.no_grad()
    def lend_weights(self, model: torch.nn.Module) -> None:
        """Give a model what training had learned by then.

        Its other buffers and frozen parameters stay, as they may weight the losses.
        """
        weights, learned = self._weights[0], self._trained | _trained(model)
        for name, tensor in _tensors(model).items():
            if name in weights and (name in learned or is_norm_statistic(name)):
                _filler(tensor, weights[name])()

    def trains_less_than(self, model: torch.nn.Module) -> bool:
        """Return whether weights have been unfrozen since."""
        return bool(_trained(model) - self._trained)

    @torch.no_grad()
    def restore(self, train_state: TrainState) -> None:
        """Restore the state, and drop any accumulated gradients. It can be restored again."""
        writes: list[Callable[[], object]] = []
        for module, weights in zip(train_state.modules, self._weights):
            tensors = _tensors(module).items()
            writes += [
                _filler(tensor, weights[name]) for name, tensor in tensors if name in weights
            ]
        for optimizer, moments in zip(train_state.optimizers, self._moments):
            optimizer.zero_grad()
            state = _state(optimizer)
            writes += [state.clear, partial(state.update, _map(_release, moments))]
        # No line of Python runs between the writes, so no signal handler can save half of them.
        list(map(methodcaller("__call__"), writes))
        for scaler, scale in zip(train_state.scalers, self._scales):
            scaler.load_state_dict(scale)

    def _copy(
        self, module: torch.nn.Module, before: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """A buffer that is as large as a weight may be its average, and is always held."""
        weights = (weight for weight in module.parameters() if not is_lazy(weight))
        largest, copies = max([_LARGE_BUFFER, *map(_size, weights)]), {}
        for name, tensor in _tensors(module).items():
            if _size(tensor) > largest:
                self.left_out.append(name)
            elif name in before and _equals(tensor.detach(), before[name]):
                copies[name] = before[name]
            else:
                copies[name] = _hold(tensor).values
        return copies


def _tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = chain(module.named_parameters(), module.named_buffers())
    return {name: tensor for name, tensor in named if not is_lazy(tensor)}


def _trained(module: torch.nn.Module) -> set[str]:
    return {name for name, weight in module.named_parameters() if weight.requires_grad}


def _state(optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, object]:
    return getattr(optimizer, "optim", optimizer).state  # ZeRO keeps its shard in there


def _hold(tensor: torch.Tensor) -> _Held:
    return _Held(tensor.detach().to("cpu", copy=True), tensor.device)


def _release(held: _Held) -> torch.Tensor:
    return held.values.to(held.device, copy=True)


def _size(tensor: torch.Tensor) -> int:
    return (tensor._values() if tensor.is_sparse else tensor).numel() * tensor.element_size()


def _equals(tensor: torch.Tensor, held: torch.Tensor) -> bool:
    """Compare in parts. That needs little memory, and ends early for what has changed."""
    if tensor.is_sparse or (tensor.shape, tensor.dtype) != (held.shape, held.dtype):
        return False
    parts = zip(tensor.reshape(-1).split(_COMPARED), held.reshape(-1).split(_COMPARED))
    return all(torch.equal(part.cpu(), known) for part, known in parts)


def _filler(tensor: torch.Tensor, values: torch.Tensor) -> Callable[[], object]:
    if tensor.shape == values.shape and (tensor.is_sparse or 0 not in tensor.stride()):
        return partial(tensor.copy_, values)
    # A buffer that was resized, or an expanded one, which cannot be written to.
    return partial(setattr, tensor, "data", values.to(tensor.device, copy=True))


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (torch.Tensor, _Held)):
        return change(value)
    if isinstance(value, dict):
        return {key: _map(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(change, item) for item in value)
    return value.copy() if isinstance(value, np.ndarray) else value
