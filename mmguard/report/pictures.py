"""Lay out an image or a point cloud with its boxes, for the ``picture`` macro to draw."""

from __future__ import annotations

import base64
import io
import unicodedata
import zlib
from typing import NamedTuple, Sequence

import numpy as np

from mmguard.findings import Outline

_LONGEST_SIDE, _INPUT_SIDE = 1000, 720
_INPUT_UNITS = 135  # smaller text, as all of an input's boxes are labelled
_CLOUD_SIDE = 480
_MAX_BOXES, _MAX_LABELS, _MAX_NAMED, _MAX_RINGS = 500, 40, 24, 20
_LINE, _LETTER = 3.4, 2.3  # the height and the mean width of a label's letters, in units
_COLOURS = ("#4cc9f0", "#ffd166", "#80ed99", "#c8b6ff", "#f9c6d3", "#ffffff")


class Label(NamedTuple):
    x: float
    y: float


class DrawnBox(NamedTuple):
    outline: Outline
    points: str
    colour: str
    ring: np.ndarray | None  # around a marked box that is too small to see, or outside
    label: Label | None


class Picture(NamedTuple):
    """``unit`` is about a hundredth of the longer side. ``jpeg`` is in Base64."""

    width: int
    height: int
    unit: float
    jpeg: str
    boxes: Sequence[DrawnBox]
    rings: np.ndarray
    caption: str


