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
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from mmguard.data.duplicates import check_duplicates
from mmguard.data.fields import as_number
from mmguard.data.source import Source
from mmguard.data.table import Filter, Table
from mmguard.data.text import (
    AS_UTF8,
    BOM,
    HAS_BOM,
    Misencoded,
    Unreadable,
    not_encoded_as,
    read_bytes,
    read_text,
)
from mmguard.findings import Case, Code, Finding, Severity, counted
from mmguard.report.problems import MAX_FILES, problem, problem_in

MAX_XML_BYTES = 64 * 2**20
MAX_LIST_BYTES = 2**30
CORNERS = ("xmin", "ymin", "xmax", "ymax")
_BAD_TOKEN, _BAD_ENCODINGS = 4, (18, 19)  # Expat's error codes
_FAULTS = {
    Code.FILE_UNREADABLE: ("that cannot be read", "Fix the file, or remove it from the list."),
    Code.FILE_ENCODING: ("in an encoding that the loader cannot read", AS_UTF8),
    Code.ANNOTATION_FORM: (
        "with a value that the loader cannot read",
        "Give each object a <name> and four corners such as 12 or 12.5, and write <width>, "
        "<height> and <difficult> as whole numbers.",
    ),
}


def read_voc(source: Source) -> tuple[Table, list[Finding]]:
    """Raises ``Unreadable`` for the list of names. A bad XML file is only one of the problems."""
    stems, problems = _read_list(source)
    reader = _Reader()
    for stem in stems:
        reader.read(os.path.join(source.xml_root, f"{stem}.xml"))
    rows = np.array(reader.numbers, float).reshape(-1, 8)
    given, (image, index, category, difficult) = rows[:, :4], rows[:, 4:].astype(int).T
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
        index.tolist(),
        ~np.isfinite(given).all(1),
        noun="object",
        image_ids=stems,
    )
    table.dropped = {
        "of a class that is not in the class list": ~table.listed,
        "malformed": table.unread,
    }
    reason = "marked difficult, which are only ignored"
    table.ignored[reason], table.filters[reason] = difficult > 0, Filter.DIFFICULT
    side = source.filters.box_side
    if side:
        with np.errstate(all="ignore"):
            small = (table.boxes[:, 2:] - table.boxes[:, :2] < side).any(1)
        reason = f"under {side:g} pixels, which are only ignored"
        table.ignored[reason], table.filters[reason] = small, Filter.BOX_SIZE
    table.dropped_images = {"whose XML cannot be read": np.array(reader.failed, bool)}
    repeats = check_duplicates(table, difficult.__getitem__)
    return table, [*problems, *reader.problems(source), *repeats]


