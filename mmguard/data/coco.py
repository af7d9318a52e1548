"""Read a COCO file as MMDetection's loader would, without failing where that does."""

from __future__ import annotations

import reprlib
import sys
from contextlib import suppress
from typing import Any, Iterator

import numpy as np

from mmguard.data import ids, masks
from mmguard.data.duplicates import check_duplicates
from mmguard.data.fields import NUMBERS, Section, kind_of
from mmguard.data.source import Source
from mmguard.data.table import Filter, Table, lookup
from mmguard.data.text import Unreadable, read_json
from mmguard.findings import Code, Finding, Severity, listing
from mmguard.report.problems import problem

if sys.version_info >= (3, 8):
    from importlib import metadata
else:
    import importlib_metadata as metadata

_ID = {str, *NUMBERS}, "a whole number"
_NAME = {str}, "a string"
_IGNORED, _CROWDS = "marked 'ignore'", "crowds, which are only ignored"


def read_coco(source: Source, content: Any = None) -> tuple[Table, list[Finding]]:
    """Raises ``Unreadable``. ``content`` is the parsed file, if someone already holds it."""
    problems: list[Finding] = []
    if content is None:
        content = read_json(source.ann_file)
    images, categories, boxes = (
        Section(source.ann_file, name, entries, problems) for name, entries in lists_of(content)
    )
    image_ids, category_ids, box_ids = (s.column("id", *_ID) for s in (images, categories, boxes))
    image_link = ids.Link("image", image_ids, boxes.column("image_id", *_ID))
    category_link = ids.Link("category", category_ids, boxes.column("category_id", *_ID))
    names = list(map(str, categories.values("name")))
    _check_names(categories)
    listed = np.array([name in source.names or not source.names for name in names], bool)
    given, unread = boxes.boxes()
    with np.errstate(all="ignore"):
        xyxy = np.hstack([given[:, :2], given[:, :2] + given[:, 2:]])
    sizes = np.stack([images.numbers("width"), images.numbers("height")], 1)
    table = Table(
        source,
        [name or "" for name in images.column("file_name", *_NAME)],
        np.where(np.isnan(sizes), np.inf, sizes),
        names,
        np.where(listed, np.cumsum(listed) - 1, -1),  # in the file's order, not the list's
        image_link.rows,
        category_link.rows,
        given,
        xyxy,
        box_ids,
        unread,
        groups=[
            group for name, group in zip(names, categories.values("supercategory")) if group != name
        ],
        image_ids=image_ids,
    )
    table.extents = masks.sample_extents(boxes.entries)
    area = table.areas = boxes.numbers("area")
    _follow_loader(table, boxes, area, image_link.shadowed)
    crowds = boxes.values("iscrowd")
    if "0" in crowds:
        boxes.reject("iscrowd", "0 or 1", lambda value: value != "0", "The loader reads it as 1.")
    elif source.metric.coco and None in crowds:
        boxes.reject("iscrowd", "0 or 1", lambda value: value is not None, "The metric needs it.")
    if source.metric.coco and "info" not in content:
        problems += _check_info(source)
    problems += ids.check_ids(table, image_link, category_link)
    problems += _check_areas(table, area)
    problems += check_duplicates(table, lambda row: _gist(boxes.entries[row]))
    if source.loading.masks or source.metric.masks:
        problems += masks.check_masks(table, boxes.values("segmentation"))
    return table, problems


def _gist(entry: dict[str, Any]) -> Any:
    """Return what else tells two objects with one box apart."""
    flags = (bool(entry.get(key)) for key in ("iscrowd", "ignore"))
    return [entry.get("segmentation") or None, entry.get("keypoints"), *flags]


def _check_names(categories: Section) -> None:
    """The loader needs the key. With a null there, it only finds no such class."""
    effect, severity = "The loader fails on this.", Severity.ERROR
    if all("name" in entry for entry in categories.entries):
        effect = "A class list cannot contain it, so its boxes are dropped."
        severity = Severity.WARNING
    categories.reject("name", _NAME[1], lambda v: type(v) in (str, int), effect, severity)


def lists_of(content: Any) -> list[tuple[str, Any]]:
    if not isinstance(content, dict):
        raise Unreadable(f"holds {kind_of(content)}, but COCO needs an object")
    for name in ("images", "categories"):
        if name not in content:
            keys = listing(map(reprlib.repr, content), 6) or "nothing"
            raise Unreadable(f"has no {name!r}, so it is not COCO. It has {keys}")
    return [(name, content.get(name, [])) for name in ("images", "categories", "annotations")]


def _follow_loader(table: Table, boxes: Section, area: np.ndarray, shadowed: np.ndarray) -> None:
    """Note what ``CocoDataset`` leaves out, which is the same in both generations."""
    low, high, sizes = table.boxes[:, :2], table.boxes[:, 2:], table.given[:, 2:]
    with np.errstate(all="ignore"):
        inside = np.minimum(high, lookup(table.sizes, table.image, np.inf)) - np.maximum(low, 0)
        table.dropped = {
            "of an image that is not in the file": table.image < 0,
            "of a category that is not in the file": table.category < 0,
            "of a class that is not in the class list": ~table.listed,
            "malformed": table.unread,
            _IGNORED: boxes.flags("ignore"),
            "not finite": np.isnan(inside).any(1),
            "without width or height": ~(sizes > 0).all(1),
            "outside the image": ~(inside > 0).all(1),
            "less than a pixel wide or high": (sizes < 1).any(1),
            "with an 'area' of 0": area <= 0,
        }
    table.ignored = {_CROWDS: boxes.flags("iscrowd")}
    table.filters = {_IGNORED: Filter.IGNORE, _CROWDS: Filter.CROWD}
    table.dropped_images = {"with the id of a later image": shadowed}


def needs_info() -> str:
    """Return pycocotools' version, if it is one that fails on a file without 'info'."""
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version("pycocotools")
        return version if version in ("2.0.9", "2.0.10") else ""
    return ""


def _check_info(source: Source) -> Iterator[Finding]:
    if needs_info():
        yield problem(
            Severity.ERROR,
            Code.ANNOTATION_FORM,
            f"{source.ann_file} has no 'info'",
            f"pycocotools {needs_info()} fails on that, after inference.",
            fix='Add "info": {} to the file, or install another release of pycocotools.',
            files=(source.ann_file,),
        )


def _check_areas(table: Table, area: np.ndarray) -> list[Finding]:
    *earlier, flat = table.dropped.values()
    return table.about_boxes(
        Severity.WARNING,
        Code.ANNOTATION_FORM,
        flat & ~np.logical_or.reduce(earlier),
        "with an 'area' of 0",
        lambda row: "is {:g} x {:g}, but has area {:g}".format(*table.given[row, 2:], area[row]),
        "The loader drops such boxes silently.",
        fix="Set 'area' to the mask's area, or to width times height.",
    )
