"""Repair a copy of a COCO file."""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import replace
from typing import Any, Mapping, Sequence

import numpy as np

from mmguard.check.repair import coco_categories, coco_ids
from mmguard.check.repair.coco_categories import Classes
from mmguard.check.repair.coco_file import ANNOTATIONS, IMAGES, CocoFile, Entry, is_id
from mmguard.check.repair.coco_references import has_own_label
from mmguard.check.repair.coco_shapes import (
    box_area,
    is_rectangle,
    numbers_of,
    outline_of,
    plain_box,
    plain_polygons,
    polygon_area,
    polygons,
    rectangle,
)
from mmguard.check.repair.editor import Editor, NewBox, are_strays
from mmguard.check.repair.file_names import FileNames
from mmguard.check.repair.log import Reason
from mmguard.check.repair.numbers import as_flag, is_plain_number, tidy_number
from mmguard.data import masks
from mmguard.data.box_formats import misses
from mmguard.data.coco import needs_info, read_coco
from mmguard.data.fields import NUMBERS, as_number
from mmguard.data.ids import shift_of
from mmguard.data.source import Metric, Source
from mmguard.data.table import Table
from mmguard.data.text import MAX_JSON_BYTES, Unreadable, loads_utf8, read_bytes

_ONE = 1.01  # the most that a fraction of the image comes to


