"""A traceback's frames: how they are printed, and which of them are worth showing."""

from __future__ import annotations

import re
from pathlib import PureWindowsPath
from typing import NamedTuple, Sequence

_FORMS = (
    re.compile(r'File "?(?P<file>[^",]{1,500})"?, line (?P<number>\d{1,9})(?:, in (?P<name>\S*))?'),
    # IPython's, from version 8 and before it
    re.compile(r"File (?P<file>\S{1,500}):(?P<number>\d{1,9}), in (?P<name>[\w.<>]+).*"),
    re.compile(r"(?P<file>\S{1,500}\.py|<ipython\S{1,50})(?P<number>) in (?P<name>[\w<>]+)\(.*"),
    # Colab's, which are copied as links
    re.compile(r"\[(?P<file>\S{1,500}?)\]\(\S{1,50}\)(?P<number>) in (?P<name>[\w<>]+)\(.*"),
)
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_PLUMBING = re.compile(
    r"[/\\](?:torch|numpy|scipy)[/\\](?!.*-packages)|[/\\](?:python\d\.\d+|[lL]ib)[/\\]"
    r"(?!.*-packages)(?:(?:multiprocessing|concurrent|json|importlib)[/\\].*|\w+\.py$)|^<(?!ipython)"
)
_ENTRY_POINTS = ("main", "<module>", "")  # a web page takes <module> for a tag


class Frame(NamedTuple):
    file: str
    number: str
    function: str
    source: str = ""

    @property
    def brief(self) -> str:
        return str(self._replace(file=PureWindowsPath(self.file).name))  # it takes either slash

    @property
    def whole(self) -> str:
        """Return "file:function: source", with forward slashes."""
        return f"{self.file}:{self.function}: ".replace("\\", "/") + self.source

    @property
    def is_entry_point(self) -> bool:
        return self.function in _ENTRY_POINTS or "runpy" in self.file

    def __str__(self) -> str:
        location = _INSTALLED.sub("", self.file) + (self.number and f":{self.number}")
        return location + (self.function and f", in {self.function}")


def read_frame(text: str) -> tuple[Frame, str] | None:
    """Return the frame that a line begins with, and what follows it on the line."""
    if not text.startswith("File") and " in " not in text:
        return None
    for form in _FORMS:
        found = form.match(text)
        if found:
            frame = Frame(found["file"], found["number"], found["name"] or "")
            return frame, text[found.end() :].strip()
    return None


def innermost(frames: Sequence[Frame]) -> Frame | None:
    """Return the last frame that is not Python's, torch's, NumPy's or SciPy's."""
    return next((frame for frame in reversed(frames) if not _PLUMBING.search(frame.file)), None)


def own(frames: Sequence[Frame]) -> Frame | None:
    """Return the last frame outside installed packages, unless it only starts the run."""
    frame = innermost([frame for frame in frames if not _INSTALLED.match(frame.file)])
    return frame if frame and frame.function not in _ENTRY_POINTS else None
