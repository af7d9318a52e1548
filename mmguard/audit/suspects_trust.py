"""What a split's own labels say about a detector: how far to trust a score, and a box.

A score of 0.4 is a sure find for one detector or class, and noise for another. So the search for
suspects uses no score as it is, but the share of such predictions that a label confirms.
"""

from __future__ import annotations

import numpy as np

_ROUNDS = 12
_OWN_SAY = 5  # with this many examples, a group's own mean counts as much as the common one


def sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(log_odds / 2)


def group_means(values: np.ndarray, group: np.ndarray, count: int) -> np.ndarray:
    """Return the mean of each of ``count`` groups, drawn towards 0 if the group is small."""
    return np.bincount(group, values, count) / (np.bincount(group, minlength=count) + _OWN_SAY)


def log_odds(
    scores: np.ndarray, category: np.ndarray, is_right: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Return, for each prediction, the log odds that one of its class and score is right.

    This is Platt's scaling, fitted to the rows that ``counts`` selects. A class with few
    predictions stays near the curve of all classes.
    """
    level = np.log(scores.clip(1e-4) / (1.01 * max(scores.max(), 1) - scores.clip(0)))
    level = (level - level[counts].mean()) / (level[counts].std() + 1e-3)
    known = level[counts], is_right[counts]
    common = _fit_lines(*known, np.zeros(counts.sum(), int), np.array([[0.0, 1.0]]), pull=0.1)
    start = common.repeat(category.max() + 1, axis=0)
    offset, slope = _fit_lines(*known, category[counts], start, pull=1).T
    return offset[category] + slope[category] * level


def _fit_lines(
    x: np.ndarray, is_right: np.ndarray, group: np.ndarray, start: np.ndarray, pull: float
) -> np.ndarray:
    """Logistic regression for all groups at once: an offset and a slope, pulled to ``start``."""
    lines, count = start.copy(), len(start)
    for _ in range(_ROUNDS):  # Newton's method
        chance = sigmoid(lines[group, 0] + lines[group, 1] * x)
        error, weight = is_right - chance, chance * (1 - chance)
        gradient = np.stack([np.bincount(group, e, count) for e in (error, error * x)], 1)
        a, b, c = (np.bincount(group, w, count) for w in (weight, weight * x, weight * x * x))
        curvature = np.stack([a, b, b, c], 1).reshape(-1, 2, 2) + pull * np.eye(2)
        step = np.linalg.solve(curvature, (gradient - pull * (lines - start))[..., None])[..., 0]
        lines += step / np.abs(step).max(1, keepdims=True).clip(1)  # a long step may overshoot
    return lines
