"""One split of a dataset with a detector's predictions, in columns. All of the audit reads this.

Every box is x, y, width, height in float64, in pixels of the original image, counted from 0. So a
COCO box is as in its file, and a VOC box is its corners less 1, as the loader reads it.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Sequence, Union

import numpy as np

from mmguard.data.source import Form, Loading
from mmguard.data.table import Filter, Table

Id = Union[int, float, str]  # as the annotation file has it


@dataclass
class Images:
    """One row for each image, also for those without annotations.

    Attributes:
        ids: COCO's ``id``, or the name in VOC's list.
        files: The name that the annotations give, such as COCO's ``file_name``.
        paths: Where to open it, or "" if the folder of the images is not known.
        annotation_files: The COCO file or the XML file that holds its boxes. It is "" for a
            dataset that only its own loader can read.
        sizes: Width and height; NaN where they are not known.
        scales: The factor by which the test pipeline resizes it; NaN where that is not known.
    """

    ids: Sequence[Id]
    files: Sequence[str]
    paths: Sequence[str]
    annotation_files: Sequence[str]
    sizes: np.ndarray
    scales: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def rows(self) -> dict[tuple[str, Id, str], int]:
        """Return the row of each image, by its annotation file, its id and its file."""
        return {
            key: row for row, key in enumerate(zip(self.annotation_files, self.ids, self.files))
        }


@dataclass
class Annotations:
    """One row for each labelled box, in the order of the file. All numbers are finite.

    Attributes:
        ids: COCO's ``id``. Otherwise the number of the object in its image, counted from 1.
        image: Its row in ``Images``.
        category: Its index in ``Split.categories``.
        areas: COCO's ``area``, which decides its size class. Otherwise width times height.
        crowd: COCO's ``iscrowd``: a region in which predictions of its class do not count.
        difficult: VOC's ``difficult``, or another loader's flag for a box that no metric counts.
        ignored: COCO's ``ignore``. Training leaves it out, but pycocotools counts it.
    """

    ids: Sequence[Id]
    image: np.ndarray
    category: np.ndarray
    boxes: np.ndarray
    areas: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray
    ignored: np.ndarray

    def __len__(self) -> int:
        return len(self.image)

    @property
    def counted(self) -> np.ndarray:
        """Which boxes the metric expects the model to find."""
        return ~(self.crowd | self.difficult)

    @property
    def ordinary(self) -> np.ndarray:
        """Which boxes have none of the three flags."""
        return self.counted & ~self.ignored


class Predictions(NamedTuple):
    """One row for each predicted box, in any order. All numbers are finite.

    ``image`` and ``category`` are as in ``Annotations``.
    """

    image: np.ndarray
    category: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray


NO_PREDICTIONS = Predictions(np.zeros(0, int), np.zeros(0, int), np.zeros((0, 4)), np.zeros(0))


class Overlaps(NamedTuple):
    """One row for each prediction and annotation that intersect, whatever their classes.

    Attributes:
        prediction, annotation: Their rows.
        iou: Their intersection over their union.
        inside: The share of the prediction that lies in the annotation, as used for crowds.
    """

    prediction: np.ndarray
    annotation: np.ndarray
    iou: np.ndarray
    inside: np.ndarray


@dataclass
class Split:
    """``name`` is "train" or "val". The splits of one audit have the same ``categories``."""

    name: str
    categories: Sequence[str]
    images: Images
    annotations: Annotations
    predictions: Predictions = NO_PREDICTIONS
    loading: Loading = Loading()  # noqa: RUF009
    _overlaps: Overlaps | None = field(default=None, init=False, repr=False)

    @property
    def overlaps(self) -> Overlaps:
        """Computed at the first use. For other boxes, make a copy with ``dataclasses.replace``."""
        if self._overlaps is None:
            self._overlaps = _overlaps(self.predictions, self.annotations, len(self.images))
        return self._overlaps


class Trend(Enum):
    """What the run's log shows of its mAP at the end. The value says that."""

    RISING = "In the log, the mAP was still rising at the end."
    FLAT = "In the log, the mAP had stopped rising, so a longer run will hardly help."
    UNKNOWN = ""


