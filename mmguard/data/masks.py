"""The polygons and run-length masks of a COCO file, where masks are trained on or scored."""

from __future__ import annotations

import math
from itertools import chain
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from mmguard.data.table import Table, union
from mmguard.findings import Code, Finding, Severity

_ABSENT = "has no segmentation"
_SAMPLE = 200


def check_masks(table: Table, masks: Sequence[Any]) -> Iterator[Finding]:
    source, flaws = table.source, list(map(flaw_of, masks))
    for row in np.flatnonzero([type(mask) is dict for mask in masks]):
        flaws[row] = flaws[row] or _misfit(table, row, masks[row]["size"])
    hit = np.fromiter(map(bool, flaws), bool, len(flaws)) & table.listed
    if not source.metric.masks:  # which reads even those that the loader drops
        hit &= ~union(table.dropped, len(hit))
    if not hit.any():
        return
    unusable = hit.copy()
    unusable[hit] = [not _has_a_healthy_part(masks[row]) for row in np.flatnonzero(hit)]
    if source.trains:
        table.ignored["without a usable mask"] = unusable
    rows = np.flatnonzero(hit)
    fatal = any(flaws[row] == _ABSENT for row in rows)
    if source.metric.masks:  # pycocotools tells polygons from boxes by the length of the first
        fatal = unusable.any() or any(_is_short(masks[row][0]) for row in rows)
    effect = "The pipeline leaves out that part or that object, or fails on its image."
    fix = "Give each polygon three points or more, as [[x1, y1, x2, y2, x3, y3]], or remove it."
    if all(flaws[row] == _ABSENT for row in np.flatnonzero(table.listed)):
        effect, severity = "No object has a mask, but the config asks for masks.", Severity.ERROR
        fix = "Use a config without a mask head, with_mask or 'segm', or export the masks too."
    elif not source.trains and fatal:
        effect, severity = "Evaluation fails on that.", Severity.ERROR
    else:
        severity = Severity.WARNING
    yield from table.about_boxes(
        severity, Code.MASK_INVALID, hit, "with a bad mask", flaws.__getitem__, effect, fix=fix
    )


def sample_extents(annotations: Sequence[Mapping[str, Any]]) -> dict[int, np.ndarray]:
    """Return x, y, width and height of the polygons of some annotations, from all over the file."""
    extents = {}
    for row in range(0, len(annotations), len(annotations) // _SAMPLE + 1):
        mask = annotations[row].get("segmentation")
        if type(mask) is list and not flaw_of(mask):
            points = np.array(list(chain(*mask)), float).reshape(-1, 2)
            if np.ptp(points, axis=0).min() > 1:
                extents[row] = np.r_[points.min(0), np.ptp(points, axis=0)]
    # Some converters write one placeholder for all.
    return extents if len({tuple(extent) for extent in extents.values()}) > 1 else {}


def flaw_of(mask: Any) -> str:
    if not mask:
        return _ABSENT
    if type(mask) is dict:
        is_valid = isinstance(mask.get("counts"), (list, str)) and "size" in mask
        return "" if is_valid else "has a run-length mask without 'counts' or 'size'"
    if type(mask) is not list:
        return "has a segmentation that is neither polygons nor a run-length mask"
    for polygon in mask:
        if type(polygon) is not list:
            return "has a flat list as its segmentation, not a list of polygons"
        if len(polygon) < 6 or len(polygon) % 2:
            return f"has a polygon of {len(polygon)} numbers"
        try:
            if not math.isfinite(sum(polygon, 0.0)):
                return "has a polygon that is not finite"
        except (TypeError, OverflowError):
            return "has a polygon of something other than numbers"
    return ""


def _misfit(table: Table, row: int, size: Any) -> str:
    if table.image[row] < 0:
        return ""
    width, height = table.sizes[table.image[row]].tolist()
    if size == [height, width] or math.isinf(width + height):
        return ""
    return f"has a mask of size {str(size)[:40]}, in an image of [{height:g}, {width:g}]"


def _has_a_healthy_part(mask: Any) -> bool:
    return type(mask) is list and any(not flaw_of([polygon]) for polygon in mask)


def _is_short(polygon: Any) -> bool:
    return type(polygon) is not list or len(polygon) <= 4
