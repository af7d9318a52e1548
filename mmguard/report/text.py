"""Findings as people read them."""

from __future__ import annotations

from mmguard.findings import Action, Finding, Position, listing, name_ranks

_VERBS = {
    Action.NONE: "",
    Action.DROP: "dropped ",
    Action.REPLACE: "went on without ",
    Action.SKIP: "skipped ",
    Action.STOP: "stopped at ",
}


def render(finding: Finding, position: Position | None) -> str:
    places = [] if position is None else [str(position)]
    if finding.ranks and not finding.code.value.startswith("rank-"):  # those name them better
        places.append(name_ranks(finding.ranks))
    where = f" {', '.join(places)}:" if places else ""
    lines = [f"mmguard [{finding.code.value}]{where} {_VERBS[finding.action]}{finding.subject}"]
    lines += finding.details
    if finding.batch:
        noun = "Their batches" if len(finding.ranks) > 1 else "The batch"
        lines.append(f"{noun} held {listing(finding.batch, 32)}.")
    if finding.fix:
        lines.append(finding.fix)
    return "\n  ".join(lines)
