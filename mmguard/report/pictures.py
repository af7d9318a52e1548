"""Lay out an image or a point cloud with its boxes, for the ``picture`` macro to draw."""

from __future__ import annotations

import base64
import io
import zlib
from typing import NamedTuple, Sequence

import numpy as np

_LONGEST_SIDE = 1000
_CLOUD_SIDE = 480
_MAX_BOXES, _MAX_LABELS, _MAX_RINGS = 500, 40, 20
_COLOURS = ("#4cc9f0", "#ffd166", "#80ed99", "#c8b6ff", "#f9c6d3", "#ffffff")


class Outline(NamedTuple):
    corners: np.ndarray  # (4, 2)
    name: str
    numbers: str
    marked: bool


class Label(NamedTuple):
    x: float
    y: float
    anchor: str


class DrawnBox(NamedTuple):
    outline: Outline
    points: str
    colour: str
    ring: np.ndarray | None  # around a marked box that is too small to see, or outside
    label: Label | None


class Picture(NamedTuple):
    """``unit`` is a hundredth of the longer side. ``jpeg`` is in Base64."""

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
            odd = np.argwhere(
                ~(np.abs(pixels - low) < 1000 * span).reshape(-1, height, width).all(0)
            )
            planes = np.nan_to_num((planes - low) / span * 255).clip(0, 255).astype(np.uint8)
        caption += f"; {len(odd):,} not finite or extreme, ringed" if len(odd) else ""
    rings = odd[:: max(1, len(odd) // _MAX_RINGS), ::-1] + 0.5
    return _picture(planes.transpose(1, 2, 0), outlines, rings, caption)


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
    rgb: np.ndarray, outlines: Sequence[Outline], rings: np.ndarray, caption: str
) -> Picture:
    (height, width), data = rgb.shape[:2], _jpeg(rgb)
    caption += "" if data else "; install Pillow to see the pixels"
    size = np.array([width, height])
    unit = size.max() / 100
    shown = sorted(outlines, key=lambda outline: outline.marked)[-_MAX_BOXES:]
    boxes = [
        _box(outline, size, unit, outline.marked or len(shown) <= _MAX_LABELS)
        for outline in shown
        if not np.isnan(outline.corners).any()
    ]
    return Picture(width, height, unit, data, boxes, rings, caption)


def _jpeg(rgb: np.ndarray) -> str:
    """Pillow comes with torchvision. To require it would replace a user's Pillow-SIMD."""
    try:
        from PIL import Image
    except ImportError:
        return ""
    image, encoded = Image.fromarray(np.ascontiguousarray(rgb)), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(encoded, "JPEG", quality=88)
    return base64.b64encode(encoded.getvalue()).decode()


def _box(outline: Outline, size: np.ndarray, unit: float, labelled: bool) -> DrawnBox:
    points = outline.corners.astype(float).clip(-10 * size, 11 * size)
    low, high = points.min(0).clip(0, size), points.max(0).clip(0, size)
    colour = _COLOURS[zlib.crc32(outline.name.encode(errors="replace")) % len(_COLOURS)]
    ring = None
    if outline.marked and (high - low).max() < 4 * unit:
        ring, low = (low + high) / 2, low - [0, 3 * unit]
    anchor = "end" if low[0] > 0.75 * size[0] else "start"
    label = Label(high[0] if anchor == "end" else low[0], max(low[1] - unit, unit), anchor)
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return DrawnBox(outline, path, colour, ring, label if labelled else None)
