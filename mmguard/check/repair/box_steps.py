"""The repairs of boxes. Each holds back where the boxes around one point to another fault."""

from __future__ import annotations

import numpy as np

from mmguard.check.repair.editor import FEW, are_strays
from mmguard.check.repair.log import Reason
from mmguard.check.repair.state import State
from mmguard.check.rules.box_formats import find_odd_boxes
from mmguard.data.box_formats import CORNERS, as_corners, fits, format_of, misses
from mmguard.data.duplicates import find_duplicates
from mmguard.data.table import lookup
from mmguard.findings import Code
from mmguard.targets.boxes import mask_box_faults

_SEVERAL = 3  # boxes of one image, which are no longer a slip
_MANY_CROSSING = 0.05  # of a file's boxes


def outline(state: State) -> None:
    if state.table.extents and not state.mismatch:
        faults = _faults(state)[0]
        hit = faults[Code.BOX_NONFINITE] | faults[Code.BOX_DEGENERATE]
        inverted = np.flatnonzero(faults[Code.BOX_INVERTED])
        # Where the turned box is the polygon's, turning keeps the annotator's own numbers.
        hit[inverted] = misses(_turned(state)[inverted], state.outlines(inverted))
        boxes = {row: state.editor.outline(row) for row in np.flatnonzero(hit).tolist()}
        state.editor.set_boxes({row: box for row, box in boxes.items() if box}, Reason.OUTLINED)


def turn(state: State) -> None:
    """Many inverted boxes come of a wrong conversion, unless their polygons say otherwise."""
    if state.mismatch:
        return
    faults, odd = _faults(state)
    hit, turned = faults[Code.BOX_INVERTED], _turned(state)
    rows, times = np.flatnonzero(hit), state.beside(hit)
    are_many = (times >= _SEVERAL) & (2 * times > state.beside(np.ones_like(hit)))
    doubtful = hit & (are_many | (state.beside(odd) > 0) | ~fits(turned, CORNERS, state.frames))
    if doubtful.sum() * 2 > len(rows) or not are_strays(len(rows), len(hit)):
        doubtful = hit.copy()
    if state.table.extents:
        doubtful[rows] &= np.isnan(state.outlines(rows)).any(1)
    state.move(hit & ~doubtful, turned, Reason.INVERTED)


def drop(state: State) -> None:
    editor = state.editor
    reasons = dict.fromkeys(find_duplicates(state.table, editor.fields), Reason.DUPLICATE)
    faults, odd = _faults(state)
    unexplained = odd | faults[Code.BOX_INVERTED]
    if not state.mismatch and are_strays(int(unexplained.sum()), len(odd)):
        for hit, reason in (
            (faults[Code.BOX_NONFINITE], Reason.MALFORMED),
            (faults[Code.BOX_DEGENERATE], Reason.FLAT),
            (_lone(state, faults[Code.BOX_OUTSIDE]), Reason.OUTSIDE),
        ):
            rows = np.flatnonzero(hit).tolist() if are_strays(int(hit.sum()), len(hit)) else []
            reasons.update({row: reason for row in rows if not editor.is_recoverable(row)})
    editor.drop_boxes(dict(sorted(reasons.items())))


def complete(state: State) -> None:
    if not state.mismatch:
        state.editor.complete()


def _lone(state: State, outside: np.ndarray) -> np.ndarray:
    """Where other boxes cross the border too, they were probably drawn in another frame."""
    crossing = ~outside & (state.table.boxes[:, 2:] > 1.02 * state.frames).any(1)
    lone = outside & (state.beside(crossing) == 0) & (state.beside(outside) < _SEVERAL)
    are_few_crossing = crossing.sum() <= max(FEW, _MANY_CROSSING * len(crossing))
    return lone & bool(are_few_crossing and lone.sum() * 2 >= outside.sum())


def _faults(state: State) -> tuple[dict[Code, np.ndarray], np.ndarray]:
    """Return those that are certain, and the boxes that may be in another format."""
    table = state.table
    is_known = (table.sizes == state.real) | np.isinf(table.sizes)
    sizes = np.where(is_known.all(1, keepdims=True), state.real, np.inf)
    odd = np.logical_or.reduce(list(find_odd_boxes(table, table.image_sizes()).values()))
    faults = mask_box_faults(table.boxes, table.form, lookup(sizes, table.image, np.inf))
    # A size of -1 stands for "no box", and a side of 0 stays 0 however it is turned.
    sides = np.abs(table.boxes[:, 2:] - table.boxes[:, :2])
    is_void = faults[Code.BOX_INVERTED] & ((sides.max(1, initial=0) <= 1) | (sides == 0).any(1))
    faults[Code.BOX_INVERTED] &= ~is_void
    faults[Code.BOX_DEGENERATE] |= is_void
    return {code: mask & ~odd for code, mask in faults.items()}, odd


def _turned(state: State) -> np.ndarray:
    ends = np.hsplit(as_corners(state.table.given, format_of(state.table), state.frames), 2)
    return np.hstack([np.minimum(*ends), np.maximum(*ends)])
