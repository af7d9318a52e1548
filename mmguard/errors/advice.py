"""Advice for an exception that was raised in this process, as in ``mmguard check``."""

from __future__ import annotations

import traceback

from mmguard.errors.catalogue import cause
from mmguard.errors.context import Context
from mmguard.errors.frames import Frame
from mmguard.errors.matching import match_exception, match_line
from mmguard.errors.ranking import rank_causes
from mmguard.findings import quote

_STRONG = 3  # the weight of a strong clue


def advice_for(error: BaseException) -> str:
    """Return what to do about an error, or "" if the catalogue could only guess.

    This may be printed next to a fix that was tested, so it names a cause only on strong evidence.
    """
    message, frames = quote(error), _frames(error)
    entry = match_line(message, frames) or match_exception(message, frames)
    ranked = rank_causes(entry, Context(message, frames)) if entry else []
    if not entry or not ranked:
        return ""
    best = ranked[0]
    if best.score >= _STRONG:
        return f"{best.cause} {best.advice}"
    lacks_evidence = len(entry.causes) > 1 and cause(best.name).clues
    return "" if lacks_evidence else best.advice


def _frames(error: BaseException) -> tuple[Frame, ...]:
    """A registry raises an error again with a class's name, so go on to where it began."""
    found = traceback.extract_tb(error.__traceback__)
    frames = tuple(Frame(f.filename, str(f.lineno), f.name, f.line or "") for f in found)
    inner = error.__context__
    return frames + _frames(inner) if inner and type(inner) is type(error) else frames
