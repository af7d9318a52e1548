"""Find the catalogue's entry for an error. The first entry that matches counts.

Case, spaces and punctuation are ignored, because web pages and consoles do not keep them.
"""

from __future__ import annotations

import re
import string
from functools import lru_cache
from typing import NamedTuple, Sequence

from mmguard.errors.catalogue import UNKNOWN, Entry, entry, load
from mmguard.errors.frames import Frame, innermost

_USUAL = 2000  # characters; longer lines are not cached
_DIGITS = string.digits.encode()
_KEPT = (string.ascii_letters + string.digits + "<>=").encode()
_DROPPED = bytes(set(range(256)) - set(_KEPT))
_WILDCARDS = {"...": b".{0,300}", "#": rb"\d+", "$": b"$"}
_BUILT = re.compile(r"class `?\w+`? in \S+: |(?<=Error: )[\"']?(?:[A-Z][a-z]*[A-Z]\w+: )+")


def match_line(text: str, frames: Sequence[Frame] = (), source: str = "") -> Entry | None:
    """Match ``messages``, which count on any line. Some include the source that raised them.

    ``source`` stands in for that source line where a paste has no frame.
    """
    last = _raiser(frames)
    source = last.source if last else source
    squeezed = _squeeze(text if source.startswith("raise") else f"{source} {text}")
    letters = squeezed.translate(None, _DIGITS)
    candidates = _candidates if len(letters) < _USUAL else _candidates.__wrapped__
    for form in candidates(letters):
        if re.search(form.pattern, squeezed) and _is_within(form.entry, frames):
            return form.entry
    return None


def match_exception(text: str, frames: Sequence[Frame] = (), source: str = "") -> Entry | None:
    """Match a raised exception that ``match_line`` does not know.

    ``raised_at`` goes before ``exceptions``, as the same message means other things elsewhere.
    """
    last = _raiser(frames)
    places = {last.whole, frames[-1].whole} if last else {"", f": {source}"}
    for one in load().entries.values():
        for error, frame in one.raised_at:
            if re.search(error, text) and any(re.search(frame, place) for place in places):
                return one
    squeezed = _squeeze(unwrapped(text))
    letters = squeezed.translate(None, _DIGITS)
    for form in _exception_forms():
        if form.letters in letters and re.search(form.pattern, squeezed):
            return form.entry
    return None


def match_stage(text: str, frames: Sequence[Frame]) -> Entry | None:
    """For an unknown error, tell the stage of the run by the innermost frame that shows one."""
    stages = [one for one in load().entries.values() if one.code == UNKNOWN and one.within]
    for frame in reversed(frames):
        for stage in stages:
            if re.search(stage.within, frame.whole):
                return stage
    built = "".join(_BUILT.findall(text))
    if re.search(r"Dataset`?(?: in \S+)?: $", built):
        return entry("building-dataset")
    if built or any(frame.function == "build_from_cfg" for frame in frames):
        return entry("building-part")
    return None


def unwrapped(text: str) -> str:
    """Take out the names of the classes that a registry was building."""
    return _BUILT.sub("", text)


class _Form(NamedTuple):
    """A message of an entry. ``letters`` is its longest literal part, which is quick to find."""

    letters: bytes
    pattern: bytes
    entry: Entry


def _form(message: str, owner: Entry) -> _Form:
    pieces = re.split(r"(\.\.\.|#|\$|\{.*?\})", message)  # text and wildcards, in turn
    pattern = b"".join(map(_pattern, pieces))
    if pattern.rstrip(b")")[-1:].isdigit():
        pattern += rb"(?!\d)"
    literals = (_squeeze(piece).translate(None, _DIGITS) for piece in pieces[::2])
    return _Form(max(literals, key=len), pattern, owner)


def _pattern(piece: str) -> bytes:
    if piece.startswith("{"):
        return b"(?:%s)" % b"|".join(map(_squeeze, piece.split("|")))
    return _WILDCARDS.get(piece) or _squeeze(piece)


@lru_cache(maxsize=None)
def _line_forms() -> list[_Form]:
    return [_form(text, one) for one in load().entries.values() for text in one.messages]


@lru_cache(maxsize=None)
def _exception_forms() -> list[_Form]:
    return [_form(text, one) for one in load().entries.values() for text in one.exceptions]


@lru_cache(maxsize=256)
def _candidates(letters: bytes) -> list[_Form]:
    """A large log repeats a few lines with other numbers, so this is cached, without digits."""
    return [form for form in _line_forms() if form.letters in letters]


def _raiser(frames: Sequence[Frame]) -> Frame | None:
    return innermost(frames) or (frames[-1] if frames else None)


def _is_within(owner: Entry, frames: Sequence[Frame]) -> bool:
    """A paste may have only the last frames, which are in NumPy or torch."""
    if not owner.within or not innermost(frames):
        return True
    return any(re.search(owner.within, f"{frame.file} {frame.function}") for frame in frames)


def _squeeze(text: str) -> bytes:
    return text.encode("ascii", "ignore").translate(None, _DROPPED).lower()
