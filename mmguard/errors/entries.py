"""The types of the catalogue. ``data/README.md`` describes each field."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple

from mmguard.errors.clues import Clue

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
    """A cause, what to do about it, and its clues, each with a weight for or against it."""

    name: str
    cause: str
    advice: str
    clues: tuple[tuple[Clue, int], ...]


class Place(NamedTuple):
    """Regular expressions for an exception, and for the frame that raised it."""

    error: str
    frame: str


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
    raised_at: tuple[Place, ...]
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