class Predicted(NamedTuple):
    """The splits with their predictions, val first. ``notes`` are whole sentences for the user."""

    splits: Sequence[Split]
    inputs: dict[str, str]
    notes: Sequence[str] = ()
    trend: Trend = Trend.UNKNOWN


def split_of(name: str, table: Table, categories: Sequence[str]) -> Split:
    """Return the annotations of these classes, without predictions. Rows of images are kept."""
    source, count = table.source, len(table.files)
    indices = {category: index for index, category in enumerate(categories)}
    category = np.array([indices.get(c, -1) for c in table.categories] + [-1])[table.category]
    with np.errstate(all="ignore"):
        from_corners = np.hstack([table.boxes[:, :2], table.boxes[:, 2:] - table.boxes[:, :2]])
    boxes = table.given if source.form is Form.COCO else from_corners
    rows = np.flatnonzero((table.image >= 0) & (category >= 0) & np.isfinite(boxes).all(1))
    boxes = np.ascontiguousarray(boxes[rows], float)
    areas = boxes[:, 2] * boxes[:, 3]
    if table.areas is not None:
        areas = np.where(np.isfinite(table.areas[rows]), table.areas[rows], areas)
    flags = {kind: np.zeros(len(rows), bool) for kind in Filter}
    for reason, mask in {**table.dropped, **table.ignored}.items():
        if reason in table.filters:
            flags[table.filters[reason]] |= mask[rows]
    holders = [source.ann_file if source.form is Form.COCO else ""] * count
    if source.form is Form.VOC:
        holders = [os.path.join(source.xml_root, f"{stem}.xml") for stem in table.image_ids]
    images = Images(
        table.image_ids or range(count),
        table.files,
        [table.path(row) for row in range(count)],
        holders,
        np.where(np.isfinite(table.sizes) & (table.sizes > 0), table.sizes, np.nan),
        np.full(count, np.nan),
    )
    annotations = Annotations(
        [table.ids[row] for row in rows],
        table.image[rows],
        category[rows],
        boxes,
        areas,
        crowd=flags[Filter.CROWD],
        difficult=flags[Filter.DIFFICULT] | flags[Filter.BOX_SIZE],
        ignored=flags[Filter.IGNORE],
    )
    return Split(name, categories, images, annotations, loading=source.loading)


def id_text(key: object) -> str:
    """So that 7, 7.0 and "7" are the same."""
    return str(int(key) if isinstance(key, float) and key.is_integer() else key)


def paired_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row, or one row with all. It is 0 for a box that is empty or unknown."""
    far = np.minimum(first[:, :2] + first[:, 2:], second[:, :2] + second[:, 2:])
    shared = (far - np.maximum(first[:, :2], second[:, :2])).clip(0).prod(1)
    union = first[:, 2:].prod(1) + second[:, 2:].prod(1) - shared
    return np.divide(shared, union, out=np.zeros(len(shared)), where=shared > 0)


def rows_by(key: np.ndarray, count: int) -> list[np.ndarray]:
    """Return, for each key from 0 to ``count - 1``, the rows that have it, in their order."""
    order = np.argsort(key, kind="stable")
    return np.split(order, np.searchsorted(key[order], np.arange(1, count)))[:count]


def _overlaps(predictions: Predictions, annotations: Annotations, images: int) -> Overlaps:
    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros(0))]
    for ours, theirs in zip(rows_by(predictions.image, images), rows_by(annotations.image, images)):
        if len(ours) and len(theirs):
            x, y, width, height = predictions.boxes[ours].T[:, :, None]
            left, top, across, down = annotations.boxes[theirs].T
            shared_x = np.minimum(x + width, left + across) - np.maximum(x, left)
            shared_y = np.minimum(y + height, top + down) - np.maximum(y, top)
            i, j = np.nonzero((shared_x > 0) & (shared_y > 0))
            shared, own = shared_x[i, j] * shared_y[i, j], (width * height)[i, 0]
            union = own + (across * down)[j] - shared
            parts.append((ours[i], theirs[j], shared / union, shared / own))
    return Overlaps(*map(np.concatenate, zip(*parts)))
