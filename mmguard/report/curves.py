"""Draw the course of one number up to a fault, as SVG that takes the page's colours."""

from __future__ import annotations

import math
from html import escape
from typing import Callable, NamedTuple, Sequence

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 308, 20, 150


class Curve(NamedTuple):
    title: str
    points: Sequence[tuple[int, float | None]]  # step and value; None where there was none


def draw_curve(curve: Curve, fault_step: int) -> str:
    """Give a figure, or nothing if the curve has no values."""
    points = [(step, value) for step, value in curve.points if value is not None]
    if not points:
        return ""
    values = [value for _, value in points]
    low, high, first = min(values), max(values), min(curve.points[0][0], fault_step - 1)
    scale, unscale, note = _axis(values)

    def x(step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (step - first) / (fault_step - first)

    def y(value: float) -> float:
        span = scale(high) - scale(low)
        return _BOTTOM - (_BOTTOM - _TOP) * ((scale(value) - scale(low)) / span if span else 0.5)

    parts = []
    for tick in dict.fromkeys(
        (low, unscale((scale(low) + scale(high)) / 2), high)[: 3 if high > low else 1]
    ):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 6, y(tick) + 4, f"{tick:.3g}", "end"))
    parts.append(_text(_LEFT, _BOTTOM + 20, f"step {first:,}", "start"))
    parts.append(_text(_RIGHT, _BOTTOM + 20, f"{fault_step:,}", "end"))
    parts.append(f'<path class="fault" d="M{_RIGHT} {_TOP - 4}V{_BOTTOM + 4}"/>')
    parts.append(_text(_RIGHT, _TOP - 9, "fault", "end"))
    line = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in points)
    parts.append(f'<polyline points="{line}"/>')
    for step, value in points if len(points) <= 30 else points[-1:]:
        title = f"<title>step {step}: {value:.4g}</title>"
        parts.append(f'<circle cx="{x(step):.1f}" cy="{y(value):.1f}" r="2.5">{title}</circle>')
    return (
        f"<figure><figcaption><b>{escape(curve.title)}</b> <small>last {values[-1]:.3g}{note}"
        f'</small></figcaption><svg class="curve" viewBox="0 0 320 178" role="img">'
        f"{''.join(parts)}</svg></figure>"
    )


def _axis(values: list[float]) -> tuple[Callable[[float], float], Callable[[float], float], str]:
    """Choose a scale on which an explosion does not flatten all that came before it."""
    sizes = [abs(value) for value in values if value]
    if not sizes or max(sizes) < 100 * min(sizes):
        return float, float, ""
    if min(values) > 0:
        return math.log, math.exp, ", log scale"
    unit = min(sizes)
    return lambda v: math.asinh(v / unit), lambda s: math.sinh(s) * unit, ", signed log scale"


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
