"""Recognise boxes that are written in another convention than their file's.

Polygons settle it, where there are any. Otherwise a guess needs both kinds of evidence: many boxes
leave their image as the loader reads them, and hardly any does when read the other way.
"""

from __future__ import annotations

import numpy as np

from mmguard.annotations.source import Form
from mmguard.annotations.table import Table
from mmguard.findings import Code, counted
from mmguard.report.problems import Problem, Severity
from mmguard.targets.boxes import BoxFormat, show_box

SLACK = 1.5  # pixels: for rounding, and for counting from 1
_ODDS = 20  # misfits as the loader reads them, for each that the other reading may leave
_MOSTLY = 0.75  # fewer may differ from their polygons for being partly hidden
_CORNERS, _SIZES, _CENTRE = "x1, y1, x2, y2", "x, y, width, height", "centre x, y, width, height"
# By what the loader expects, and then by what may have been meant.
_CONVERSIONS = {
    _SIZES: {
        _CORNERS: "[x1, y1, x2 - x1, y2 - y1]",
        _CENTRE: "[x - width / 2, y - height / 2, width, height]",
    },
    _CORNERS: {_SIZES: "[x, y, x + width, y + height]"},
}


def check_convention(table: Table, image_sizes: np.ndarray) -> list[Problem]:
    """Return one problem at most."""
    if table.form is not BoxFormat.XYXY:
        return []
    judged = np.isfinite(table.given).all(1) & np.isfinite(image_sizes).all(1)
    by_shape = _by_polygons if len(table.extents) >= 3 else _by_borders
    return _fractions(table, image_sizes, judged) or by_shape(table, image_sizes, judged)


def _fractions(table: Table, sizes: np.ndarray, judged: np.ndarray) -> list[Problem]:
    small = judged & (np.abs(table.given) <= 1.01).all(1)
    if small.sum() <= judged.sum() / 2 or not (table.given[small] % 1).any():
        return []
    return _report(
        table,
        sizes,
        small,
        "in fractions of the image, not in pixels,",
        "As pixels they are smaller than one, so nothing is learned from them.",
        "Multiply by the image's width and height. YOLO's x and y are also the box's centre.",
    )


def _by_borders(table: Table, sizes: np.ndarray, judged: np.ndarray) -> list[Problem]:
    def misfits(convention: str) -> np.ndarray:
        low, high = _read_as(table.given, convention)
        return judged & ~((low >= -SLACK) & (low <= high) & (high <= sizes + SLACK)).all(1)

    read = _SIZES if table.source.form is Form.COCO else _CORNERS
    hit, total = misfits(read), int(judged.sum())
    count = int(hit.sum())
    for meant, conversion in _CONVERSIONS[read].items():
        # Small boxes seldom cross the border for being shifted by half their size.
        least = max(5, total / 200) if meant == _CENTRE else max(3, total / 20)
        if count < least:
            continue
        left = int(misfits(meant).sum())
        if left * _ODDS <= count:
            return _report(
                table,
                sizes,
                hit,
                f"that look like {meant}",
                f"Read as {read}, {count:,} of {counted(total, 'box', 'boxes')} do not fit their "
                f"image. Read the other way, {f'only {left:,} do not' if left else 'all do'}. So "
                "probably every box is wrong.",
                f"Convert each box to {conversion}.",
            )
    return []


def _by_polygons(table: Table, sizes: np.ndarray, judged: np.ndarray) -> list[Problem]:
    rows, extents = list(table.extents), np.array(list(table.extents.values()))
    corner, size = extents[:, :2], extents[:, 2:]

    def misses(convention: str) -> np.ndarray:
        low, high = _read_as(table.given[rows], convention)
        gaps = np.maximum(np.abs(low - corner), np.abs(high - corner - size))
        return (gaps > SLACK + size / 4).any(1)

    def say(row: int) -> str:
        return f"is {show_box(table.given[row])}, for a polygon in {show_box(table.extents[row])}"

    hit = np.zeros(len(judged), bool)
    hit[rows] = misses(_SIZES)
    if hit.sum() <= len(rows) * _MOSTLY:
        return []
    meant = next((name for name in _CONVERSIONS[_SIZES] if misses(name).mean() < 0.1), "")
    fix = "Compute each box from its polygon, as x, y, width, height."
    return table.about_boxes(
        Severity.ERROR,
        Code.BOX_FORMAT,
        hit,
        f"that look like {meant}" if meant else "far from their own polygons",
        say,
        f"That is of {len(rows)} that were compared, so probably every box is wrong.",
        fix=f"Convert each box to {_CONVERSIONS[_SIZES][meant]}." if meant else fix,
    )


def _read_as(given: np.ndarray, convention: str) -> tuple[np.ndarray, np.ndarray]:
    first, second = given[:, :2], given[:, 2:]
    if convention == _CENTRE:
        return first - second / 2, first + second / 2
    return first, first + second if convention == _SIZES else second


def _report(
    table: Table, sizes: np.ndarray, hit: np.ndarray, what: str, evidence: str, fix: str
) -> list[Problem]:
    def say(row: int) -> str:
        return "is {}, in an image of {:g} x {:g}".format(show_box(table.given[row]), *sizes[row])

    return table.about_boxes(Severity.ERROR, Code.BOX_FORMAT, hit, what, say, evidence, fix=fix)
