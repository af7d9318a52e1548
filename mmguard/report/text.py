"""Findings as people read them."""

from __future__ import annotations

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Iterable

from mmguard.findings import Action, Finding, Position, listing, name_ranks

REPORT = "report.html"
# What ends a line, what a terminal acts on, what reorders text, and bytes that are no UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_VERBS = {
    Action.NONE: "",
    Action.DROP: "dropped ",
    Action.REPLACE: "went on without ",
    Action.SKIP: "skipped ",
    Action.ROLLBACK: "rolled back at ",
    Action.STOP: "stopped at ",
}


def render(finding: Finding, position: Position | None) -> str:
    where = whereabouts(finding, position)
    lines = [f"mmguard [{finding.code}]{where and f' {where}:'} {headline(finding)}"]
    lines += finding.details
    lines += [*filter(None, [finding.advice]), *finding.evidence]
    if finding.location.batch:
        noun = "Their batches" if len(finding.location.ranks) > 1 else "The batch"
        lines.append(f"{noun} held {listing(finding.location.batch, 32)}.")
    incident, needs = finding.facts.incident, finding.facts.replay_needs
    if incident:
        lines += [f"Report: {Path(incident, REPORT)}", f"Replay: {replay_command(incident, needs)}"]
        if needs:
            lines.append(f"FILE is {needs}.")
    return indented(lines)


def indented(lines: Iterable[str]) -> str:
    """Join a message's lines. Whatever they quote, only the first begins at the margin."""
    return "\n  ".join(map(printable, lines))


def printable(text: str) -> str:
    """Show control characters as escapes, so that a user's text cannot act as anything else."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def headline(finding: Finding) -> str:
    return f"{_VERBS[finding.action]}{finding.subject}"


def whereabouts(finding: Finding, position: Position | None) -> str:
    places = [] if position is None else [str(position)]
    names_its_ranks = finding.code.startswith("rank-")
    if finding.location.ranks and not names_its_ranks:
        places.append(name_ranks(finding.location.ranks))
    return ", ".join(places)


def replay_command(folder: Path | str, needs_config: str | None = None) -> str:
    return f"mmguard replay {shell_word(folder)}" + (" --config FILE" if needs_config else "")


def explain_command(work_dir: Path | str) -> str:
    return f"mmguard explain {shell_word(work_dir)}"


def shell_word(path: Path | str) -> str:
    """Quote a path so that it can be pasted into a shell, on one printable line."""
    text = str(path)
    text = f".{os.sep}{text}" if text.startswith("-") else text
    if sys.platform == "win32":  # cmd.exe has only double quotes
        return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{printable(text)}"'
    if not _UNPRINTABLE.search(text):
        return shlex.quote(text)
    quoted = re.sub(r"([\\'])", r"\\\1", text)
    octal = _UNPRINTABLE.sub(lambda m: "".join(f"\\{b:03o}" for b in os.fsencode(m[0])), quoted)
    return f"$'{octal}'"
