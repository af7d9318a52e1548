"""Collect the errors among a log's lines: tracebacks, GPU assertions and known messages."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field

from mmguard.diagnose.logs.catalogue import Kind, Role
from mmguard.diagnose.logs.frames import Frame, read_frame
from mmguard.diagnose.logs.lines import Line
from mmguard.diagnose.logs.matching import recognise

MOST = 50  # distinct errors between two loss lines
_DEEPEST = 60  # frames kept of a traceback
_LONGEST = 600  # characters kept of a message or of a source line

_NAME = r"(?<![\w.])(?:[a-z_][\w.]{0,100}\.)?(?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt)"
_EXCEPTION = re.compile(rf"{_NAME}(?:: \S|:?$)|cv2\.error: ")
_ANY_EXCEPTION = re.compile(r"(?:[a-z_][\w.]{0,100}\.\w+|[A-Z][a-z]+[A-Z]\w+)(?:: \S|$)")
_ASSERTION = re.compile(r"Assertion [`']?(.{1,300}?)[`']? failed")
_THREAD = re.compile(r"thread: ?\[")
_ARROW = re.compile(r"-*> *(\d{1,9}) +")
_PLACE_ONLY = re.compile(r"\.(?:cu|cc|cpp|h)\W{0,2}\d*\W?$")
_CHAIN = ("During handling of", "The above exception")
_IGNORED = ("Exception ignored", "--- Logging error")
_CRASH = re.compile(
    r"what\(\): |Segmentation fault|Bus error|Illegal instruction|Aborted \(core|Fatal Python error"
)
_KILLED = re.compile(r"(?:.{0,200}: line \d+: +\d+ )?Killed(?:$|  | python)")


@dataclass
class Error:
    """An error, with all its repeats.

    Attributes:
        kind: None if it is not recognised.
        on_device: A GPU thread printed it.
        raised: It was printed as an error, and is no mention of one in prose or in a warning.
        handling: The error that was being handled when this one was raised.
    """

    line: int
    text: str
    kind: Kind | None
    frames: tuple[Frame, ...] = ()
    on_device: bool = False
    raised: bool = True
    handling: Error | None = field(default=None, repr=False)
    count: int = 1
    last_line: int = 0
    ranks: set[int] = field(default_factory=set)

    @property
    def role(self) -> Role:
        return self.kind.role if self.kind else Role.FIRST


@dataclass
class _Traceback:
    """What one rank is in the middle of printing."""

    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=_DEEPEST))
    is_open: bool = False
    is_ignored: bool = False
    is_chained: bool = False
    last: Error | None = None
    unfinished: Error | None = None


class Errors:
    """Takes lines in order, and folds the repeats of an error into it."""

    def __init__(self) -> None:
        self._found: dict[object, Error] = {}
        self._tracebacks: dict[int | None, _Traceback] = {}
        self._assertions: dict[str, Error] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def take(self) -> list[Error]:
        """Give the errors since the last call."""
        found, self._found, self._assertions = self._found, {}, {}
        return list(found.values())

    def finish(self, number: int) -> None:
        """A traceback that is cut off before its message is still a failure."""
        for rank, state in self._tracebacks.items():
            if state.frames and not state.is_ignored and not self._found:
                self._raise(Line(number, "a traceback that ends before its message", rank), state)
        self._tracebacks.clear()

    def add(self, line: Line) -> bool:
        """Take in a line, and say whether it was part of an error."""
        text = line.text
        if "Assertion " in text and _THREAD.search(text) and self._assertion(line):
            return True
        state = self._tracebacks.get(line.rank) or self._open(line.rank)
        if text.startswith(_CHAIN):
            state.is_chained = True
        elif text.startswith(_IGNORED):
            state.is_ignored = True
        elif "Traceback (most" in text:
            state.is_open, state.unfinished = True, None
        elif found := read_frame(text):
            state.is_open = True
            state.frames.append(found[0])
            if found[1]:
                self._within(line._replace(text=found[1]), state)
        elif state.is_open:
            return self._within(line, state)
        else:
            return self._outside(line, state)
        return True

    def _open(self, rank: int | None) -> _Traceback:
        return self._tracebacks.setdefault(rank, _Traceback())

    def _assertion(self, line: Line) -> bool:
        conditions = _ASSERTION.findall(line.text)
        for condition in conditions:
            if known := self._assertions.get(condition):
                _repeat(known, line)
            elif len(self._assertions) < MOST:
                text = f"Assertion `{condition}` failed"
                error = Error(line.number, text, recognise(condition), on_device=True)
                self._assertions[condition] = self._note(error, line)
        rest = line.text.rpartition(" failed")[2].lstrip(". ")
        if conditions and rest and "Assertion " not in rest:
            self.add(line._replace(text=rest))
        return bool(conditions)

    def _within(self, line: Line, state: _Traceback) -> bool:
        """After a frame comes its source, then another frame or the message."""
        frames, text = state.frames, line.text
        wants_source = bool(frames and frames[-1].number and not frames[-1].source)
        message = _EXCEPTION.search(text)
        if message and message.start() and message.end() == len(text) and ": " not in message[0]:
            message = message if " AssertionError" in text[-15:] else None  # `raise KeyError`
        if not message and frames and not wants_source:
            message = _ANY_EXCEPTION.match(text)
        before = text[: message.start()].strip() if message else text
        if frames and (arrow := _ARROW.match(before)):
            frames[-1] = frames[-1]._replace(
                number=arrow[1], source=before[arrow.end() :][:_LONGEST]
            )
        elif wants_source and not re.match(r"\d+( |$)", before):
            frames[-1] = frames[-1]._replace(source=before[:_LONGEST])
        elif not message:
            return self._outside(line, state)
        if message:
            self._raise(line._replace(text=text[message.start() :]), state)
        return True

    def _outside(self, line: Line, state: _Traceback) -> bool:
        text, unfinished, state.unfinished = line.text, state.unfinished, None
        message = (
            "rror" in text or "Exception" in text or "Interrupt" in text
        ) and _EXCEPTION.search(text)
        if message and _is_raised(line, message):
            self._raise(line._replace(text=text[message.start() :]), state)
        elif unfinished and _continues(unfinished, text):
            pass
        elif kind := recognise(
            "exitcode: -9" if "Killed" in text and _KILLED.match(text) else text
        ):
            raised = line.level == "ERROR" or text.startswith("what()")
            self._note(Error(line.number, text[:_LONGEST], kind, raised=raised), line)
        elif _CRASH.match(text):
            self._note(Error(line.number, text[:_LONGEST], None), line)
        else:
            return False
        return True

    def _raise(self, line: Line, state: _Traceback) -> None:
        frames, text = tuple(state.frames), line.text[:_LONGEST]
        following = self._tracebacks[line.rank] = _Traceback()
        if state.is_ignored:
            return
        error = Error(line.number, text, recognise(line.text, frames), frames)
        error.handling = state.last if state.is_chained else None
        following.last = self._note(error, line)
        following.unfinished = None if error.kind else following.last

    def _note(self, error: Error, line: Line) -> Error:
        """Give the error that stands for this one: itself, or an earlier one like it."""
        key: object = error.kind.name if error.kind else re.sub(r"\d+", "", error.text)[:100]
        if error.role is not Role.FIRST:
            key = key, len(self._assertions)
        known = self._found.get(key)
        if known is None:
            known, error.count = error, 0
            if len(self._found) < MOST:
                self._found[key] = error
        elif _weight(error) > _weight(known):
            known.line, known.text, known.count = error.line, error.text, 0
            known.on_device, known.raised = error.on_device, error.raised
        elif _weight(error) < _weight(known):
            known.count -= 1  # a mention is no repeat
        known.frames = known.frames or error.frames
        _repeat(known, line)
        return known


def _is_raised(line: Line, message: re.Match[str]) -> bool:
    """Tell an exception from its mention in a warning, or a heading such as "Error:"."""
    if line.level in ("INFO", "WARNING") or "warning" in line.text[: message.start()].lower():
        return False
    return ": " in message[0] and not message[0].startswith("Error")


def _continues(error: Error, text: str) -> bool:
    """Join a message's next line to it, if a console wrapped it or it began with only a place."""
    whole = f"{error.text} {text}"
    kind = recognise(whole, error.frames)
    if not kind or (recognise(text) and not _PLACE_ONLY.search(error.text)):
        return False
    error.text, error.kind = whole[:_LONGEST], kind
    return True


def _weight(error: Error) -> tuple[bool, bool]:
    return error.on_device, error.raised


def _repeat(error: Error, line: Line) -> None:
    error.count, error.last_line = error.count + 1, line.number
    if line.rank is not None:
        error.ranks.add(line.rank)
