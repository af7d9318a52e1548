"""Single boxes in another convention than the rest of their file."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from mmguard.check.rules.box_formats import formula
from mmguard.data.box_formats import (
    CORNERS,
    SIZES,
    WORDS,
    are_fractions,
    as_corners,
    fits,
    format_of,
    sides_of,
)
from mmguard.data.table import Table
from mmguard.findings import Code, Finding, Severity
from mmguard.targets.boxes import BoxFormat, show_box

_FRACTIONS = "fractions of the image"
_PEERS = 10  # the fewest boxes that show how large an object can be
_MARGIN = 1.25  # by which a side may be longer or shorter than any peer's


def find_odd_boxes(table: Table, sizes: np.ndarray) -> dict[str, np.ndarray]:
    """Return masks of them, by what they look like. For a file in its own convention."""
    if table.form is not BoxFormat.XYXY:
        return {}
    read, given = format_of(table), table.given
    other = CORNERS if read == SIZES else SIZES
    small = are_fractions(given)
    small[small] = (given[small] % 1).any(1) & (given[small, 2:] > 0).all(1)
    judged = np.isfinite(given).all(1) & np.isfinite(sizes).all(1) & ~small
    inside = fits(given, read, sizes)
    sides = sides_of(as_corners(given, other, sizes))
    possible = judged & fits(given, other, sizes) & (sides > 0).all(1)
    odd = possible & _by_area(table, sides)
    odd |= _by_size(table, possible & ~inside, judged & inside & ~odd, sides)
    return {_FRACTIONS: small, other: odd}


def check_odd_boxes(
    table: Table, sizes: np.ndarray, odd: dict[str, np.ndarray]
) -> Iterator[Finding]:
    def say(row: int) -> str:
        return "is {}, in an image of {:g} x {:g}".format(show_box(table.given[row]), *sizes[row])

    read = format_of(table)
    for kind, hit in odd.items():
        how = formula(kind, read) if kind in WORDS else "pixels"
        # Their areas keep --box-format from converting the other boxes too.
        is_told = (
            kind == CORNERS and hit.any() and _by_area(table, sides_of(table.given))[hit].all()
        )
        yield from table.about_boxes(
            Severity.WARNING,
            Code.BOX_FORMAT,
            hit & table.listed,
            f"probably in {WORDS.get(kind, kind)}",
            say,
            f"The other boxes are {WORDS[read]}, in pixels.",
            fix=f"Look at each. If it is so, convert it to {how}.",
            box_format=(table.source.ann_file, kind) if is_told else None,
        )


def _by_area(table: Table, sides: np.ndarray) -> np.ndarray:
    """Where a file's areas are those of its boxes, they tell how each box was meant."""
    if table.areas is None or not len(sides):
        return np.zeros(len(sides), bool)
    as_read, other = (
        np.abs(table.areas - pair.prod(1)) <= 0.01 * table.areas
        for pair in (table.given[:, 2:], sides)
    )
    return other & ~as_read & bool((as_read | other).mean() > 0.9)


def _by_size(table: Table, misfit: np.ndarray, sound: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """As read, such a box is inverted, or leaves its image and is unlike any other of its class."""
    odd = np.zeros(len(misfit), bool)
    if not misfit.any():
        return odd
    as_read = sides_of(as_corners(table.given, format_of(table), table.image_sizes()))
    peers = np.flatnonzero(sound & (as_read > 0).all(1))
    # The last row is for all classes, and stands in for those with few boxes.
    least, most = (np.full((len(table.categories) + 1, 2), limit) for limit in (np.inf, 0.0))
    order = peers[np.argsort(table.category[peers], kind="stable")]
    classes, starts, counts = np.unique(
        table.category[order], return_index=True, return_counts=True
    )
    if len(peers) < _PEERS:
        return odd
    for limits, extreme in (least, np.minimum), (most, np.maximum):
        limits[:] = extreme.reduce(as_read[peers])
        limits[classes[counts >= _PEERS]] = extreme.reduceat(as_read[order], starts)[
            counts >= _PEERS
        ]
    rows = np.flatnonzero(misfit)
    shortest, longest = least[table.category[rows]] / _MARGIN, most[table.category[rows]] * _MARGIN

    def is_usual(pairs: np.ndarray) -> np.ndarray:
        return ((pairs >= shortest) & (pairs <= longest)).all(1)

    odd[rows] = is_usual(sides[rows]) & ~is_usual(as_read[rows])
    return odd
