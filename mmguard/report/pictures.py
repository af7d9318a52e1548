"""Draw an image or a point cloud with its boxes, as SVG. Names stay text."""

from __future__ import annotations

import base64
import io
import zlib
from html import escape
from typing import NamedTuple, Sequence

import numpy as np

_LONGEST_SIDE = 1000
_CLOUD_SIDE = 480
_MOST_BOXES, _MOST_LABELS, _MOST_RINGS = 500, 40, 20
_COLOURS = ("#4cc9f0", "#ffd166", "#80ed99", "#c8b6ff", "#f9c6d3", "#ffffff")


class Outline(NamedTuple):
    corners: np.ndarray  # (4, 2)
    name: str
    numbers: str
    marked: bool


class Picture(NamedTuple):
    svg: str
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
    rings = odd[:: max(1, len(odd) // _MOST_RINGS), ::-1] + 0.5
    return Picture(_svg(planes.transpose(1, 2, 0), outlines, rings), caption)


def draw_cloud(points: np.ndarray, outlines: Sequence[Outline]) -> Picture:
    """Look down on ``points``, shape (N, 3 or more): x to the right, y up, higher ones brighter."""
    sound = points[np.isfinite(points).all(1), :3].astype(float)
    caption = f"top view of {len(points):,} points"
    caption += f"; {len(points) - len(sound):,} not finite" if len(sound) < len(points) else ""
    low, high = np.percentile(sound, [0.2, 99.8], axis=0) if len(sound) else (np.zeros(3),) * 2
    side = 1.1 * (high - low)[:2].max() or 1

    def place(xy: np.ndarray) -> np.ndarray:
        return ((xy - (low + high)[:2] / 2) * [1, -1] / side + 0.5) * _CLOUD_SIDE

    sound = sound[np.argsort(sound[:, 2])]
    spots = place(sound[:, :2])
    inside = ((spots >= 0) & (spots < _CLOUD_SIDE - 1)).all(1)
    level = ((sound[inside, 2:] - low[2]) / ((high - low)[2] or 1)).clip(0, 1)
    canvas = np.full((_CLOUD_SIDE, _CLOUD_SIDE, 3), 18, dtype=np.uint8)
    x, y = spots[inside].astype(int).T
    for right, down in ((0, 0), (0, 1), (1, 0), (1, 1)):
        canvas[y + down, x + right] = level * [175, 140, 60] + [70, 100, 160]
    placed = [outline._replace(corners=place(outline.corners)) for outline in outlines]
    return Picture(_svg(canvas, placed, np.zeros((0, 2))), f"{caption}, {side:.3g} units across")


def _svg(rgb: np.ndarray, outlines: Sequence[Outline], rings: np.ndarray) -> str:
    from PIL import Image  # comes with torchvision and matplotlib; a healthy run never needs it

    height, width = rgb.shape[:2]
    image, encoded = Image.fromarray(np.ascontiguousarray(rgb)), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(encoded, "JPEG", quality=88)
    data = base64.b64encode(encoded.getvalue()).decode()
    size = np.array([width, height])
    unit = size.max() / 100
    parts = [f'<image width="{width}" height="{height}" href="data:image/jpeg;base64,{data}"/>']
    shown = sorted(outlines, key=lambda outline: outline.marked)[-_MOST_BOXES:]
    for outline in filter(lambda outline: not np.isnan(outline.corners).any(), shown):
        parts.append(_box(outline, size, unit, outline.marked or len(shown) <= _MOST_LABELS))
    parts += [_ring(centre, unit) for centre in rings]
    box = f"{-3 * unit:g} {-3 * unit:g} {width + 6 * unit:g} {height + 6 * unit:g}"
    return f'<svg class="picture" viewBox="{box}" role="img">{"".join(parts)}</svg>'


def _box(outline: Outline, size: np.ndarray, unit: float, labelled: bool) -> str:
    points = outline.corners.astype(float).clip(-10 * size, 11 * size)
    low, high = points.min(0).clip(0, size), points.max(0).clip(0, size)
    colour = _COLOURS[zlib.crc32(outline.name.encode(errors="replace")) % len(_COLOURS)]
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    parts = [
        f"<title>{escape(outline.name)} {outline.numbers}</title>",
        f'<path d="M{path}Z"/><polygon points="{path}"/>',  # a dark edge, for light images
    ]
    if outline.marked and (high - low).max() < 4 * unit:  # too small to see, or outside
        parts.append(_ring((low + high) / 2, unit))
        low = low - [0, 3 * unit]
    if labelled:
        anchor = "end" if low[0] > 0.75 * size[0] else "start"
        x, y = high[0] if anchor == "end" else low[0], max(low[1] - unit, unit)
        style = f'font-size="{3.4 * unit:g}" stroke-width="{0.7 * unit:g}" text-anchor="{anchor}"'
        parts.append(f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(outline.name)}</text>')
    style = 'class="marked"' if outline.marked else f'color="{colour}"'
    return f"<g {style}>{''.join(parts)}</g>"


def _ring(centre: np.ndarray, unit: float) -> str:
    return f'<circle class="marked" cx="{centre[0]:.1f}" cy="{centre[1]:.1f}" r="{2.5 * unit:g}"/>'
