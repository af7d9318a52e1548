"""Take columns out of a list of JSON objects, and note the entries that do not fit.

Each method first proves a whole column valid at C's speed. Only if that fails does it loop.
"""

from __future__ import annotations

import math
import reprlib
from array import array
from itertools import chain, repeat
from typing import Any, Callable, Collection

import numpy as np

from mmguard.data.text import Unreadable
from mmguard.findings import Case, Code, Finding, Severity, counted
from mmguard.report.cases import Cases
from mmguard.report.problems import problem_in

NUMBERS = frozenset({int, float})
_KINDS = {dict: "an object", list: "a list", str: "a string", type(None): "null"}


class Section:
    """One of the lists of a COCO file. What is wrong with it goes to ``problems``."""

    def __init__(self, path: str, name: str, entries: Any, problems: list[Finding]) -> None:
        if not isinstance(entries, list):
            raise Unreadable(f"has {kind_of(entries)} as {name!r}, but COCO needs a list")
        if not set(map(type, entries)) <= {dict}:
            index = next(n for n, entry in enumerate(entries) if not isinstance(entry, dict))
            found = kind_of(entries[index])
            raise Unreadable(f"has {found} as {name}[{index}], but COCO needs an object")
        self.name = name
        self.entries = entries
        self._path = path
        self._problems = problems

    def values(self, key: str) -> list[Any]:
        return list(map(dict.get, self.entries, repeat(key)))

    def flags(self, key: str) -> np.ndarray:
        flags = map(bool, map(dict.get, self.entries, repeat(key)))
        return np.frombuffer(bytes(flags), bool)

    def case(self, index: int, text: str) -> Case:
        entry, path = self.entries[index], self._path
        if self.name == "annotations":
            return Case(path, entry.get("id"), entry.get("image_id"), text, path)
        return Case(path, None, entry.get("id") if self.name == "images" else None, text, path)

    def column(self, key: str, kinds: Collection[type], expected: str) -> list[Any]:
        """Return the values, with None for those of another kind."""
        values = self.values(key)
        if set(map(type, values)) <= set(kinds):
            return values
        self.reject(key, expected, lambda value: type(value) in kinds)
        return [value if type(value) in kinds else None for value in values]

    def numbers(self, key: str) -> np.ndarray:
        """A number in quotes is rejected, but read. Anything else becomes NaN."""
        values = self.values(key)
        if not set(map(type, values)) <= NUMBERS:
            self.reject(key, "a number", lambda value: type(value) in NUMBERS)
            values = list(map(as_number, values))
        return _floats(values)

    def boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the boxes, and which of them are no four numbers, even in quotes."""
        values = self.values("bbox")
        if set(map(type, values)) <= {list} and set(map(len, values)) <= {4}:
            flat = list(chain.from_iterable(values))
            if set(map(type, flat)) <= NUMBERS:
                return _rows(flat), np.zeros(len(values), bool)

        def is_box(value: Any) -> bool:
            return isinstance(value, list) and len(value) == 4

        expected = "four numbers: x, y, width, height"
        self.reject("bbox", expected, lambda v: is_box(v) and set(map(type, v)) <= NUMBERS)
        flat = [as_number(n) for value in values for n in (value if is_box(value) else [None] * 4)]
        boxes = _rows(flat)
        return boxes, np.isnan(boxes).any(1)

    def reject(
        self,
        key: str,
        expected: str,
        accepts: Callable[[Any], bool],
        effect: str = "The loader fails on this.",
        severity: Severity = Severity.ERROR,
    ) -> None:
        indices = [n for n, entry in enumerate(self.entries) if not accepts(entry.get(key))]

        def case(index: int) -> Case:
            entry = self.entries[index]
            found = f"has {key} {reprlib.repr(entry[key])}" if key in entry else f"has no {key}"
            return self.case(index, f"{self.name}[{index}] {found}.")

        if indices:
            entries = counted(len(indices), "entry", "entries")
            subject = f"{entries} of {self.name!r} without a usable {key!r} in {self._path}"
            code, fix, files = Code.ANNOTATION_FORM, f"Set {key!r} to {expected}.", (self._path,)
            cases = Cases(indices, case)
            found = problem_in(cases, severity, code, subject, effect, fix=fix, files=files)
            self._problems.append(found)


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "a number")


def as_number(value: Any) -> float:
    """Read a number as it was meant, with a decimal comma too. NaN if it is none."""
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):
        return math.nan


def _rows(values: list[Any]) -> np.ndarray:
    """Stored by column, which makes every test across a row several times as fast."""
    return np.asfortranarray(_floats(values).reshape(-1, 4))


def _floats(values: list[Any]) -> np.ndarray:
    try:
        return np.frombuffer(array("d", values))
    except OverflowError:
        return np.fromiter(map(as_number, values), float, len(values))
