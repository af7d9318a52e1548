"""Find the fields that must lose a row when a box is dropped, beside the framework's own.

A field of the user's may be padded, refer to boxes by their index, or count them. So anything that
is not understood keeps the box in its batch.
"""

from __future__ import annotations

import enum
import os
from typing import Any, NamedTuple, Sequence

import numpy as np

from mmguard.targets.samples import Field, Sample


class OtherFields(NamedTuple):
    per_box: list[Field]
    unknown: list[str]


def sort_other_fields(samples: Sequence[Sample], index: int) -> OtherFields:
    """Sort those of ``samples[index]``. The other samples are the evidence."""
    counts = [max(map(len, sample.instances), default=0) for sample in samples]
    fields = [sample.other_fields() for sample in samples]
    found = OtherFields([], [])
    for name, field in fields[index].items():
        if _is_about_the_image(field.value, counts[index]):
            continue
        rows = [_count_rows(own[name].value) if name in own else None for own in fields]
        # If all samples have equally many boxes, any field may have that length by chance.
        if field.put and rows == counts and len(set(counts)) > 1:
            found.per_box.append(field)
        else:
            found.unknown.append(name)
    if not all(item.counts_agree for sample in samples for item in sample.instances):
        found.unknown.append("a field whose length differs from the number of boxes")
    return found


def is_square(value: Any) -> bool:
    """Such a field may have a column for each box as well."""
    shape: Sequence[int] = getattr(value, "shape", ())
    return len(shape) > 1 and shape[0] == shape[1]


def _is_about_the_image(value: Any, boxes: int) -> bool:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if type(value) is int:
        return value != boxes  # else it may be their count
    return value is None or isinstance(value, (str, bool, float, os.PathLike, enum.Enum, type))


def _count_rows(value: Any) -> int | None:
    """Return None for what cannot be cut by rows, or may hold the indices of boxes."""
    if isinstance(value, (list, tuple)):
        is_plain = type(value) in (list, tuple)
        return len(value) if is_plain and not _may_be_indices(value) else None
    if isinstance(value, (str, dict)) or getattr(value, "ndim", 1) == 0:
        return None
    if not (hasattr(value, "__len__") and hasattr(value, "__getitem__")):
        return None
    return None if len(value) > 1 and (is_square(value) or _may_be_indices(value)) else len(value)


def _may_be_indices(rows: Any) -> bool:
    """Flags are 0 or 1. Other whole numbers below the number of rows may point at a row."""
    values = rows.tolist() if getattr(rows, "ndim", None) == 1 else rows
    if not (isinstance(values, (list, tuple)) and values):
        return False
    are_whole = all(isinstance(value, (int, np.integer)) for value in values)
    return are_whole and max(values) < len(values) and not set(values) <= {0, 1}
