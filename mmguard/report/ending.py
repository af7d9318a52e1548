"""How a run ended, as the guard saw it, and the place for that on its incidents' pages."""

from __future__ import annotations

import html
import re
from pathlib import Path
from typing import NamedTuple

from mmguard.boundary import is_from_signal
from mmguard.findings import GuardError, Position, quote
from mmguard.report.text import REPORT, printable

FINISHED, STOPPED, CRASHED, INTERRUPTED = "finished", "stopped", "crashed", "interrupted"
GOING_ON = "The run is still going, or its process was killed. The guard saw no end."
# No user's text can match this, as all of it is escaped.
_PLACE = re.compile(rb'(?<=<p id="ending">)[^<]*')


class RunEnding(NamedTuple):
    """``error`` is the first line of the stop, or the error that ended the run."""

    how: str
    position: Position | None
    error: str = ""

    @classmethod
    def of(cls, error: BaseException | None, position: Position | None) -> RunEnding:
        if error is None:
            return cls(FINISHED, position)
        if isinstance(error, GuardError) and error.code:
            return cls(STOPPED, position, str(error).partition("\n")[0])
        is_crash = isinstance(error, Exception) and not is_from_signal(error)
        return cls(CRASHED if is_crash else INTERRUPTED, position, quote(error))

    def __str__(self) -> str:
        if self.how == STOPPED:
            return f"The guard stopped the run: {self.error}"
        if self.how == FINISHED:
            after = f" after {self.position}" if self.position else ""
            return f"The run continued, and ended without an error{after}."
        verb = "crashed" if self.how == CRASHED else "was interrupted"
        when = f" in or after {self.position}" if self.position else ""
        return f"The run {verb}{when}: {self.error}"

    def dump(self) -> dict[str, object]:
        position = self.position and self.position._asdict()
        return {"how": self.how, "position": position, "error": self.error}


def write_ending(incident: Path, sentence: str) -> None:
    """Put a sentence on an incident's page. The page is replaced whole or not at all."""
    page, unfinished = incident / REPORT, incident / f".{REPORT}.partial"
    if not page.exists():
        return
    text, before = html.escape(printable(sentence)).encode(), page.read_bytes()
    after = _PLACE.sub(lambda match: text, before, count=1)
    if after != before:
        try:
            unfinished.write_bytes(after)
            unfinished.replace(page)
        finally:
            if unfinished.exists():
                unfinished.unlink()
