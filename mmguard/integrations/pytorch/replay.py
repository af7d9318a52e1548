"""Rebuild the model of an incident from ``TrainGuard``, from a file that the user gives."""

from __future__ import annotations

import runpy
from pathlib import Path

import torch

from mmguard.diagnosis.incident import Incident
from mmguard.findings import GuardError, one_line
from mmguard.integrations.pytorch.adapter import PyTorchAdapter
from mmguard.integrations.replay import RebuiltModel
from mmguard.report.text import printable


def rebuild(incident: Incident, folder: Path, file: Path | None) -> RebuiltModel:
    if file is None:
        raise GuardError(
            f"this incident is from TrainGuard. Give --config {PyTorchAdapter.replay_needs}."
        )
    shown = printable(str(file))
    try:
        torch.manual_seed(0)
        names = runpy.run_path(str(file))
    except Exception as error:
        raise GuardError(
            f"cannot run {shown}: {type(error).__name__}: {one_line(error)}"
        ) from error
    if not (isinstance(names.get("model"), torch.nn.Module) and callable(names.get("loss_fn"))):
        raise GuardError(f"{shown} must define model, a torch.nn.Module, and loss_fn(batch)")
    setting = incident.setting
    labels = setting.num_classes, setting.ignore_labels
    adapter = PyTorchAdapter(names["model"], names["loss_fn"], names.get("box_format"), *labels)
    adapter.precision = setting.precision
    return RebuiltModel(adapter, adapter.label_space, is_changed=False)
