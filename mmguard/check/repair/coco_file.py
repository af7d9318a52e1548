"""A parsed COCO file that notes every change to it."""

from __future__ import annotations

import os
from typing import Any, Dict, Mapping

from mmguard.check.repair.coco_references import possible_references
from mmguard.check.repair.log import Change, Reason
from mmguard.data.coco import lists_of
from mmguard.data.fields import Section
from mmguard.data.source import Source
from mmguard.findings import Case

Entry = Dict[str, Any]
IMAGES, CATEGORIES, ANNOTATIONS = "images", "categories", "annotations"


class CocoFile:
    """Raises ``Unreadable`` for content that is not COCO."""

    def __init__(self, source: Source, content: Any, changes: list[Change]) -> None:
        self.content, self._source, self._changes = content, source, changes
        self.images, self.categories, self.annotations = (
            Section(source.ann_file, name, entries, []).entries
            for name, entries in lists_of(content)
        )
        self._references = possible_references(content)
        self._files: dict[Any, str] = {}
        self.index_images()

    def index_images(self) -> None:
        """Call this when their ids or names have changed."""
        self._files = {
            image["id"]: os.path.join(self._source.image_root, image["file_name"])
            for image in self.images
            if is_id(image.get("id")) and isinstance(image.get("file_name"), str)
        }

    def is_referred_to(self, key: Any) -> bool:
        """Return whether a field of the user's own may name this id. Then the id must stay."""
        return str(key) in self._references

    def note(self, reason: Reason, field: str, before: Any, after: Any) -> None:
        """For a change to the file as a whole."""
        self._changes.append(Change(reason, self._place("", {}), field, before, after))

    def set(self, section: str, entry: Entry, key: str, value: Any, reason: Reason) -> None:
        field = key if section != CATEGORIES else f"{section}.{key}"
        place = self._place(section, entry)
        self._changes.append(Change(reason, place, field, entry.get(key), value))
        entry[key] = value

    def set_size(self, image: Entry, width: int, height: int) -> None:
        before, place = [image.get("width"), image.get("height")], self._place(IMAGES, image)
        self._changes.append(Change(Reason.SIZE, place, "width, height", before, [width, height]))
        image.update(width=width, height=height)

    def add_annotation(self, entry: Entry, reason: Reason) -> None:
        place = self._place(ANNOTATIONS, entry)
        self._changes.append(Change(reason, place, "annotation", None, dict(entry)))
        self.annotations.append(entry)
        self.content[ANNOTATIONS] = self.annotations  # which a file may lack

    def drop(self, section: str, reasons: Mapping[int, Reason]) -> None:
        entries = getattr(self, section)
        for row, reason in reasons.items():
            self._changes.append(
                Change(reason, self._place(section, entries[row]), "", entries[row])
            )
        if reasons:
            entries[:] = [entry for row, entry in enumerate(entries) if row not in reasons]

    def _place(self, section: str, entry: Entry) -> Case:
        path = self._source.ann_file
        if section not in (IMAGES, ANNOTATIONS):
            return Case(path, None, None, "", path)
        own, image = (None, "id") if section == IMAGES else (entry.get("id"), "image_id")
        key = entry.get(image)
        return Case(self._files.get(key, path) if is_id(key) else path, own, key, "", path)


def is_id(value: Any) -> bool:
    return type(value) in (int, str) or (type(value) is float and value - value == 0)
