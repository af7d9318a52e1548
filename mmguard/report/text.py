"""Findings as people read them."""

from __future__ import annotations

from mmguard.findings import Action, Finding, Position, listing

_VERBS = {
    Action.NONE: "",
    Action.DROP: "dropped ",
    Action.REPLACE: "went on without ",
    Action.SKIP: "skipped ",
    Action.STOP: "stopped at ",
}


def render(finding: Finding, position: Position | None) -> str:
    where = "" if position is None else f" {position}:"
    lines = [f"mmguard [{finding.code.value}]{where} {_VERBS[finding.action]}{finding.subject}"]
    lines += finding.details
    if finding.batch:
        lines.append(f"The batch held {listing(finding.batch, 32)}.")
    if finding.fix:
        lines.append(finding.fix)
    return "\n  ".join(lines)
