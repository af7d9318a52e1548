"""The mAP that each kind of error costs at an IoU of 0.5, equal to TIDE's (arXiv 2008.08115).

``tidecv`` requires NumPy, OpenCV and pandas, and is slower than an audit may be. The tests compare
the two. So this keeps the small ways in which TIDE differs from COCO's metric: it scores 100
predictions an image, breaks ties otherwise, and gives 0 to a predicted class that has no boxes.
"""

from __future__ import annotations

import numpy as np

from mmguard.audit.metric import (
    MAX_PREDICTIONS,
    Matcher,
    average_precision,
    best_pairs,
    mean,
    ranks,
)
from mmguard.audit.result import Loss
from mmguard.audit.split import Split

_MATCH, _BACKGROUND = 0.5, 0.1
_RECALLS = np.arange(101) / 100  # not the same floats as COCO's


def find_losses(split: Split) -> tuple[dict[Loss, float], dict[Loss, np.ndarray]]:
    """Return what the mAP would gain without each kind of error, and what each class would."""
    errors = _Errors(split)
    before = errors.precisions(None)
    by_class = {loss: errors.precisions(loss) for loss in Loss}
    losses = {
        loss: max((mean(ap) or 0) - (mean(before) or 0), 0.0) for loss, ap in by_class.items()
    }
    return losses, {loss: np.nan_to_num(ap - before).clip(0) for loss, ap in by_class.items()}


class _Errors:
    """Sorts the predictions that are not right, and the missed annotations, into kinds."""

    def __init__(self, split: Split) -> None:
        self._split = split
        predictions, labels = split.predictions, split.annotations
        ours, theirs, iou, inside = split.overlaps
        kept = ranks(predictions.image, predictions.scores) < MAX_PREDICTIONS
        is_same = predictions.category[ours] == labels.category[theirs]
        is_object = labels.counted[theirs] & kept[ours]
        fits = is_object & is_same & (iou >= _MATCH)
        matcher = Matcher(split, ours[fits], theirs[fits], iou[fits], ties=-theirs[fits])
        match = matcher.match(_MATCH, labels.counted)
        self._right = match >= 0
        wrong = kept & ~self._right
        self._wrong = wrong.copy()  # without those in a crowd, which count only once they are fixed
        self._wrong[ours[~labels.counted[theirs] & is_same & (inside > _MATCH)]] = False

        own_iou, own = self._nearest(is_object & is_same)
        other_iou, other = self._nearest(is_object & ~is_same)
        tests = {  # the first that holds decides
            Loss.POOR_BOX: (own_iou >= _BACKGROUND) & (own_iou <= _MATCH),
            Loss.WRONG_CLASS: other_iou >= _MATCH,
            Loss.DUPLICATE: own_iou >= _MATCH,
            Loss.BACKGROUND: np.maximum(own_iou, other_iou) <= _BACKGROUND,
            Loss.BOTH: wrong,
        }
        self._kinds = {Loss.MISSED: np.zeros_like(wrong)}
        for loss, test in tests.items():
            self._kinds[loss], wrong = wrong & test, wrong & ~test

        # Of the errors that could find an annotation that is still free, only the best may do so.
        is_poor, is_mistaken = self._kinds[Loss.POOR_BOX], self._kinds[Loss.WRONG_CLASS]
        self._target = np.select([is_poor, is_mistaken], [own, other], -1)
        self._missed = labels.counted
        self._missed[match[self._right]] = False
        could_find = np.append(self._missed, False)[self._target]
        self._rescuers = best_pairs(self._target, predictions.scores, could_find)
        self._missed[self._target[self._rescuers]] = False

    def _nearest(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each prediction's greatest IoU among these pairs, and its annotation or -1."""
        pairs, count = self._split.overlaps, len(self._right)
        best = best_pairs(pairs.prediction, pairs.iou, chosen)
        iou, annotation = np.zeros(count), np.full(count, -1)
        iou[pairs.prediction[best]] = pairs.iou[best]
        annotation[pairs.prediction[best]] = pairs.annotation[best]
        return iou, annotation

    def precisions(self, fixed: Loss | None) -> np.ndarray:
        """Return each class's AP with one kind of error fixed, or with none."""
        predictions, labels = self._split.predictions, self._split.annotations
        category, right, wrong = predictions.category.copy(), self._right.copy(), self._wrong
        expected = labels.counted & ~self._missed if fixed is Loss.MISSED else labels.counted
        keys = [predictions.image, -predictions.scores, category]
        if fixed is not None:
            rescuers = self._rescuers[self._kinds[fixed][self._rescuers]]
            category[rescuers], right[rescuers] = labels.category[self._target[rescuers]], True
            wrong = wrong & ~self._kinds[fixed]
            keys.insert(1, self._right)  # of equal scores, TIDE now puts the errors first
        order = np.lexsort(keys)
        order = order[(right | wrong)[order]]
        totals = np.bincount(labels.category[expected], minlength=len(self._split.categories))
        result = average_precision(category[order], right[order], totals, _RECALLS)
        result[(totals == 0) & (np.bincount(category[order], minlength=len(totals)) > 0)] = 0
        return result
