"""Read VOC's XML files as MMDetection's loader would, without failing where that does."""

from __future__ import annotations

import math
import os
import re
import reprlib
from collections import defaultdict
from typing import Any, Iterable, Iterator
from xml.etree import ElementTree

import numpy as np

from mmguard.checks.preflight.fields import as_number
from mmguard.checks.preflight.source import Source
from mmguard.checks.preflight.table import Table
from mmguard.checks.preflight.text import AS_UTF8, Unreadable, decode, misencoded, read_bytes
from mmguard.findings import Code, counted
from mmguard.report.review import MOST_FILES, Problem, Severity, examples, problem

MOST_XML_BYTES = 64 * 2**20
MOST_LIST_BYTES = 2**30
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_DECLARATION = re.compile(rb"<\?xml[^>]*encoding=[\"']([\w.-]+)")
_ENTITY = re.compile(rb"<\0*!\0*E\0*N\0*T\0*I\0*T\0*Y")  # in UTF-16 too
_FAULTS = {
    Code.FILE_UNREADABLE: ("that cannot be read", "Mend the file, or take it off the list."),
    Code.FILE_ENCODING: ("in an encoding that the loader cannot read", AS_UTF8),
    Code.ANNOTATION_FORM: (
        "with a value that the loader cannot read",
        "Give each object a <name> and four corners such as 12 or 12.5, and write <width>, "
        "<height> and <difficult> as whole numbers.",
    ),
}


def read_voc(source: Source) -> tuple[Table, list[Problem]]:
    """Raises ``Unreadable`` for the list of names. A bad XML file is only one of the problems."""
    stems, problems = _read_list(source)
    reader = _Reader()
    for stem in stems:
        reader.read(os.path.join(source.xml_root, f"{stem}.xml"))
    rows = np.array(reader.numbers, float).reshape(-1, 8)
    given, (image, place, category, difficult) = rows[:, :4], rows[:, 4:].astype(int).T
    labels = {name: label for label, name in enumerate(source.names)}
    table = Table(
        source,
        [f"{stem}.jpg" for stem in stems],
        np.array(reader.sizes, float).reshape(-1, 2),
        list(reader.categories),
        np.array([labels.get(name, -1) for name in reader.categories], int),
        image,
        category,
        given,
        np.trunc(given) - 1,
        place.tolist(),
        ~np.isfinite(given).all(1),
        noun="object",
    )
    table.dropped = {
        "of a class that is not in the class list": ~table.listed,
        "malformed": table.unread,
    }
    table.ignored = {"marked difficult, which are only ignored": difficult > 0}
    if side := source.filters.box_side:
        with np.errstate(all="ignore"):
            small = (table.boxes[:, 2:] - table.boxes[:, :2] < side).any(1)
        table.ignored[f"under {side:g} pixels, which are only ignored"] = small
    table.dropped_images = {"whose XML cannot be read": np.array(reader.failed, bool)}
    return table, [*problems, *reader.problems(source)]


