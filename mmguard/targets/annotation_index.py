"""The faults that a dataset's annotations hold before any transform has touched them.

A bad box in a batch may come from the sample's annotation, from another image that was mixed in,
from an image of another size than annotated, or from an augmentation. This index is the evidence
that tells them apart.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Iterable, NamedTuple, Sequence

import numpy as np

from mmguard.boundary import ignoring_errors
from mmguard.findings import Code
from mmguard.targets.boxes import BoxFormat, find_box_faults, is_clipped, show_box
from mmguard.targets.labels import LabelSpace

_SECONDS = 60
ADJECTIVES = {
    Code.BOX_NONFINITE: "not finite",
    Code.BOX_INVERTED: "inverted",
    Code.BOX_DEGENERATE: "without area",
    Code.BOX_OUTSIDE: "outside the image",
}


class Annotation(NamedTuple):
    """One image as the dataset loaded it. ``boxes`` are xyxy; the sequences are of one length."""

    file: str
    size: tuple[float, float]  # width, height; infinite if not annotated
    boxes: Sequence[Sequence[float]]
    labels: Sequence[int]
    mask_file: str | None = None


class Flaw(NamedTuple):
    label: int
    text: str  # "RBC box [1, 1, 1, 1], which is without area"
    at_border: bool = False  # whether it may reach a batch looking like a clipped box


class Extent(NamedTuple):
    size: tuple[float, float]  # as annotated
    needed: tuple[float, float]  # an image no larger than this has a box wholly outside


@dataclass
class AnnotationIndex:
    """What is known of the annotations, by image file.

    Attributes:
        complete: Whether every annotation was read. Only then does absence prove anything.
        is_unread: Whether the dataset has annotations that could not be read.
        mixes_images: Whether a sample may hold parts of other images than its own, as in Mosaic.
        mask_files: The semantic mask of each image that has one.
    """

    bad_boxes: dict[str, list[Flaw]] = field(default_factory=dict)
    bad_labels: dict[str, list[Flaw]] = field(default_factory=dict)
    extents: dict[str, Extent] = field(default_factory=dict)
    labels_seen: set[int] = field(default_factory=set)
    complete: bool = False
    is_unread: bool = False
    images: int = 0
    images_with_boxes: int = 0
    mixes_images: bool = False
    mask_files: dict[str, str] = field(default_factory=dict)

    @property
    def share_with_boxes(self) -> float | None:
        return self.images_with_boxes / self.images if self.images and not self.is_unread else None

    @classmethod
    def read(cls, annotations: Iterable[Annotation], space: LabelSpace) -> AnnotationIndex:
        """Take as many as can be had in a minute, and without an error."""
        index, deadline = cls(is_unread=True), time.monotonic() + _SECONDS
        with ignoring_errors():
            for annotation in annotations:
                if time.monotonic() > deadline:
                    return index
                index.add([annotation], space)
            index.is_unread = False
            index.complete = bool(index.labels_seen)  # or they come from elsewhere
        return index

    def add(self, annotations: Iterable[Annotation], space: LabelSpace) -> None:
        for file, size, boxes, labels, mask_file in annotations:
            file = file or f"sample {self.images}"
            if mask_file:
                self.mask_files[file] = mask_file
            self.images += 1
            self.images_with_boxes += bool(labels)
            array = np.array(boxes, dtype=np.float32).reshape(len(labels), 4)
            if boxes:
                needed = max(box[0] for box in boxes), max(box[1] for box in boxes)
                self.extents[file] = Extent(size, needed)
            for row, code, _ in find_box_faults(array, BoxFormat.XYXY, size):
                if labels[row] not in space.ignored:
                    box = f"{space.name(labels[row])} box {show_box(array[row])}"
                    at_border = code is Code.BOX_OUTSIDE or is_clipped(array[row], size)
                    flaw = Flaw(labels[row], f"{box}, which is {ADJECTIVES[code]}", at_border)
                    self.bad_boxes.setdefault(file, []).append(flaw)
            distinct = set(labels) - space.ignored
            self.labels_seen |= distinct
            for label in distinct:
                if not space.accepts(label):
                    self.bad_labels.setdefault(file, []).append(Flaw(label, f"label {label}"))
