"""What a rollback and its trials need of a live run."""

from __future__ import annotations

from abc import abstractmethod
from typing import Sequence

from torch.optim import Optimizer
from typing_extensions import Protocol

from mmguard.advice import Setting
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.rollback.snapshot import TrainState


class Trainable(ModelAdapter, Protocol):
    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @abstractmethod
    def train_state(self) -> TrainState:
        """Return all that a rollback must restore. The model is the first module."""

    def max_grad_norm(self) -> float | None:
        """Return the norm that the gradients are clipped to, if they are."""
        return None

    def last_step(self) -> int | None:
        """Return the step at which the run will end, if that is known."""
        return None

    def lr_setting(self) -> Setting | None:
        """Return the setting that all learning rates are proportional to, as the user gave it."""
        lr = getattr(next(iter(self.optimizers()), None), "defaults", {}).get("lr")
        return Setting(self.advice.lr_key, float(lr)) if lr else None
