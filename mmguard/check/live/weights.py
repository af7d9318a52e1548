"""Judge the weights that a run has loaded, without keeping its checkpoint."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple
from urllib.parse import urlparse

import torch

from mmguard.check.project import Rehearsal
from mmguard.check.rules import checkpoints
from mmguard.check.rules import weights as rules
from mmguard.check.rules.weights import Weights
from mmguard.config.tree import type_name, walk
from mmguard.findings import Finding, GuardError
from mmguard.training.weight_loading import LoadTracker

_LARGEST_FILE = 2 * 2**30  # of pretrained weights, which are read a second time


class Loaded(NamedTuple):
    """The checkpoint that a runner has loaded or resumed. ``outline`` has none of its tensors."""

    weights: Weights
    outline: Mapping[str, Any]
    tracker: LoadTracker


def check_loaded(rehearsal: Rehearsal, loaded: Loaded | None, split: str) -> Iterator[Finding]:
    adapter = rehearsal.adapter()
    if loaded and loaded.weights.exact:
        yield from checkpoints.judge_stored(rehearsal, loaded.weights, loaded.outline, split)
    elif loaded:
        unloaded = {*loaded.tracker.missing(), *loaded.tracker.wrong_shapes()}
        if not _is_a_part(adapter.model, loaded.outline):
            yield from checkpoints.judge_start(rehearsal, loaded.weights, loaded.outline, unloaded)
    elif split == "train" and adapter.can_rerun:  # not sharded, as under FSDP
        for weights in _inits(adapter.model):
            file = _on_disk(rehearsal.setup.download_url(weights.file))
            if file.is_file() and file.stat().st_size < _LARGEST_FILE:
                with suppress(GuardError):  # the module has a reader of its own for it
                    content = checkpoints.read(rehearsal, weights._replace(file=str(file)))
                    yield from checkpoints.judge_start(rehearsal, weights, content)


def _is_a_part(model: torch.nn.Module, outline: Mapping[str, Any]) -> bool:
    """A file with only a fine-tuned part, all of which fits, is meant to go on top of others."""
    own = dict([*model.named_parameters(), *model.named_buffers()])
    stored = rules.tensors_of(outline)
    return 0 < len(stored) == len(rules.fitting(own, stored)) < len(own) / 2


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
