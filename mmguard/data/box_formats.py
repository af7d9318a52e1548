"""The ways to write a box as four numbers, by the names that ``--box-format`` takes."""

from __future__ import annotations

import numpy as np

from mmguard.data.source import Form
from mmguard.data.table import Table

SLACK = 1.5  # pixels: for rounding, and for counting from 1
CORNERS, SIZES, CENTRE, Y_CORNERS, Y_SIZES = "xyxy", "xywh", "cxcywh", "yxyx", "yxhw"
NORMALIZED = "-normalized"  # the ending of a format in fractions of the image
WORDS = {
    CORNERS: "x1, y1, x2, y2",
    SIZES: "x, y, width, height",
    CENTRE: "centre x, y, width, height",
    Y_CORNERS: "y1, x1, y2, x2",
    Y_SIZES: "y, x, height, width",
}
FORMATS = (*WORDS, *(name + NORMALIZED for name in WORDS))


def format_of(table: Table) -> str:
    """Return the one that the loader expects."""
    return SIZES if table.source.form is Form.COCO else CORNERS


def as_corners(given: np.ndarray, name: str, sizes: np.ndarray) -> np.ndarray:
    """Return x1, y1, x2, y2 in pixels. ``sizes`` has the size of each box's image."""
    if name.endswith(NORMALIZED):
        return as_corners(given, name[: -len(NORMALIZED)], sizes) * np.tile(sizes, 2)
    if name in (Y_CORNERS, Y_SIZES):
        given = given[:, [1, 0, 3, 2]]
    first, second = given[:, :2], given[:, 2:]
    if name == CENTRE:
        return np.hstack([first - second / 2, first + second / 2])
    return np.hstack([first, first + second]) if name in (SIZES, Y_SIZES) else given


def sides_of(corners: np.ndarray) -> np.ndarray:
    return corners[:, 2:] - corners[:, :2]


def fits(given: np.ndarray, name: str, sizes: np.ndarray) -> np.ndarray:
    low, high = np.hsplit(as_corners(given, name, sizes), 2)
    return ((low >= -SLACK) & (low <= high) & (high <= sizes + SLACK)).all(1)


def are_fractions(given: np.ndarray) -> np.ndarray:
    return (np.abs(given) <= 1.01).all(1)


def misses(corners: np.ndarray, extents: np.ndarray) -> np.ndarray:
    """Return which boxes are far from the x, y, width and height of their masks."""
    corner, size = extents[:, :2], extents[:, 2:]
    gaps = np.maximum(np.abs(corners[:, :2] - corner), np.abs(corners[:, 2:] - corner - size))
    return (gaps > SLACK + size / 4).any(1)
