"""Evaluate one split: its AP, its losses, its thresholds, its confusions and its worst images."""

from __future__ import annotations

from collections import Counter

import numpy as np

from mmguard.audit.losses import find_losses
from mmguard.audit.metric import IOUS, SIZES, CocoMetric, Outcome, best_pairs, mean
from mmguard.audit.result import ClassScore, Confusion, Evaluation, ImageScore
from mmguard.audit.split import Split, rows_by

_WORST_IMAGES = 20
_FOLDS, _STUDENTS_T = 20, 2.1  # for 95%


def evaluate(split: Split) -> Evaluation:
    metric, labels, predictions = CocoMetric(split), split.annotations, split.predictions
    expected, outcomes = metric.expected(), metric.outcomes()
    precisions = metric.precisions(outcomes, expected)
    losses, class_losses = find_losses(split)
    match = metric.matcher.match(IOUS[0], expected)
    scored = metric.order[np.append(expected, True)[match[metric.order]]]  # none that is ignored
    sides = np.sqrt(labels.boxes[:, 2:].clip(0).prod(1))
    resized = sides * split.images.scales[labels.image]
    classes = []
    scored_by_class = rows_by(predictions.category[scored], len(split.categories))
    for index, (name, places) in enumerate(zip(split.categories, scored_by_class)):
        rows, boxes = scored[places], np.flatnonzero(expected & (labels.category == index))
        classes.append(
            ClassScore(
                name,
                len(boxes),
                mean(precisions[:, index]),
                mean(precisions[:1, index]),
                _median(sides[boxes]),
                _median(resized[boxes]),
                *_best_threshold(predictions.scores[rows], match[rows] >= 0, len(boxes)),
                losses={loss: float(gains[index]) for loss, gains in class_losses.items()},
            )
        )
    # A class without a right prediction has no threshold of its own.
    thresholds = np.array([each.threshold for each in classes], float)
    thresholds[np.isnan(thresholds)] = _median(thresholds) or _median(predictions.scores) or 0
    least = thresholds[predictions.category]
    kept = scored[(predictions.scores >= least)[scored]]
    return Evaluation(
        split,
        map=mean(precisions),
        map50=mean(precisions[0]),
        map75=mean(precisions[5]),
        margin=_margin(split, metric, outcomes, precisions),
        by_size={
            name: mean(metric.precisions(metric.outcomes(size), metric.expected(size)))
            for name, size in SIZES.items()
        },
        boxes_by_size={name: int(metric.expected(size).sum()) for name, size in SIZES.items()},
        classes=classes,
        losses=losses,
        confusions=_confusions(split, match, predictions.scores >= least / 2),
        worst_images=_worst_images(split, match, kept),
        strays=np.setdiff1d(kept, split.overlaps.prediction[split.overlaps.iou >= IOUS[0]]),
    )


def _median(values: np.ndarray) -> float | None:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if known.size else None


def _best_threshold(
    scores: np.ndarray, right: np.ndarray, boxes: int
) -> tuple[float | None, float | None, float | None]:
    """Return the score with the best F1, and the precision and recall there. Scores descend."""
    if not right.any():
        return None, None, None
    kept = np.flatnonzero(np.diff(scores, append=-np.inf)) + 1  # equal scores stay together
    found = np.cumsum(right)[kept - 1]
    best = np.argmax(found / (kept + boxes))
    return (
        float(scores[kept[best] - 1]),
        float(found[best] / kept[best]),
        float(found[best] / boxes),
    )


def _margin(
    split: Split, metric: CocoMetric, outcomes: list[Outcome], precisions: np.ndarray
) -> float | None:
    """The jackknife: score the split again without each of some groups of its images."""
    folds = min(_FOLDS, len(split.images))
    if folds < 2 or np.isnan(precisions).all():
        return None
    image, scores = split.predictions.image[metric.order], []
    for fold in range(folds):
        stays = np.arange(len(split.images)) % folds != fold
        is_kept = stays[image]
        rest = metric.precisions(
            [Outcome(right, counts & is_kept) for right, counts in outcomes],
            metric.expected() & stays[split.annotations.image],
        )
        scores.append(np.nanmean(np.where(np.isnan(rest), precisions, rest)))
    return float(_STUDENTS_T * np.std(scores) * np.sqrt(folds - 1))


def _confusions(split: Split, match: np.ndarray, is_serious: np.ndarray) -> list[Confusion]:
    """An object counts for the class of the best prediction on it that found nothing else."""
    predictions, labels, names = split.predictions, split.annotations, split.categories
    ours, theirs, iou, _ = split.overlaps
    is_on_it = (iou >= IOUS[0]) & labels.counted[theirs] & is_serious[ours]
    is_on_it &= (match[ours] < 0) | (match[ours] == theirs)
    best = best_pairs(theirs, predictions.scores[ours], is_on_it)
    taken = Counter(zip(labels.category[theirs[best]], predictions.category[ours[best]]))
    totals = np.bincount(labels.category[labels.counted])
    return [
        Confusion(names[labelled], names[predicted], count, float(count / totals[labelled]))
        for (labelled, predicted), count in taken.most_common()
        if labelled != predicted
    ]


def _worst_images(split: Split, match: np.ndarray, kept: np.ndarray) -> list[ImageScore]:
    found, false = kept[match[kept] >= 0], kept[match[kept] < 0]
    missed = np.setdiff1d(np.flatnonzero(split.annotations.counted), match[found])
    ours, theirs = split.predictions.image, split.annotations.image
    errors = np.bincount(np.append(theirs[missed], ours[false]), minlength=len(split.images))
    return [
        ImageScore(
            row,
            missed[theirs[missed] == row].tolist(),
            false[ours[false] == row].tolist(),
            found[ours[found] == row].tolist(),
        )
        for row in np.argsort(-errors, kind="stable")[:_WORST_IMAGES].tolist()
        if errors[row]
    ]
