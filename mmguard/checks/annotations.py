"""The faults that a data set's annotations hold before any transform has touched them.

A bad box in a batch may come from the sample's annotation, from another image that was mixed in,
or from an augmentation. This index is the evidence that tells them apart.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, NamedTuple, Sequence

import numpy as np

from mmguard.checks.boxes import BoxFormat, find_box_faults, show_box
from mmguard.checks.labels import LabelSpace
from mmguard.findings import Code

_ADJECTIVES = {
    Code.BOX_NONFINITE: "not finite",
    Code.BOX_INVERTED: "inverted",
    Code.BOX_DEGENERATE: "without area",
    Code.BOX_OUTSIDE: "outside the image",
}


class Annotation(NamedTuple):
    """One image as the data set loaded it. ``boxes`` are xyxy; the sequences are of one length."""

    file: str
    size: tuple[float, float]  # width, height; infinite if not annotated
    boxes: Sequence[Sequence[float]]
    labels: Sequence[int]


@dataclass
class AnnotationIndex:
    """Faulty annotations by image file, each described in a sentence.

    Attributes:
        complete: Whether every annotation was read. Only then does absence prove anything.
        mixes_images: Whether a sample may hold boxes of other images than its own, as in Mosaic.
    """

    bad_boxes: dict[str, str] = field(default_factory=dict)
    bad_labels: dict[str, str] = field(default_factory=dict)
    labels_seen: set[int] = field(default_factory=set)
    complete: bool = False
    mixes_images: bool = False

    def add(self, annotations: Iterable[Annotation], space: LabelSpace) -> None:
        for file, size, boxes, labels in annotations:
            array = np.array(boxes, dtype=np.float32).reshape(len(labels), 4)
            for row, code, _ in find_box_faults(array, BoxFormat.XYXY, size):
                if labels[row] not in space.ignored:
                    box = f"{space.name(labels[row])} box {show_box(array[row])}"
                    self.bad_boxes.setdefault(file, f"{box}, which is {_ADJECTIVES[code]}")
            distinct = set(labels) - space.ignored
            self.labels_seen |= distinct
            for label in distinct:
                if not space.accepts(label):
                    self.bad_labels.setdefault(file, f"label {label}")
