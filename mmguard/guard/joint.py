"""Look into a fault on the ranks that had it, and let all ranks learn the result."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from mmguard.checks.ballots import Ballot
from mmguard.checks.common_cause import Progress
from mmguard.diagnose.verdict import Blame
from mmguard.findings import Finding
from mmguard.guard.inquiry import Inquiry
from mmguard.guard.iteration import Iteration
from mmguard.guard.ranks.team import Team


def look_into(
    finding: Finding,
    now: Iteration,
    inquiry: Inquiry,
    team: Team | None,
    progress: Progress,
    last: bool,
) -> Finding:
    """Give the finding with its diagnosis and its incident. With a ``team``, all ranks call this.

    Each rank runs its own batch by itself. So a fault that the ranks shared, through gradients or
    statistics, shows only on those where it began.
    """
    position = now.position
    assert position is not None
    if team is None:
        diagnosed = inquiry.examine(finding, progress, last)
    else:
        own = now.own_fault if team.rank in finding.ranks else None
        own = own and inquiry.examine(own, progress, last)
        ballots = team.vote(Ballot(position.step, "the diagnosis", fault=own))
        diagnosed = _combine(finding, [ballot.fault for ballot in ballots])
    if diagnosed:
        inquiry.accept(finding := diagnosed)
    elif inquiry.can_rerun:  # it was not worth a look, so it is not worth a folder
        return finding
    if team is None:
        return inquiry.file(finding, position, progress, last, weights=True)
    keeper, filed = finding.ranks[0], None
    if team.rank == keeper:
        filed = inquiry.file(finding, position, progress, last, weights=True)
    return team.vote(Ballot(position.step, "the incident", fault=filed))[keeper].fault or finding


def _combine(finding: Finding, results: Sequence[Finding | None]) -> Finding | None:
    made = {rank: result for rank, result in enumerate(results) if result}
    repeated = {r: f for r, f in made.items() if f.facts["blame"] != Blame.NOT_REPEATED.value}
    if not repeated:
        if not made:
            return None
        first = next(iter(made.values()))
        details = (*finding.details, first.details[-1])
        return replace(finding, details=details, fix=first.fix, facts=first.facts)
    # A rank whose image is singled out has the better evidence than one that found nothing.
    ranks = tuple(rank for rank, f in repeated.items() if f.files) or tuple(repeated)
    first = repeated[ranks[0]]
    note = (f"These figures are those of rank {ranks[0]}.",) if len(ranks) > 1 else ()
    return replace(
        first,
        ranks=ranks,
        details=(*first.details, *note),
        files=tuple(file for rank in ranks for file in repeated[rank].files),
        batch=tuple(file for rank in ranks for file in repeated[rank].batch),
    )
