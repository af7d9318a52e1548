"""Run a batch through an MMDetection 2.x model outside its loop: live, or in a replay."""

from __future__ import annotations

from contextlib import contextmanager
from importlib import import_module
from typing import Any, Collection, Iterator, Mapping, Sequence

import torch
from mmcv.parallel import DataContainer, scatter
from mmcv.runner import BaseRunner
from mmcv.utils import Config

from mmguard.config.tree import walk
from mmguard.findings import Position
from mmguard.integrations.mmcv1.batches import read_batch
from mmguard.integrations.mmdet.adapter import (
    DetectorAdapter,
    local_file,
    pick,
    quietly,
    without_pretraining,
)
from mmguard.integrations.mmdet.advice import ADVICE_2X
from mmguard.integrations.mmdet.fields import loss_terms
from mmguard.patches import Patches
from mmguard.targets.samples import Sample


class Mmcv1Adapter(DetectorAdapter):
    name = "mmcv1"
    advice = ADVICE_2X

    def read_batch(self, batch: object) -> Sequence[Sample]:
        return read_batch(batch)

    def select(self, batch: Any, indices: Sequence[int]) -> dict[str, Any] | None:
        if not self.training or len(batch["img_metas"].data) > 1:
            return None
        return {key: _select(column, indices) for key, column in batch.items()}

    @contextmanager
    def autocast(self, precision: str | None = None) -> Iterator[None]:
        """On a GPU, each module casts its own inputs."""
        if self.device.type == "cpu":
            with super().autocast(precision):
                yield
            return
        with Patches() as patches:
            for module in self.model.modules():
                if hasattr(module, "fp16_enabled"):
                    patches.set(module, "fp16_enabled", (precision or self.precision) == "float16")
            yield

    def may_use_bfloat16(self) -> bool:
        return False

    def predict(self, batch: Any) -> object:
        return self.model(**self._scatter(batch))

    def losses(self, batch: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        outputs = self.model.train_step(self._scatter(batch), None)
        return outputs["loss"], loss_terms(outputs.get("log_vars", {}))

    def _scatter(self, batch: dict[str, Any]) -> Any:
        device = self.device
        return unpack(batch) if device.type == "cpu" else scatter(batch, [device.index])[0]


class RunnerAdapter(Mmcv1Adapter):
    """The model of a live runner."""

    def __init__(self, runner: BaseRunner, training: bool) -> None:
        model = getattr(runner.model, "module", runner.model)
        is_half = any(getattr(module, "fp16_enabled", False) for module in model.modules())
        super().__init__(model, "float16" if is_half else None, training)
        self._runner = runner

    def config(self) -> str | None:
        """Return its text, which is there if tools/train.py started the run."""
        return (self._runner.meta or {}).get("config")

    def last_checkpoint(self) -> str | None:
        return local_file(latest_checkpoint(self._runner))


def latest_checkpoint(runner: BaseRunner) -> str | None:
    return (runner.meta or {}).get("hook_msgs", {}).get("last_ckpt")


def read_config(file: str) -> Config:
    return Config.fromfile(file)


def configured_precision(config: Config, loop: str) -> str | None:
    by_hook = "Fp16" in (config.get("optimizer_config") or {}).get("type", "")
    return "float16" if by_hook or config.get("fp16") is not None else None


def build_adapter(
    config: Config | dict[str, Any], position: Position, files: Collection[str] = ()
) -> Mmcv1Adapter:
    """Build the model on a CPU, with random weights except for those in ``files``."""
    older = {key: config.get(key) for key in ("train_cfg", "test_cfg")}
    settings = without_pretraining(config["model"], files)
    revert = getattr(import_module("mmcv.cnn.utils"), "revert_sync_batchnorm", None)
    for _, node in walk(settings):  # mmcv's own asks for the other ranks when it is built
        if node.get("type") == "MMSyncBN" or (node.get("type") == "SyncBN" and not revert):
            node["type"] = "BN"
    model = import_module("mmdet.models").build_detector(settings, **older)
    with quietly():
        model.init_weights()
    return Mmcv1Adapter(revert(model) if revert else model, None, position.loop == "train")


def unpack(value: object) -> Any:
    """Do what ``scatter`` does for a CPU. That of mmcv 1.3 adds a dimension to each tensor."""
    if isinstance(value, DataContainer):
        return value.data[0] if value.cpu_only else unpack(value.data[0])
    if isinstance(value, dict):
        return type(value)([(key, unpack(item)) for key, item in value.items()])
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(unpack, value))
    return value.contiguous() if isinstance(value, torch.Tensor) else value


def _select(column: object, indices: Sequence[int]) -> object:
    if not isinstance(column, DataContainer):
        return pick(column, indices)
    settings = column.stack, column.padding_value, column.cpu_only, column.pad_dims
    return DataContainer([pick(column.data[0], indices)], *settings)
