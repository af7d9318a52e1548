"""What the rules on data need to know of a model, from its config."""

from __future__ import annotations

from typing import Any, Mapping

from mmguard.checks.preflight.survey import Model
from mmguard.checks.preflight.traps import pairs_boxes
from mmguard.hosts.classes import class_counts, head_counts

# With a language model, labels are places in a prompt. A tracker follows one of its data's classes.
_FREE_CLASSES = "language_model", "tracker"


def describe_model(
    settings: Mapping[str, Any], num_classes: int | None, built: Any = None
) -> Model:
    """``num_classes`` is the hook's option, by which a user overrules the heads."""
    counts = class_counts(settings) or head_counts(built)
    is_free = any(part in settings or hasattr(built, part) for part in _FREE_CLASSES)
    given = {"NanGuardHook's num_classes": num_classes} if num_classes else None
    return Model(given or counts, not is_free, pairs_boxes(settings))
