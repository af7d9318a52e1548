"""The errors in a log, and which of them only followed from another."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Sequence

from mmguard.errors.catalogue import Entry, Role
from mmguard.errors.frames import Frame
from mmguard.explain.lines import LogLine
from mmguard.findings import Position


@dataclass
class LoggedError:
    """An error, with all its repeats.

    Attributes:
        kind: Its entry in the catalogue. None if it is not recognised.
        on_device: A GPU thread printed it.
        raised: It was printed as an error, and is not only mentioned in prose or in a warning.
        handling: The error that was being handled when this one was raised.
        is_broad: Its kind is known only from a common message, or from its frame.
        details: The lines under the message with which mmguard stopped the run.
    """

    line: int
    text: str
    kind: Entry | None
    frames: tuple[Frame, ...] = ()
    on_device: bool = False
    raised: bool = True
    handling: LoggedError | None = field(default=None, repr=False)
    count: int = 0
    last_line: int = 0
    ranks: set[int] = field(default_factory=set)
    is_broad: bool = False
    details: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.kind.name if self.kind else ""

    @property
    def role(self) -> Role:
        return self.kind.role if self.kind else Role.FIRST

    @property
    def is_guard_stop(self) -> bool:
        return self.name == "guard"

    @property
    def is_gpu_fault(self) -> bool:
        return self.on_device or self.role in (Role.ASSERTED, Role.GPU)

    @property
    def is_vague(self) -> bool:
        """Whether it may also be harmless, or come from another error."""
        return self.kind is None or self.is_broad

    @property
    def certainty(self) -> tuple[bool, ...]:
        """What makes it more than a mention, for comparing."""
        return self.on_device, bool(self.frames), self.raised

    @property
    def wording(self) -> str:
        """What stays the same in its text from one rank or one time to the next."""
        return re.sub(r"[\d. ]+", "", self.text)[: 100 if self.is_vague else 40]

    @property
    def identity(self) -> str:
        """Errors with the same identity are repeats of each other."""
        return self.wording if self.is_vague else self.name

    def repeat(self, line: LogLine) -> None:
        self.count, self.last_line = self.count + 1, line.number
        if line.rank is not None:
            self.ranks.add(line.rank)


@dataclass
class Failure:
    """A first error and its follow-on errors.

    Attributes:
        after: The last loss line's position.
        loop: What was running: "train", "val", "test", or "" if nothing had been logged.
        survived: Training went on afterwards.
    """

    first: LoggedError
    following: list[LoggedError] = field(default_factory=list)
    after: Position | None = None
    loop: str = ""
    survived: bool = False

    @property
    def errors(self) -> list[LoggedError]:
        return [self.first, *self.following]

    @property
    def frames(self) -> tuple[Frame, ...]:
        """Return the first error's traceback, or where it surfaced; not a waiting rank's."""
        own = (e for e in self.errors if e is self.first or e.role < Role.SECOND)
        return next((error.frames for error in own if error.frames), ())

    @property
    def is_crash(self) -> bool:
        """Whether it ended the program, and is not only a remark such as on an empty result."""
        first = self.first
        is_raised = first.kind is None or first.on_device or "Error" in first.text
        return not self.survived and (is_raised or bool(self.frames))

    @property
    def is_mention(self) -> bool:
        """Whether it stands alone, as in a report's title: no traceback, no loss line before."""
        return not (self.frames or self.first.on_device or (self.first.raised and self.after))


def group(errors: Sequence[LoggedError]) -> list[Failure]:
    """Make failures of the errors that have no loss line between them.

    Order alone does not tell: a GPU's assertions go through another buffer than the traceback, and
    a waiting rank may complain before the one that failed.
    """
    failures: list[Failure] = []
    for error in sorted(errors, key=_precedence):
        leaders = [failure for failure in failures if _follows(error, failure)]
        if leaders:
            min(leaders, key=lambda one: _distance(error, one.first)).following.append(error)
        else:
            failures.append(Failure(error))
    for failure in failures:
        failure.following.sort(key=lambda error: error.line)
    return sorted(failures, key=lambda failure: failure.first.line)


def _precedence(error: LoggedError) -> tuple[int, bool, int]:
    if error.on_device:
        return -1, False, error.line
    return Role.UNKNOWN if error.is_vague else error.role, error.kind is None, error.line


def _follows(error: LoggedError, failure: Failure) -> bool:
    first = failure.first
    if any(error.handling is other or other.handling is error for other in failure.errors):
        return True
    if first.is_guard_stop and not error.frames and error.line > first.line:
        return True  # its message quotes what it met
    if error.is_vague and error.role is Role.FIRST:
        return first.on_device and not failure.frames and error.text.startswith("RuntimeError")
    if error.role in (Role.ASSERTED, Role.GPU):
        return first.is_gpu_fault
    return error.role is not Role.FIRST


def _distance(error: LoggedError, first: LoggedError) -> tuple[bool, int]:
    return first.line > error.line, abs(error.line - first.line)
