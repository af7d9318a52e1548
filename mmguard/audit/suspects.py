"""Find the labels that a detector's predictions speak against.

A prediction can suggest another class for a label, another box for it, or a label that is missing.
Each suggestion's score is the trust in the prediction, times the doubt in the labels as they are.
The best suggestions come first, and none uses a label or an object that a better one has used.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from mmguard.audit.metric import best_pairs
from mmguard.audit.result import Kind, LabelReview, Suspect
from mmguard.audit.split import Overlaps, Split
from mmguard.audit.suspects_trust import group_means, log_odds, sigmoid

_LISTED = 0.1  # the least score of a suspect
_SAME = 0.5  # the IoU from which two boxes are taken for the same object
_WEAK = 0.2  # the least skill with which a class is judged
_PRIOR = 0.15  # the odds of a wrong label where the model is right one time in two
_CLOSE = 0.08  # 1 - IoU; no labels are expected to be more exact


class _Suggestions(NamedTuple):
    """``prediction`` and ``annotation`` are rows. The latter is -1 for a missing box."""

    kind: Kind
    scores: np.ndarray
    prediction: np.ndarray
    annotation: np.ndarray


def review_labels(split: Split) -> LabelReview:
    labels = split.annotations
    if not labels.ordinary.any():
        return LabelReview([])
    evidence = _Evidence(split)
    skill, has_labels = evidence.skill(), evidence.totals > 0
    if skill.max() < _WEAK:
        return LabelReview(
            [],
            f"The model is too weak to judge the labels of {split.name}: it finds no class "
            "reliably. Train it for longer, and run the audit again.",
        )
    suggestions = evidence.wrong_classes(), evidence.wrong_boxes(), evidence.missing_boxes()
    weak = [split.categories[index] for index in np.flatnonzero(has_labels & (skill < _WEAK))]
    return LabelReview(_choose(split, suggestions, skill >= _WEAK), weak_classes=weak)


class _Evidence:
    """Which predictions confirm a label, and how far to trust each of the others.

    Attributes:
        pairs: The overlaps of predictions and ordinary labels.
        found: The pairs in which a label meets its prediction: the best of its class on it.
        is_free: Which predictions confirm no label, and lie in no ignored region of their class.
        is_covered: Which predictions lie in an ignored region of any class.
        precision: For each prediction, the chance that a label confirms one like it.
        trust: The chance that it shows an object of its class, given that no label confirms it.
    """

    def __init__(self, split: Split) -> None:
        self.labels, self.predictions = labels, predictions = split.annotations, split.predictions
        self.classes = len(split.categories)
        self.totals = np.bincount(labels.category[labels.ordinary], minlength=self.classes)
        ours, theirs, iou, inside = split.overlaps
        agrees = predictions.category[ours] == labels.category[theirs]
        is_ordinary = labels.ordinary[theirs]
        is_in_region = ~is_ordinary & ((inside >= 0.5) | (iou >= 0.3))
        self.is_covered = self._flags(ours[is_in_region])
        is_excused = self._flags(ours[is_in_region & agrees])

        kept = is_ordinary & ((iou >= 0.1) | (inside >= 0.5))
        self.pairs = Overlaps(*(column[kept] for column in split.overlaps))
        self.agrees = agrees[kept]
        ours, theirs, iou, _ = self.pairs
        self.is_nearest = np.zeros(len(ours), bool)
        self.is_nearest[best_pairs(ours, iou, self.agrees)] = True
        self.found = best_pairs(theirs, predictions.scores[ours], self.is_nearest & (iou >= _SAME))
        is_right = self._flags(ours[self.found])
        self.is_free = ~is_right & ~is_excused

        odds = np.full(len(is_right), -np.inf)
        if is_right.any():
            counts = is_right | self.is_free
            odds = log_odds(predictions.scores, predictions.category, is_right, counts)
        self.precision, self.trust = sigmoid(odds), sigmoid(odds + np.log(_PRIOR))

    def _flags(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(rows, minlength=len(self.predictions.scores)) > 0

    def skill(self) -> np.ndarray:
        """Return, for each class, about its AP at an IoU of 0.5."""
        rows = self.pairs.prediction[self.found]
        sums = np.bincount(self.predictions.category[rows], self.precision[rows], self.classes)
        return sums / self.totals.clip(1)

    def wrong_classes(self) -> _Suggestions:
        """A free prediction of another class lies on the label, and beats that of its own class."""
        ours, theirs, iou, _ = self.pairs
        own = np.zeros(len(self.labels))
        own[theirs[self.found]] = self.precision[ours[self.found]]
        rival = self.precision[ours]
        scores = self.trust[ours] * _above(rival / (own[theirs] + 1e-6), 1) * _above(iou, 0.55, 8)
        rows = best_pairs(theirs, scores, ~self.agrees & self.is_free[ours])
        ours, theirs, scores = ours[rows], theirs[rows], scores[rows]
        # If most labels of a class are taken for one other class, the model is more likely wrong.
        labelled = self.labels.category[theirs]
        confusion = labelled * self.classes + self.predictions.category[ours]
        confusion = np.unique(confusion, return_inverse=True)[1]
        share = np.bincount(confusion, scores >= _LISTED)[confusion] / self.totals[labelled]
        return _Suggestions(Kind.WRONG_CLASS, scores * (1 - _above(share, 0.5, 6)), ours, theirs)

    def wrong_boxes(self) -> _Suggestions:
        """The label is much farther from its prediction than is usual for its class and size."""
        ours, theirs, iou, _ = self.pairs
        is_available = self.is_nearest & self.is_free[ours]
        is_available[self.found] = True
        misfit = _above((1 - iou) / self._usual_gaps()[ours], 2.5, 5)
        fit = _maxima(theirs, self.is_nearest * self.precision[ours] * (1 - misfit), self.labels)
        doubt = 1 - _above(fit[theirs] / (self.precision[ours] + 1e-6), 0.7)
        scores = self.trust[ours] * misfit * doubt * _above(iou, 0.15)
        rows = best_pairs(theirs, scores, is_available)
        return _Suggestions(Kind.WRONG_BOX, scores[rows], ours[rows], theirs[rows])

    def _usual_gaps(self) -> np.ndarray:
        """Return, for each prediction, the usual 1 - IoU of such a box with its label."""
        rows = self.pairs.prediction[self.found]
        gaps = np.log((1 - self.pairs.iou[self.found]).clip(_CLOSE))
        sizes = np.log2(self.predictions.boxes[:, 2:].clip(1).prod(1)).astype(int) // 2
        usual = np.full(len(sizes), gaps.mean())
        for group in (sizes, self.predictions.category):
            usual += group_means(gaps - usual[rows], group[rows], group.max() + 1)[group]
        return np.exp(usual)

    def missing_boxes(self) -> _Suggestions:
        """A free prediction is neither a second box on a labelled object, nor a part of one."""
        ours, _, iou, inside = self.pairs
        taken = np.maximum(_above(iou, 0.4), self.agrees * _above(inside, 0.8, 8))
        scores = self.trust * (1 - _maxima(ours, taken, self.trust))
        rows = np.flatnonzero(self.is_free & ~self.is_covered)
        return _Suggestions(Kind.MISSING_BOX, scores[rows], rows, np.full(len(rows), -1))


def _above(values: np.ndarray, middle: float, steepness: int = 4) -> np.ndarray:
    """A soft ``values > middle``: 0 at 0, one half at ``middle``, and towards 1 above it."""
    power = (values / middle) ** steepness
    return power / (1 + power)


def _maxima(owner: np.ndarray, values: np.ndarray, owners) -> np.ndarray:
    maxima = np.zeros(len(owners))
    np.maximum.at(maxima, owner, values)
    return maxima


def _choose(
    split: Split, suggestions: tuple[_Suggestions, ...], is_judged: np.ndarray
) -> list[Suspect]:
    predictions, listed = split.predictions, []
    for kind, scores, ours, theirs in suggestions:
        rows = (scores >= _LISTED) & is_judged[predictions.category[ours]]
        for score, *pair in zip(*(column[rows].tolist() for column in (scores, ours, theirs))):
            listed.append((score, kind, *pair))
    suspects, used_labels = [], set()
    used_boxes: dict[int, list[list[float]]] = defaultdict(list)
    for score, kind, prediction, annotation in sorted(listed, key=lambda each: -each[0]):
        box, others = (
            predictions.boxes[prediction].tolist(),
            used_boxes[predictions.image[prediction]],
        )
        if annotation in used_labels or any(_iou(box, other) >= _SAME for other in others):
            continue
        others.append(box)
        if annotation >= 0:
            used_labels.add(annotation)
        suspects.append(
            Suspect.at(split, kind, score, prediction, annotation if annotation >= 0 else None)
        )
    return suspects


def _iou(one: list[float], other: list[float]) -> float:
    width, height = (
        max(min(one[i] + one[i + 2], other[i] + other[i + 2]) - max(one[i], other[i]), 0)
        for i in (0, 1)
    )
    shared = width * height
    return shared and shared / (one[2] * one[3] + other[2] * other[3] - shared)
