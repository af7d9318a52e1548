"""Find a message in the catalogue.

Case, spaces and punctuation do not count, as web pages and consoles do not keep them.
"""

from __future__ import annotations

import re
import string
from typing import Sequence

from mmguard.diagnose.logs.catalogue import KINDS, Kind
from mmguard.diagnose.logs.frames import Frame

_KEPT = (string.ascii_letters + string.digits + "<>=").encode()
_DROPPED = bytes(set(range(256)) - set(_KEPT))


def recognise(message: str, frames: Sequence[Frame] = ()) -> Kind | None:
    """Give a message's kind. Some are told by the source line that raised them."""
    source = frames[-1].source if frames and not frames[-1].source.startswith("raise") else ""
    text = _squeeze(f"{source} {message}")
    for start, pattern, kind in _PATTERNS:
        if start in text and pattern.search(text) and _fits(kind, frames):
            return kind
    return None


def _fits(kind: Kind, frames: Sequence[Frame]) -> bool:
    return not frames or any(re.search(kind.within, frame.file) for frame in frames)


def _squeeze(text: str) -> str:
    return text.encode("ascii", "ignore").translate(None, _DROPPED).decode().lower()


def _compile(message: str) -> tuple[str, re.Pattern[str]]:
    """Give its first words, which are quick to look for, and its whole pattern."""
    gaps = {"...": ".{0,300}", "#": r"\d+"}
    parts = [gaps.get(part) or _squeeze(part) for part in re.split(r"(\.\.\.|#)", message)]
    return parts[0], re.compile("".join(parts) + (r"(?!\d)" if parts[-1][-1:].isdigit() else ""))


_PATTERNS = [(*_compile(message), kind) for kind in KINDS for message in kind.messages]
