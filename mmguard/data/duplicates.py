"""Annotations that repeat an earlier one."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from mmguard.data.table import Table
from mmguard.findings import Code, Finding, Severity

_RARE = 1e-3  # of the boxes. COCO itself has a few.


def find_duplicates(table: Table, rest: Callable[[int], Any]) -> dict[int, int]:
    """Return, by row, the first one with the same image, class, box and ``rest``."""
    columns = table.image, table.category, *table.given.T
    with np.errstate(all="ignore"):
        keys = sum(
            column * weight for column, weight in zip(columns, np.sqrt([2, 3, 5, 7, 11, 13]))
        )
    order = np.argsort(keys)
    is_tie = keys[order[1:]] == keys[order[:-1]]
    rows = np.union1d(order[1:][is_tie], order[:-1][is_tie])
    rows = rows[(table.image[rows] >= 0) & (table.category[rows] >= 0)]
    firsts: dict[tuple[Any, ...], int] = {}
    found = {}
    for row, *values in zip(rows.tolist(), *(column[rows].tolist() for column in columns)):
        first = firsts.setdefault((*values, repr(rest(row))), row)
        if first != row:
            found[row] = first
    return found


def check_duplicates(table: Table, rest: Callable[[int], Any]) -> list[Finding]:
    found = find_duplicates(table, rest)
    hit = np.zeros(len(table.image), bool)
    hit[list(found)] = True
    hit &= table.listed
    return table.about_boxes(
        Severity.WARNING if hit.sum() >= _RARE * len(hit) else Severity.NOTE,
        Code.BOX_DUPLICATE,
        hit,
        "annotated twice",
        lambda row: f"repeats {table.noun} {table.ids[found[row]]!r}",
        "The model learns to find such an object twice."
        if table.source.trains
        else "A model finds such an object once, and the metric counts the other as missed.",
        fix="Remove the duplicate.",
    )
