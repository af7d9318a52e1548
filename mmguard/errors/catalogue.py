"""The catalogue's types, and how they are read. ``data/README.md`` describes each field."""

from __future__ import annotations

import re
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple, TypeVar

from mmguard.errors.clues import NAMED, Clue, in_log, in_message, in_traceback

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")
DATA = Path(__file__).with_name("data")
UNKNOWN = "unknown"  # the code of the entries that only tell the stage of the run


class Role(IntEnum):
    """How much an error tells, from the most. An error can only follow from one above it."""

    FIRST = 0
    ASSERTED = 1  # says that a GPU kernel's check failed, but not which
    GPU = 2  # what any call may raise once a kernel has failed
    UNKNOWN = 3
    SECOND = 4  # what any failure may bring about, as in the other ranks
    ECHO = 5  # only reports that there was an error


class Tool(Enum):
    """A part of mmguard that can find the cause."""

    CHECK = "check"
    CHECKPOINT = "checkpoint"
    HOOK = "hook"
    OPS = "ops"


class Cause(NamedTuple):
    """A cause, what to do about it, and its clues, each with a weight for or against it.

    ``rank_causes`` fills in the ``evidence`` and the ``score``.
    """

    name: str
    cause: str
    advice: str
    clues: tuple[tuple[Clue, int], ...]
    evidence: tuple[str, ...] = ()
    score: int = 0


@dataclass(frozen=True, eq=False)
class Entry:
    """A family of errors that mean the same."""

    name: str
    code: str
    topic: str
    meaning: str
    example: str
    causes: tuple[Cause, ...]
    rare_causes: tuple[Cause, ...]
    messages: tuple[str, ...]
    exceptions: tuple[str, ...]
    raised_at: tuple[tuple[str, str], ...]  # patterns for an exception, and for its frame
    within: str
    tools: tuple[Tool, ...]
    role: Role
    is_late: bool
    may_follow_nan: bool

    def has_cause(self, name: str) -> bool:
        return any(cause.name == name for cause in (*self.causes, *self.rare_causes))

    @property
    def follows_divergence(self) -> bool:
        return self.is_late and self.has_cause("diverged")

    def __repr__(self) -> str:
        return f"Entry({self.name!r})"


class CatalogueError(ValueError):
    """A file of the catalogue is malformed."""


class Catalogue(NamedTuple):
    """The entries are in the order of their files, which is the order of matching."""

    entries: dict[str, Entry]
    causes: dict[str, Cause]


def entry(name: str) -> Entry:
    return load().entries[name]


def cause(name: str) -> Cause:
    return load().causes[name]


@lru_cache(maxsize=None)
def load(folder: Path = DATA) -> Catalogue:
    catalogue = Catalogue({}, {})
    entries = []
    for path in sorted(folder.glob("*.toml")):
        with _reading(path.name, _parse(path)) as file:
            topic = file.get("topic", str)
            for name, fields in file.get("cause", dict, {}).items():
                with _reading(f"cause.{name}", fields) as table:
                    _add(catalogue.causes, name, _cause(name, table))
            entries += [(path.name, topic, *item) for item in file.get("error", dict, {}).items()]
    for file_name, topic, name, fields in entries:  # they may use the causes of any file
        with _reading(f"{file_name}: error.{name}", fields) as table:
            _add(catalogue.entries, name, _entry(name, topic, table, catalogue.causes))
    return catalogue


class _Table:
    """A TOML table, whose fields are checked as they are read."""

    def __init__(self, fields: object) -> None:
        self.unread = dict(_checked("it", fields, dict))

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        if key not in self.unread and default is None:
            raise CatalogueError(f"`{key}` is missing")
        return _checked(f"`{key}`", self.unread.pop(key, default), kind)

    def prose(self, key: str) -> str:
        return " ".join(self.get(key, str).split())

    def each(self, key: str, kind: type[T]) -> tuple[T, ...]:
        return tuple(_checked(f"each of `{key}`", one, kind) for one in self.get(key, list, []))

    def choices(self, key: str, known: Mapping[str, T]) -> tuple[T, ...]:
        return tuple(_choice(name, known) for name in self.each(key, str))


@contextmanager
def _reading(where: str, fields: object) -> Iterator[_Table]:
    """Say where a mistake is, and reject the fields that were not read."""
    try:
        table = _Table(fields)
        yield table
        if table.unread:
            raise CatalogueError(f"there is no field `{next(iter(table.unread))}`")
    except (CatalogueError, re.error) as error:
        raise CatalogueError(f"{where}: {error}") from None


def _parse(path: Path) -> object:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8"))
    except tomllib.TOMLDecodeError as error:
        raise CatalogueError(f"{path.name}: {error}") from None


def _cause(name: str, table: _Table) -> Cause:
    weighted = []
    for key, make in (
        ("clue", lambda name: _choice(name, NAMED)),
        ("in_message", in_message),
        ("in_traceback", in_traceback),
        ("in_log", in_log),
    ):
        for text, weight in table.get(key, dict, {}).items():
            weighted.append((make(_regex(text)), _checked(f"the weight of `{text}`", weight, int)))
    return Cause(name, table.prose("cause"), table.prose("advice"), tuple(weighted))


def _entry(name: str, topic: str, table: _Table, causes: Mapping[str, Cause]) -> Entry:
    return Entry(
        name=name,
        code=table.get("code", str, name),
        topic=topic,
        meaning=table.prose("meaning"),
        example=table.get("example", str).strip(),
        causes=table.choices("causes", causes),
        rare_causes=table.choices("rare_causes", causes),
        messages=tuple(map(_message, table.each("messages", str))),
        exceptions=tuple(map(_message, table.each("exceptions", str))),
        raised_at=tuple(map(_place, table.each("raised_at", dict))),
        within=_regex(table.get("within", str, "")),
        tools=table.choices("tools", {tool.value: tool for tool in Tool}),
        role=_choice(table.get("role", str, "first"), {role.name.lower(): role for role in Role}),
        is_late=table.get("is_late", bool, False),
        may_follow_nan=table.get("may_follow_nan", bool, False),
    )


def _message(text: str) -> str:
    if not re.search("[A-Za-z]", text):
        raise CatalogueError(f"the message {text!r} has no words, so it would match any line")
    return text


def _place(fields: object) -> tuple[str, str]:
    with _reading("raised_at", fields) as table:
        place = _regex(table.get("error", str, "")), _regex(table.get("frame", str, ""))
    if not any(place):
        raise CatalogueError("each of `raised_at` needs `error` or `frame`")
    return place


def _add(known: dict[str, T], name: str, value: T) -> None:
    if known.setdefault(name, value) is not value:
        raise CatalogueError("another file has that name too")


def _checked(what: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise CatalogueError(f"{what} must be of type {kind.__name__}, but is {value!r}")
    return value


def _choice(name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise CatalogueError(f"`{name}` is not defined")
    return known[name]


def _regex(pattern: str) -> str:
    return re.compile(pattern).pattern
