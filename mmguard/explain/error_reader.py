"""Collect the errors among a log's lines: tracebacks, GPU assertions and known messages."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import lru_cache

from mmguard.errors.catalogue import Role, entry
from mmguard.errors.frames import Frame, read_frame
from mmguard.errors.matching import match_exception, match_line
from mmguard.explain import hook_log
from mmguard.explain.failures import LoggedError
from mmguard.explain.lines import LogLine
from mmguard.findings import listing

_MOST = 50  # distinct errors between two loss lines
_DEEPEST = 60  # frames kept of a traceback
_LONGEST = 600  # characters kept of a message or of a source line

_NAME = r"(?:[a-z_][\w.]{0,100}\.)?(?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt)"
_EXCEPTION = re.compile(rf"(?<![\w.])(?:{_NAME}|cv2\.error): (?=\S)")
_BARE_EXCEPTION = re.compile(rf"(?:^|(?<!raise )(?<!except )(?<= )){_NAME}:?$")
_OTHER_EXCEPTION = re.compile(r"(?:[a-z_][\w.]{0,100}\.[A-Z]\w+|[A-Z][a-z]+[A-Z]\w+)(?:: \S|$)")
_ASSERTION = re.compile(r"Assertion ?[`']?(.{1,300}?)[`']? ?failed")
_THREAD = re.compile(r"thread: ?\[")
_ARROW = re.compile(r"-*> *(\d{1,9}) +")
_PLACE_ONLY = re.compile(r"\.(?:cu|cc|cpp|h)\W{0,2}\d*\W?$")
_CONTEXT = re.compile(r"\d+( |$)|[~^]+$")  # IPython's lines around the source, Python's marks
_NONFINITE = re.compile(r"'([\w.]+)': (?:tensor\()?(-?inf|nan)")
_CUT_OFF = "The traceback ends before its message."
_CHAIN = ("During handling of", "The above exception")
_IGNORED = ("Exception ignored", "--- Logging error")
_CRASHES = ("what(): ", "Bus error", "Illegal instruction", "Fatal Python error")
_STOP_DETAILS = 2  # lines: the cause, and what to change
_KILLED = re.compile(r"(?:.{0,200}: line \d+: +\d+ )?Killed(?:$|  | python)")


@dataclass
class _Traceback:
    """What one rank is in the middle of printing."""

    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=_DEEPEST))
    line: int = 0  # of the last frame
    is_open: bool = False
    is_ignored: bool = False
    is_chained: bool = False
    last: LoggedError | None = None
    unfinished: LoggedError | None = None
    previous: str = ""  # the last line that was no part of an error


class ErrorReader:
    """Takes lines in order, and folds the repeats of an error into it."""

    def __init__(self) -> None:
        self.found: dict[object, LoggedError] = {}
        self._tracebacks: dict[int | None, _Traceback] = defaultdict(_Traceback)
        self._assertions: dict[str, LoggedError] = {}
        self._wrapped: LogLine | None = None
        self._stop: LoggedError | None = None

    def take(self) -> list[LoggedError]:
        """Return the errors since the last call."""
        found, self.found, self._assertions = self.found, {}, {}
        return list(found.values())

    def finish(self) -> None:
        """A traceback that is cut off before its message is still a failure."""
        for rank, state in self._tracebacks.items():
            if state.frames and not state.is_ignored and not self.found:
                self._raise(LogLine(state.line, _CUT_OFF, rank), state)
        self._tracebacks.clear()

    def add(self, line: LogLine) -> bool:
        """Take in a line, and say whether it was part of an error."""
        text = line.text
        if (self._stop or "mmguard [" in text) and self._from_guard(line):
            return True
        if (self._wrapped or "Assertion" in text or ".cu:" in text) and self._from_device(line):
            return True
        state = self._tracebacks[line.rank]
        if text.startswith(_CHAIN):
            state.is_chained = True
        elif text.startswith(_IGNORED):
            state.is_ignored = True
        elif "Traceback (most" in text:
            state.is_open, state.unfinished = True, None
        elif not self._add_frame(line, state):
            return self._within(line, state) if state.is_open else self._outside(line, state)
        return True

    def _add_frame(self, line: LogLine, state: _Traceback) -> bool:
        found = read_frame(line.text)
        if found:
            state.is_open, state.line = True, line.number
            state.frames.append(found[0])
            if found[1]:
                self._within(line._replace(text=found[1]), state)
        return bool(found)

    def _from_guard(self, line: LogLine) -> bool:
        """Take in the message with which the hook stopped the run, and its first details."""
        text, stop, self._stop = line.text, self._stop, None
        message = hook_log.stop_message(text)
        if message:
            error = LoggedError(line.number, message[:_LONGEST], entry("guard"))
            self._stop = error if self._note(error, line) is error else None
            return True
        if not stop or line.level or "Traceback (most" in text or read_frame(text):
            return False
        stop.details.append(text[:_LONGEST])
        self._stop = stop if len(stop.details) < _STOP_DETAILS else None
        return True

    def _from_device(self, line: LogLine) -> bool:
        """Take in a GPU's assertions. They are long, so a console may have wrapped them."""
        start, self._wrapped = self._wrapped, None
        if start and line.number <= start.number + 3 and ".cu:" not in line.text:
            line = start._replace(text=start.text + line.text)
        conditions = _failed_on_device(line.text)
        if not conditions:
            self._wrapped = line if ".cu:" in line.text and len(line.text) < _LONGEST else None
            return False
        for condition in conditions:
            known = self._assertions.get(condition)
            if known:
                known.repeat(line)
            elif len(self._assertions) < _MOST:
                text = f"Assertion `{condition}` failed"
                error = LoggedError(line.number, text, match_line(condition), on_device=True)
                self._assertions[condition] = self._note(error, line)
        rest = line.text.rpartition("failed")[2].lstrip(". ")
        if rest:
            self.add(line._replace(text=rest))
        return True

    def _within(self, line: LogLine, state: _Traceback) -> bool:
        """After a frame comes its source, then another frame or the message."""
        frames, text = state.frames, line.text
        wants_source = bool(frames and frames[-1].number and not frames[-1].source)
        message = _EXCEPTION.search(text) or _BARE_EXCEPTION.search(text)
        if not message and frames and not wants_source:
            message = _OTHER_EXCEPTION.match(text)
        before = text[: message.start()].strip() if message else text
        arrow = _ARROW.match(before)
        if frames and arrow:
            source = before[arrow.end() :][:_LONGEST]
            frames[-1] = frames[-1]._replace(number=arrow[1], source=source)
        elif wants_source and not _CONTEXT.match(before):
            frames[-1] = frames[-1]._replace(source=before[:_LONGEST])
        elif not message:
            state.is_open = bool(_CONTEXT.match(text))
            return self._outside(line, state)
        if message:
            self._raise(line._replace(text=text[message.start() :]), state)
        return True

    def _outside(self, line: LogLine, state: _Traceback) -> bool:
        text, unfinished, state.unfinished = line.text, state.unfinished, None
        message = _find_exception(text) if "rror: " in text or "Exception: " in text else None
        if message and _is_raised(line, message):
            state.previous = text[: message.start()].strip("# ")[-_LONGEST:] or state.previous
            self._raise(line._replace(text=text[message.start() :]), state)
        elif unfinished and _continues(unfinished, text):
            pass
        elif text.startswith("loss_dict") and state.last and "loss_dict" not in state.last.text:
            terms = listing(f"{name} is {value}" for name, value in _NONFINITE.findall(text))
            if terms:
                state.last.text += f" In loss_dict, {terms}."
        else:
            state.previous = text[:_LONGEST]
            return self._bare_message(line)
        return True

    def _bare_message(self, line: LogLine) -> bool:
        """Take in a known message that no exception's name precedes."""
        text = line.text
        is_killed = "Killed" in text and _KILLED.match(text)
        kind = entry("host-memory") if is_killed else match_line(text)
        if kind and _is_warning(line) and kind.role is not Role.SECOND:
            return False  # such as torchvision's about an undefined symbol
        quoted = None
        if not kind and "' object " in text and not (line.level or _is_warning(line)):
            # A report may quote an AttributeError without that name.
            quoted = match_exception(f"AttributeError: {text[:_LONGEST]}")
        if not (kind or quoted or text.startswith(_CRASHES)):
            return False
        error = LoggedError(line.number, text[:_LONGEST], kind or quoted, is_broad=bool(quoted))
        error.raised = (line.level == "ERROR" or text.startswith("what()")) if kind else not quoted
        self._note(error, line)
        return True

    def _raise(self, line: LogLine, state: _Traceback) -> None:
        frames, text = tuple(state.frames), line.text[:_LONGEST]
        following = self._tracebacks[line.rank] = _Traceback()
        error = LoggedError(line.number, text, match_line(text, frames, state.previous), frames)
        if state.is_ignored and not (error.kind and error.role is Role.FIRST):
            return
        if not error.kind and line.text is not _CUT_OFF:
            error.kind = match_exception(text, frames, state.previous)
            error.is_broad = bool(error.kind)
        error.handling = state.last if state.is_chained else None
        following.last = self._note(error, line)
        following.unfinished = following.last if error.is_vague else None

    def _note(self, error: LoggedError, line: LogLine) -> LoggedError:
        """Return the error that stands for this one: itself, or an earlier one like it."""
        key: object = error.identity
        if error.role is not Role.FIRST:
            key = key, len(self._assertions)  # each assertion has its own
        known = self.found.get(key, error)
        if len(self.found) < _MOST:
            self.found[key] = known
        if error.certainty > known.certainty and not known.is_guard_stop:
            known.line, known.text, known.count = error.line, error.text, 0
            known.on_device, known.raised = error.on_device, error.raised
            known.kind, known.is_broad, known.handling = error.kind, error.is_broad, error.handling
        known.frames = known.frames or error.frames
        if known.wording == error.wording:
            known.repeat(line)
        return known