def read_class_names(paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the names in these XML files, and what in them the loader would fail on."""
    reader = _Reader()
    for path in paths:
        reader.read(path)
    faults = reader.faults.items()
    texts = [f"{case.text} {_FAULTS[code][1]}" for code, cases in faults for case in cases]
    return list(reader.categories), texts


def _read_list(source: Source) -> tuple[list[str], list[Finding]]:
    path = source.ann_file
    text, problems = read_text(path, MAX_LIST_BYTES, "utf-8"), []
    if text.startswith(BOM):
        detail = "The loader reads it as part of the first name, and fails."
        subject, code = f"{path} {HAS_BOM}", Code.FILE_ENCODING
        problems.append(problem(Severity.ERROR, code, subject, detail, fix=AS_UTF8, files=(path,)))
    lines = re.split(r"\r\n?|\n", text.lstrip(BOM))
    stems, odd = [], []
    for number, line in enumerate(lines if lines[-1] else lines[:-1], 1):
        stem = _stem(line, source.xml_root)
        if stem:
            stems.append(stem)
        if stem != line or not line:
            said = f"line {number} is {reprlib.repr(line)}" + (f", for {stem!r}." if stem else ".")
            odd.append(Case(path, None, stem or None, said, path))
    if odd:
        problems.append(
            problem_in(
                odd,
                Severity.ERROR,
                Code.ANNOTATION_FORM,
                f"{counted(len(odd), 'line')} of {path} with something other than a name",
                "The loader adds '.xml' to each whole line, and fails.",
                fix="Write one name per line, without file endings, spaces or empty lines.",
                files=(path,),
            )
        )
    return stems, problems


def _stem(line: str, folder: str) -> str:
    """Return the name that a line stands for: without a path, an ending or a flag, if need be."""
    bare = re.sub(r"(?i)\.(jpe?g|png|bmp|xml)$|\s+-?[01]$", "", line.strip()).replace("\\", "/")
    if bare == line and "/" not in line:
        return line
    guesses = line, line.strip(), bare, bare.rpartition("/")[2]
    found = (stem for stem in guesses if os.path.isfile(os.path.join(folder, f"{stem}.xml")))
    return next(found, line.strip())


def _parse(path: str) -> ElementTree.Element:
    """Like the loader, let the parser decode the file by its declaration."""
    data, declared = read_bytes(path, MAX_XML_BYTES), ["UTF-8"]
    tree = ElementTree.TreeBuilder()
    parser = DefusedXMLParser(target=tree)
    expat = parser.parser
    # Past the parser's own handlers for elements, which are in Python and take most of its time.
    expat.ordered_attributes = False
    expat.StartElementHandler, expat.EndElementHandler = tree.start, tree.end
    expat.XmlDeclHandler = lambda version, encoding, _: declared.append(encoding or "UTF-8")
    try:
        parser.feed(data)
        return parser.close()
    except DefusedXmlException:
        raise Unreadable("declares an entity, which could expand without bound") from None
    except (ValueError, LookupError):  # a multi-byte encoding, or an unknown one
        raise Misencoded(f"is in {declared[-1]}, as it declares") from None
    except ElementTree.ParseError as error:
        offset = expat.ErrorByteIndex
        if error.code in _BAD_ENCODINGS:
            raise Misencoded(f"declares the encoding {declared[-1]}, but is not in it") from None
        if error.code == _BAD_TOKEN and not data[offset : offset + 1].isascii():
            raise not_encoded_as(declared[-1], data, offset) from None
        raise Unreadable(f"is not XML: {error}" if data.strip() else "is empty") from None


class _Reader:
    def __init__(self) -> None:
        self.sizes: list[tuple[float, float]] = []
        self.failed: list[bool] = []
        self.numbers: list[float] = []  # for each box: corners, image, index, category, difficult
        self.categories: dict[str, int] = {}
        self.faults: dict[Code, list[Case]] = defaultdict(list)

    def read(self, path: str) -> None:
        image = len(self.sizes)
        try:
            root = _parse(path)
        except Unreadable as error:
            code = Code.FILE_ENCODING if isinstance(error, Misencoded) else Code.FILE_UNREADABLE
            self.faults[code].append(Case(path, None, None, f"{path} {error}.", path))
            root = None
        self.failed.append(root is None)
        size = None if root is None else root.find("size")
        if size is None:  # the loader asks the image
            self.sizes.append((math.inf, math.inf))
        else:
            width, height = (self._value(size, key, int, path) for key in ("width", "height"))
            self.sizes.append((width, height) if width + height < math.inf else (math.inf,) * 2)
        for index, item in enumerate(() if root is None else root.findall("object"), 1):
            name, box, flag = item.findtext("name"), item.find("bndbox"), item.findtext("difficult")
            try:
                x1, y1, x2, y2 = map(float, map(box.findtext, CORNERS))  # type: ignore
                difficult = flag is not None and int(flag) != 0
                is_valid = name is not None and math.isfinite(x1 + y1 + x2 + y2)
            except (AttributeError, TypeError, ValueError):
                is_valid = False
            if not is_valid:
                x1, y1, x2, y2, difficult = self._salvage(item, path, index)
            category = self.categories.setdefault(name or "", len(self.categories))
            self.numbers += x1, y1, x2, y2, image, index, category, difficult

    def problems(self, source: Source) -> Iterator[Finding]:
        for code, cases in self.faults.items():
            what, fix = _FAULTS[code]
            files = tuple(dict.fromkeys(case.file for case in cases))
            if len(files) == len(self.sizes) and not os.path.isdir(source.xml_root):
                fix = (
                    f"There is no folder {source.xml_root}. Set data_root and {source.root_option}."
                )
            subject = f"{counted(len(files), 'XML file')} of {source.ann_file} {what}"
            named = files[:MAX_FILES]
            yield problem_in(
                cases, Severity.ERROR, code, subject, fix=fix, count=len(files), files=named
            )

    def _salvage(self, item: ElementTree.Element, path: str, index: int) -> tuple[Any, ...]:
        if item.find("name") is None:
            self._note(path, index, "<name> is missing")
        box = [self._value(item, f"bndbox/{key}", float, path, index) for key in CORNERS]
        if item.find("difficult") is None:
            return (*box, False)
        return (*box, self._value(item, "difficult", int, path, index) > 0)

    def _value(
        self, parent: ElementTree.Element, key: str, kind: type, path: str, index: int = 0
    ) -> float:
        """Return the number that was meant, or NaN, and note it if the loader would fail."""
        text = parent.findtext(key)
        try:
            number = kind(text)
            if math.isfinite(number):
                return float(number)
        except (TypeError, ValueError, OverflowError):
            pass
        found = "missing" if text is None else reprlib.repr(text)
        self._note(path, index, f"<{key.rpartition('/')[2]}> is {found}")
        return as_number(text)

    def _note(self, path: str, index: int, flaw: str) -> None:
        text = f"{path}, object {index}: {flaw}." if index else f"{path}: {flaw}."
        self.faults[Code.ANNOTATION_FORM].append(Case(path, index or None, None, text, path))
