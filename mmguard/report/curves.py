"""Lay out the history of one number up to a fault, for the ``curve`` macro to draw."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 308, 20, 150


class CurvePoint(NamedTuple):
    step: int
    value: float
    x: float
    y: float


class Curve(NamedTuple):
    title: str
    scale_note: str
    first_step: int
    fault_step: int
    ticks: Sequence[tuple[float, float]]  # value and y
    points: Sequence[CurvePoint]
    left: int = _LEFT
    right: int = _RIGHT
    top: int = _TOP
    bottom: int = _BOTTOM


def lay_out_curve(
    title: str, series: Sequence[tuple[int, float | None]], fault_step: int
) -> Curve | None:
    """``series`` has steps and values, with None where there was none."""
    points = [(step, value) for step, value in series if value is not None]
    if not points:
        return None
    values = [value for _, value in points]
    low, high, first = min(values), max(values), min(series[0][0], fault_step - 1)
    scale, unscale, note = _axis(values)

    def x(step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (step - first) / (fault_step - first)

    def y(value: float) -> float:
        span = scale(high) - scale(low)
        return _BOTTOM - (_BOTTOM - _TOP) * ((scale(value) - scale(low)) / span if span else 0.5)

    middle = unscale((scale(low) + scale(high)) / 2)
    ticks = [(tick, y(tick)) for tick in ((low, middle, high) if high > low else (low,))]
    placed = [CurvePoint(step, value, x(step), y(value)) for step, value in points]
    return Curve(title, note, first, fault_step, ticks, placed)


def _axis(values: list[float]) -> tuple[Callable[[float], float], Callable[[float], float], str]:
    """Choose a scale on which an explosion does not flatten all that came before it."""
    sizes = [abs(value) for value in values if value]
    if not sizes or max(sizes) < 100 * min(sizes):
        return float, float, ""
    if min(values) > 0:
        return math.log, math.exp, ", log scale"
    unit = min(sizes)
    return lambda v: math.asinh(v / unit), lambda s: math.sinh(s) * unit, ", signed log scale"