def read_class_names(paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """Give the names in these XML files, and what in them the loader would fail on."""
    reader = _Reader()
    for path in paths:
        reader.read(path)
    faults = reader.faults.items()
    texts = [f"{text} {_FAULTS[code][1]}" for code, found in faults for text in found.values()]
    return list(reader.categories), texts


def _read_list(source: Source) -> tuple[list[str], list[Problem]]:
    path = source.ann_file
    text, flaw = decode(read_bytes(path, MOST_LIST_BYTES))
    problems = [misencoded(path, flaw)] if flaw else []
    lines = re.split(r"\r\n?|\n", text)
    stems, odd = [], []
    for number, line in enumerate(lines if lines[-1] else lines[:-1], 1):
        stem = _stem(line, source.xml_root)
        stems += [stem] * bool(stem)
        if stem != line or not line:
            odd.append(
                f"line {number} is {reprlib.repr(line)}" + (f", for {stem!r}." if stem else ".")
            )
    if odd:
        problems.append(
            problem(
                Severity.ERROR,
                Code.ANNOTATION_FORM,
                f"{counted(len(odd), 'line')} of {path} with something else than a name",
                *examples(odd, len(odd)),
                "The loader adds '.xml' to each line as it stands, and fails.",
                fix="Write one name a line, without an ending, spaces or empty lines.",
                count=len(odd),
                files=(path,),
            )
        )
    return stems, problems


def _stem(line: str, folder: str) -> str:
    """Give the name that a line stands for: without a path, an ending or a flag, if need be."""
    bare = re.sub(r"(?i)\.(jpe?g|png|bmp|xml)$|\s+-?[01]$", "", line.strip()).replace("\\", "/")
    if bare == line and "/" not in line:
        return line
    guesses = line, line.strip(), bare, bare.rpartition("/")[2]
    found = (stem for stem in guesses if os.path.isfile(os.path.join(folder, f"{stem}.xml")))
    return next(found, line.strip())


class _Reader:
    def __init__(self) -> None:
        self.sizes: list[tuple[float, float]] = []
        self.failed: list[bool] = []
        self.numbers: list[float] = []  # for each box: corners, image, place, category, difficult
        self.categories: dict[str, int] = {}
        self.faults: dict[Code, dict[str, str]] = defaultdict(dict)  # the first of each file

    def read(self, path: str) -> None:
        image = len(self.sizes)
        try:
            root = self._parse(path)
        except Unreadable as error:
            self.faults[Code.FILE_UNREADABLE][path] = f"{path} {error}."
            root = None
        self.failed.append(root is None)
        size = None if root is None else root.find("size")
        if size is None:  # the loader asks the image
            self.sizes.append((math.inf, math.inf))
        else:
            width, height = (self._value(size, key, int, path) for key in ("width", "height"))
            self.sizes.append((width, height) if width + height < math.inf else (math.inf,) * 2)
        for place, item in enumerate(() if root is None else root.findall("object"), 1):
            name, box, flag = item.findtext("name"), item.find("bndbox"), item.findtext("difficult")
            try:
                x1, y1, x2, y2 = map(float, map(box.findtext, _CORNERS))  # type: ignore
                difficult = flag is not None and int(flag) != 0
                is_sound = name is not None and math.isfinite(x1 + y1 + x2 + y2)
            except (AttributeError, TypeError, ValueError):
                is_sound = False
            if not is_sound:
                x1, y1, x2, y2, difficult = self._salvage(item, path, place)
            category = self.categories.setdefault(name or "", len(self.categories))
            self.numbers += x1, y1, x2, y2, image, place, category, difficult

    def problems(self, source: Source) -> Iterator[Problem]:
        for code, texts in self.faults.items():
            what, fix = _FAULTS[code]
            if len(texts) == len(self.sizes) and not os.path.isdir(source.xml_root):
                fix = (
                    f"There is no folder {source.xml_root}. Set data_root and {source.root_option}."
                )
            yield problem(
                Severity.ERROR,
                code,
                f"{counted(len(texts), 'XML file')} of {source.ann_file} {what}",
                *examples(texts.values(), len(texts)),
                fix=fix,
                count=len(texts),
                files=tuple(texts)[:MOST_FILES],
            )

    def _parse(self, path: str) -> ElementTree.Element:
        data = read_bytes(path, MOST_XML_BYTES)
        if (b"<!" in data or b"\0" in data) and _ENTITY.search(data):
            raise Unreadable("declares an entity, which could expand without bound")
        try:
            return ElementTree.fromstring(data)
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            refusal = error
        text, flaw = decode(data)
        if declared := _DECLARATION.match(data):
            encoding = declared[1].decode()
            try:
                text, flaw = data.decode(encoding), f"is in {encoding}"
            except (ValueError, LookupError):
                flaw = flaw or f"declares the encoding {encoding}, but is in UTF-8"
        try:
            if "<!ENTITY" in text:
                raise refusal
            root = ElementTree.fromstring(text)
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise Unreadable(f"is not XML: {error}" if data.strip() else "is empty") from None
        self.faults[Code.FILE_ENCODING][path] = f"{path} {flaw or refusal}."
        return root

    def _salvage(self, item: ElementTree.Element, path: str, place: int) -> tuple[Any, ...]:
        where = f", object {place}"
        if item.find("name") is None:
            self.faults[Code.ANNOTATION_FORM].setdefault(path, f"{path}{where}: <name> is missing.")
        box = [self._value(item, f"bndbox/{key}", float, path, where) for key in _CORNERS]
        if item.find("difficult") is None:
            return (*box, False)
        return (*box, self._value(item, "difficult", int, path, where) > 0)

    def _value(
        self, parent: ElementTree.Element, key: str, kind: type, path: str, where: str = ""
    ) -> float:
        """Give the number that was meant, or NaN, and note it if the loader would fail."""
        text = parent.findtext(key)
        try:
            if math.isfinite(number := kind(text)):
                return float(number)
        except (TypeError, ValueError, OverflowError):
            pass
        found = "missing" if text is None else reprlib.repr(text)
        self.faults[Code.ANNOTATION_FORM].setdefault(
            path, f"{path}{where}: <{key.rpartition('/')[2]}> is {found}."
        )
        return as_number(text)