def _find_exception(text: str) -> re.Match[str] | None:
    return next((one for one in _EXCEPTION.finditer(text) if not one[0].startswith("Error")), None)


def _failed_on_device(text: str) -> list[str]:
    """A report may quote an assertion without its thread. On a CPU, torch raises it instead."""
    start = text.find("Assertion")
    if start < 0 or not (_THREAD.search(text) or ("rror" not in text and match_line(text))):
        return []
    return _conditions(text[start:])


@lru_cache(maxsize=8)
def _conditions(text: str) -> list[str]:
    """Thousands of threads print the same."""
    return _ASSERTION.findall(text)


def _is_warning(line: LogLine) -> bool:
    return line.level == "WARNING" or "warning" in line.text.lower()


def _is_raised(line: LogLine, message: re.Match[str]) -> bool:
    """Tell an exception from its mention in a warning."""
    before = line._replace(text=line.text[: message.start()])
    return line.level != "INFO" and not _is_warning(before)


def _continues(error: LoggedError, text: str) -> bool:
    """Join a message's next line to it, if a console wrapped it or it had only a location."""
    whole = f"{error.text} {text}"
    kind = match_line(whole, error.frames)
    if not kind and not error.kind and error.text.endswith(":"):  # it begins on the next line
        kind, error.is_broad = match_exception(whole, error.frames), True
        error.text, error.kind = whole[:_LONGEST] if kind else error.text, kind
        return bool(kind)
    is_unfinished = text.startswith(":") or _PLACE_ONLY.search(error.text)
    if not kind or (match_line(text) and not is_unfinished):
        return False
    error.text, error.kind, error.is_broad = whole[:_LONGEST], kind, False
    return True
