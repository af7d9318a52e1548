"""The only module that reads mmguard's own words.

A healthy run writes no findings file, and a log may come without its folder. So the beginnings of a
few log lines are a stored format, the same in every release. Releases 0.1.0 and 0.2.0 also stored
their advice only as text.
"""

from __future__ import annotations

import re
from typing import Iterable

FIRST_LINE = re.compile(r"mmguard is (?:on|guarding)\b(?:(?: on)? (?P<ranks>\d{1,5}) ranks)?")
RUN_NAME = re.compile(r"mmguard: this start is (?P<name>\d{8}_\d{6})")
NEW_LEVEL = re.compile(r"mmguard: the loss went from .* near step (?P<step>\d[\d,]{0,11}), and th")
ENDING = re.compile(r"mmguard: the run ends here \((?P<how>\w+)\)")  # the error is on the next line
# A finding or a summary. The errors that its indented lines quote did not end the run.
SURVIVED = re.compile(r"(?:rank \d+: )?mmguard (?:summary|\[(?!step-error))")
NUMERIC_STOP = re.compile(r"\[(?:skip-limit|collapse|rollback|[a-z]+-(?:numeric|nonfinite))")

_STOP = re.compile(r"mmguard \[[a-z-]{1,40}\](?: [^:]{0,100}:)? stopped\b.*")
_CODE = re.compile(r"^(?:rank \d+: )?mmguard \[[\w-]+\] ?")
_POINTERS = ("Report: ", "Replay: ", "FILE is ", "The whole run: ")
_RESTART = re.compile(r" ?Then start (?:again )?from .*?(?:old optimizer back\.|\.pt\w*\.)")
_LOWER_LR = re.compile(
    r"(?:For the next run, l|L)ower ([A-Za-z_]\w*(?:\.\w+|\[\d+\])*) from \S+ "
    r"to (\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
)


def stop_message(text: str) -> str:
    """Return the first line of a stop, if the text has it and is not its exception."""
    found = None if "GuardError" in text else _STOP.search(text)
    return found[0] if found else ""


def message_lines(message: str) -> list[str]:
    """Split a stored message, and take off its code."""
    return [line.strip() for line in _CODE.sub("", message).split("\n")]


def without_paths(lines: Iterable[str]) -> list[str]:
    """Leave out the paths and the checkpoint to go on from, as the folder may have changed."""
    kept = (_RESTART.sub("", line) for line in lines if not line.startswith(_POINTERS))
    return [line for line in kept if line]


def advised_lr(lines: Iterable[str]) -> dict[str, float]:
    """Return the config change that a message of 0.1.0 or 0.2.0 advises."""
    for line in lines:
        found = _LOWER_LR.match(line)
        if found:
            return {found[1]: float(found[2])}
    return {}
