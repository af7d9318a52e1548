"""What a config alone shows, for the command and for the hook."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Iterator, Mapping

from mmguard.check.project import Rehearsal
from mmguard.check.rules.annotations import ModelFacts
from mmguard.config.rules import inheritance
from mmguard.config.rules import model as config_rules
from mmguard.config.rules.learning_rate import Recipe
from mmguard.config.rules.model import ConfigFacts
from mmguard.config.tree import is_known
from mmguard.findings import Finding
from mmguard.integrations.mmdet.classes import class_counts, head_counts

__all__ = ["check_config", "describe_model", "inheritance"]  # importing that registers its rules

# With a language model, labels are positions in a prompt. A tracker follows a single class.
_FREE_CLASSES = "language_model", "tracker"


def describe_model(
    settings: Mapping[str, Any], num_classes: int | None, built: Any = None
) -> ModelFacts:
    """``num_classes`` is the hook's option, by which a user overrules the heads."""
    counts = {} if num_classes else class_counts(settings) or head_counts(built)
    is_free = any(part in settings or hasattr(built, part) for part in _FREE_CLASSES)
    return ModelFacts(counts, not is_free, config_rules.pairs_boxes(settings), settings)


def check_config(rehearsal: Rehearsal, is_pretrained: bool = False) -> Iterator[Finding]:
    """``is_pretrained``: a live model is seen to have weights, though the config may name none."""
    setup, config, splits = rehearsal.setup, rehearsal.config, rehearsal.splits
    trains = rehearsal.is_live or "train" in splits
    if rehearsal.is_live:
        is_pretrained = is_pretrained or any(config.get(key) for key in setup.WEIGHT_KEYS)
    else:
        is_pretrained = bool(rehearsal.checkpoint or setup.starting_weights(config))
    facts = ConfigFacts(
        config,
        rehearsal.model,
        dict(splits.values()),
        setup.schedule(config)._replace(gpus=rehearsal.gpus) if trains else None,
        trains and not is_pretrained,
        rehearsal.file,
        _recipe(rehearsal),
        setup.VOCABULARY,
    )
    for rule in config_rules.CONFIG_RULES:
        yield from rule(facts)
    yield from setup.check_launch(config, rehearsal.gpus if rehearsal.is_live else None)


def _recipe(rehearsal: Rehearsal) -> Recipe | None:
    """A base that was read as text may have values that only its code could give."""
    base = rehearsal.file.recipe(rehearsal.setup.OPTIMIZER_KEY)
    with suppress(AttributeError, TypeError):
        if base and is_known(rehearsal.setup.schedule(base.merged)):
            return Recipe(base.name, rehearsal.setup.schedule(base.merged), base.is_stock)
    return None