class CocoEditor(Editor):
    """Raises ``Unreadable``. ``categories`` are those of the original."""

    def __init__(self, source: Source, target: str, classes: Classes) -> None:
        super().__init__(source)
        self._target, self._classes = target, classes
        data = read_bytes(source.ann_file, MAX_JSON_BYTES)
        try:
            self._file = CocoFile(source, json.loads(data), self.changes)
        except UnicodeError as error:
            raise Unreadable("is not in UTF-8 or UTF-16") from error
        except (ValueError, RecursionError) as error:
            raise Unreadable("is not JSON") from error
        self.categories = list(map(dict, self._file.categories))
        self._shared_keys = set(next(iter(self._file.annotations), ())).intersection(
            *self._file.annotations
        )
        encoding = json.detect_encoding(data)
        if encoding != "utf-8" or not (data.isascii() or loads_utf8()):
            self._file.note(Reason.ENCODING, "encoding", encoding, "ascii")

    def tidy(self) -> None:
        file, source = self._file, self.source
        self._find_files()
        coco_ids.repair_links(file)
        if self._classes.order:
            coco_categories.adopt(file, source.names, self._classes.elsewhere)
            coco_categories.drop_project(file)
        coco_ids.drop_dangling(file)
        for image in file.images:
            self._unquote(IMAGES, image, "width", "height")
        for entry in file.annotations:
            self._unquote(ANNOTATIONS, entry, "area")
            box = entry.get("bbox")
            if (type(box) is not list or not set(map(type, box)) <= NUMBERS) and plain_box(box):
                file.set(ANNOTATIONS, entry, "bbox", plain_box(box), Reason.NUMBER)
            crowd = entry.get("iscrowd")
            if isinstance(crowd, str) and as_flag(crowd) is not None:
                file.set(ANNOTATIONS, entry, "iscrowd", as_flag(crowd), Reason.NUMBER)
            elif crowd is None and source.metric.coco:
                file.set(ANNOTATIONS, entry, "iscrowd", 0, Reason.FIELD)
        if source.loading.masks or source.metric.masks:
            self._tidy_polygons()
        if source.metric.coco and "info" not in file.content and needs_info():
            file.note(Reason.FIELD, "info", None, file.content.setdefault("info", {}))

    def table(self) -> Table:
        loading = self.source.loading._replace(masks=False)
        return read_coco(
            replace(self.source, loading=loading, metric=Metric()), self._file.content
        )[0]

    def uncertain_images(self, table: Table) -> np.ndarray:
        link = coco_ids.link_of(self._file, IMAGES)
        times, is_shifted = Counter(link.ids), bool(shift_of(link))
        return np.array([is_shifted or key is None or times[key] > 1 for key in link.ids], bool)

    def set_sizes(self, sizes: Mapping[int, tuple[int, int]]) -> None:
        for row, size in sizes.items():
            self._file.set_size(self._file.images[row], *size)

    def set_boxes(self, boxes: Mapping[int, list[float]], reason: Reason) -> None:
        for row, box in boxes.items():
            entry = self._file.annotations[row]
            # A converter that took the box for x, y, width, height has multiplied the wrong two.
            is_derived = math.isclose(as_number(entry.get("area")), box_area(entry), rel_tol=1e-3)
            self._file.set(ANNOTATIONS, entry, "bbox", box, reason)
            if is_derived and 0 < box_area(entry) != entry["area"]:
                self._file.set(ANNOTATIONS, entry, "area", box_area(entry), Reason.AREA)

    def has_class(self, name: str) -> bool:
        return name in coco_categories.names_of(self._file.categories)

    def relabel(self, names: Mapping[int, str]) -> None:
        file, ids = self._file, coco_categories.ids_by_name(self._file)
        for row, name in names.items():
            file.set(
                ANNOTATIONS, file.annotations[row], "category_id", ids[name], Reason.RELABELLED
            )

    def needs_mask(self, row: int | None, box: Sequence[float]) -> bool:
        if not (self.source.loading.masks or self.source.metric.masks):
            return False
        if row is None:
            return True
        entry, (x, y, width, height) = self._file.annotations[row], box
        outline, corners = outline_of(entry), np.array([[x, y, x + width, y + height]])
        return bool(outline and not is_rectangle(entry) and misses(corners, np.array([outline]))[0])

    def redraw(self, boxes: Mapping[int, Sequence[float]]) -> None:
        """A real mask stays, and so does its area."""
        file = self._file
        for row, box in boxes.items():
            entry = file.annotations[row]
            has_rectangle = is_rectangle(entry)
            file.set(ANNOTATIONS, entry, "bbox", list(map(tidy_number, box)), Reason.REDRAWN)
            if has_rectangle:
                file.set(ANNOTATIONS, entry, "segmentation", rectangle(box), Reason.FOLLOWS)
            is_of_box = has_rectangle or not entry.get("segmentation")
            if is_of_box and entry.get("area") != box_area(entry):
                file.set(ANNOTATIONS, entry, "area", box_area(entry), Reason.FOLLOWS)

    def add_boxes(self, boxes: Sequence[NewBox]) -> None:
        file, categories = self._file, coco_categories.ids_by_name(self._file)
        # Not the id of one that was dropped either, or the log would have two meanings for it.
        ids = [entry.get("id") for entry in file.annotations]
        ids = list(filter(is_id, ids + [change.place.annotation_id for change in self.changes]))
        fresh = (key for key in coco_ids.fresh_ids(ids) if not file.is_referred_to(key))
        kind = str if set(map(type, ids)) == {str} else int
        for (image, name, box), key in zip(boxes, fresh):
            entry = dict(id=kind(key), image_id=file.images[image]["id"], iscrowd=0)
            entry.update(category_id=categories[name], bbox=list(map(tidy_number, box)))
            entry.update(area=box_area(entry))
            if "segmentation" in self._shared_keys:
                entry.update(segmentation=[])
            file.add_annotation(entry, Reason.ADDED)

    def scale_shapes(self, sizes: Mapping[int, list[float]]) -> None:
        for row, size in sizes.items():
            entry = self._file.annotations[row]
            points, area = polygons(entry), as_number(entry.get("area"))
            if points and all(np.abs(part).max() <= _ONE for part in points):
                scaled = [list(map(tidy_number, (part * size).ravel().tolist())) for part in points]
                self._file.set(ANNOTATIONS, entry, "segmentation", scaled, Reason.FRACTIONS)
            if 0 < area <= _ONE and not math.isclose(area, box_area(entry), rel_tol=1e-3):
                pixels = tidy_number(area * size[0] * size[1])
                self._file.set(ANNOTATIONS, entry, "area", pixels, Reason.AREA)

    def outline(self, row: int) -> list[float] | None:
        return outline_of(self._file.annotations[row])

    def is_recoverable(self, row: int) -> bool:
        """As with a mask, keypoints, a field of the user's, or a fifth number such as an angle."""
        entry = self._file.annotations[row]
        box, mask = entry.get("bbox"), entry.get("segmentation")
        numbers = [item for item in numbers_of(box) if math.isfinite(as_number(item))]
        is_odd = len(numbers) >= 4 and not (type(box) is list and len(box) == 4)
        has_points = type(entry.get("keypoints")) is list and any(entry["keypoints"])
        has_runs = type(mask) is dict and not masks.flaw_of(mask)
        return is_odd or has_points or has_runs or has_own_label(entry, self._shared_keys)

    def fields(self, row: int) -> Any:
        text = json.dumps({**self._file.annotations[row], "id": None}, sort_keys=True)
        return json.loads(text, parse_int=float)

    def drop_boxes(self, reasons: Mapping[int, Reason]) -> None:
        coco_ids.drop_annotations(self._file, reasons)

    def drop_images(self, images: Mapping[int, Reason]) -> None:
        if not images:
            return
        file, owners = self._file, coco_ids.link_of(self._file, IMAGES).rows
        kept = {row for row in images if file.is_referred_to(file.images[row].get("id"))}
        for row in np.flatnonzero(np.isin(owners, list(images))).tolist():
            if file.is_referred_to(file.annotations[row].get("id")):
                kept.add(owners[row])
        images = {row: reason for row, reason in images.items() if row not in kept}
        file.drop(IMAGES, images)
        rows = np.flatnonzero(np.isin(owners, list(images))).tolist()
        self.drop_boxes(dict.fromkeys(rows, Reason.ORPHANED))

    def complete(self) -> None:
        file = self._file
        for entry in file.annotations:
            if not 0 < as_number(entry.get("area")) < math.inf:
                area = polygon_area(entry) or box_area(entry)
                if 0 < area < math.inf:
                    file.set(ANNOTATIONS, entry, "area", area, Reason.AREA)

    def finish(self) -> Source | None:
        file = self._file
        coco_categories.order(file, self._classes.order)
        coco_ids.renumber_annotations(file, self.source.metric.coco)
        if not self.changes:
            return None
        with open(self._target, "x", encoding="ascii") as copy:  # which every locale reads
            copy.write(json.dumps(file.content))
        return replace(self.source, ann_file=self._target)

    def _find_files(self) -> None:
        images = [image for image in self._file.images if isinstance(image.get("file_name"), str)]
        meant = FileNames().correct(self.source.image_root, [item["file_name"] for item in images])
        for image in images:
            if image["file_name"] in meant:
                self._file.set(IMAGES, image, "file_name", meant[image["file_name"]], Reason.PATH)

    def _unquote(self, section: str, entry: Entry, *keys: str) -> None:
        for key in keys:
            if type(entry.get(key)) is str and is_plain_number(entry[key]):
                number = tidy_number(as_number(entry[key]))
                self._file.set(section, entry, key, number, Reason.NUMBER)

    def _tidy_polygons(self) -> None:
        file, empty = self._file, []
        for row, entry in enumerate(file.annotations):
            mask = entry.get("segmentation")
            if type(mask) is not list or not mask or not masks.flaw_of(mask):
                continue
            long = plain_polygons(mask)
            if not long:
                empty.append(row)
            elif not masks.flaw_of(long):
                file.set(ANNOTATIONS, entry, "segmentation", long, Reason.POLYGON)
        if are_strays(len(empty), len(file.annotations)):
            self.drop_boxes(dict.fromkeys(empty, Reason.MASKLESS))
