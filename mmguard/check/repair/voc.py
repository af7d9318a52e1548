"""Repair a copy of a VOC list and its XML files. A file that needs nothing is copied as it is."""

from __future__ import annotations

import os
import re
import shutil
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence
from xml.dom.minidom import Element
from xml.parsers.expat import ExpatError

import numpy as np
from defusedxml import minidom

from mmguard.check.repair.editor import LARGE_SHARE, Editor, NewBox, are_strays
from mmguard.check.repair.log import Change, Reason
from mmguard.check.repair.numbers import as_flag, is_plain_number, tidy_number
from mmguard.data.fields import as_number
from mmguard.data.source import Source
from mmguard.data.table import Table
from mmguard.data.text import Unreadable, read_bytes
from mmguard.data.voc import CORNERS, MAX_XML_BYTES, read_voc
from mmguard.findings import Case, Code

_DECLARATION = re.compile(rb"""<\?xml[^>]*encoding=["']([\w.-]+)["'][^>]*>""")
_BARE_AMPERSAND = re.compile(rb"&(?!#?\w+;)")


class VocEditor(Editor):
    """Raises ``Unreadable``. ``target`` is a new folder, which is made at the first change."""

    def __init__(self, source: Source, target: str) -> None:
        super().__init__(source)
        self._target, self._current = target, source
        self._table, self._problems = read_voc(source)
        self._stems = list(self._table.image_ids)
        self._dropped: dict[str, list[int]] = defaultdict(list)  # objects, by their first numbers
        if any(os.path.isabs(stem) or ".." in Path(stem).parts for stem in self._stems):
            raise Unreadable("has names that lead out of the folder of its XML files")

    def tidy(self) -> None:
        path = self.source.ann_file
        for found in self._problems:
            if found.location.files == (path,):
                place = Case(path, None, None, "", path)
                notes = [
                    Change(Reason.LINE, place, "line", c.text, c.image_id) for c in found.cases
                ]
                self.changes += notes or [
                    Change(Reason.ENCODING, place, "encoding", "BOM", "utf-8")
                ]
                self._copy()
        for stem in self._failing(Code.FILE_ENCODING):
            self._recode(stem)
        for stem in self._failing(Code.FILE_UNREADABLE):
            self._tidy_syntax(stem)
        for stem in self._failing(Code.ANNOTATION_FORM):
            self._tidy_values(stem)
        broken = set(self._failing(Code.FILE_UNREADABLE))
        if len(broken) <= LARGE_SHARE * len(self._stems):
            broken = set(filter(self._is_lost, broken))
            self.drop_images(
                {n: Reason.XML for n, stem in enumerate(self._stems) if stem in broken}
            )
        self._tidy_names(self.table())

    def table(self) -> Table:
        if self._current is not self.source:
            self._table, self._problems = read_voc(self._current)
        return self._table

    def uncertain_images(self, table: Table) -> np.ndarray:
        return ~table.used_images  # whose XML cannot be read

    def set_sizes(self, sizes: Mapping[int, tuple[int, int]]) -> None:
        for stem, size in {self._stems[row]: size for row, size in sizes.items()}.items():
            with self._editing(stem) as root:
                for node in _children(root, "size")[:1]:  # without one, the loader asks the image
                    before, place = [_text(node, "width"), _text(node, "height")], self._place(stem)
                    self.changes.append(Change(Reason.SIZE, place, "size", before, list(size)))
                    for key, value in zip(("width", "height"), size):
                        _write(node, key, value)

    def set_boxes(self, boxes: Mapping[int, list[float]], reason: Reason) -> None:
        for stem, number, item, box in self._objects(boxes):
            node = _children(item, "bndbox")[0]
            before = [tidy_number(as_number(_text(node, key))) for key in CORNERS]
            self.changes.append(Change(reason, self._place(stem, number), "bndbox", before, box))
            for key, value in zip(CORNERS, box):
                _write(node, key, value)

    def has_class(self, name: str) -> bool:
        return name in self.source.names or name in self._table.categories

    def original_id(self, table: Table, row: int) -> Any:
        return self._place(self._stems[table.image[row]], table.ids[row]).annotation_id

    def relabel(self, names: Mapping[int, str]) -> None:
        for stem, number, item, name in self._objects(names):
            place = self._place(stem, number)
            self.changes.append(Change(Reason.RELABELLED, place, "name", _text(item, "name"), name))
            _write(item, "name", name)

    def redraw(self, boxes: Mapping[int, Sequence[float]]) -> None:
        corners = {row: self._corners(self._table.image[row], box) for row, box in boxes.items()}
        self.set_boxes(corners, Reason.REDRAWN)

    def add_boxes(self, boxes: Sequence[NewBox]) -> None:
        for image, name, box in boxes:
            stem = self._stems[image]
            with self._editing(stem) as root:
                item = root.appendChild(root.ownerDocument.createElement("object"))
                fields = dict(name=name, pose="Unspecified", truncated=0, difficult=0)
                for key, text in fields.items():
                    _write(item, key, text)
                node = item.appendChild(root.ownerDocument.createElement("bndbox"))
                for key, value in zip(CORNERS, self._corners(image, box)):
                    _write(node, key, value)
                place = self._place(stem, len(_children(root, "object")))
                self.changes.append(Change(Reason.ADDED, place, "object", None, item.toxml()))

    def drop_boxes(self, reasons: Mapping[int, Reason]) -> None:
        notes = []
        for stem, number, item, reason in self._objects(reasons):
            notes.append(Change(reason, self._place(stem, number), "", item.toxml()))
            if item.previousSibling and not item.previousSibling.toxml().strip():
                item.parentNode.removeChild(item.previousSibling)
            item.parentNode.removeChild(item)
        for change in notes:
            self._dropped[change.place.image_id].append(change.place.annotation_id)
        self.changes += notes

    def drop_images(self, images: Mapping[int, Reason]) -> None:
        lost = {self._stems[row]: reason for row, reason in images.items()}
        if lost:
            self._copy()
            self.changes += (Change(why, self._place(stem), "", stem) for stem, why in lost.items())
            rows = np.flatnonzero(np.isin(self._table.image, list(images))).tolist()
            self.drop_boxes(dict.fromkeys(rows, Reason.ORPHANED))
            self._stems = [stem for stem in self._stems if stem not in lost]
            self._write_list()
            for stem in lost:
                with suppress(FileNotFoundError):
                    os.remove(_xml(self._current, stem))

    def fields(self, row: int) -> Any:
        root = minidom.parse(_xml(self._current, self._stems[self._table.image[row]]))
        item = _children(root.documentElement, "object")[self._table.ids[row] - 1]
        return re.sub(r">\s+<", "><", item.toxml())

    def finish(self) -> Source | None:
        return self._current if self.changes else None

    def _corners(self, image: int, box: Sequence[float]) -> list[float]:
        """VOC counts whole pixels from 1, so a box that ends at the border would pass it by one."""
        x, y, width, height = box
        starts, ends = [round(x) + 1, round(y) + 1], []
        for start, end, size in zip(starts, (x + width, y + height), self._table.sizes[image]):
            ends.append(max(start + 1, round(end) if round(end) == size else round(end) + 1))
        return [*starts, *ends]

    def _failing(self, code: Code) -> list[str]:
        self.table()
        files = {
            case.file for found in self._problems if found.code is code for case in found.cases
        }
        return [stem for stem in dict.fromkeys(self._stems) if _xml(self._current, stem) in files]

    def _recode(self, stem: str) -> None:
        """The loader's parser knows no multi-byte encoding but Unicode's."""
        data = read_bytes(_xml(self._current, stem), MAX_XML_BYTES)
        declared = _DECLARATION.match(data)
        with suppress(LookupError, ValueError, ExpatError):
            encoding = declared[1].decode() if declared else "utf-8"
            text = minidom.parseString(data.decode(encoding)).toxml("utf-8")
            self._copy()
            Path(_xml(self._current, stem)).write_bytes(text)
            self.changes.append(
                Change(Reason.ENCODING, self._place(stem), "encoding", encoding, "utf-8")
            )

    def _tidy_syntax(self, stem: str) -> None:
        with suppress(Unreadable, ValueError, LookupError, ExpatError):
            data = read_bytes(_xml(self._current, stem), MAX_XML_BYTES)
            tidied = _BARE_AMPERSAND.sub(b"&amp;", data.lstrip())
            minidom.parseString(tidied)
            self._copy()
            Path(_xml(self._current, stem)).write_bytes(tidied)
            self.changes.append(Change(Reason.SYNTAX, self._place(stem), "syntax"))

    def _is_lost(self, stem: str) -> bool:
        """A whole file with a mistake in it is for a person to mend."""
        path = _xml(self.source, stem)
        try:
            return b"</annotation>" not in read_bytes(path, MAX_XML_BYTES)
        except Unreadable:
            return not (os.path.exists(path) or os.path.exists(f"{path[:-3]}XML"))

    def _tidy_values(self, stem: str) -> None:
        with self._editing(stem) as root:
            for size in _children(root, "size")[:1]:
                for key in ("width", "height"):
                    if is_plain_number(_text(size, key)):
                        whole = round(as_number(_text(size, key)))
                        self._set(stem, 0, size, key, whole, Reason.NUMBER)
            for number, item in enumerate(_children(root, "object"), 1):
                flag = _text(item, "difficult")
                if flag is not None and as_flag(flag) is not None:
                    self._set(stem, number, item, "difficult", as_flag(flag), Reason.NUMBER)
                for box in _children(item, "bndbox")[:1]:
                    for key, text in ((key, _text(box, key) or "") for key in CORNERS):
                        if "," in text and is_plain_number(text):
                            self._set(stem, number, box, key, as_number(text), Reason.NUMBER)

    def _tidy_names(self, table: Table) -> None:
        """Only space around a name goes. A name in another case may be another class."""
        listed, names = self.source.names, list(map(table.name, range(len(table.image))))
        meant = {name: name.strip() for name in set(names) - set(listed) if name.strip() in listed}
        slips = {row: meant[name] for row, name in enumerate(names) if name in meant}
        for stem, number, item, name in self._objects(slips):
            self._set(stem, number, item, "name", name, Reason.NAME)
        if are_strays(names.count(""), len(names)):
            self.drop_boxes({row: Reason.NAMELESS for row, name in enumerate(names) if not name})

    def _objects(self, values: Mapping[int, Any]) -> Iterator[tuple[str, int, Any, Any]]:
        """Return each row's name, number, element and value. A name may be listed twice."""
        by_stem: dict[str, dict[int, Any]] = defaultdict(dict)
        for row, value in values.items():
            by_stem[self._stems[self._table.image[row]]][self._table.ids[row]] = value
        for stem, numbered in by_stem.items():
            with self._editing(stem, always=True) as root:
                items = _children(root, "object")
                for number, value in numbered.items():
                    yield stem, number, items[number - 1], value

    @contextmanager
    def _editing(self, stem: str, always: bool = False) -> Iterator[Any]:
        """Unlike ElementTree, minidom keeps comments and the prefixes of namespaces."""
        document, count = minidom.parse(_xml(self._current, stem)), len(self.changes)
        yield document.documentElement
        if always or len(self.changes) > count:
            self._copy()
            Path(_xml(self._current, stem)).write_bytes(document.toxml("utf-8"))

    def _set(self, stem: str, number: int, node: Any, key: str, value: Any, why: Reason) -> None:
        before = _text(node, key)
        if before is None or (before if why is Reason.NAME else before.strip()) != str(value):
            self.changes.append(Change(why, self._place(stem, number), key, before, value))
            _write(node, key, value)

    def _place(self, stem: str, number: int = 0) -> Case:
        """An object has the number that it has in the original."""
        if number:
            for dropped in sorted(self._dropped.get(stem, ())):
                number += dropped <= number
        image = os.path.join(self.source.image_root, f"{stem}.jpg")
        return Case(image, number or None, stem, "", _xml(self.source, stem))

    def _copy(self) -> None:
        if self._current is not self.source:
            return
        listed = os.path.join(self._target, os.path.basename(self.source.ann_file))
        folder = os.path.join(self._target, "Annotations")
        self._current = replace(self.source, ann_file=listed, xml_root=folder)
        os.makedirs(folder)
        self._write_list()
        for stem in self._stems:
            if os.path.isfile(_xml(self.source, stem)):
                os.makedirs(os.path.dirname(_xml(self._current, stem)), exist_ok=True)
                shutil.copyfile(_xml(self.source, stem), _xml(self._current, stem))

    def _write_list(self) -> None:
        text = "".join(f"{stem}\n" for stem in self._stems)
        Path(self._current.ann_file).write_bytes(text.encode())


def _xml(source: Source, stem: str) -> str:
    return os.path.join(source.xml_root, f"{stem}.xml")


def _children(node: Any, tag: str) -> list[Any]:
    return [
        child for child in node.childNodes if isinstance(child, Element) and child.tagName == tag
    ]


def _text(node: Any, tag: str) -> str | None:
    kinds = node.TEXT_NODE, node.CDATA_SECTION_NODE
    for child in _children(node, tag):
        return "".join(part.data for part in child.childNodes if part.nodeType in kinds)
    return None


def _write(node: Any, tag: str, value: Any) -> None:
    document = node.ownerDocument
    child = next(iter(_children(node, tag)), None) or node.appendChild(document.createElement(tag))
    while child.firstChild:
        child.removeChild(child.firstChild)
    child.appendChild(document.createTextNode(str(value)))
