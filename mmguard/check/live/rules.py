"""Checks on what only a runner has. They take the place of experiments."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence
from urllib.parse import urlparse

import numpy as np
import torch

from mmguard.check.checkpoints import fitting, read_weights, tensors_of
from mmguard.check.live.project import COMPARED_IMAGES, LiveProject
from mmguard.check.rules.splits_agree import as_in_training
from mmguard.check.rules.stored_config import check_stored
from mmguard.check.rules.weights import judge_start
from mmguard.check.runner import Needs, check
from mmguard.config.dialects import SPLITS
from mmguard.config.tree import type_name, walk
from mmguard.findings import Code, Finding, Fix, GuardError, Severity
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.datasets import parts_of
from mmguard.integrations.mmdet.framework import Weights
from mmguard.report.problems import problem

_LARGEST_FILE = 2 * 2**30  # of pretrained weights, which are read a second time


@check("the weights", Needs.MODEL, splits=SPLITS)
def loaded_weights(project: LiveProject, split: str) -> Iterator[Finding]:
    adapter, loaded = project.adapter(), project.loaded
    if loaded and loaded.weights.exact:
        yield from check_stored(project, loaded.weights, loaded.outline, split)
    elif loaded:
        unloaded = {*loaded.tracker.missing(), *loaded.tracker.wrong_shapes()}
        if not _is_a_part(adapter.model, loaded.outline):
            yield from judge_start(project, loaded.weights, loaded.outline, unloaded)
    elif split == "train" and adapter.can_rerun:  # not sharded, as under FSDP
        for weights in _inits(adapter.model):
            file = _on_disk(project.framework.download_url(weights.file))
            if file.is_file() and file.stat().st_size < _LARGEST_FILE:
                with suppress(GuardError):  # the module has a reader of its own for it
                    content = read_weights(project.framework, weights._replace(file=str(file)))
                    yield from judge_start(project, weights, content)


def _is_a_part(model: torch.nn.Module, outline: Mapping[str, Any]) -> bool:
    """A file with only a fine-tuned part, all of which fits, is meant to go on top of others."""
    own = dict([*model.named_parameters(), *model.named_buffers()])
    stored = tensors_of(outline)
    return 0 < len(stored) == len(fitting(own, stored)) < len(own) / 2


def _on_disk(source: str) -> Path:
    """The framework's loader is no help: it may download, and it waits for the other ranks."""
    if "://" not in source:
        return Path(source).expanduser()
    return Path(torch.hub.get_dir(), "checkpoints", os.path.basename(urlparse(source).path))


def _inits(model: torch.nn.Module) -> list[Weights]:
    """Some modules hand their ``init_cfg`` on to their layers, which do not load it."""
    found: list[Weights] = []
    for name, module in model.named_modules():
        for key, start in walk(vars(module).get("init_cfg"), f"model.{name}.init_cfg"):
            file, prefix = start.get("checkpoint"), start.get("prefix") or ""
            is_handed_on = any(file == item.file and name.startswith(item.part) for item in found)
            is_pretrained = isinstance(file, str) and type_name(start).startswith("Pretrained")
            if is_pretrained and not is_handed_on:
                found.append(Weights(str(file), key.replace("..", "."), False, name, prefix))
    return found


@check("the metric's file", Needs.ANNOTATIONS)
def metric_images(project: LiveProject) -> Iterator[Finding]:
    """The metric has parsed its own file by now, so its images can be compared."""
    images = project.framework.live_metric_images(project.runner)
    key = project.metric_key("val")
    for table in project.tables():
        if images is None or not table.source.metric.coco:
            continue
        for row in np.flatnonzero(table.used_images)[:COMPARED_IMAGES]:
            number, own, file = table.image_ids[row], table.files[row], table.source.ann_file
            other = images.get(number, {}).get("file_name", "")
            if Path(own).stem != Path(other).stem:
                yield problem(
                    Severity.ERROR,
                    Code.METRIC_FILE,
                    f"the metric reads a file with other images than {file}",
                    f"Image {number!r} is {own} in the dataset, "
                    f"and {other or 'missing'} in the metric's file.",
                    fix=f"Give the metric ann_file={file!r}.",
                    fixes=[Fix(changes={f"{key}.ann_file": file})],
                    settings=(key,),
                )
                break


@check("the channel order", Needs.ANNOTATIONS)
def channel_order(project: LiveProject) -> Iterator[Finding]:
    """Other images cannot show this, but the settings of the transforms do."""
    train = parts_of(project.dataset("train"))
    for dataset, _ in project.framework.live_validation(project.runner):
        val = parts_of(dataset)
        unshared = {type(part) for part in train} ^ {type(part) for part in val}
        is_known = all(kind in (list, tuple) or sources.is_stock(kind) for kind in unshared)
        if is_known and _channel_order(train) != _channel_order(val):
            yield problem(
                Severity.WARNING,
                Code.INPUT_MISMATCH,
                "the same image reaches the network with different values in val than in training",
                f"The pipelines give {_channel_order(train)} in training, "
                f"and {_channel_order(val)} in val.",
                fix="Give to_rgb and channel_order the same values in every pipeline.",
                fixes=[Fix(changes=as_in_training(project, "val"))],
                splits=("val",),
            )


def _channel_order(parts: Sequence[Any]) -> str:
    settings = [(type(part).__name__, getattr(part, "__dict__", {})) for part in parts]
    swaps = any(name == "Normalize" and own.get("to_rgb") for name, own in settings)
    loads_rgb = any(
        name.startswith("LoadImage") and own.get("channel_order") == "rgb" for name, own in settings
    )
    return "RGB" if swaps != loads_rgb else "BGR"
