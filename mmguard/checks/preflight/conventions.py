"""Recognise boxes that are written in another convention than their file's.

Each guess needs both kinds of evidence: many boxes make no sense as the loader reads them, and
hardly any is odd when read the other way.
"""

from __future__ import annotations

import numpy as np

from mmguard.checks.boxes import BoxFormat, show_box
from mmguard.checks.preflight.source import Form
from mmguard.checks.preflight.table import Table
from mmguard.findings import Code, counted
from mmguard.report.review import Problem, Severity

_SLACK = 1.5  # pixels
_ODDS = 20  # misfits as the loader reads them, for each that the other reading may leave
_CORNERS, _SIZES, _CENTRE = "x1, y1, x2, y2", "x, y, width, height", "centre x, y, width, height"
_CONVERSIONS = {
    (_CORNERS, _SIZES): "[x1, y1, x2 - x1, y2 - y1]",
    (_CENTRE, _SIZES): "[x - width / 2, y - height / 2, width, height]",
    (_SIZES, _CORNERS): "[x, y, x + width, y + height]",
}


def check_convention(table: Table, image_sizes: np.ndarray) -> list[Problem]:
    if table.form is not BoxFormat.XYXY:
        return []
    judged = np.isfinite(table.given).all(1) & np.isfinite(image_sizes).all(1)
    total = int(judged.sum())

    def report(hit: np.ndarray, what: str, evidence: str, fix: str) -> list[Problem]:
        def say(row: int) -> str:
            size = "{:g} x {:g}".format(*image_sizes[row])
            return f"is {show_box(table.given[row])}, in an image of {size}"

        return table.about_boxes(Severity.ERROR, Code.BOX_FORMAT, hit, what, say, evidence, fix=fix)

    fractions = judged & (np.abs(table.given) <= 1.01).all(1) & (table.given % 1 > 0).any(1)
    if fractions.sum() > total / 2:
        return report(
            fractions,
            "in fractions of the image, not in pixels,",
            "As pixels they are smaller than one, so nothing is learned from them.",
            "Multiply by the image's width and height. YOLO's x and y are also the box's centre.",
        )
    expected = _SIZES if table.source.form is Form.COCO else _CORNERS
    misfits = judged & ~_fits(table.given, image_sizes, expected)
    count = int(misfits.sum())
    for meant, read in _CONVERSIONS:
        # Small boxes seldom cross the border for being shifted by half their size.
        least = max(5, total / 200) if meant == _CENTRE else max(3, total / 20)
        if read != expected or count < least:
            continue
        left = int((judged & ~_fits(table.given, image_sizes, meant)).sum())
        if left * _ODDS <= count:
            return report(
                misfits,
                f"that show the file to have {meant},",
                f"Read as {read}, {count:,} of {counted(total, 'box', 'boxes')} do not fit their "
                f"image. Read as {meant}, {f'only {left:,} do not' if left else 'all do'}. So "
                "probably every box is wrong.",
                f"Convert each box to {_CONVERSIONS[meant, read]}.",
            )
    return []


def _fits(given: np.ndarray, image_sizes: np.ndarray, convention: str) -> np.ndarray:
    low, high = given[:, :2], given[:, 2:]
    if convention == _SIZES:
        high = low + high
    elif convention == _CENTRE:
        low, high = low - high / 2, low + high / 2
    return ((low >= -_SLACK) & (low <= high) & (high <= image_sizes + _SLACK)).all(1)
