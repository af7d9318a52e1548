"""Run a batch through an MMEngine model outside its loop: in a live run, or in a replay."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from mmengine.config import Config
from mmengine.logging import MessageHub
from mmengine.model import is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import MODELS, init_default_scope
from mmengine.utils import import_modules_from_strings

from mmguard.findings import Position
from mmguard.hosts.base import unknown_wrapper
from mmguard.hosts.bench import ModelBench, local_file, pick, quietly, without_pretraining
from mmguard.hosts.engine.batches import read_batch
from mmguard.hosts.engine.optimizers import members
from mmguard.hosts.engine.stock_bugs import mend_ssd_heads

_LOOP_SETTINGS = {"validation": "val_cfg", "test": "test_cfg"}


class EngineBench(ModelBench):
    read = staticmethod(read_batch)

    def select(self, batch: Any, places: Sequence[int]) -> Any:
        inputs, truths = batch["inputs"], batch["data_samples"]
        if isinstance(truths, dict) and "bboxes_labels" in truths:
            return dict(inputs=pick(inputs, places), data_samples=_select_rows(truths, places))
        if isinstance(truths, dict) or len(truths) != len(read_batch(batch)):  # branches, or clips
            return None
        if isinstance(inputs, dict):
            inputs = {kind: pick(column, places) for kind, column in inputs.items()}
        else:
            inputs = pick(inputs, places)
        return dict(inputs=inputs, data_samples=pick(truths, places))

    def predict(self, batch: Any) -> Any:
        return self.model.test_step(batch)

    def _forward(self, batch: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        model = self.model
        return model.parse_losses(model._run_forward(model.data_preprocessor(batch, True), "loss"))


class LiveBench(EngineBench):
    """See ``mmguard.guard.inquiry.Host``. ``loop`` is given for validation and test."""

    name = "engine"

    def __init__(self, runner: Any, loop: Any = None) -> None:
        model = bare_model(runner)
        precision = _precision(runner.optim_wrapper) if loop is None else None
        super().__init__(model, "float16" if getattr(loop, "fp16", False) else precision, not loop)
        self.obstacle = obstacle(runner.model)
        self.is_compiled = runner.cfg.get("compile") not in (None, False) or any(
            hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None)
            for module in model.modules()
        )
        self._runner = runner

    def rate(self) -> float | None:
        return float(max(map(max, self._runner.optim_wrapper.get_lr().values())))

    def config(self) -> Any:
        config, scope = self._runner.cfg, self._runner.default_scope
        if not isinstance(config.get("model"), dict):
            return None
        kept = {key: config.get(key) for key in ("model", "data_preprocessor", "custom_imports")}
        return {**kept, "default_scope": getattr(scope, "scope_name", None)}

    def last_checkpoint(self) -> str | None:
        saved = self._runner.message_hub.runtime_info.get("last_ckpt")
        return local_file(saved) or local_file(self._runner._load_from)


def bare_model(runner: Any) -> Any:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def obstacle(model: Any) -> str:
    """Name a wrapper such as FSDP or DeepSpeed, which has state and collectives of its own."""
    return unknown_wrapper(model) if is_model_wrapper(model) else ""


def read_config(file: str) -> Any:
    return Config.fromfile(file)


def restore_config(stored: Any) -> Any:
    import_modules_from_strings(**stored["custom_imports"] or {"imports": []})
    return stored


def configured_precision(config: Any, loop: str) -> str | None:
    if loop != "train":
        return "float16" if (config.get(_LOOP_SETTINGS[loop]) or {}).get("fp16") else None
    wrapper = config.get("optim_wrapper") or {}
    precision = wrapper.get("dtype") or "float16"
    return precision if "Amp" in str(wrapper.get("type")) and precision != "float32" else None


def build_bench(config: Any, position: Position) -> EngineBench:
    """Build the model on a CPU, with random weights."""
    init_default_scope(config.get("default_scope") or "mmengine")
    settings = without_pretraining(config["model"])
    if config.get("data_preprocessor"):
        settings.setdefault("data_preprocessor", config["data_preprocessor"])
    model = revert_sync_batchnorm(MODELS.build(settings))
    with quietly():
        model.init_weights()
    mend_ssd_heads(model)
    hub = MessageHub.get_current_instance()
    hub.update_info_dict(dict(iter=position.step - 1, epoch=(position.epoch or 1) - 1))
    return EngineBench(model, None, position.loop == "train")


def _precision(optim_wrapper: Any) -> str | None:
    wrapper = members(optim_wrapper)[0]
    if not hasattr(wrapper, "loss_scaler"):
        return None
    precision = str(getattr(wrapper, "cast_dtype", None) or "float16").rpartition(".")[2]
    return None if precision == "float32" else precision


def _select_rows(truths: Mapping[str, Any], places: Sequence[int]) -> dict[str, Any]:
    """Cut MMYOLO's table, whose first column is the place in the batch."""
    rows = [(truths["bboxes_labels"][:, 0] == place).nonzero()[:, 0] for place in places]
    selected = {key: value[torch.cat(rows)] for key, value in truths.items()}
    selected["bboxes_labels"][:, 0] = torch.cat([0 * part + new for new, part in enumerate(rows)])
    return selected
