"""The box and the polygons of a COCO annotation, in the forms that converters give them."""

from __future__ import annotations

import math
import re
from typing import Any, Sequence

import numpy as np

from mmguard.check.repair.coco_file import Entry
from mmguard.check.repair.numbers import is_plain_number, tidy_number
from mmguard.data.fields import NUMBERS, as_number
from mmguard.data.masks import flaw_of

_COMPRESSED = re.compile("[0-o]*[0-O]")  # the characters of pycocotools' run lengths


def numbers_of(box: Any) -> list[Any]:
    """Return what a box holds, also if it is in one string, in an object or in more lists."""
    if isinstance(box, str):
        return re.split(r"[,;\s]+", box.strip("[]() "))
    items = list(box.values()) if isinstance(box, dict) else box if isinstance(box, list) else []
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


def plain_box(box: Any) -> list[float] | None:
    """Return it as four numbers, if it is that in another form. An object's order is not known."""
    items = numbers_of(box)
    if len(items) != 4 or isinstance(box, dict) or not all(map(is_plain_number, items)):
        return None
    return [tidy_number(as_number(item)) for item in items]


def plain_polygons(mask: list[Any]) -> list[Any]:
    """Return a list of flat lists, without the parts of under three points."""

    def is_points(part: Any) -> bool:
        return type(part) is list and all(type(p) is list and len(p) == 2 for p in part)

    is_one = set(map(type, mask)) <= NUMBERS or is_points(mask)
    parts = [mask] if is_one else mask
    parts = [[n for point in part for n in point] if is_points(part) else part for part in parts]
    return [part for part in parts if type(part) is not list or len(part) > 4]


def polygons(entry: Entry) -> list[np.ndarray]:
    mask: Any = entry.get("segmentation")
    is_sound = type(mask) is list and not flaw_of(mask)
    return [np.array(part, float).reshape(-1, 2) for part in mask] if is_sound else []


def outline_of(entry: Entry) -> list[float] | None:
    """Return x, y, width and height of its polygons or of its run-length mask."""
    mask: Any = entry.get("segmentation")
    if flaw_of(mask):
        return None
    if type(mask) is dict:
        box = _outline_of_runs(mask["counts"], mask["size"])
    else:
        xs, ys = ([n for part in mask for n in part[start::2]] for start in (0, 1))
        box = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    return (
        list(map(tidy_number, box)) if box and min(box[2:]) >= 1 and sum(box) < math.inf else None
    )


def _outline_of_runs(counts: Any, size: Any) -> list[float]:
    """pycocotools does not check its input, and would end the process on a wrong one."""
    from pycocotools import mask as masks

    is_size = type(size) is list and len(size) == 2 and all(type(n) is int for n in size)
    if not is_size or not 0 < min(size) <= max(size) < 2**16:
        return []
    runs = dict(counts=counts, size=size)
    if isinstance(counts, str):
        return masks.toBbox(runs).tolist() if _COMPRESSED.fullmatch(counts) else []
    if all(type(n) is int and n >= 0 for n in counts) and sum(counts) == size[0] * size[1]:
        return masks.toBbox(masks.frPyObjects(runs, *size)).tolist()
    return []


def rectangle(box: Sequence[float]) -> list[list[float]]:
    x, y, width, height = box
    return [list(map(tidy_number, [x, y, x + width, y, x + width, y + height, x, y + height]))]


def is_rectangle(entry: Entry) -> bool:
    """Return whether its mask only repeats its box, as many converters write it."""
    parts, outline = polygons(entry), outline_of(entry)
    if len(parts) != 1 or not outline or not np.allclose(outline, entry["bbox"], atol=1):
        return False
    return math.isclose(polygon_area(entry), outline[2] * outline[3], rel_tol=1e-3)


def polygon_area(entry: Entry) -> float:
    """By the shoelace formula."""
    parts = (part.T for part in polygons(entry))
    area = sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in parts)
    return tidy_number(float(area)) if 1 <= area < math.inf else 0


def box_area(entry: Entry) -> float:
    box: Any = entry.get("bbox")
    is_box = type(box) is list and len(box) == 4
    return tidy_number(as_number(box[2]) * as_number(box[3])) if is_box else math.nan
