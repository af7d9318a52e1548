"""What a config alone shows, for the command and for the hook."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import torch

from mmguard.check.project import Rehearsal
from mmguard.check.rules.annotations import ModelFacts
from mmguard.config.rules import RULES
from mmguard.config.rules.base import Settings
from mmguard.config.rules.model import pairs_boxes
from mmguard.findings import Finding
from mmguard.integrations.mmdet.classes import class_counts, head_counts

# With a language model, labels are positions in a prompt. A tracker follows a single class.
_FREE_CLASSES = "language_model", "tracker"


def describe_model(
    settings: Mapping[str, Any], num_classes: int | None, built: Any = None
) -> ModelFacts:
    """``num_classes`` is the hook's option, by which a user overrules the heads."""
    counts = {} if num_classes else class_counts(settings) or head_counts(built)
    is_free = any(part in settings or hasattr(built, part) for part in _FREE_CLASSES)
    return ModelFacts(counts, not is_free, pairs_boxes(settings), settings)


def check_config(rehearsal: Rehearsal, is_pretrained: bool = False) -> Iterator[Finding]:
    """``is_pretrained``: a live model is seen to have weights, though the config may name none."""
    setup, config = rehearsal.setup, rehearsal.config
    if rehearsal.is_live:
        is_pretrained = is_pretrained or any(config.get(key) for key in setup.dialect.weight_keys)
    else:
        is_pretrained = bool(rehearsal.checkpoint or setup.starting_weights(config))
    trains = rehearsal.is_live or "train" in rehearsal.splits
    launched = torch.distributed.is_initialized() if rehearsal.is_live else None
    settings = Settings(
        config, setup.dialect, rehearsal.file, trains, is_pretrained, rehearsal.gpus, launched
    )
    for function in RULES:
        yield from function(settings)