def draw_image(pixels: np.ndarray, is_rgb: bool, outlines: Sequence[Outline]) -> Picture:
    """``pixels`` has its channels first. Rings mark values that are not finite, or extreme."""
    height, width = pixels.shape[-2:]
    planes = pixels.reshape(-1, height, width)
    planes = planes[:3][:: 1 if is_rgb else -1] if len(planes) >= 3 else planes[[0, 0, 0]]
    finite = pixels[np.isfinite(pixels)]
    caption = f"{width} x {height} pixels"
    caption += f", values {finite.min():.3g} to {finite.max():.3g}" if finite.size else ""
    odd: np.ndarray = np.zeros((0, 2))
    if pixels.dtype != np.uint8:
        low, high = np.percentile(finite.astype(float), [1, 99]) if finite.size else (0, 1)
        span = (high - low) or 1
        with np.errstate(all="ignore"):
            is_usual = np.abs(pixels - low) < 1000 * span
            odd = np.argwhere(~is_usual.reshape(-1, height, width).all(0))
            planes = np.nan_to_num((planes - low) / span * 255).clip(0, 255).astype(np.uint8)
        caption += f"; {len(odd):,} not finite or extreme (circled)" if len(odd) else ""
    rings = odd[:: max(1, len(odd) // _MAX_RINGS), ::-1] + 0.5
    return _picture(planes.transpose(1, 2, 0), outlines, rings, caption)


def draw_input(
    pixels: np.ndarray, is_rgb: bool, outlines: Sequence[Outline], mean: np.ndarray, std: np.ndarray
) -> Picture:
    """Undo a normalisation, to show an augmentation's colours. The caption has the true values.

    What is then far from 0 to 255 is stretched, as by ``draw_image``.
    """
    height, width = pixels.shape[-2:]
    restored = pixels.astype(np.float32)
    if {len(mean), len(std)} <= {1, len(pixels)}:
        with np.errstate(all="ignore"):
            restored = restored * std.reshape(-1, 1, 1) + mean.reshape(-1, 1, 1)
    if not (np.isfinite(pixels).all() and restored.min() > -255 and 16 < restored.max() < 765):
        return draw_image(pixels, is_rgb, outlines)
    planes = restored[:3][:: 1 if is_rgb else -1] if len(restored) >= 3 else restored[[0, 0, 0]]
    rgb = planes.round().clip(0, 255).astype(np.uint8).transpose(1, 2, 0)
    caption = f"{width} x {height} pixels, values {pixels.min():.3g} to {pixels.max():.3g}"
    return _picture(rgb, outlines, np.zeros((0, 2)), caption, _INPUT_SIDE, _INPUT_UNITS)


def draw_cloud(points: np.ndarray, outlines: Sequence[Outline]) -> Picture:
    """Look down on ``points``, shape (N, 3 or more): x to the right, y up, higher ones brighter."""
    valid = points[np.isfinite(points).all(1), :3].astype(float)
    caption = f"top view of {len(points):,} points"
    caption += f"; {len(points) - len(valid):,} not finite" if len(valid) < len(points) else ""
    low, high = np.percentile(valid, [0.2, 99.8], axis=0) if len(valid) else (np.zeros(3),) * 2
    side = 1.1 * (high - low)[:2].max() or 1

    def place(xy: np.ndarray) -> np.ndarray:
        return ((xy - (low + high)[:2] / 2) * [1, -1] / side + 0.5) * _CLOUD_SIDE

    valid = valid[np.argsort(valid[:, 2])]
    spots = place(valid[:, :2])
    inside = ((spots >= 0) & (spots < _CLOUD_SIDE - 1)).all(1)
    level = ((valid[inside, 2:] - low[2]) / ((high - low)[2] or 1)).clip(0, 1)
    canvas = np.full((_CLOUD_SIDE, _CLOUD_SIDE, 3), 18, dtype=np.uint8)
    x, y = spots[inside].astype(int).T
    for right, down in ((0, 0), (0, 1), (1, 0), (1, 1)):
        canvas[y + down, x + right] = level * [175, 140, 60] + [70, 100, 160]
    placed = [outline._replace(corners=place(outline.corners)) for outline in outlines]
    return _picture(canvas, placed, np.zeros((0, 2)), f"{caption}, {side:.3g} units across")


def _picture(
    rgb: np.ndarray,
    outlines: Sequence[Outline],
    rings: np.ndarray,
    caption: str,
    side: int = _LONGEST_SIDE,
    units: int = 100,
) -> Picture:
    (height, width), data = rgb.shape[:2], _jpeg(rgb, side)
    caption += "" if data else "; install Pillow to see the pixels"
    size = np.array([width, height])
    unit = size.max() / units
    shown = sorted(outlines, key=lambda outline: outline.marked)[-_MAX_BOXES:]
    shown = [outline for outline in shown if not np.isnan(outline.corners).any()]
    labels = _Labels(size, unit, len(shown))
    boxes = [_box(outline, size, unit, labels) for outline in shown[::-1]][::-1]
    return Picture(width, height, unit, data, boxes, rings, caption)


def _jpeg(rgb: np.ndarray, side: int) -> str:
    """Pillow comes with torchvision. To require it would replace a user's Pillow-SIMD."""
    try:
        from PIL import Image
    except ImportError:
        return ""
    image, encoded = Image.fromarray(np.ascontiguousarray(rgb)), io.BytesIO()
    image.thumbnail((side, side))
    image.save(encoded, "JPEG", quality=88)
    return base64.b64encode(encoded.getvalue()).decode()


class _Labels:
    """Finds each box a place for its text that no earlier one has taken."""

    def __init__(self, size: np.ndarray, unit: float, count: int) -> None:
        self._size, self._unit, self._count = size, unit, count
        self._taken: list[tuple[float, float, float]] = []  # left, right, baseline

    def place(
        self, outline: Outline, low: np.ndarray, high: np.ndarray
    ) -> tuple[str, Label | None]:
        """Where there are many boxes, show only the id. A marked box is always labelled."""
        number = f"#{outline.id}" if outline.id else ""
        full = f"{outline.name} {number}".strip() if number else outline.name
        has_room = self._count <= (_MAX_NAMED if number else _MAX_LABELS)
        texts = [full] if has_room or outline.marked else []
        unit, line = self._unit, _LINE * self._unit
        baselines = [max(low[1] - unit, unit), low[1] + line, high[1] - unit, high[1] + line]
        if number and not outline.marked and (high - low).min() > 2.5 * line:
            baselines.insert(2, baselines.pop(0))  # a label inside is clearest
        spots = [(t, y) for t in [*texts, *filter(None, [number])] for y in baselines]
        for text, y in spots:
            if y <= self._size[1] + 2 * unit and self._is_free(*self._span(text, low[0]), y):
                return text, self._take(text, low[0], y)
        return full, self._take(full, low[0], baselines[0]) if outline.marked else None

    def _span(self, text: str, x: float) -> tuple[float, float]:
        wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
        width = (len(text) + 0.5 * wide) * _LETTER * self._unit
        left = max(0, min(x, self._size[0] + 2 * self._unit - width))
        return left, left + width

    def _is_free(self, left: float, right: float, y: float) -> bool:
        near = (span for *span, other in self._taken if abs(y - other) < _LINE * self._unit)
        return not any(left < end and start < right for start, end in near)

    def _take(self, text: str, x: float, y: float) -> Label:
        left, right = self._span(text, x)
        self._taken.append((left, right, y))
        return Label(left, y)


def _box(outline: Outline, size: np.ndarray, unit: float, labels: _Labels) -> DrawnBox:
    points = outline.corners.astype(float).clip(-10 * size, 11 * size)
    low, high = points.min(0).clip(0, size), points.max(0).clip(0, size)
    colour = _COLOURS[zlib.crc32(outline.name.encode(errors="replace")) % len(_COLOURS)]
    ring = None
    if outline.marked and (high - low).max() < 4 * unit:
        ring, low = (low + high) / 2, low - [0, 3 * unit]
    text, label = labels.place(outline, low, high)
    if not text.startswith(outline.name):  # the tooltip still has the class
        outline = outline._replace(numbers=f"{outline.name} {outline.numbers}")
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return DrawnBox(outline._replace(name=text), path, colour, ring, label)
