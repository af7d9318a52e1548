"""Find the annotation that each box comes from, after any pipeline.

The samples are drawn once more with the same random numbers, and with a serial number in place of
each label. Whatever crops, filters or mixes the boxes has to take their labels along.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple, Sequence

import numpy as np

from mmguard.data.table import Table
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.targets.samples import as_array

_FIRST = 1_000_000  # above any label, and exact in float32
_LABELS = "gt_bboxes_labels", "gt_labels"
_SLACK = 1.01  # pixels. The VOC loaders cut decimals off, and subtract 1.


class Origin(NamedTuple):
    """``annotation`` is its id as text, and empty if the box is in no table."""

    file: str
    annotation: str


class Tracer:
    """``wrap`` every transform of a pipeline, and then ask for the ``origin`` of a label."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._origins: list[Origin] = []
        self._images = {
            os.path.normpath(table.path(row)): (table, row)
            for table in tables
            for row in range(len(table.files))
        }

    def wrap(self, transform: Any) -> Any:
        return _Numbering(transform, self)

    def origin(self, label: float) -> Origin | None:
        index = int(label) - _FIRST
        return self._origins[index] if 0 <= index < len(self._origins) else None

    def number(self, record: dict[str, Any]) -> None:
        """Replace the labels that have just been loaded."""
        key, file = next(key for key in _LABELS if key in record), file_of(record)
        boxes = record.get("gt_bboxes", ())
        boxes, labels = as_array(getattr(boxes, "tensor", boxes)), record[key]
        if file and isinstance(labels, np.ndarray) and labels.shape == boxes.shape[:1]:
            record[key] = np.arange(len(labels)) + _FIRST + len(self._origins)
            self._origins += [Origin(file, name) for name in self._ids(file, boxes, labels)]

    def _ids(self, file: str, boxes: np.ndarray, labels: np.ndarray) -> list[str]:
        """Loaders keep no id. Each box takes the nearest annotation that is still free."""
        table, image = self._images.get(os.path.normpath(file), (None, -1))
        if table is None or table.boxes.shape[1:] != boxes.shape[1:]:
            return [""] * len(boxes)
        rows, ids = np.flatnonzero(table.image == image), []
        is_lost = np.logical_or.reduce([rows < 0, *(m[rows] for m in table.dropped.values())])
        rows = rows[~is_lost]
        for box, label in zip(boxes, labels):
            gaps = np.nan_to_num(np.abs(table.boxes[rows] - box).max(1), nan=np.inf)
            # Where one object is annotated twice, the label tells which this is.
            other = table.labels[table.category[rows]] != label
            near = [n for n in np.lexsort((gaps, other)) if gaps[n] <= _SLACK][:1]
            ids.append(str(table.ids[rows[near[0]]]) if near else "")
            rows = np.delete(rows, near)
        return ids


class _Numbering:
    def __init__(self, transform: Any, tracer: Tracer) -> None:
        self._transform, self._tracer = transform, tracer

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_transform"), name)

    def __call__(self, given: Any) -> Any:
        had_labels = any(key in given for key in _LABELS)
        result = self._transform(given)
        if not had_labels and isinstance(result, dict) and any(key in result for key in _LABELS):
            self._tracer.number(result)
        return result
