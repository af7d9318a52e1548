"""Read an annotation file, and count its images and boxes: used, or left out for one reason."""

from __future__ import annotations

import gc
import os
from contextlib import contextmanager
from typing import Any, Iterator, NamedTuple

import numpy as np

from mmguard.data.coco import read_coco
from mmguard.data.layouts import other_folders, other_format
from mmguard.data.source import Form, Source
from mmguard.data.table import Filter, Table, lookup
from mmguard.data.text import Misencoded, Unreadable, misencoded
from mmguard.data.voc import read_voc
from mmguard.findings import Code, Finding, Severity
from mmguard.report.problems import problem


class DropReason(NamedTuple):
    reason: str
    images: int
    boxes: int
    cause: Filter | None = None


class DatasetSummary(NamedTuple):
    """What one annotation file holds, and why some of it is not used."""

    splits: tuple[str, ...]
    file: str
    images: int
    boxes: int
    drops: tuple[DropReason, ...]

    @property
    def images_left(self) -> int:
        return self.images - sum(drop.images for drop in self.drops)

    @property
    def boxes_left(self) -> int:
        return self.boxes - sum(drop.boxes for drop in self.drops)


def read_source(source: Source, content: Any = None) -> tuple[Table | None, list[Finding]]:
    """Read a COCO or VOC file. ``content`` is COCO's parsed file, if someone already holds it."""
    try:
        with without_collections():
            table, findings = (
                read_coco(source, content) if source.form is Form.COCO else read_voc(source)
            )
    except Misencoded as why:
        return None, [misencoded(source.ann_file, str(why))]
    except Unreadable as why:
        return None, [other_format(source) or _unreadable(source, why)]
    if source.form is Form.VOC:
        misplaced = other_folders(source, table.image_ids) or other_format(source)
        if misplaced:
            return None, [misplaced]
    _apply_filters(table)
    return table, findings


def summarise(table: Table) -> DatasetSummary:
    images, boxes = np.ones(len(table.files), bool), np.ones(len(table.image), bool)
    reasons = []

    def lose(reason: str, of_images: np.ndarray | bool, of_boxes: np.ndarray) -> None:
        counts = int((images & of_images).sum()), int((boxes & of_boxes).sum())
        drop = DropReason(reason, *counts, table.filters.get(reason))
        images[of_images], boxes[of_boxes] = False, False
        if drop.images or drop.boxes:
            reasons.append(drop)

    for reason, mask in table.dropped.items():
        lose(reason, False, mask)
    for reason, mask in table.dropped_images.items():
        lose(reason, mask, lookup(mask, table.image, False))
    for reason, mask in table.ignored.items():
        lose(reason, False, mask)
    source = table.source
    return DatasetSummary((source.split,), source.title, len(images), len(boxes), tuple(reasons))


def _apply_filters(table: Table) -> None:
    """Note the images that the stock COCO and VOC loaders leave out."""
    filters, lost = table.source.filters, table.dropped_images
    if filters.empty:  # even a box that is dropped keeps its image in
        annotated = np.bincount(table.image[table.listed], minlength=len(table.files)) > 0
        lost["without a box of a listed class (filter_empty_gt)"] = ~annotated
    side = filters.image_side
    if side:
        reason = f"in an image under {side:g} pixels (min_size)"
        lost[reason], table.filters[reason] = (table.sizes < side).any(1), Filter.IMAGE_SIZE
    indices = filters.indices
    if indices is not None:
        rows = np.flatnonzero(table.used_images)
        if isinstance(indices, int):
            rows = rows[:indices] if indices >= 0 else rows[indices:]
        else:
            rows = rows[[index for index in indices if -len(rows) <= index < len(rows)]]
        lost["not among the indices"] = ~np.isin(np.arange(len(table.files)), rows)


def _unreadable(source: Source, why: Unreadable) -> Finding:
    path, fix, details = source.ann_file, "Export the file again, or fix it there.", []
    if not os.path.isfile(path):
        fix = "Set data_root and ann_file. Relative paths start at the folder that you run from."
        if "\\" in path and os.path.isfile(path.replace("\\", "/")):
            fix = "Write the path with / in place of \\."
        elif source.split == "test":
            details.append(
                "Training does not need this file. If you have no test set, reuse the val settings."
            )
    return problem(
        Severity.ERROR,
        Code.FILE_UNREADABLE,
        f"{path} {why}",
        *details,
        fix=fix,
        settings=() if os.path.isfile(path) else (source.setting,),
        files=(path,),
    )


@contextmanager
def without_collections() -> Iterator[None]:
    """Parsing makes millions of objects and no cycle. Searching them would double its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
