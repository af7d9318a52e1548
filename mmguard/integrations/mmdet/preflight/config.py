"""What a config alone shows, for the command and for the hook."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

from mmguard.integrations.mmdet.classes import class_counts, head_counts
from mmguard.preflight import config_rules
from mmguard.preflight.config_rules import ConfigFacts
from mmguard.preflight.dataset_checker import ModelFacts
from mmguard.report.problems import Problem

# With a language model, labels are positions in a prompt. A tracker follows a single class.
_FREE_CLASSES = "language_model", "tracker"


def describe_model(
    settings: Mapping[str, Any], num_classes: int | None, built: Any = None
) -> ModelFacts:
    """``num_classes`` is the hook's option, by which a user overrules the heads."""
    counts = {} if num_classes else class_counts(settings) or head_counts(built)
    is_free = any(part in settings or hasattr(built, part) for part in _FREE_CLASSES)
    return ModelFacts(counts, not is_free, config_rules.pairs_boxes(settings))


def check_config(
    setup: Any, config: Any, gpus: int | None = None, is_pretrained: bool = False
) -> Iterator[Problem]:
    """``is_pretrained``: a live model is seen to have weights, though the config may name none."""
    model, splits = model_settings(config), list(setup.splits(config))
    trains = bool(gpus) or any(split == "train" for split, _, _ in splits)
    facts = ConfigFacts(
        config,
        model,
        {key_path: part for _, key_path, part in splits},
        setup.schedule(config)._replace(gpus=gpus) if trains else None,
        from_scratch=trains and not (is_pretrained or setup.starting_weights(config)),
    )
    for rule in config_rules.CONFIG_RULES:
        yield from rule(facts)


def model_settings(config: Any) -> Mapping[str, Any]:
    settings = config.get("model")
    return settings if isinstance(settings, Mapping) else {}
