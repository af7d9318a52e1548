"""What each rank sends in a vote, and the findings that follow from all ballots."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator, NamedTuple, Sequence

from mmguard.distributed import rank_faults
from mmguard.findings import Code, Finding

# Backward shares the gradients, so these show on every rank, wherever they began.
_SHARED = {Code.GRAD_NONFINITE, Code.LOSS_SCALE}

# The values of ``Ballot.point`` for a rank that has left the step.
FAULT, FOLLOWING = "a fault", "another rank's fault"


class Ballot(NamedTuple):
    """The ballots of a healthy vote are all alike.

    Attributes:
        point: Where in the step the vote is. Messages put "at" before it.
        collectives: How many this rank has begun since the last vote.
        keys: The names of its losses.
        findings: What the check of its batch found, with ``dropped`` and ``cost``.
        figures: What a vote outside the step is about, in JSON types.
        holds: It has a fault, but goes on to the end of the step, as all others then do.
    """

    step: int
    point: str
    collectives: int = 0
    keys: Sequence[str] = ()
    fault: Finding | None = None
    findings: Sequence[Finding] = ()
    dropped: int = 0
    cost: float = 0.0
    figures: Sequence[Any] = ()
    holds: bool = False

    @property
    def failed(self) -> bool:
        return self.point in (FAULT, FOLLOWING)

    def dump(self) -> list[object]:
        findings = [finding.dump() for finding in self.findings]
        dumped = {**self._asdict(), "fault": self.fault and self.fault.dump(), "findings": findings}
        return list(dumped.values())

    @classmethod
    def load(cls, dumped: Sequence[Any]) -> Ballot:
        ballot: Any = cls(*dumped)
        fault = ballot.fault and Finding.load(ballot.fault)
        return ballot._replace(fault=fault, findings=list(map(Finding.load, ballot.findings)))


def gather_findings(ballots: Sequence[Ballot]) -> list[Finding]:
    """Return all ranks' findings, each with its rank, and then the faults inside the step."""
    findings = [
        finding.at(ranks=(rank,))
        for rank, ballot in enumerate(ballots)
        for finding in ballot.findings
    ]
    return [*findings, *_faults(ballots)]


def find_mismatch(ballots: Sequence[Ballot]) -> Finding | None:
    """Check that the ranks which are still in the step are at the same point of it."""
    going = {rank: ballot for rank, ballot in enumerate(ballots) if not ballot.failed}
    if len({b.step for b in ballots}) > 1 or len({b.point for b in going.values()}) > 1:
        return rank_faults.out_of_step([f"{b.point} of iteration {b.step}" for b in ballots])
    if len({ballot.collectives for ballot in going.values()}) > 1:
        return rank_faults.unequal_collectives({r: b.collectives for r, b in going.items()}, {})
    return None


def _faults(ballots: Sequence[Ballot]) -> Iterator[Finding]:
    # Only the earliest faults count. Later ones may come from the zeros of a rank that had left.
    first = min((b.collectives for b in ballots if b.point == FAULT), default=0)
    faults = {r: b.fault for r, b in enumerate(ballots) if b.fault and b.collectives == first}
    codes = dict.fromkeys(fault.code for fault in faults.values())
    for code in [code for code in codes if code not in _SHARED] or codes:
        ranks = tuple(rank for rank, fault in faults.items() if fault.code is code)
        fault = faults[ranks[0]]
        details = fault.details
        if len(ranks) == len(ballots) and code is not Code.OUT_OF_MEMORY:
            details += ("Ranks share gradients and statistics, so any may be the source.",)
        elif len(ranks) > 1:
            details += (f"These numbers are from rank {ranks[0]}.",)
        batch = tuple(file for rank in ranks for file in faults[rank].location.batch)
        yield replace(fault, details=details).at(batch=batch, ranks=ranks)
