"""COCO's matching and average precision, equal to pycocotools', for all images at once.

pycocotools itself would use up all the time that an audit may take, and the faster libraries
require NumPy, which pip could then replace. The tests compare the two.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmguard.audit.split import Split, rows_by

IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
MAX_PREDICTIONS = 100
ANY_SIZE = 0, 1e10
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


class Outcome(NamedTuple):
    """For each prediction, in the order of ``CocoMetric.order``, what the metric makes of it."""

    right: np.ndarray
    counts: np.ndarray  # it is right or wrong, not ignored


class CocoMetric:
    """``order`` has the rows of the predictions that are scored: by class, then best first."""

    def __init__(self, split: Split) -> None:
        self._split = split
        predictions, labels, pairs = split.predictions, split.annotations, split.overlaps
        groups = predictions.image * len(split.categories) + predictions.category
        kept = ranks(groups, predictions.scores) < MAX_PREDICTIONS
        by_id = np.argsort(np.argsort(np.array(split.images.ids), kind="stable"))  # decides ties
        order = np.lexsort((by_id[predictions.image], -predictions.scores, predictions.category))
        self.order = order[kept[order]]
        self._category = predictions.category[self.order]
        self._areas = predictions.boxes[self.order, 2:].prod(1)
        # pycocotools notes a match by the annotation's id, and so takes the id 0 for no match.
        self._is_noted = np.array([key not in (0, "0") for key in labels.ids] + [False])
        iou = np.where(labels.crowd[pairs.annotation], pairs.inside, pairs.iou)
        is_same = predictions.category[pairs.prediction] == labels.category[pairs.annotation]
        may_match = is_same & (iou >= IOUS[0]) & kept[pairs.prediction]
        ours, theirs = pairs.prediction[may_match], pairs.annotation[may_match]
        self.matcher = Matcher(split, ours, theirs, iou[may_match], ties=theirs)

    def expected(self, size: tuple[float, float] = ANY_SIZE) -> np.ndarray:
        """Return which annotations are to be found."""
        labels = self._split.annotations
        return labels.counted & (labels.areas >= size[0]) & (labels.areas <= size[1])

    def outcomes(self, size: tuple[float, float] = ANY_SIZE) -> list[Outcome]:
        """Return one for each of ``IOUS``."""
        expected, outcomes = self.expected(size), []
        has_size = (self._areas >= size[0]) & (self._areas <= size[1])
        for iou in IOUS:
            match = self.matcher.match(iou, expected)[self.order]
            is_found, is_ignored = self._is_noted[match], np.append(~expected, False)[match]
            outcomes.append(Outcome(is_found & ~is_ignored, ~is_ignored & (is_found | has_size)))
        return outcomes

    def precisions(self, outcomes: list[Outcome], expected: np.ndarray) -> np.ndarray:
        """Return the AP at each IoU (rows) of each class (columns)."""
        classes = len(self._split.categories)
        totals = np.bincount(self._split.annotations.category[expected], minlength=classes)
        return np.array(
            [average_precision(self._category[use], right[use], totals) for right, use in outcomes]
        )


class Matcher:
    """Each prediction, best first, takes the free annotation that it overlaps most.

    It is given the pairs that may match, which are of one class. Of equal overlaps, the one with
    the greatest ``ties`` wins. Each round serves one prediction of every image and class.
    """

    def __init__(
        self, split: Split, ours: np.ndarray, theirs: np.ndarray, iou: np.ndarray, ties: np.ndarray
    ) -> None:
        predictions = split.predictions
        self._count, self._is_crowd = len(predictions.scores), split.annotations.crowd
        rows, places = np.unique(ours, return_inverse=True)
        groups = predictions.image[rows] * len(split.categories) + predictions.category[rows]
        turn = ranks(groups, predictions.scores[rows])[places]
        self._rounds = []
        for pairs in rows_by(turn, turn.max(initial=-1) + 1):
            pairs = pairs[np.lexsort((ties[pairs], iou[pairs], ours[pairs]))]
            starts = np.flatnonzero(np.diff(ours[pairs], prepend=-1))
            self._rounds.append((ours[pairs], theirs[pairs], iou[pairs], starts))

    def match(self, least: float, preferred: np.ndarray) -> np.ndarray:
        """Return each prediction's annotation, or -1. One that is not preferred comes last."""
        matches, is_free = np.full(self._count, -1), np.ones(len(preferred), bool)
        for ours, theirs, iou, starts in self._rounds:
            merit = np.arange(len(ours)) + len(ours) * preferred[theirs]
            best = np.maximum.reduceat(
                np.where(is_free[theirs] & (iou >= least), merit, -1), starts
            )
            won = best[best >= 0] % len(ours)
            matches[ours[won]] = theirs[won]
            is_free[theirs[won]] = self._is_crowd[theirs[won]]
        return matches


def average_precision(
    category: np.ndarray, right: np.ndarray, totals: np.ndarray, recalls: np.ndarray = RECALLS
) -> np.ndarray:
    """Return each class's AP, or NaN if it has no boxes. Rows go by class, then best first."""
    bounds = np.searchsorted(category, np.arange(len(totals) + 1))
    result = np.full(len(totals), np.nan)
    for index in np.flatnonzero(totals):
        places = np.flatnonzero(right[bounds[index] : bounds[index + 1]]) + 1
        found = np.arange(1, len(places) + 1)
        best_after = np.maximum.accumulate((found / places)[::-1])[::-1]
        reached = np.searchsorted(found / totals[index], recalls)
        result[index] = np.append(best_after, 0)[reached].mean()
    return result


def ranks(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each row's place in its group, from 0 for the best score. Ties keep their order."""
    order = np.lexsort((-scores, groups))
    result = np.empty(len(order), int)
    result[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return result


def best_pairs(owner: np.ndarray, merit: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return, of the rows that ``chosen`` selects, each owner's best. Of equals, the first."""
    rows = np.flatnonzero(chosen)
    return rows[ranks(owner[rows], merit[rows]) == 0]


def mean(values: np.ndarray) -> float | None:
    """Leave out NaN, and return None if that is all."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else None
