"""Find the labels that a detector's predictions speak against.

A prediction can suggest another class for a label, another box for it, or a label that is missing.
Each suggestion's score is the trust in the prediction, times the doubt in the labels as they are.
The best suggestions come first, and none uses a label or an object that a better one has used.

The constants were chosen on the first seed of benchmarks/label_noise.py, and on made-up data.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple, Sequence

import numpy as np

from mmguard.audit.metric import best_pairs
from mmguard.audit.result import Kind, LabelReview, Suspect
from mmguard.audit.split import Overlaps, Split, paired_iou
from mmguard.audit.suspects_trust import group_means, precision_at

_LISTED = 0.1  # the least score of a suspect
_SAME = 0.5  # the IoU from which two boxes are taken for the same object
_WEAK = 0.2  # the least skill with which a class is judged
_UNLABELLED = 0.05  # how many objects are assumed to lack a label, for each that has one
_LEAST_GAP = 0.14  # 1 - IoU; labels are not expected to be more exact than this


class _Suggestions(NamedTuple):
    """``prediction`` and ``annotation`` are rows. The latter is -1 for a missing box."""

    kind: Kind
    scores: np.ndarray
    prediction: np.ndarray
    annotation: np.ndarray


def review_labels(split: Split) -> LabelReview:
    if not split.annotations.ordinary.any():
        return LabelReview([])
    evidence = _Evidence(split)
    skill = evidence.skill()
    if skill.max() < _WEAK:
        return LabelReview(
            [],
            f"The model is too weak to judge the labels of {split.name}: it finds no class "
            "reliably. Run the audit again when you have a better model.",
        )
    is_weak = (evidence.totals > 0) & (skill < _WEAK)
    suggestions = evidence.wrong_classes(), evidence.wrong_boxes(), evidence.missing_boxes()
    names = [split.categories[index] for index in np.flatnonzero(is_weak)]
    return LabelReview(_choose(split, suggestions, is_weak), weak_classes=names)


class _Evidence:
    """Which predictions confirm a label, and how far to trust each of the others.

    Attributes:
        totals: How many ordinary labels each class has.
        pairs: The overlaps of predictions and ordinary labels.
        agrees: In which pairs the classes are the same.
        is_nearest: In which pairs the label is the prediction's nearest of its class.
        found: The pairs in which a prediction confirms a label: it is the best of its class on it.
        is_free: Which predictions confirm no label, and lie in no ignored region of their class.
        is_covered: Which predictions lie in an ignored region of any class.
        precision: For each prediction, the chance that one like it confirms a label.
        trust: For each pair, the weight of its prediction. It is higher than the precision, as the
            label already says that there is an object.
    """

    def __init__(self, split: Split) -> None:
        self.labels, self.predictions = labels, predictions = split.annotations, split.predictions
        self.totals = np.bincount(labels.category[labels.ordinary], minlength=len(split.categories))
        ours, theirs, iou, inside = split.overlaps
        agrees = predictions.category[ours] == labels.category[theirs]
        is_ordinary = labels.ordinary[theirs]
        is_in_region = ~is_ordinary & ((inside >= 0.5) | (iou >= 0.3))
        self.is_covered = self._flags(ours[is_in_region])
        is_excused = self._flags(ours[is_in_region & agrees])

        matters = is_ordinary & ((iou >= 0.1) | (inside >= 0.5))
        self.pairs = Overlaps(*(column[matters] for column in split.overlaps))
        self.agrees = agrees[matters]
        ours, theirs, iou, _ = self.pairs
        self.is_nearest = np.zeros(len(ours), bool)
        self.is_nearest[best_pairs(ours, iou, self.agrees)] = True
        self.found = best_pairs(theirs, predictions.scores[ours], self.is_nearest & (iou >= _SAME))
        is_right = self._flags(ours[self.found])
        self.is_free = ~is_right & ~is_excused
        self.precision = precision_at(predictions, is_right, self.is_free)
        self.trust = np.cbrt(self.precision[ours])

    def _flags(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(rows, minlength=len(self.predictions.scores)) > 0

    def skill(self) -> np.ndarray:
        """Return, for each class, about its AP at an IoU of 0.5."""
        rows, classes = self.pairs.prediction[self.found], len(self.totals)
        sums = np.bincount(self.predictions.category[rows], self.precision[rows], classes)
        return sums / self.totals.clip(1)

    def wrong_classes(self) -> _Suggestions:
        """A free prediction of another class lies on the label, and competes with its own."""
        ours, theirs, iou, _ = self.pairs
        is_rival = ~self.agrees & self.is_free[ours]
        own, precision = np.zeros(len(self.labels)), self.precision[ours]
        own[theirs[self.found]] = precision[self.found]
        wins = _above(precision / (own[theirs] + 0.02), 1.5, 3) * _above(iou, 0.45, 8)
        # A model that has memorised a wrong class still gives the true one an unusual score.
        raw, is_on_it = self.predictions.scores[ours], is_rival & (iou >= _SAME)
        raw = raw - min(raw.min(), 0)
        runners_up = _maxima(theirs[is_on_it], raw[is_on_it], len(own))
        usual = max(np.quantile(runners_up, 0.95), 0.12 * np.median(raw[self.found]), 1e-6)
        stands_out = _above(raw / usual, 1.6) * _above(iou, 0.7, 8)
        scores = np.maximum(self.trust * wins, 0.4 * stands_out)
        rows = best_pairs(theirs, scores, is_rival)
        ours, theirs, scores = ours[rows], theirs[rows], scores[rows]
        # If most labels of a class are taken for one other class, the model is more likely wrong.
        labelled = self.labels.category[theirs]
        both = labelled * len(self.totals) + self.predictions.category[ours]
        confusion = np.unique(both, return_inverse=True)[1]
        share = np.bincount(confusion, scores >= _LISTED)[confusion] / self.totals[labelled]
        return _Suggestions(Kind.WRONG_CLASS, scores * (1 - _above(share, 0.5, 6)), ours, theirs)

    def wrong_boxes(self) -> _Suggestions:
        """The label is much farther from its prediction than is usual for its class and size."""
        ours, theirs, iou, _ = self.pairs
        misfit = _above((1 - iou) / self._usual_gaps()[ours], 2.7, 6)
        # A prediction that fits the label speaks for it. One that hardly touches it says little.
        support = _maxima(theirs, self.is_nearest * self.trust * (1 - misfit), len(self.labels))
        doubt = 1 - _above(support[theirs] / (self.trust + 1e-6), 0.7)
        scores = self.trust * misfit * doubt * _above(iou, 0.12)
        is_available = self.is_nearest & self.is_free[ours]
        is_available[self.found] = True
        rows = best_pairs(theirs, scores, is_available)
        return _Suggestions(Kind.WRONG_BOX, scores[rows], ours[rows], theirs[rows])

    def _usual_gaps(self) -> np.ndarray:
        """Return, for each prediction, the usual 1 - IoU of such a box with its label."""
        rows = self.pairs.prediction[self.found]
        gaps = np.log((1 - self.pairs.iou[self.found]).clip(0.05))
        octave = np.log2(self.predictions.boxes[:, 2:].clip(1)).mean(1).astype(int)
        usual = np.full(len(octave), gaps.mean())
        for group in (octave, self.predictions.category):
            usual += group_means(gaps - usual[rows], group[rows], group.max() + 1)[group]
        return np.exp(usual).clip(_LEAST_GAP)

    def missing_boxes(self) -> _Suggestions:
        """A free prediction is neither a second box on a labelled object, nor a part of one."""
        ours, _, iou, inside = self.pairs
        odds = self.precision / (1 - self.precision + 1e-6)
        # Where many labels are missing, even the best predictions are often unconfirmed.
        # So a prediction like the typical confirmed one gets odds of at least 1 to 4.
        unlabelled = max(_UNLABELLED, 0.25 / np.median(odds[ours[self.found]]))
        is_real = _above(odds * unlabelled, 1, 1)  # by Bayes' rule
        is_labelled = np.maximum(_above(iou, 0.4), self.agrees * _above(inside, 0.8, 8))
        scores = is_real * (1 - _maxima(ours, is_labelled, len(odds)))
        rows = np.flatnonzero(self.is_free & ~self.is_covered)
        return _Suggestions(Kind.MISSING_BOX, scores[rows], rows, np.full(len(rows), -1))


def _above(values: np.ndarray, middle: float, steepness: int = 4) -> np.ndarray:
    """A soft ``values > middle``: 0 at 0, one half at ``middle``, and towards 1 above it."""
    power = (values / middle) ** steepness
    return power / (1 + power)


def _maxima(owner: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    maxima = np.zeros(count)
    np.maximum.at(maxima, owner, values)
    return maxima


def _choose(
    split: Split, suggestions: Sequence[_Suggestions], is_weak: np.ndarray
) -> list[Suspect]:
    """A weak class is never proposed. Its labels may still be shown to be of another class."""
    predictions = split.predictions
    is_usable = ~is_weak[predictions.category] & (predictions.boxes[:, 2:] > 0).all(1)
    listed = [
        (scores[row], kind, ours[row], theirs[row] if theirs[row] >= 0 else None)
        for kind, scores, ours, theirs in suggestions
        for row in np.flatnonzero((scores >= _LISTED) & is_usable[ours])
    ]
    suspects, used_labels = [], set()
    used: dict[int, list[int]] = defaultdict(list)
    for score, kind, prediction, annotation in sorted(listed, key=lambda each: -each[0]):
        others = used[predictions.image[prediction]]  # the rows of predictions
        iou = paired_iou(predictions.boxes[[prediction]], predictions.boxes[others])
        if annotation in used_labels or (iou >= _SAME).any():
            continue
        others.append(prediction)
        if annotation is not None:
            used_labels.add(annotation)
        suspects.append(Suspect.at(split, kind, score, prediction, annotation))
    return suspects
