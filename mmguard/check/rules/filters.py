"""Count every image and box of a file: used, or left out for one reason."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from mmguard.check.result import DatasetSummary, DropReason
from mmguard.data.source import Source
from mmguard.data.table import Table, lookup
from mmguard.findings import Code, Finding, Fix, Severity, counted
from mmguard.report.problems import problem

_LARGE_SHARE = 0.25
# Words of the reasons that a setting or a flag causes, each with what to do.
_SILENT = {
    "(min_size)": "Lower min_size in the dataset's filter_cfg. On 2.x, enlarge the images.",
    "pixels, which": "Lower the dataset's bbox_min_size, or on 2.x its min_size.",
    "crowds": "Set 'iscrowd' to 0, unless the box holds many objects.",
    "difficult": "Set <difficult> to 0 for the objects that should count.",
    "'ignore'": "Take 'ignore' off the annotations that should count.",
}


def apply_filters(table: Table) -> None:
    """Note the images that the stock COCO and VOC loaders leave out."""
    filters, lost = table.source.filters, table.dropped_images
    if filters.empty:  # even a box that is dropped keeps its image in
        annotated = np.bincount(table.image[table.listed], minlength=len(table.files)) > 0
        lost["without a box of a listed class (filter_empty_gt)"] = ~annotated
    side = filters.image_side
    if side:
        lost[f"in an image under {side:g} pixels (min_size)"] = (table.sizes < side).any(1)
    indices = filters.indices
    if indices is not None:
        rows = np.flatnonzero(table.used_images)
        if isinstance(indices, int):
            rows = rows[:indices] if indices >= 0 else rows[indices:]
        else:
            rows = rows[[index for index in indices if -len(rows) <= index < len(rows)]]
        lost["not among the indices"] = ~np.isin(np.arange(len(table.files)), rows)


def summarise(table: Table) -> DatasetSummary:
    images, boxes = np.ones(len(table.files), bool), np.ones(len(table.image), bool)
    reasons = []

    def lose(reason: str, of_images: np.ndarray | bool, of_boxes: np.ndarray) -> None:
        drop = DropReason(reason, int((images & of_images).sum()), int((boxes & of_boxes).sum()))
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


def check_summary(summary: DatasetSummary, is_whole: bool) -> Iterator[Finding]:
    """``is_whole``: it is all that is trained or validated on.

    A part or a test set may be without boxes.
    """
    if summary.images_left and (summary.boxes_left or not (summary.boxes or is_whole)):
        return
    details = [
        f"It has {counted(summary.images, 'image')} and {counted(summary.boxes, 'box', 'boxes')}."
    ]
    for drop in sorted(summary.drops, key=lambda drop: -drop.boxes - drop.images)[:3]:
        lost = counted(drop.boxes, "box", "boxes") if drop.boxes else counted(drop.images, "image")
        details.append(f"Left out: {lost} {drop.reason}.")
    most = max(summary.drops, key=lambda drop: drop.boxes).reason if summary.drops else ""
    known = (advice for sign, advice in _SILENT.items() if sign in most)
    yield problem(
        Severity.ERROR,
        Code.DATA_EMPTY,
        f"no {'box' if summary.images_left else 'image'} of {summary.file} is left",
        *details,
        fix=next(known, "Remove the cause of that.") if most else "Is this the right file?",
        files=(summary.file,),
    )


def check_filters(summary: DatasetSummary, source: Source) -> Iterator[Finding]:
    """Name a setting or a flag that takes a large share of the boxes."""
    for drop in summary.drops if summary.boxes_left else ():
        sign = next((sign for sign in _SILENT if sign in drop.reason), None)
        if sign and drop.boxes >= max(4, _LARGE_SHARE * summary.boxes):
            key = dict(zip(_SILENT, source.size_keys)).get(sign)
            yield problem(
                Severity.WARNING,
                Code.BOX_FILTERED,
                f"{drop.boxes / summary.boxes:.0%} of the boxes of {summary.file} are left out",
                f"{counted(drop.boxes, 'box is', 'boxes are')} {drop.reason}.",
                fix=_SILENT[sign],
                fixes=[Fix(changes={f"{source.key_path}.{key}": 1} if key else {})],
                count=drop.boxes,
                settings=(source.setting,) * bool(key),
            )
