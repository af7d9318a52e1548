"""Diagnose a fault on the ranks that had it, and let all ranks learn the result."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Sequence

from mmguard.advice import RunProgress
from mmguard.diagnosis.diagnoser import Diagnoser
from mmguard.diagnosis.recorder import IncidentRecorder
from mmguard.distributed.ballots import Ballot
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.findings import Blame, Finding, Position


class FaultContext(NamedTuple):
    """What a diagnosis needs to know of the run.

    Attributes:
        own_fault: Why this rank left the step, before the ranks pooled their faults.
        is_quiet: Whether the log already shows the probable cause of this fault.
    """

    position: Position
    progress: RunProgress
    own_fault: Finding | None
    ends_run: bool
    is_quiet: bool


def diagnose_fault(
    finding: Finding,
    context: FaultContext,
    diagnoser: Diagnoser,
    recorder: IncidentRecorder,
    coordinator: RankCoordinator | None,
) -> Finding:
    """Return the finding with its diagnosis and its incident. All ranks that vote call this.

    Each rank runs its own batch by itself. So a fault that the ranks shared, through gradients or
    statistics, shows only on those where it began.
    """
    position, progress, own_fault, last, is_quiet = context
    if not is_quiet:
        diagnoser.announce(finding, position, last)
    if coordinator is None:
        diagnosed = diagnoser.examine(finding, progress, last)
    else:
        own = own_fault if coordinator.rank in finding.location.ranks else None
        own = own and diagnoser.examine(own, progress, last)
        ballots = coordinator.vote(Ballot(position.step, "the diagnosis", fault=own))
        diagnosed = _combine(finding, [ballot.fault for ballot in ballots])
    if diagnosed:
        diagnoser.accept(diagnosed)
        finding = diagnosed
    elif diagnoser.is_enabled:  # a fault that gets no diagnosis gets no incident
        return finding
    if coordinator is None:
        return recorder.reserve(finding, position, progress, last, weights=True)
    keeper, kept = finding.location.ranks[0], None
    if coordinator.rank == keeper:
        kept = recorder.reserve(finding, position, progress, last, weights=True)
    ballots = coordinator.vote(Ballot(position.step, "the incident", fault=kept))
    return ballots[keeper].fault or finding


def _combine(finding: Finding, results: Sequence[Finding | None]) -> Finding | None:
    made = {rank: result for rank, result in enumerate(results) if result}
    repeated = {r: f for r, f in made.items() if f.facts.blame is not Blame.NOT_REPEATED}
    if not repeated:
        if not made:
            return None
        first = next(iter(made.values()))
        details = (*finding.details, first.details[-1])
        return replace(finding, details=details, fixes=first.fixes, facts=first.facts)
    # Prefer the ranks that could name an image.
    ranks = tuple(rank for rank, f in repeated.items() if f.location.files) or tuple(repeated)
    first = repeated[ranks[0]]
    note = (f"These numbers are from rank {ranks[0]}.",) if len(ranks) > 1 else ()
    return replace(first, evidence=(*first.evidence, *note)).at(
        files=tuple(file for rank in ranks for file in repeated[rank].location.files),
        batch=tuple(file for rank in ranks for file in repeated[rank].location.batch),
        ranks=ranks,
    )
