"""The decisions file, which the audit's page saves and ``mmguard check --decisions`` applies."""

from __future__ import annotations

import math
import reprlib
from typing import Any, NamedTuple, Sequence

from mmguard.audit.result import Box, Kind
from mmguard.audit.split import Id
from mmguard.data.fields import NUMBERS, as_number
from mmguard.data.text import Unreadable, read_json
from mmguard.findings import GuardError
from mmguard.report.text import printable

FORMAT_VERSION = 1


class Decision(NamedTuple):
    """A person's answer to a ``Suspect``, with those of its fields that are needed to apply it.

    Attributes:
        number: Its place in the file, counted from 1.
        split: None if the audit did not know it.
        image_boxes: A few of the boxes that its image had. They show that it is still that image.
            None if the file does not say.
    """

    number: int
    is_accepted: bool
    kind: Kind
    split: str | None
    annotation_file: str
    file: str
    image_id: Id
    bbox: Box
    category: str
    image_boxes: Sequence[Box] | None
    annotation_id: Id | None = None
    label_bbox: Box | None = None
    label_category: str | None = None

    def __str__(self) -> str:
        label = "" if self.annotation_id is None else f", annotation {self.annotation_id!r}"
        return printable(f"Decision {self.number} ({self.kind.value}, {self.file}{label})")


def read_decisions(path: str) -> list[Decision]:
    """Raises ``GuardError``."""
    try:
        content = read_json(path, as_loader=False)
    except Unreadable as error:
        raise GuardError(f"{path} {error}") from None
    if not isinstance(content, dict) or not isinstance(content.get("decisions"), list):
        raise GuardError(
            f"{path} has no list of 'decisions'. "
            "Give the file that you saved on the page of `mmguard audit --html`."
        )
    if content.get("format") != FORMAT_VERSION:
        raise GuardError(
            f"{path} has the format {reprlib.repr(content.get('format'))}, "
            f"but this release of mmguard reads the format {FORMAT_VERSION}."
        )
    entries = enumerate(content["decisions"], 1)
    return [_decision(path, number, entry) for number, entry in entries]


def _is_box(value: Any) -> bool:
    is_four = type(value) is list and len(value) == 4
    return is_four and all(type(n) in NUMBERS and math.isfinite(as_number(n)) for n in value)


def _are_boxes(value: Any) -> bool:
    return value is None or (type(value) is list and all(map(_is_box, value)))


_KINDS = [kind.value for kind in Kind]
_TEXT = (lambda value: type(value) is str), "a string"
_ID = (lambda value: type(value) in (str, *NUMBERS)), "a number or a string"
_BOX = _is_box, "four numbers"
_FIELDS = {
    "decision": (lambda value: value in ("accept", "reject"), "'accept' or 'reject'"),
    "kind": (lambda value: value in _KINDS, f"one of {', '.join(_KINDS)}"),
    "split": (lambda value: value is None or type(value) is str, "a string or null"),
    "annotation_file": _TEXT,
    "file": _TEXT,
    "image_id": _ID,
    "bbox": _BOX,
    "category": _TEXT,
    "image_boxes": (_are_boxes, "a list of boxes"),
}
_LABEL_FIELDS = {"annotation_id": _ID, "label_bbox": _BOX, "label_category": _TEXT}


def _decision(path: str, number: int, entry: Any) -> Decision:
    if not isinstance(entry, dict):
        raise GuardError(f"{path}: decision {number} is {reprlib.repr(entry)}; expected an object")
    fields = _FIELDS if entry.get("kind") == Kind.MISSING_BOX else {**_FIELDS, **_LABEL_FIELDS}
    for key, (is_valid, expected) in fields.items():
        if not is_valid(entry.get(key)):
            found = reprlib.repr(entry[key]) if key in entry else "missing"
            raise GuardError(
                f"{path}: in decision {number}, {key!r} is {found}; expected {expected}"
            )
    values: dict[str, Any] = {key: entry.get(key) for key in fields}
    is_accepted, kind = values.pop("decision") == "accept", Kind(values.pop("kind"))
    return Decision(number, is_accepted, kind, **values)
