"""A live run under ``TrainGuard``, as the core sees it."""

from __future__ import annotations

from typing import Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DataParallel
from torch.optim import Optimizer

from mmguard.distributed.ddp import is_ddp
from mmguard.integrations.pytorch.adapter import PyTorchAdapter
from mmguard.integrations.pytorch.step import PlainStep
from mmguard.options import Options
from mmguard.rollback.snapshot import TrainState
from mmguard.training.backup import parameters_of
from mmguard.training.integration import Integration


class PyTorchIntegration(PyTorchAdapter, Integration):
    def __init__(self, step: PlainStep, options: Options, box_format: str | None) -> None:
        model, labels = _unwrap(step.model)[-1], (options.num_classes, options.ignore_labels)
        super().__init__(model, lambda batch: None, box_format, *labels)
        self.unsupported_reason = _unsupported_reason(step.model)
        self._step = step
        self._ddp = _ddp_of(step.model)

    def wrapper(self) -> torch.nn.Module:
        return self.model if self._ddp is None else self._ddp

    def optimizers(self) -> list[Optimizer]:
        return [self._step.optimizer]

    def train_state(self) -> TrainState:
        scaler, others = self._step.scaler, self._parameters_outside_the_model()
        modules = [self.model, *([torch.nn.ParameterList(others)] if others else [])]
        return TrainState(modules, self.optimizers(), [scaler.stock] if scaler else [])

    def max_grad_norm(self) -> float | None:
        return self._step.max_grad_norm

    def accumulating(self) -> Sequence[Optimizer]:
        return self.optimizers() if self._step.done else []

    def _parameters_outside_the_model(self) -> list[torch.Tensor]:
        own = {id(parameter) for parameter in self.model.parameters()}
        return [p for p in parameters_of(self.optimizers()) if id(p) not in own]


def is_on_all_ranks(model: torch.nn.Module) -> bool:
    """Return whether the model is in a DDP wrapper that spans all ranks."""
    ddp = _ddp_of(model)
    return ddp is not None and ddp.process_group is dist.group.WORLD


def _ddp_of(model: torch.nn.Module) -> torch.nn.Module | None:
    return next(filter(is_ddp, _unwrap(model)), None)


def _unwrap(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the wrappers of ``torch.compile`` and of data parallelism, and last the model."""
    if "_orig_mod" in model._modules:
        return [model, *_unwrap(model._orig_mod)]
    if is_ddp(model) or isinstance(model, DataParallel):
        return [model, *_unwrap(model.module)]
    return [model]


def _unsupported_reason(model: torch.nn.Module) -> str:
    has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if not has_peers or is_on_all_ranks(model):
        return ""
    return "TrainGuard's model is not in DistributedDataParallel over all ranks"
