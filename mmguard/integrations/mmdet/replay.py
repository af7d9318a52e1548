"""Rebuild an incident's detector from its config."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Mapping

import torch

from mmguard.config.read import ABSENT
from mmguard.config.tree import entries
from mmguard.diagnosis.incident import Incident
from mmguard.findings import GuardError
from mmguard.integrations import installed_generation
from mmguard.integrations.mmdet.adapter import fused_focal_losses
from mmguard.integrations.mmdet.classes import configured_hook, find_label_space
from mmguard.integrations.mmdet.recorded_config import recorded_settings
from mmguard.integrations.replay import RebuiltModel, cannot_build

_HALF_FOCAL = (
    "On a GPU, FocalLoss is mmcv's kernel, which in float16 can give NaN for a logit from 9 up or "
    "from -18 down. The replay's formula does not do that. Nor does SafeFocalLoss."
)


def rebuild(incident: Incident, folder: Path, config_file: Path | None) -> RebuiltModel:
    try:
        generation = import_module(f"mmguard.integrations.{installed_generation()}.adapter")
    except ImportError as error:
        raise GuardError(f"a replay needs MMDetection's environment: {error}") from error
    if not (config_file or incident.config):
        raise GuardError("the run had no config to record. Give its config with --config.")
    try:
        if config_file:
            config = generation.read_config(str(config_file))
        else:
            config = _restore(incident.config)
        torch.manual_seed(0)
        adapter = generation.build_adapter(config, incident.position)
    except Exception as error:
        raise cannot_build(config_file, folder, error) from error
    setting = incident.setting
    adapter.precision = setting.precision
    if config_file:
        adapter.precision = generation.configured_precision(config, incident.position.loop)
    options = configured_hook(config) or setting._asdict()
    space = find_label_space(
        adapter.model,
        config.get("model"),
        SimpleNamespace(CLASSES=setting.classes),
        options.get("num_classes"),
        options.get("ignore_labels", ()),
    )
    checkpoints = _checkpoints(setting.checkpoint, folder.resolve().parent.parent)
    fused = fused_focal_losses(adapter.model) if setting.device == "cuda" else []
    for loss in fused:
        loss.register_forward_pre_hook(_as_on_a_gpu)
    notes = [_HALF_FOCAL] if fused and setting.precision == "float16" else []
    return RebuiltModel(adapter, space, bool(config_file), checkpoints, notes)


def _restore(recorded: str | Mapping[str, Any]) -> dict[str, Any]:
    settings = recorded_settings(recorded)
    for path, _, value in entries(settings):
        if value is ABSENT:
            raise ValueError(f"{path} is Python code, which is never run. Use --config.")
    for name in settings.pop("custom_imports"):
        with suppress(ImportError):  # building the model will name what is missing
            import_module(name)
    is_2x = installed_generation() == "mmcv1"
    return import_module("mmcv" if is_2x else "mmengine").ConfigDict(settings)


def _as_on_a_gpu(
    loss: torch.nn.Module, inputs: tuple[torch.Tensor, ...]
) -> tuple[torch.Tensor, ...] | None:
    """mmcv's kernel takes a negative label for background. The CPU's formula refuses it."""
    if len(inputs) < 2 or inputs[1].dim() != 1 or inputs[0].dim() != 2:
        return None
    logits, labels, *others = inputs
    return (logits, labels.masked_fill(labels < 0, logits.shape[1]), *others)


def _checkpoints(recorded: str | None, work_dir: Path) -> list[Path]:
    """The work folder may have been moved since."""
    paths = [Path(recorded), work_dir / Path(recorded).name] if recorded else []
    with suppress(OSError):
        paths.append(work_dir / Path((work_dir / "last_checkpoint").read_text().strip()).name)
    return [*paths, work_dir / "latest.pth"]
