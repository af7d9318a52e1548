"""The recent course of a run, and the signs of divergence in it."""

from __future__ import annotations

import statistics
from typing import Iterator, NamedTuple, Sequence

LENGTH = 1000
_RECENT = 10
_SHOWN = 4


class Point(NamedTuple):
    """One iteration. What it did not get to, or what was not finite, is None."""

    step: int
    loss: float | None
    gradient_norm: float | None
    rate: float | None


def signs_of_divergence(history: Sequence[Point]) -> Iterator[str]:
    """Compare the last few iterations with those before. Healthy noise stays far below these."""
    for field, name, factor in (("loss", "loss", 10), ("gradient_norm", "gradient norm", 100)):
        series = _series(history, field)
        split = max(1, len(series) - _RECENT)
        if (
            len(series) < 2
            or (usual := statistics.median(v for _, v in series[:split][-100:])) <= 0
        ):
            continue
        step, highest = max(series[split:], key=lambda item: item[1])
        if highest > factor * usual:
            yield f"The {name} rose from about {usual:.3g} to {highest:.3g} at step {step}."
        if below := next((item for item in series[split:] if item[1] < 0), None):
            yield (
                f"The loss turned negative at step {below[0]}, as a stock IoU loss does for "
                "inverted boxes. The safe losses cannot."
            )


def describe_course(history: Sequence[Point]) -> Iterator[str]:
    names = {"rate": "learning rate", "loss": "loss", "gradient_norm": "gradient norm"}
    parts = []
    for field, name in names.items():
        if values := [f"{value:.3g}" for _, value in _series(history, field)[-_SHOWN:]]:
            parts.append(f"{name} {', '.join(values if len(set(values)) > 1 else values[:1])}")
    if parts:
        yield f"Leading up to it: {'; '.join(parts)}."


def _series(history: Sequence[Point], field: str) -> list[tuple[int, float]]:
    return [(p.step, value) for p in history if (value := getattr(p, field)) is not None]
