"""The recent losses of a run, and the signs of divergence in them."""

from __future__ import annotations

import statistics
from typing import Iterator, NamedTuple, Sequence

LENGTH = 1000
_RECENT = 10
_SHOWN = 4


class HistoryPoint(NamedTuple):
    """One iteration. A value is None if it was not computed, or was not finite."""

    step: int
    loss: float | None
    gradient_norm: float | None
    lr: float | None


def signs_of_divergence(history: Sequence[HistoryPoint]) -> Iterator[str]:
    """Compare the last few iterations with those before. Healthy noise is far below the factors."""
    for field, name, factor in (("loss", "loss", 10), ("gradient_norm", "gradient norm", 100)):
        series = _series(history, field)
        split = max(1, len(series) - _RECENT)
        if len(series) < 2:
            continue
        usual = statistics.median(value for _, value in series[:split][-100:])
        if usual <= 0:
            continue
        step, highest = max(series[split:], key=lambda item: item[1])
        if highest > factor * usual:
            yield f"The {name} rose from about {usual:.3g} to {highest:.3g} at step {step}."
        below = next((item for item in series[split:] if item[1] < 0), None)
        if below:
            yield (
                f"The loss turned negative at step {below[0]}, as a stock IoU loss does for "
                "inverted boxes. The safe IoU losses are never negative."
            )


def describe_loss_history(history: Sequence[HistoryPoint]) -> Iterator[str]:
    names = {"lr": "lr", "loss": "loss", "gradient_norm": "gradient norm"}
    parts = []
    for field, name in names.items():
        values = [f"{value:.3g}" for _, value in _series(history, field)[-_SHOWN:]]
        if values:
            parts.append(f"{name} {', '.join(values if len(set(values)) > 1 else values[:1])}")
    if parts:
        yield f"In the last iterations: {'; '.join(parts)}."


def _series(history: Sequence[HistoryPoint], field: str) -> list[tuple[int, float]]:
    points = ((point.step, getattr(point, field)) for point in history)
    return [(step, value) for step, value in points if value is not None]
