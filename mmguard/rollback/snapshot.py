"""A copy in host memory of all that training changes."""

from __future__ import annotations

from itertools import chain
from typing import Any, Callable, NamedTuple, Sequence

import torch

from mmguard.diagnosis.nonfinite import is_norm_statistic


class TrainState(NamedTuple):
    """The live objects. ``modules`` are the model and any averages of it."""

    modules: Sequence[torch.nn.Module]
    optimizers: Sequence[Any]
    scalers: Sequence[Any]

    def model_alone(self) -> TrainState:
        return TrainState(self.modules[:1], (), ())


class _Held(NamedTuple):
    values: torch.Tensor
    device: torch.device


class Snapshot:
    """It leaves out the optimizer's settings, so the schedule goes on from where it is."""

    def __init__(self, train_state: TrainState) -> None:
        self._weights = [_map(_hold, _tensors(module)) for module in train_state.modules]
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
                _fill(tensor, weights[name].values)

    def trains_less_than(self, model: torch.nn.Module) -> bool:
        """Return whether weights have been unfrozen since."""
        return bool(_trained(model) - self._trained)

    @torch.no_grad()
    def restore(self, train_state: TrainState) -> None:
        """Put it back, and drop any gradients that wait. It can be restored again."""
        for module, weights in zip(train_state.modules, self._weights):
            for name, tensor in _tensors(module).items():
                if name in weights:  # else it is a buffer that was made later
                    _fill(tensor, weights[name].values)
        for optimizer, moments in zip(train_state.optimizers, self._moments):
            optimizer.zero_grad()
            _state(optimizer).clear()
            _state(optimizer).update(_map(lambda h: h.values.to(h.device, copy=True), moments))
        for scaler, scale in zip(train_state.scalers, self._scales):
            scaler.load_state_dict(scale)


def _tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _trained(module: torch.nn.Module) -> set[str]:
    return {name for name, weight in module.named_parameters() if weight.requires_grad}


def _state(optimizer: Any) -> Any:
    return getattr(optimizer, "optim", optimizer).state  # ZeRO keeps its shard in there


def _hold(tensor: torch.Tensor) -> _Held:
    return _Held(tensor.detach().to("cpu", copy=True), tensor.device)


def _fill(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if tensor.shape == values.shape and (tensor.is_sparse or 0 not in tensor.stride()):
        tensor.copy_(values)
    else:  # a buffer that was resized, or an expanded one, which cannot be written to
        tensor.data = values.to(tensor.device, copy=True)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (torch.Tensor, _Held)):
        return change(value)
    if isinstance(value, dict):
        return {key: _map(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(change, item) for item in value)
    return value
