"""Run a batch through an MMDetection 2.x model outside its loop: live, or in a replay."""

from __future__ import annotations

from importlib import import_module
from typing import Any, ContextManager, Mapping, Sequence

import torch
from mmcv.parallel import DataContainer, scatter
from mmcv.utils import Config

from mmguard.findings import Position
from mmguard.hosts.bench import ModelBench, local_file, pick, quietly, without_pretraining
from mmguard.hosts.mmcv1.batches import read_batch
from mmguard.patches import Patch, Patches


class Mmcv1Bench(ModelBench):
    read = staticmethod(read_batch)

    def select(self, batch: Any, places: Sequence[int]) -> Any:
        if not self.training or len(batch["img_metas"].data) > 1:
            return None
        return {key: _select(column, places) for key, column in batch.items()}

    def computing_in(self, precision: str | None) -> ContextManager[Any]:
        if self.device.type == "cpu":
            return super().computing_in(precision)
        modules = (module for module in self.model.modules() if hasattr(module, "fp16_enabled"))
        return Patches(Patch(module, "fp16_enabled", bool(precision)) for module in modules)

    def predict(self, batch: Any) -> Any:
        return self.model(**self._scatter(batch))

    def _forward(self, batch: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        outputs = self.model.train_step(self._scatter(batch), None)
        return outputs["loss"], outputs.get("log_vars", {})

    def _scatter(self, batch: Any) -> Any:
        device = self.device
        return scatter(batch, [-1 if device.type == "cpu" else device.index])[0]


class LiveBench(Mmcv1Bench):
    """See ``mmguard.guard.inquiry.Host``."""

    name = "mmcv1"
    is_compiled = False

    def __init__(self, runner: Any, obstacle: str, training: bool = True) -> None:
        model = getattr(runner.model, "module", runner.model)
        is_half = any(getattr(module, "fp16_enabled", False) for module in model.modules())
        super().__init__(model, "float16" if is_half else None, training)
        self.obstacle = obstacle
        self._runner = runner

    def rate(self) -> float | None:
        return float(max(g["lr"] for o in optimizers(self._runner) for g in o.param_groups))

    def config(self) -> Any:
        """Give its text, which is there if tools/train.py started the run."""
        return (self._runner.meta or {}).get("config")

    def last_checkpoint(self) -> str | None:
        return local_file(latest_checkpoint(self._runner))


def optimizers(runner: Any) -> list[Any]:
    optimizer = runner.optimizer
    return list(optimizer.values()) if isinstance(optimizer, dict) else [optimizer]


def latest_checkpoint(runner: Any) -> str | None:
    return (runner.meta or {}).get("hook_msgs", {}).get("last_ckpt")


def read_config(file: str) -> Any:
    return Config.fromfile(file)


def restore_config(stored: str) -> Any:
    return Config.fromstring(stored, ".py")


def configured_precision(config: Any, loop: str) -> str | None:
    by_hook = "Fp16" in (config.get("optimizer_config") or {}).get("type", "")
    return "float16" if by_hook or config.get("fp16") is not None else None


def build_bench(config: Any, position: Position) -> Mmcv1Bench:
    """Build the model on a CPU, with random weights."""
    older = {key: config.get(key) for key in ("train_cfg", "test_cfg")}
    model = import_module("mmdet.models").build_detector(
        without_pretraining(config["model"]), **older
    )
    with quietly():
        model.init_weights()
    model = import_module("mmcv.cnn.utils").revert_sync_batchnorm(model)
    return Mmcv1Bench(model, None, position.loop == "train")


def _select(column: Any, places: Sequence[int]) -> Any:
    if not isinstance(column, DataContainer):
        return pick(column, places)
    settings = column.stack, column.padding_value, column.cpu_only, column.pad_dims
    return DataContainer([pick(column.data[0], places)], *settings)
