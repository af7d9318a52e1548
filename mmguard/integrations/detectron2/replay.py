"""Rebuild an incident's model from Detectron2's config."""

from __future__ import annotations

from pathlib import Path

import torch
from detectron2 import config as configs
from detectron2.modeling import build_model

from mmguard.diagnosis.incident import Incident
from mmguard.findings import GuardError
from mmguard.integrations.detectron2.adapter import Detectron2Adapter
from mmguard.integrations.detectron2.advice import setting
from mmguard.integrations.replay import RebuiltModel, cannot_build


def rebuild(incident: Incident, folder: Path, file: Path | None) -> RebuiltModel:
    if not (file or incident.config):
        raise GuardError("the trainer had no cfg to record. Give its config with --config.")
    try:
        torch.manual_seed(0)
        model, config = _build(incident.config, file)
    except Exception as error:
        raise cannot_build(file, folder, error) from error
    run = incident.setting
    adapter = Detectron2Adapter(model, config, run.num_classes, run.ignore_labels, run.classes)
    adapter.iteration, adapter.precision = incident.position.step - 1, run.precision
    is_changed = bool(file and incident.config)
    if is_changed and config is not None:
        adapter.precision = "float16" if setting(config, "SOLVER.AMP.ENABLED") else None
    names = [Path(run.checkpoint)] if run.checkpoint else []
    checkpoints = [path for name in names for path in (name, folder.parent.parent / name.name)]
    return RebuiltModel(adapter, adapter.label_space, is_changed, checkpoints)


def _build(
    recorded: str | None, file: Path | None
) -> tuple[torch.nn.Module, configs.CfgNode | None]:
    """A YAML file goes over the recorded config, which has the defaults of a project's own keys."""
    if file and file.suffix == ".py":
        return configs.instantiate(configs.LazyConfig.load(str(file)).model), None
    config = configs.CfgNode.load_cfg(recorded) if recorded else configs.get_cfg()
    if file:
        config.set_new_allowed(True)
        config.merge_from_file(str(file))
    config.MODEL.DEVICE = "cpu"
    return build_model(config), config
