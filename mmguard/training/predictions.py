"""What makes a metric meaningless: weights that did not load, and predictions that are no use."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

import torch

from mmguard.findings import Action, Code, Facts, Finding, Location, advise, counted, listing

_CLASSES_FIX = "Test with the config that the checkpoint was trained with."
_UNLESS = "Unless only training uses them, or they are set elsewhere, the metric means nothing."


class Prediction(NamedTuple):
    """One image's detections. ``numbers`` holds its boxes and scores."""

    numbers: Sequence[torch.Tensor]
    labels: torch.Tensor


class ClassList(NamedTuple):
    """The classes of a dataset that is evaluated.

    Attributes:
        known: How many of the names its annotation file has. With no names, labels go unchecked.
    """

    names: Sequence[str] = ()
    known: int = 0


def nonfinite_prediction(name: str, files: Sequence[str], where: str) -> Finding:
    return Finding(
        Code.PREDICTION_NONFINITE,
        Action.NONE,
        f"a prediction for {name} that is not finite",
        (where,),
        advise(
            "Check the image for NaN. With AMP, evaluate in float32. If many images are "
            "hit, the weights are close to diverging."
        ),
        Location(tuple(files)),
    )


def unknown_label(name: str, files: Sequence[str], label: int, classes: ClassList) -> Finding:
    names, known = classes
    found = f"The class list has {counted(len(names), 'name')}: {listing(names, 6)}."
    fix = "Give the evaluated dataset the classes that the head was trained on, in their order."
    if known < len(names):
        found += f" The annotation file has only {known} of them."
        fix = "Spell the class names as the annotation file's categories do."
    return Finding(
        Code.PREDICTION_LABEL,
        Action.NONE,
        f"label {label}, predicted for {name}, which the dataset has no class for",
        (
            (
                found,
                "The metric may leave it out, or fail on it at the end, as CocoMetric does.",
            )
        ),
        advise(fix),
        facts=Facts(label=label, classes=min(known, len(names)), images=list(files)),
    )


def wrong_shapes(
    shapes: Mapping[str, tuple[Sequence[int], Sequence[int]]], in_use: bool
) -> Finding:
    """Describe weights that did not load, each with its stored shape and the model's."""
    effect = "Those weights are still random, so the metric would mean nothing."
    if not in_use:
        effect = _UNLESS
    details = [
        f"{name} is {list(stored)} in the checkpoint, but {list(own)} in the model."
        for name, (stored, own) in list(shapes.items())[:3]
    ]
    return Finding(
        Code.CHECKPOINT_MISMATCH,
        Action.STOP if in_use else Action.NONE,
        f"a checkpoint that does not fit {counted(len(shapes), 'weight')} of the model",
        (*details, effect),
        advise(f"{_CLASSES_FIX} If only the first dimension differs, the cause is num_classes."),
        facts=Facts(tensors=list(shapes)[:10]),
    )


def not_loaded(names: Sequence[str], in_use: bool) -> Finding:
    """Describe weights that the checkpoint lacks. ``in_use``: a head is predicting with them."""
    effect = "They are still random, so the metric means nothing." if in_use else _UNLESS
    return Finding(
        Code.CHECKPOINT_MISMATCH,
        Action.STOP if in_use else Action.NONE,
        f"a checkpoint that lacks {counted(len(names), 'weight')} of the model",
        (f"It has no {listing(names, 3)}.", effect),
        advise(f"{_CLASSES_FIX} Is this a backbone's checkpoint, or do its keys have a prefix?"),
        facts=Facts(tensors=list(names[:10])),
    )
