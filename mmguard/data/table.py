"""A dataset's annotations in columns, whichever form they came in."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Callable, Sequence

import numpy as np

from mmguard.data.source import Form, Source
from mmguard.findings import Case, Code, Figure, Finding, Outline, Severity, counted
from mmguard.report.cases import Cases
from mmguard.report.problems import MAX_FIGURES, MAX_FILES, problem_in
from mmguard.targets.boxes import BoxFormat, corners, show_box

_MAX_OUTLINES = 200


class Filter(Enum):
    """A setting or a flag that makes the loader leave valid boxes out."""

    IMAGE_SIZE = auto()
    BOX_SIZE = auto()
    CROWD = auto()
    DIFFICULT = auto()
    IGNORE = auto()


@dataclass
class Table:
    """``files`` and ``sizes`` have a row for each image, and the other arrays one for each box.

    Attributes:
        files: Relative to the source's ``image_root``, and empty if not known.
        sizes: Width and height; infinite where they are not annotated.
        categories: The names in the annotations.
        labels: The label that the loader gives each of those, or -1.
        image: The row of the box's image, or -1 if there is none.
        category: The index of its name in ``categories``, or -1.
        given: Its numbers as the file has them.
        boxes: The same as the loader reads them, in ``form``.
        ids: What the file calls it.
        unread: Whether it is too malformed to be judged.
        groups: The supercategories. Some exports add theirs as a category without boxes.
        image_ids: What the file calls each image, if anything.
        areas: Each box's, if the format has them.
        extents: For some boxes, by row, the x, y, width and height of their polygons.
        dropped: The boxes that the loader leaves out, by reason. A box counts for the first.
        ignored: Likewise, those that it keeps only as regions to ignore.
        dropped_images: Likewise.
        filters: For some of these reasons, the filter behind it.
    """

    source: Source
    files: Sequence[str]
    sizes: np.ndarray
    categories: Sequence[str]
    labels: np.ndarray
    image: np.ndarray
    category: np.ndarray
    given: np.ndarray
    boxes: np.ndarray
    ids: Sequence[Any]
    unread: np.ndarray
    form: BoxFormat = BoxFormat.XYXY
    noun: str = "annotation"
    groups: Sequence[Any] = ()
    image_ids: Sequence[Any] = ()
    areas: np.ndarray | None = None
    extents: dict[int, np.ndarray] = field(default_factory=dict)
    dropped: dict[str, np.ndarray] = field(default_factory=dict)
    ignored: dict[str, np.ndarray] = field(default_factory=dict)
    dropped_images: dict[str, np.ndarray] = field(default_factory=dict)
    filters: dict[str, Filter] = field(default_factory=dict)

    @property
    def listed(self) -> np.ndarray:
        """Which boxes are of an image that is there, and of a class in the class list."""
        return (self.image >= 0) & (lookup(self.labels, self.category, -1) >= 0)

    @property
    def used_images(self) -> np.ndarray:
        return ~union(self.dropped_images, len(self.files))

    @property
    def used(self) -> np.ndarray:
        """Which boxes reach the model as objects."""
        lost = union(self.dropped, len(self.image)) | union(self.ignored, len(self.image))
        return ~lost & lookup(self.used_images, self.image, False)

    def image_sizes(self) -> np.ndarray:
        """Return each box's image size, infinite where that is unknown or no size at all."""
        known = np.where((self.sizes > 0).all(1, keepdims=True), self.sizes, np.inf)
        return lookup(known, self.image, np.inf)

    def path(self, image: int) -> str:
        return os.path.join(self.source.image_root, self.files[image])

    def name(self, row: int) -> str:
        return self.categories[self.category[row]] if self.category[row] >= 0 else "no class"

    def describe(self, row: int) -> str:
        image = self.image[row]
        location = f" in {self.files[image] or f'sample {image}'}" if image >= 0 else ""
        return f"{self.noun} {self.ids[row]!r} ({self.name(row)}){location}"

    def case(self, image: int, row: int | None, text: str) -> Case:
        """Return the place of a box, or with a ``row`` of None that of an image."""
        holder, key = self.source.ann_file, None if row is None else self.ids[row]
        if image < 0:
            return Case(holder, key, None, text, holder)
        if self.source.form is Form.VOC:
            holder = os.path.join(self.source.xml_root, f"{self.image_ids[image]}.xml")
        image_id = self.image_ids[image] if self.image_ids else None
        return Case(self.path(image) if self.files[image] else holder, key, image_id, text, holder)

    def figure(self, image: int, marked: np.ndarray | None = None) -> Figure:
        rows = np.flatnonzero(self.image == image)
        marks = np.zeros(len(rows), bool) if marked is None else marked[rows]
        first = np.argsort(~marks, kind="stable")[:_MAX_OUTLINES]
        outlines = [
            Outline(
                polygon, self.name(row), show_box(self.given[row]), bool(mark), str(self.ids[row])
            )
            for row, mark, polygon in zip(
                rows[first], marks[first], corners(self.boxes[rows[first]], self.form)
            )
        ]
        loading, (width, height) = self.source.loading, self.sizes[image].tolist()
        return Figure(
            self.path(image), (width, height), outlines, loading.rotates, loading.point_columns
        )

    def about_boxes(
        self,
        severity: Severity,
        code: Code,
        hit: np.ndarray,
        what: str,
        say: Callable[[int], str],
        *details: str,
        **more: Any,
    ) -> list[Finding]:
        """Describe the boxes that ``hit`` selects, if any. ``say`` continues "annotation 7 ..."."""
        rows = np.flatnonzero(hit)
        if not len(rows):
            return []
        images = np.unique(self.image[rows])
        images = images[images >= 0]
        cases = Cases(
            rows, lambda row: self.case(self.image[row], row, f"{self.describe(row)} {say(row)}.")
        )
        subject = f"{counted(len(rows), 'box', 'boxes')} {what} in {self.source.title}"
        more["files"] = tuple(map(self.path, images[:MAX_FILES]))
        more["figures"] = tuple(self.figure(image, hit) for image in images[:MAX_FIGURES])
        return [problem_in(cases, severity, code, subject, *details, **more)]

    def about_images(
        self,
        severity: Severity,
        code: Code,
        images: Sequence[int] | np.ndarray,
        what: str,
        say: Callable[[int], str],
        *details: str,
        shown: bool = True,
        **more: Any,
    ) -> list[Finding]:
        """The same for images, by their rows. ``shown`` is whether a picture would help."""
        if not len(images):
            return []
        noun = "point cloud" if self.source.loading.point_columns else "image"
        cases = Cases(images, lambda row: self.case(row, None, f"{self.path(row)} {say(row)}."))
        share = f"{len(images):,} of {counted(len(self.files), noun)}"
        subject = f"{share} {what} in {self.source.title}"
        more["files"] = tuple(map(self.path, images[:MAX_FILES]))
        more["figures"] = tuple(map(self.figure, images[: MAX_FIGURES if shown else 0]))
        return [problem_in(cases, severity, code, subject, *details, **more)]


def lookup(values: np.ndarray, rows: np.ndarray, otherwise: Any) -> np.ndarray:
    """Return ``values[rows]``, with ``otherwise`` for a row of -1."""
    padded = np.concatenate([values, np.full((1, *values.shape[1:]), otherwise, values.dtype)])
    return padded.T.take(rows, -1).T  # by column, like the boxes


def union(masks: dict[str, np.ndarray], length: int) -> np.ndarray:
    return np.logical_or.reduce([np.zeros(length, bool), *masks.values()])
