"""A live Detectron2 run, as the core sees it."""

from __future__ import annotations

from typing import Iterator, Sequence

import torch
from detectron2.config import CfgNode
from detectron2.engine.train_loop import TrainerBase
from detectron2.utils import comm
from torch.nn.parallel import DataParallel
from torch.optim import Optimizer

from mmguard.diagnosis.stock_code import is_from
from mmguard.distributed.ddp import is_ddp, unknown_wrapper
from mmguard.integrations.detectron2.adapter import Detectron2Adapter
from mmguard.integrations.detectron2.checkpoints import checkpointer_of
from mmguard.integrations.detectron2.loader import MapperWatch, read_annotations, torch_loader
from mmguard.options import Options
from mmguard.rollback.snapshot import TrainState
from mmguard.targets.annotation_index import AnnotationIndex
from mmguard.targets.suspicions import Symptom
from mmguard.training.amp import Scaler
from mmguard.training.integration import Integration


class Detectron2Integration(Detectron2Adapter, Integration):
    """``stepper`` holds the model, the optimizer and the batches."""

    def __init__(self, trainer: TrainerBase, options: Options) -> None:
        self._trainer = trainer
        self.stepper = stepper = stepper_of(trainer)
        labels = options.num_classes, options.ignore_labels
        super().__init__(unwrap(stepper.model), config_of(trainer), *labels)
        self.loaders = MapperWatch(self._train_loader)
        self._annotations: tuple[object, AnnotationIndex] | None = None
        steps = trainer.run_step, stepper.run_step
        self._has_own_run_step = not all(is_from(step, "detectron2.") for step in steps)
        has_own_zero_grad = not is_from(stepper.optimizer.zero_grad, "detectron2.", "torch.")
        self._is_custom = self._has_own_run_step or has_own_zero_grad
        if self.scaler() and self.device.type == "cuda":
            self.precision = str(getattr(stepper, "precision", torch.float16)).rpartition(".")[2]
        if comm.get_world_size() > 1:
            self.unsupported_reason = unknown_wrapper(stepper.model)

    def wrapper(self) -> torch.nn.Module:
        return self.stepper.model

    def optimizers(self) -> list[Optimizer]:
        return [self.stepper.optimizer]

    def scaler(self) -> Scaler | None:
        """A step of the user's may keep its own, under any name."""
        held = [*vars(self.stepper).values(), *vars(self._trainer).values()]
        scalers = (item for item in held if hasattr(type(item), "unscale_"))
        return next((Scaler(item) for item in scalers if item.is_enabled()), None)

    def train_state(self) -> TrainState:
        scaler = self.scaler()
        return TrainState([self.model], self.optimizers(), [scaler.stock] if scaler else [])

    def step_owners(self) -> Sequence[object]:
        return self._trainer, self.stepper

    def last_step(self) -> int | None:
        return getattr(self._trainer, "max_iter", None)

    def accumulating(self) -> Sequence[Optimizer]:
        """Only the user's own step, or own ``zero_grad``, can keep gradients."""
        return self.optimizers() if self._is_custom else []

    def has_custom_step(self) -> bool:
        return self._is_custom

    def is_declared_fault(self, symptom: Symptom) -> bool:
        """A step of the user's may convert the boxes and labels before the model sees them."""
        return not self._has_own_run_step and super().is_declared_fault(symptom)

    def annotations(self) -> AnnotationIndex:
        loader = self._train_loader()
        if self._annotations is None or self._annotations[0] is not loader:
            self._annotations = loader, read_annotations(loader, self.label_space)
        return self._annotations[1]

    def last_checkpoint(self) -> str | None:
        checkpointer = checkpointer_of(self._trainer)
        if checkpointer and checkpointer.has_checkpoint():
            return checkpointer.get_checkpoint_file()
        return None

    def parts_off(self) -> Iterator[str]:
        loader = torch_loader(self._train_loader())
        if loader is None or self.loaders.tolerant_dataset(loader) is None:
            yield "replacing samples that fail to load (the dataloader does not fetch by index)"

    def _train_loader(self) -> object:
        return getattr(self.stepper, "data_loader", None)


def stepper_of(trainer: TrainerBase) -> TrainerBase:
    """``DefaultTrainer`` hands its step to a trainer within it."""
    return getattr(trainer, "_trainer", trainer)


def config_of(trainer: TrainerBase) -> CfgNode | None:
    config = getattr(trainer, "cfg", None)
    return config if isinstance(config, CfgNode) else None


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    return model.module if is_ddp(model) or isinstance(model, DataParallel) else model
