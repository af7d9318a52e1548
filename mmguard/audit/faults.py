"""Find what is wrong with the data or the run as a whole.

Such a fault makes the other figures misleading, so its step comes first. It has no gain, as nothing
short of mending it can measure one.
"""

from __future__ import annotations

from typing import Iterator

import numpy as np

from mmguard.audit.result import Confusion, Evaluation, Step
from mmguard.audit.split import Trend
from mmguard.findings import counted, listing

_LEAST_OBJECTS = 10
_FITTED, _ONE_FITTED = 0.5, 0.8  # on train: the mAP50, and the AP50 of the best class


def swaps(main: Evaluation) -> list[Confusion]:
    """Return the confusions of classes that are mostly predicted as each other, or in a ring."""
    usual = [each for each in main.confusions if each.share >= 0.5 and each.boxes >= 4]
    labelled, predicted = {each.labelled for each in usual}, {each.predicted for each in usual}
    return [each for each in usual if each.labelled in predicted and each.predicted in labelled]


def swapped_classes(main: Evaluation) -> Iterator[Step]:
    found = swaps(main)
    if found:
        yield Step(
            "classes-swapped",
            f"{listing(each.labelled for each in found)} are probably swapped.",
            "Give each class the same id and the same place in all annotation files and class "
            "lists. If only val or the predictions differ, that needs no new training.",
            [f"{each}." for each in found[:4]],
        )


def unlabelled(evaluation: Evaluation) -> Iterator[Step]:
    """Whole images or classes lack their labels, to judge by what the model finds there."""
    if (evaluation.map50 or 0) < 0.2:
        return
    split, strays = evaluation.split, evaluation.strays
    labels, image = split.annotations, split.predictions.image[strays]
    image = image[~np.isin(image, labels.image)]
    images = np.unique(image)
    if len(image) >= max(_LEAST_OBJECTS, 0.05 * len(labels)):
        files = listing((split.images.files[row] or split.images.ids[row] for row in images), 3)
        yield Step(
            "unlabelled-images",
            f"{counted(len(images), f'{split.name} image has', f'{split.name} images have')} no "
            f"label, but the model finds about {len(image):,} objects there.",
            "Label these images, or remove them. If they are really empty, train on such images.",
            [f"They are {files}."],
        )
    counts = np.bincount(split.predictions.category[strays], minlength=len(split.categories))
    counts[labels.category] = 0
    classes = np.flatnonzero(counts >= max(_LEAST_OBJECTS, 0.01 * len(labels)))
    if len(classes):
        yield Step(
            "unlabelled-classes",
            f"{listing(split.categories[index] for index in classes)} "
            f"{'have' if len(classes) > 1 else 'has'} no label in {split.name}, but the model "
            f"finds about {counts[classes].sum():,} there.",
            "Label these objects if they are real.",
            ["The mAP leaves out a class that has no label."],
        )


def undertrained(train: Evaluation | None, trend: Trend) -> Iterator[Step]:
    """If one class is learned well, the others have reasons of their own."""
    if train is None or train.map50 is None or train.map50 >= _FITTED or trend is Trend.FLAT:
        return
    if trend is Trend.RISING or max(each.ap50 or 0 for each in train.classes) < _ONE_FITTED:
        yield Step(
            "undertrained",
            "The model has not yet learned its training images.",
            "Train for longer before you change anything else. If that does not help, run "
            "`mmguard check` on the config.",
            [f"Even on train, the mAP50 is only {train.map50:.3f}.", *filter(None, [trend.value])],
        )
