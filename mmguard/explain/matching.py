"""Find a message in the catalogue.

Case, spaces and punctuation do not count, as web pages and consoles do not keep them.
"""

from __future__ import annotations

import re
import string
from functools import lru_cache
from typing import Sequence

from mmguard.explain.catalogue import KINDS, ErrorKind
from mmguard.explain.frames import Frame

_USUAL = 2000  # characters; longer lines are not cached
_DIGITS = string.digits.encode()
_KEPT = (string.ascii_letters + string.digits + "<>=").encode()
_DROPPED = bytes(set(range(256)) - set(_KEPT))


def recognise(message: str, frames: Sequence[Frame] = ()) -> ErrorKind | None:
    """Return a message's kind. Some are told by the source line that raised them."""
    source = frames[-1].source if frames and not frames[-1].source.startswith("raise") else ""
    text = _squeeze(f"{source} {message}")
    words = text.translate(None, _DIGITS)
    candidates = _candidates if len(words) < _USUAL else _candidates.__wrapped__
    for pattern, kind in candidates(words):
        if pattern.search(text) and _fits(kind, frames):
            return kind
    return None


@lru_cache(maxsize=256)
def _candidates(words: bytes) -> list[tuple[re.Pattern[bytes], ErrorKind]]:
    """A large log repeats a few lines with other numbers, so this is cached, without digits."""
    return [(pattern, kind) for start, pattern, kind in _PATTERNS if start in words]


def _fits(kind: ErrorKind, frames: Sequence[Frame]) -> bool:
    return not frames or any(re.search(kind.within, frame.file) for frame in frames)


def _squeeze(text: str) -> bytes:
    return text.encode("ascii", "ignore").translate(None, _DROPPED).lower()


def _compile(message: str) -> tuple[bytes, re.Pattern[bytes]]:
    """Return its first words, which are quick to look for, and its whole pattern."""
    gaps = {"...": b".{0,300}", "#": rb"\d+"}
    parts = [gaps.get(part) or _squeeze(part) for part in re.split(r"(\.\.\.|#)", message)]
    ending = rb"(?!\d)" if parts[-1][-1:].isdigit() else b""
    return parts[0].translate(None, _DIGITS), re.compile(b"".join(parts) + ending)


_PATTERNS = [(*_compile(message), kind) for kind in KINDS for message in kind.messages]
