"""What the rules on data need to know of a model, from its config."""

from __future__ import annotations

from typing import Any, Mapping

from mmguard.checks.preflight.survey import Model
from mmguard.checks.preflight.traps import pairs_boxes
from mmguard.hosts.classes import class_counts


def describe_model(settings: Mapping[str, Any], num_classes: int | None) -> Model:
    """``num_classes`` is the hook's option, by which a user overrules the heads."""
    counts = {"NanGuardHook's num_classes": num_classes} if num_classes else class_counts(settings)
    return Model(counts, "language_model" not in settings, pairs_boxes(settings))
