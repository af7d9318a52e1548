"""Recognise a file, or single boxes in it, that are probably in another format than the loader
expects.

Polygons tell, where there are any. Otherwise it takes both kinds of evidence: many boxes leave
their image as the loader reads them, and hardly any does only when read the other way.
The result is a finding. It is no proof for any one box, so nothing is converted because of it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Iterator

import numpy as np

from mmguard.data.box_formats import (
    CENTRE,
    CORNERS,
    NORMALIZED,
    SIZES,
    SLACK,
    WORDS,
    Y_CORNERS,
    are_fractions,
    as_corners,
    fits,
    format_of,
    misses,
    sides_of,
)
from mmguard.data.source import Form
from mmguard.data.table import Table
from mmguard.findings import Code, Facts, Finding, Severity, counted, listing
from mmguard.targets.boxes import BoxFormat, show_box

_ODDS = 20  # boxes that speak for a format, for each that may speak against it
_FAR = 0.15  # of a side
_MOSTLY = 0.75  # fewer may differ from their polygons for being partly hidden
_MANY = 0.1  # of the boxes, as in a file to which another was appended
_OR_CUT_OFF = "So either every box is wrong, or the objects continue beyond the border."
_USUAL_MISTAKES = {SIZES: (CORNERS, Y_CORNERS, CENTRE), CORNERS: (SIZES, CENTRE)}
_FORMULAS = {
    (CORNERS, SIZES): "[x1, y1, x2 - x1, y2 - y1]",
    (CENTRE, SIZES): "[x - width / 2, y - height / 2, width, height]",
    (SIZES, CORNERS): "[x, y, x + width, y + height]",
}
_FRACTIONS = "fractions of the image"
_PEERS = 10  # the fewest boxes that show how large an object can be
_MARGIN = 1.25  # by which a side may be longer or shorter than any peer's


def find_mismatch(table: Table, image_sizes: np.ndarray) -> Finding | None:
    if table.form is not BoxFormat.XYXY:
        return None
    judged = np.isfinite(table.given).all(1) & np.isfinite(image_sizes).all(1)
    by_shape = _by_polygons if len(table.extents) >= 3 else _by_borders
    found = (find(table, image_sizes, judged) for find in (_fractions, _percents, by_shape))
    return next(filter(None, found), None)


def _formula(meant: str, read: str) -> str:
    return _FORMULAS.get((meant, read), WORDS[read])


def _fractions(table: Table, sizes: np.ndarray, judged: np.ndarray) -> Finding | None:
    small = judged & are_fractions(table.given)
    if small.sum() <= judged.sum() / 2 or not (table.given[small] % 1).any():
        return None
    names = [name + NORMALIZED for name in (CORNERS, SIZES, CENTRE)]
    share = {name: fits(table.given, name, sizes)[small].mean() for name in names}
    likely = [name for name in names if share[name] == max(share.values())]
    # Hardly a file in another format has all its boxes the right way round as corners.
    is_clear = len(likely) == 1 or (likely[0] == names[0] and small.sum() >= 20)
    meant = _format_of_polygons(table, sizes, NORMALIZED) or (likely[0] if is_clear else "")
    kind = f"They are probably {meant}."
    if not meant:
        kind = f"Their order is not clear. For FORMAT, write one of {listing(names)} (YOLO)."
    found = _report(
        table,
        sizes,
        small,
        "in fractions of the image, not in pixels,",
        "Read as pixels, they are smaller than one pixel, so nothing is learned from them.",
        f"Multiply by the image's width and height. {kind}",
    )
    return _with_format(found, table, meant)


def _percents(table: Table, sizes: np.ndarray, judged: np.ndarray) -> Finding | None:
    """All boxes end before 100, which is less than half of their images, and some get near it."""
    in_large = judged & (sizes >= 200).all(1)
    if in_large.sum() < _PEERS or (table.given[in_large] % 1).any(1).mean() < 0.5:
        return None
    reach = as_corners(table.given, format_of(table), sizes)[judged, 2:].max(0)
    if reach.min() < 60 or reach.max() > 100 + SLACK:
        return None
    found = _report(
        table,
        sizes,
        judged,
        "probably in percent of the image, not in pixels,",
        "Read as pixels, they all lie in the top left 100 x 100 pixels of their images.",
        "Look at them with --html. If they are in percent, as Label Studio keeps them, "
        "multiply by the image's width and height, and divide by 100.",
    )
    return found if reach.min() >= 90 else replace(found, severity=Severity.WARNING)


def _by_borders(table: Table, sizes: np.ndarray, judged: np.ndarray) -> Finding | None:
    read, total = format_of(table), int(judged.sum())
    hit = judged & ~fits(table.given, read, sizes)
    count = int(hit.sum())
    if count < 3:
        return None
    is_solid = (sides_of(as_corners(table.given, read, sizes)) > 0).all(1)
    misfits = {name: judged & ~fits(table.given, name, sizes) for name in _USUAL_MISTAKES[read]}
    for meant, misfit in sorted(misfits.items(), key=lambda item: item[1].sum()):
        # Small boxes seldom cross the border for being shifted by half their size.
        least = max(5, total / 200) if meant == CENTRE else max(3, total / 20)
        # A box that fits neither way is simply wrong, and tells nothing.
        pro, contra, left = (hit & ~misfit).sum(), (misfit & ~hit & is_solid).sum(), misfit.sum()
        if pro >= least and contra * _ODDS <= pro and left * 4 <= pro:
            is_sure = read == CORNERS or _is_beyond_doubt(table, sizes, hit & ~misfit, meant)
            others = f"only {left:,} do not" if left else "all do"
            found = _report(
                table,
                sizes,
                hit,
                f"that look like {WORDS[meant]}",
                f"Read as {WORDS[read]}, {count:,} of {counted(total, 'box', 'boxes')} do not fit "
                f"their image. Read the other way, {others}. "
                + ("So probably every box is wrong." if is_sure else _OR_CUT_OFF),
                "Look at them with --html. If that is their format, "
                f"convert each to {_formula(meant, read)}.",
            )
            found = found if is_sure else replace(found, severity=Severity.WARNING)
            return _with_format(found, table, meant)
    return None


def _is_beyond_doubt(table: Table, sizes: np.ndarray, hit: np.ndarray, meant: str) -> bool:
    """Boxes that are right may cross the border too: by a little, or on one side only."""
    given, least = table.given[hit], max(1, hit.sum() / 20)
    overhang = given[:, :2] + given[:, 2:] - sizes[hit]
    if meant == CENTRE:
        return bool((overhang > _FAR * given[:, 2:]).sum(0).min() >= least)
    areas = np.nan if table.areas is None else table.areas[hit]
    is_told = np.isclose(areas, sides_of(given).prod(1), rtol=0.01)
    return bool((is_told | (overhang > _FAR * sizes[hit]).any(1)).sum() >= least)


def _by_polygons(table: Table, sizes: np.ndarray, judged: np.ndarray) -> Finding | None:
    def say(row: int) -> str:
        return f"is {show_box(table.given[row])}, for a polygon in {show_box(table.extents[row])}"

    hit = np.zeros(len(judged), bool)
    hit[list(table.extents)] = _miss_polygons(table, sizes, SIZES)
    meant = _format_of_polygons(table, sizes)
    if not meant and hit.sum() <= len(table.extents) * _MOSTLY:
        return None
    fix = "Compute each box from its polygon, as x, y, width, height."
    (found,) = table.about_boxes(
        Severity.ERROR,
        Code.BOX_FORMAT,
        hit,
        f"that look like {WORDS[meant]}" if meant else "far from their own polygons",
        say,
        f"{len(table.extents)} boxes were compared. The others probably have the same problem.",
        fix=f"Convert each such box to {_formula(meant, SIZES)}." if meant else fix,
    )
    return _with_format(found, table, meant) if meant else found


def _format_of_polygons(table: Table, sizes: np.ndarray, ending: str = "") -> str:
    """Return the one in which those boxes meet their polygons that miss them as they stand."""
    if len(table.extents) < 3:
        return ""
    wrong = _miss_polygons(table, sizes, SIZES)
    if wrong.sum() < max(3, len(wrong) * _MANY):
        return ""
    names = (name + ending for name in WORDS)
    return next((n for n in names if _miss_polygons(table, sizes, n)[wrong].mean() < 0.1), "")


def _miss_polygons(table: Table, sizes: np.ndarray, name: str) -> np.ndarray:
    rows, extents = list(table.extents), np.array(list(table.extents.values()))
    return misses(as_corners(table.given[rows], name, sizes[rows]), extents)


def _with_format(found: Finding, table: Table, meant: str) -> Finding:
    source = table.source
    if source.form is Form.OTHER:  # its boxes are what the class has made of the file
        what = found.subject[: -len(f" in {source.title}")].rstrip(",")
        return replace(
            found,
            subject=f"{source.kind} gives {what}",
            details=(*found.details, "These are the boxes that the class returns, not the file's."),
        ).with_advice(f"{found.advice} Do that where {source.kind} reads the annotations.")
    return found.with_facts(box_format=(table.source.ann_file, meant or "FORMAT"))


def _report(
    table: Table, sizes: np.ndarray, hit: np.ndarray, what: str, evidence: str, fix: str
) -> Finding:
    say = partial(_in_image, table, sizes)
    return table.about_boxes(Severity.ERROR, Code.BOX_FORMAT, hit, what, say, evidence, fix=fix)[0]


def _in_image(table: Table, sizes: np.ndarray, row: int) -> str:
    return "is {}, in an image of {:g} x {:g}".format(show_box(table.given[row]), *sizes[row])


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
    read = format_of(table)
    for kind, hit in odd.items():
        how = _formula(kind, read) if kind in WORDS else "pixels"
        # Their areas keep --box-format from converting the other boxes too.
        is_told = (
            kind == CORNERS and hit.any() and _by_area(table, sides_of(table.given))[hit].all()
        )
        yield from table.about_boxes(
            Severity.WARNING,
            Code.BOX_FORMAT,
            hit & table.listed,
            f"probably in {WORDS.get(kind, kind)}",
            partial(_in_image, table, sizes),
            f"The other boxes are {WORDS[read]}, in pixels.",
            fix=f"Look at each box. If that is its format, convert it to {how}.",
            facts=Facts(box_format=(table.source.ann_file, kind) if is_told else None),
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
