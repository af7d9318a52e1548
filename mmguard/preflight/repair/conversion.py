"""Convert boxes from another format: where their own mask or area proves it, or the user says it.

That the other boxes of a file are wrong proves nothing about a box.
"""

from __future__ import annotations

import numpy as np

from mmguard.preflight.box_formats import (
    CORNERS,
    FORMATS,
    NORMALIZED,
    SIZES,
    SLACK,
    Y_CORNERS,
    as_corners,
    fits,
    format_of,
    sides_of,
)
from mmguard.preflight.repair.editor import FEW
from mmguard.preflight.repair.log import Reason
from mmguard.preflight.repair.state import State

_NEARLY_ALL = 0.9  # Where fewer boxes agree with their masks or areas, one may do so by chance.
_FAR = 1.1  # times an image's side
_LARGEST_FRACTION = 2  # of a box that goes on beyond the border


def convert(state: State, named: str) -> None:
    """``named`` is the format that the user gives for this file, if any."""
    given, read = state.table.given, format_of(state.table)
    formats = _by_masks(state)
    formats = np.where(formats == "", _by_areas(state), formats)
    is_open = (formats == "") & np.isfinite(given).all(1) & (given[:, 2:] > 0).all(1)
    by_word = is_open & _may_be_in(state, named) if named else np.zeros(len(given), bool)
    if state.mismatch and not by_word.any():
        # Converting only a part would leave a mixed file, in which no check finds the rest.
        as_read = as_corners(given, read, state.frames)
        for name in set(formats.tolist()) - {""}:
            if (is_open & (as_corners(given, name, state.frames) != as_read).any(1)).any():
                return
    for name in sorted(set(formats.tolist()) - {"", read}):
        _convert(state, formats == name, name, Reason.PROVED_FORMAT)
    if by_word.any():
        _convert(state, by_word, named, Reason.NAMED_FORMAT)


def _convert(state: State, hit: np.ndarray, name: str, reason: Reason) -> None:
    if name.endswith(NORMALIZED):
        state.editor.scale_shapes({row: state.frames[row].tolist() for row in np.flatnonzero(hit)})
    state.move(hit, as_corners(state.table.given, name, state.frames), reason)


def _by_masks(state: State) -> np.ndarray:
    """Return for each box the format in which it is the outline of its mask, or ""."""
    given, read = state.table.given, format_of(state.table)
    outlines = as_corners(state.outlines(np.arange(len(given))), SIZES, state.frames)
    formats, best = np.full(len(given), "", object), np.full(len(given), SLACK)
    for name in (*FORMATS, read):
        gaps = np.abs(as_corners(given, name, state.frames) - outlines).max(1, initial=0)
        is_better = gaps <= SLACK if name == read else gaps < best
        formats[is_better], best[is_better] = name, gaps[is_better]
    is_usable = np.isfinite(outlines + given).all(1) & (given[:, 2:] > 0).all(1)
    if (formats != "").sum() < _NEARLY_ALL * is_usable.sum():
        formats[formats != read] = ""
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


def _may_be_in(state: State, name: str) -> np.ndarray:
    """Leave out each image, and each file, whose boxes fit better as they stand."""
    given, read = state.table.given, format_of(state.table)
    if name.endswith(NORMALIZED):
        return (np.abs(given) <= _LARGEST_FRACTION).all(1) & np.isfinite(state.frames).all(1)
    as_read, as_named = (fits(given, each, state.frames) for each in (read, name))
    pro, contra = as_named & ~as_read, as_read & ~as_named
    is_solid = (sides_of(as_corners(given, name, state.frames)) > 0).all(1)
    if contra.sum() > pro.sum():
        return np.zeros(len(given), bool)
    return is_solid & (state.beside(contra) <= state.beside(pro))
