"""A live MMCV 1.x run, as the core sees it."""

from __future__ import annotations

from typing import Sequence

import torch
from mmcv.runner import BaseRunner, OptimizerHook
from torch.optim import Optimizer

from mmguard.diagnosis.stock_code import is_from
from mmguard.distributed.ddp import unknown_wrapper
from mmguard.integrations.mmcv1.accumulation import Accumulation
from mmguard.integrations.mmcv1.adapter import RunnerAdapter
from mmguard.integrations.mmdet.integration import DetectorIntegration, scaler_of
from mmguard.rollback.snapshot import TrainState
from mmguard.training.guard import Guard


class Mmcv1Integration(RunnerAdapter, DetectorIntegration):
    """``loader`` is the first that trains.

    Attributes:
        optimizer_hook: None if the model steps its optimizer by itself.
        sees_gradients: False under Apex, which keeps them under a scale of its own.
    """

    def __init__(self, runner: BaseRunner, guard: Guard, loader: object) -> None:
        self._patches = guard.patches
        self._loader = unwrap_loader(loader)
        RunnerAdapter.__init__(self, runner, training=True)
        DetectorIntegration.__init__(self, guard, None)
        hook = next((hook for hook in runner.hooks if isinstance(hook, OptimizerHook)), None)
        self.optimizer_hook = hook
        self.accumulation = Accumulation(runner, hook)
        self.sees_gradients = not hasattr(runner.optimizer, "_amp_stash")
        self.excluded_buffers = [
            name
            for other in runner.hooks
            for name in getattr(other, "param_ema_buffer", {}).values()
        ]
        self.can_rerun = hook is not None
        if runner.world_size > 1:
            steps_itself = "" if hook else "the model steps its optimizer by itself"
            self.unsupported_reason = steps_itself or unknown_wrapper(runner.model)
        self._is_custom = not (
            hook
            and is_from(type(hook).after_train_iter, "mmcv.")
            and is_from(type(hook).clip_grads, "mmcv.")
            and is_from(getattr(type(self.model), "train_step", None), "mm")
        )

    def loader(self) -> object:
        if self._runner.mode == "train":
            self._loader = unwrap_loader(getattr(self._runner, "data_loader", self._loader))
        return self._loader

    def wrapper(self) -> torch.nn.Module:
        return self._runner.model

    def optimizers(self) -> list[Optimizer]:
        optimizer = self._runner.optimizer
        found = optimizer.values() if isinstance(optimizer, dict) else [optimizer]
        return [optimizer for optimizer in found if optimizer is not None]

    def train_state(self) -> TrainState:
        """An EMA is among the model's buffers."""
        scalers = [scaler.stock for scaler in map(scaler_of, self._runner.hooks) if scaler]
        return TrainState([self.model], self.optimizers(), scalers)

    def max_grad_norm(self) -> float | None:
        return (getattr(self.optimizer_hook, "grad_clip", None) or {}).get("max_norm")

    def last_step(self) -> int | None:
        return self._runner.max_iters

    def accumulating(self) -> list[Optimizer]:
        return self.optimizers() if self.accumulation.is_mid_window() else []

    def has_custom_step(self) -> bool:
        return self._is_custom and self.sees_gradients

    def step_owners(self) -> Sequence[object]:
        return [self.optimizer_hook] if self.optimizer_hook else []

    def finish_skipped_step(self, stepped: Sequence[Optimizer]) -> None:
        with self._patches.scope() as patches:
            self.accumulation.shorten_plan(patches)


def unwrap_loader(loader: object) -> object:
    """An iteration-based runner keeps each dataloader inside an endless iterator."""
    return getattr(loader, "_dataloader", loader)
