"""Findings as people read them."""

from __future__ import annotations

import shlex
from pathlib import Path

from mmguard.findings import Action, Finding, Position, listing, name_ranks

REPORT = "report.html"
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
    lines = [f"mmguard [{finding.code.value}]{where and f' {where}:'} {headline(finding)}"]
    lines += finding.details
    if finding.batch:
        noun = "Their batches" if len(finding.ranks) > 1 else "The batch"
        lines.append(f"{noun} held {listing(finding.batch, 32)}.")
    if finding.fix:
        lines.append(finding.fix)
    if incident := finding.facts.get("incident"):
        lines += [f"Report: {Path(incident, REPORT)}", f"Replay: {replay_command(incident)}"]
    return "\n  ".join(lines)


def headline(finding: Finding) -> str:
    return f"{_VERBS[finding.action]}{finding.subject}"


def whereabouts(finding: Finding, position: Position | None) -> str:
    places = [] if position is None else [str(position)]
    if finding.ranks and not finding.code.value.startswith("rank-"):  # those name them better
        places.append(name_ranks(finding.ranks))
    return ", ".join(places)


def replay_command(folder: Path | str) -> str:
    return f"mmguard replay {shlex.quote(str(folder))}"
