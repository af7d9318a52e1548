"""Run a batch through an MMEngine model outside its loop: in a live run, or in a replay."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Collection, ContextManager, Mapping, Sequence

import torch
from mmengine.config import Config
from mmengine.logging import MessageHub
from mmengine.model import is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope, init_default_scope

from mmguard.config.tree import walk
from mmguard.diagnosis.copies import Copier
from mmguard.diagnosis.isolation import in_sandbox
from mmguard.distributed.ddp import is_ddp
from mmguard.findings import Position
from mmguard.integrations.mmdet.adapter import (
    DetectorAdapter,
    local_file,
    pick,
    quietly,
    without_pretraining,
)
from mmguard.integrations.mmdet.advice import ADVICE
from mmguard.integrations.mmdet.fields import loss_terms
from mmguard.integrations.mmengine.batches import read_batch
from mmguard.integrations.mmengine.stock_bugs import fix_ssd_heads
from mmguard.patches import Patches
from mmguard.targets.samples import Sample

if TYPE_CHECKING:
    from mmengine.hooks import CheckpointHook
    from mmengine.runner import Runner

_LOOP_SETTINGS = {"validation": "val_cfg", "test": "test_cfg"}


class MMEngineAdapter(DetectorAdapter):
    name = "engine"
    advice = ADVICE

    def read_batch(self, batch: object) -> Sequence[Sample]:
        return read_batch(batch)

    def select(self, batch: Any, indices: Sequence[int]) -> dict[str, Any] | None:
        inputs, truths = batch["inputs"], batch["data_samples"]
        if isinstance(truths, dict) and "bboxes_labels" in truths:
            if read_batch(batch)[0].other_fields():
                return None
            return dict(inputs=pick(inputs, indices), data_samples=_select_rows(truths, indices))
        if isinstance(truths, dict) or len(truths) != len(read_batch(batch)):  # branches, or clips
            return None
        if isinstance(inputs, dict):
            inputs = {kind: pick(column, indices) for kind, column in inputs.items()}
        elif len(inputs) != len(truths):  # a batch for each view of the images
            return None
        else:
            inputs = pick(inputs, indices)
        return dict(inputs=inputs, data_samples=pick(truths, indices))

    def isolated(self) -> ContextManager[object]:
        """A model may log to the message hub, or keep its state there."""
        copier, patches = Copier(), Patches()

        def own_hub(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
            return copier(stock(*args, **kwargs))

        for name in ("get_instance", "get_current_instance"):
            patches.wrap(MessageHub, name, in_sandbox(own_hub))
        return patches

    def predict(self, batch: Any) -> object:
        return self.model.test_step(batch)

    def losses(self, batch: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        model = self.model
        losses = model._run_forward(model.data_preprocessor(batch, True), "loss")
        total, logged = model.parse_losses(losses)
        return total, loss_terms(logged)


class RunnerAdapter(MMEngineAdapter):
    """The model of a live runner."""

    def __init__(self, runner: Runner, precision: str | None, training: bool) -> None:
        super().__init__(bare_model(runner), precision, training)
        self.can_rerun = not has_unknown_wrapper(runner)
        self._runner = runner

    def config(self) -> dict[str, Any] | None:
        config, scope = self._runner.cfg, self._runner.default_scope
        if not isinstance(config.get("model"), dict):
            return None
        kept = {key: config.get(key) for key in ("model", "data_preprocessor", "custom_imports")}
        return {**kept, "default_scope": getattr(scope, "scope_name", None)}

    def last_checkpoint(self) -> str | None:
        saved = self._runner.message_hub.runtime_info.get("last_ckpt")
        return local_file(saved) or local_file(self._runner._load_from)


def latest_checkpoint(runner: Runner, hook: CheckpointHook) -> str | None:
    """Return the file that a CheckpointHook wrote last. An early one tells only the message hub."""
    return vars(hook).get("last_ckpt") or runner.message_hub.runtime_info.get("last_ckpt")


def bare_model(runner: Runner) -> torch.nn.Module:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def has_unknown_wrapper(runner: Runner) -> bool:
    """Such as FSDP or DeepSpeed, which have state and collectives of their own."""
    return is_model_wrapper(runner.model) and not is_ddp(runner.model)


def read_config(file: str) -> Config:
    return Config.fromfile(file)


def configured_precision(config: Config, loop: str) -> str | None:
    if loop != "train":
        return "float16" if (config.get(_LOOP_SETTINGS[loop]) or {}).get("fp16") else None
    wrapper = config.get("optim_wrapper") or {}
    precision = wrapper.get("dtype") or "float16"
    return precision if "Amp" in str(wrapper.get("type")) and precision != "float32" else None


def set_scope(config: Config | dict[str, Any]) -> None:
    """A config in pure Python has no scope, and each registry then looks in its own."""
    scope = config.get("default_scope", "mmengine")
    if scope:
        init_default_scope(scope)
    else:
        DefaultScope._instance_dict.clear()


def build_adapter(
    config: Config | dict[str, Any], position: Position, files: Collection[str] = ()
) -> MMEngineAdapter:
    """Build the model on a CPU, with random weights except for those in ``files``."""
    set_scope(config)
    settings = without_pretraining(config["model"], files)
    for _, node in walk(settings):  # whose constructor asks for the other ranks
        if node.get("type") == "MMSyncBN":
            node["type"] = "BN"
    if config.get("data_preprocessor"):
        settings.setdefault("data_preprocessor", config["data_preprocessor"])
    model = revert_sync_batchnorm(MODELS.build(settings))
    with quietly():
        model.init_weights()
    fix_ssd_heads(model)
    hub = MessageHub.get_current_instance()
    hub.update_info_dict(dict(iter=position.step - 1, epoch=(position.epoch or 1) - 1))
    return MMEngineAdapter(model, None, position.loop == "train")


def _select_rows(truths: Mapping[str, Any], indices: Sequence[int]) -> dict[str, Any]:
    """Cut MMYOLO's table, whose first column is the index in the batch."""
    rows = [(truths["bboxes_labels"][:, 0] == index).nonzero()[:, 0] for index in indices]
    selected = {key: value[torch.cat(rows)] for key, value in truths.items()}
    selected["bboxes_labels"][:, 0] = torch.cat([0 * part + new for new, part in enumerate(rows)])
    return selected
