"""What a split's own labels say about a detector's scores.

A score of 0.4 is a sure find for one detector or class, and noise for another. So the search for
suspects uses no score as it is, but the share of such predictions that confirm a label.
"""

from __future__ import annotations

import numpy as np

from mmguard.audit.split import Predictions

_ROUNDS = 12
_LEAST_SLOPE = 0.1  # a higher score is never trusted less
_OWN_SAY = 5  # a group with this many values gets half of their mean


def group_means(values: np.ndarray, group: np.ndarray, count: int) -> np.ndarray:
    """Return the mean of each of ``count`` groups, drawn towards 0 if the group is small."""
    return np.bincount(group, values, count) / (np.bincount(group, minlength=count) + _OWN_SAY)


def precision_at(
    predictions: Predictions, is_right: np.ndarray, is_wrong: np.ndarray
) -> np.ndarray:
    """Return, for each prediction, the chance that one of its class and score is right.

    This is Platt's scaling. A class with few predictions stays near the curve of all classes.
    """
    scores, category, known = predictions.scores, predictions.category, is_right | is_wrong
    if not is_right.any():
        return np.zeros(len(scores))
    low, high = min(scores.min(), 0), max(scores.max(), 1)
    share = (scores - low) / (high - low)
    level = np.log((share + 1e-4) / (1.01 - share))
    level = (level - level[known].mean()) / (level[known].std() + 1e-3)
    examples = level[known], is_right[known]
    common = _fit_lines(*examples, np.zeros(known.sum(), int), np.array([[0.0, 1.0]]), pull=0.1)
    start = common.repeat(category.max() + 1, axis=0)
    offset, slope = _fit_lines(*examples, category[known], start, pull=1).T
    return _sigmoid(offset[category] + slope[category] * level)


def _sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(log_odds / 2)


def _fit_lines(
    x: np.ndarray, is_right: np.ndarray, group: np.ndarray, start: np.ndarray, pull: float
) -> np.ndarray:
    """Logistic regression for all groups at once: an offset and a slope, pulled to ``start``."""
    lines, count = start.copy(), len(start)
    for _ in range(_ROUNDS):  # Newton's method
        chance = _sigmoid(lines[group, 0] + lines[group, 1] * x)
        error, weight = is_right - chance, chance * (1 - chance)
        gradient = np.stack([np.bincount(group, e, count) for e in (error, error * x)], 1)
        gradient = gradient - pull * (lines - start)
        a, b, c = (np.bincount(group, w, count) for w in (weight, weight * x, weight * x * x))
        curvature = np.stack([a, b, b, c], 1).reshape(-1, 2, 2) + pull * np.eye(2)
        step = np.linalg.solve(curvature, gradient[..., None])[..., 0]
        # Where the slope stops at its least, the offset takes the step that is best with that.
        step[:, 1] = np.maximum(step[:, 1], _LEAST_SLOPE - lines[:, 1])
        step[:, 0] = (gradient[:, 0] - b * step[:, 1]) / (a + pull)
        lines += step / np.abs(step).max(1, keepdims=True).clip(1)  # a long step may overshoot
    return lines
