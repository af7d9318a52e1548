"""What a config alone shows, for the command and for the hook."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

from mmguard.checks.preflight import traps
from mmguard.checks.preflight.survey import Model
from mmguard.hosts.classes import class_counts, head_counts
from mmguard.report.review import Problem

# With a language model, labels are places in a prompt. A tracker follows one of its data's classes.
_FREE_CLASSES = "language_model", "tracker"


def describe_model(
    settings: Mapping[str, Any], num_classes: int | None, built: Any = None
) -> Model:
    """``num_classes`` is the hook's option, by which a user overrules the heads."""
    counts = {} if num_classes else class_counts(settings) or head_counts(built)
    is_free = any(part in settings or hasattr(built, part) for part in _FREE_CLASSES)
    return Model(counts, not is_free, traps.pairs_boxes(settings))


def check_config(
    host: Any, config: Any, gpus: int | None = None, is_pretrained: bool = False
) -> Iterator[Problem]:
    """``is_pretrained``: a live model is seen to have weights, though the config may name none."""
    model, splits = model_settings(config), list(host.splits(config))
    yield from traps.check_settings({"model": model, **{place: part for _, place, part in splits}})
    if gpus or any(split == "train" for split, _, _ in splits):
        yield from traps.check_rate(host.schedule(config)._replace(gpus=gpus))
        if not (is_pretrained or host.starting_weights(config)):
            yield from traps.check_frozen(model)


def model_settings(config: Any) -> Mapping[str, Any]:
    settings = config.get("model")
    return settings if isinstance(settings, Mapping) else {}
