"""What the page shows besides the findings: the data in numbers, the schedule, and samples."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

import numpy as np

from mmguard.check.failures import reason_of
from mmguard.check.page.samples import ShownSample, show_samples
from mmguard.check.project import Project
from mmguard.check.runner import ERRORS_FIRST
from mmguard.data.table import Table
from mmguard.integrations.mmdet.framework import Curve, Skipped
from mmguard.targets.boxes import BoxFormat, corners


class SplitStatistics(NamedTuple):
    """The boxes of one split that reach the model, as they are annotated.

    Attributes:
        title: "train", or "val, test" where these are the same.
        classes: The boxes of each class, in the order of the class list, also where there are none.
        unlisted: Those that are left out, as their class is not in that list.
        sizes: The square root of each box's area, or the cube root of its volume.
        ratios: Each box's width over its height; a cuboid's from above.
        per_image: The boxes of each image.
    """

    title: str
    classes: dict[str, int]
    unlisted: dict[str, int]
    sizes: np.ndarray
    ratios: np.ndarray
    per_image: np.ndarray
    is_3d: bool


@dataclass
class Overview:
    """Each ``no_...`` says why that part is missing, and follows "because"."""

    splits: list[SplitStatistics] = field(default_factory=list)
    curve: Curve | None = None
    no_curve: str = ""
    gpus: int = 1
    samples: list[ShownSample] = field(default_factory=list)
    no_samples: str = ""
    no_preprocessor: str = ""


def gather_overview(project: Project) -> Overview:
    """It adds no finding. A part that cannot be had is left out, with the reason."""
    overview = Overview(gpus=project.gpus or 1)
    for split in project.checked_splits():
        tables = [table for table in project.tables() if table.source.split == split]
        if tables:
            overview.splits.append(split_statistics(", ".join(project.same_splits(split)), tables))
    if "train" not in project.splits:
        overview.no_curve = overview.no_samples = "the config has no training dataset"
        return overview
    try:
        overview.curve = _curve(project)
    except Exception as error:  # the user's code is not always what mmguard expects
        overview.no_curve = reason_of(error)
    try:
        overview.samples, overview.no_preprocessor = show_samples(project)
    except Exception as error:
        overview.no_samples = reason_of(error)
    return overview


def _curve(project: Project) -> Curve:
    if project.checkpoint:
        raise Skipped("--checkpoint checks a test, not training")
    if not project.can_use("train"):
        raise Skipped(ERRORS_FIRST)
    curve = project.curve()
    if not (curve and curve.points):
        raise Skipped("the config has no learning rate or no schedule")
    return curve


def split_statistics(title: str, tables: Sequence[Table]) -> SplitStatistics:
    """``tables`` are all the parts of the split."""
    classes: Counter[str] = Counter()
    unlisted: Counter[str] = Counter()
    sides, sizes, per_image = [], [], []
    for table in tables:
        used, source = table.used & table.listed & ~table.unread, table.source
        classes.update(dict.fromkeys(source.names[: source.things or None], 0))
        classes.update(_count_names(table, used))
        unlisted.update(
            _count_names(table, (table.category >= 0) & (table.image >= 0) & ~table.listed)
        )
        extents = _extents(table.boxes[used], table.form)
        with np.errstate(all="ignore"):
            extents = extents[((extents > 0) & np.isfinite(extents)).all(1)]
        sizes.append((extents ** (1 / extents.shape[1])).prod(1))
        sides.append(extents[:, :2])
        per_image.append(
            np.bincount(table.image[used], minlength=len(table.files))[table.used_images]
        )
    width, height = np.concatenate(sides).T
    with np.errstate(all="ignore"):
        ratios = width / height
    is_3d = any(table.form is BoxFormat.CUBOID for table in tables)
    measures = np.concatenate(sizes), ratios, np.concatenate(per_image)
    return SplitStatistics(title, dict(classes), dict(unlisted), *measures, is_3d)


def _count_names(table: Table, rows: np.ndarray) -> Counter[str]:
    counts: Counter[str] = Counter()
    for name, count in zip(table.categories, np.bincount(table.category[rows]).tolist()):
        counts[str(name)] += count
    return +counts


def _extents(boxes: np.ndarray, form: BoxFormat) -> np.ndarray:
    """Return each box's width and height, or a cuboid's three sizes."""
    with np.errstate(all="ignore"):
        if form is BoxFormat.XYXY:
            return boxes[:, 2:].astype(float) - boxes[:, :2]
        if form is BoxFormat.CUBOID and len(boxes):
            return boxes[:, 3:6].astype(float)
        if not len(boxes):
            return np.zeros((0, 2))
        return np.linalg.norm(np.diff(corners(boxes, form)[:, :3], axis=1), axis=2)
