"""What the two generations' ways to run a batch outside a loop have in common."""

from __future__ import annotations

import copy
import io
import logging
import os
import warnings
from contextlib import contextmanager, redirect_stdout
from typing import Any, Collection, ContextManager, Iterator, Sequence

import torch

from mmguard.config.tree import walk
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.patches import Patches
from mmguard.training.amp import autocast_to


class DetectorAdapter(ModelAdapter):
    packages = "mmengine", "mmcv", "mmdet", "mmdet3d"

    def __init__(self, model: torch.nn.Module, precision: str | None, training: bool) -> None:
        self.model = model
        self.precision = precision
        self.training = training
        self.takes_raw_pixels = any(map(_is_caffe_style, model.modules()))

    def autocast(self, precision: str | None = None) -> ContextManager[object]:
        return autocast_to(precision or self.precision, self.device)

    def may_use_bfloat16(self) -> bool:
        return super().may_use_bfloat16() and not fused_focal_losses(self.model)


def fused_focal_losses(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the losses that call mmcv's kernel on a GPU, and a formula of their own on a CPU."""
    return [
        module
        for module in model.modules()
        if getattr(module.forward, "__qualname__", "") == "FocalLoss.forward"
        and module.forward.__module__.startswith("mmdet.")
        and not getattr(module, "activated", False)
    ]


def _is_caffe_style(module: torch.nn.Module) -> bool:
    settings = vars(module)
    return settings.get("style") == "caffe" or "caffe" in str(settings.get("init_cfg"))


def pick(column: Any, indices: Sequence[int]) -> Any:
    """Take samples out of a list or a stacked tensor, each as a copy of its own."""
    if isinstance(column, torch.Tensor):
        return column[list(indices)]
    return [copy.deepcopy(column[index]) for index in indices]


def without_pretraining(settings: Any, keep: Collection[str] = ()) -> dict[str, Any]:
    """Copy a model's config less the weights that it names, so that nothing is downloaded."""
    settings = copy.deepcopy(settings)
    for _, node in walk(settings):
        starts = (start for _, start in walk(node.get("init_cfg")) if "checkpoint" in start)
        if any(str(start["checkpoint"]) not in keep for start in starts):
            node["init_cfg"] = None
        for key in ("pretrained", "teacher_ckpt"):
            if node.get(key) and str(node[key]) not in keep:
                node[key] = None
    return settings


@contextmanager
def quietly() -> Iterator[None]:
    """Keep the framework's logs, prints and warnings from the terminal."""
    # Not logging.disable: MMEngine's logger caches which levels are on, and would miss the change.
    with Patches() as patches, warnings.catch_warnings(record=True), redirect_stdout(io.StringIO()):
        patches.set(logging.Logger, "handle", lambda logger, record: None)
        warnings.simplefilter("ignore")
        yield


def local_file(path: str | None) -> str | None:
    return os.path.abspath(path) if path and os.path.isfile(path) else None
