"""Convert boxes from another format: where their own mask or area proves it, or the user says it.

That the other boxes of a file are wrong proves nothing about a box.
"""

from __future__ import annotations

import numpy as np

from mmguard.check.repair.editor import FEW
from mmguard.check.repair.log import Reason
from mmguard.check.repair.state import State
from mmguard.data.box_formats import (
    CORNERS,
    FORMATS,
    NORMALIZED,
    SIZES,
    SLACK,
    Y_CORNERS,
    as_corners,
    fits,
    format_of,
    misses,
    sides_of,
)
from mmguard.findings import Code, Finding, Severity
from mmguard.targets.boxes import show_box

_NEARLY_ALL = 0.9  # Where fewer boxes agree with their masks or areas, one may do so by chance.
_FAR = 1.1  # times an image's side
_LARGEST_FRACTION = 2  # of a box that goes on beyond the border


def convert(state: State, named: str) -> list[Finding]:
    """``named`` is the user's word on the format, if any. Report the boxes that contradict it."""
    table, formats = state.table, _by_masks(state)
    formats = np.where(formats == "", _by_areas(state), formats)
    is_open = (formats == "") & np.isfinite(table.given).all(1)
    by_word = _may_be_in(state, named, is_open) if named else np.zeros(len(formats), bool)
    proved = sorted(set(formats.tolist()) - {"", format_of(table)})
    if state.mismatch and not by_word.any() and _would_leave_some(state, proved, is_open):
        proved = []
    for name in proved:
        _convert(state, formats == name, name, Reason.PROVED_FORMAT)
    if not named:
        return []
    _convert(state, by_word, named, Reason.NAMED_FORMAT)
    return table.about_boxes(
        Severity.WARNING,
        Code.BOX_FORMAT,
        is_open & ~by_word,
        f"not converted from {named}",
        lambda row: f"is {show_box(table.given[row])}",
        "In that format, they or other boxes of the same image would not fit.",
        fix="Look at them with --html. If this file is right, "
        "use --box-format only for the other files.",
    )


def _would_leave_some(state: State, names: list[str], is_open: np.ndarray) -> bool:
    """Converting only a part would leave a mixed file, in which no check finds the rest."""
    rows = is_open & (state.table.given[:, 2:] > 0).any(1)
    given, sizes = state.table.given[rows], state.frames[rows]
    as_read = as_corners(given, format_of(state.table), sizes)
    return any((as_corners(given, name, sizes) != as_read).any() for name in names)


def _convert(state: State, hit: np.ndarray, name: str, reason: Reason) -> None:
    if name.endswith(NORMALIZED):
        state.editor.scale_shapes({row: state.frames[row].tolist() for row in np.flatnonzero(hit)})
    state.move(hit, as_corners(state.table.given, name, state.frames), reason)


def _by_masks(state: State) -> np.ndarray:
    """Return for each box the format in which it is the outline of its mask, or ""."""
    given, read = state.table.given, format_of(state.table)
    extents = state.outlines(np.arange(len(given)))
    outlines = as_corners(extents, SIZES, state.frames)
    formats, best = np.full(len(given), "", object), np.full(len(given), SLACK)
    for name in (*FORMATS, read):
        gaps = np.abs(as_corners(given, name, state.frames) - outlines).max(1, initial=0)
        is_better = gaps <= SLACK if name == read else gaps < best
        formats[is_better], best[is_better] = name, gaps[is_better]
    is_usable = np.isfinite(outlines + given).all(1) & (given[:, 2:] > 0).all(1)
    unexplained = (is_usable & (formats == "")).sum()
    is_far = misses(as_corners(given, read, state.frames), extents)
    # The box of a partly hidden object may meet its mask in another format by chance.
    for name in set(formats.tolist()) - {"", read}:
        is_rare = (is_far & (formats == name)).sum() <= unexplained
        if is_rare or unexplained > (1 - _NEARLY_ALL) * is_usable.sum():
            formats[formats == name] = ""
    return formats


def _by_areas(state: State) -> np.ndarray:
    """The same by ``area``, which tells corners from sizes. The image must tell x from y."""
    given, areas = state.table.given, state.table.areas
    formats = np.full(len(given), "", object)
    if areas is None:
        return formats

    def have_area(sides: np.ndarray) -> np.ndarray:
        rounding = 0.01 * sides.sum(1)  # of corners with two decimals
        return (sides > 1).all(1) & (np.abs(sides.prod(1) - areas) <= rounding)

    def far_outside(name: str) -> int:
        ends = as_corners(given, name, state.frames)[:, 2:]
        return int((are_corners & (ends > _FAR * state.frames).any(1)).sum())

    as_sizes, as_corner_pairs = have_area(given[:, 2:]), have_area(sides_of(given))
    are_corners = as_corner_pairs & ~as_sizes
    is_usable = (areas > 0) & (given[:, 2:] > 1).all(1)
    if not are_corners.any() or (as_sizes | are_corners).sum() < _NEARLY_ALL * is_usable.sum():
        return formats  # An area of width times height may have been computed from a wrong box.
    formats[as_sizes] = SIZES
    for name, other in (CORNERS, Y_CORNERS), (Y_CORNERS, CORNERS):
        if not far_outside(name) and far_outside(other) >= min(FEW, are_corners.sum()):
            formats[are_corners] = name
    return formats


def _may_be_in(state: State, name: str, is_open: np.ndarray) -> np.ndarray:
    """Leave out a file that fits better as it stands, and an image that is only valid so."""
    given, read = state.table.given, format_of(state.table)
    if name.endswith(NORMALIZED):
        is_small = (np.abs(given) <= _LARGEST_FRACTION).all(1)
        return is_open & is_small & np.isfinite(state.frames).all(1)
    as_read, as_named = (is_open & fits(given, each, state.frames) for each in (read, name))
    pro, contra = as_named & ~as_read, as_read & ~as_named
    if contra.sum() > pro.sum():
        return np.zeros(len(given), bool)
    impossible = contra & (sides_of(as_corners(given, name, state.frames)) < 0).any(1)
    return is_open & ~impossible & (state.beside(impossible) <= state.beside(pro))
