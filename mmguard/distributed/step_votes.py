"""The votes of one training step, by which all ranks go on or leave it together."""

from __future__ import annotations

from typing import Callable, NamedTuple, NoReturn, Sequence

from mmguard.distributed.ballots import FAULT, FOLLOWING, Ballot, find_mismatch, gather_findings
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.findings import Finding, SkipStep
from mmguard.patches import Patches


class StepFindings(NamedTuple):
    """What a step has found.

    Attributes:
        cost: The share of the batch that was lost, from 0 to 1.
        agreed: Whether these are all ranks' findings, on which all will act alike.
    """

    findings: tuple[Finding, ...] = ()
    dropped: int = 0
    cost: float = 0.0
    agreed: bool = False


class StepVotes:
    """The votes of a single process, which always pass. ``found`` still has to be handled."""

    def __init__(self) -> None:
        self.found = StepFindings()
        self.loss_names: Sequence[Sequence[str]] = ()

    def submit(self, found: StepFindings) -> None:
        """Hand in what the batch check found."""
        self.found = found

    def watch_collectives(self, patches: Patches) -> None:
        pass

    def begin_forward(self) -> None:
        pass

    def end_forward(self) -> None:
        pass

    @property
    def can_leave(self) -> bool:
        """Whether the other ranks could follow, if this one left the step now."""
        return True

    @property
    def has_bogus_inputs(self) -> bool:
        """Whether this rank may have computed with the zeros of one that has left."""
        return False

    def agree(self, point: str, loss_names: Sequence[str] = (), holds: bool = False) -> bool:
        """Vote to go on, and return whether any rank ``holds`` the step.

        Raises ``SkipStep`` if another rank has left it.
        """
        return holds

    def leave(self, fault: Finding | None, is_own: bool) -> None:
        """Leave the step, for a reason of this rank's own or because another rank has."""
        if fault:
            self.found = self.found._replace(findings=(*self.found.findings, fault))


class RankVotes(StepVotes):
    """Each check ends in a vote. A rank that leaves the step votes once to say so.

    The others get that at their next vote, and leave too. The first vote also shares what the
    batches held.

    Args:
        stop: Ends the run on all ranks, with a finding that all have.
    """

    def __init__(
        self, coordinator: RankCoordinator, step: int, stop: Callable[[Finding], NoReturn]
    ) -> None:
        super().__init__()
        self._coordinator = coordinator
        self._collectives = coordinator.collectives
        self._step = step
        self._stop = stop
        self._is_outvoted = False

    def watch_collectives(self, patches: Patches) -> None:
        self._collectives.watch(patches, self.agree)

    def begin_forward(self) -> None:
        self._collectives.is_open = True

    def end_forward(self) -> None:
        self._collectives.is_open = False

    @property
    def can_leave(self) -> bool:
        return self._collectives.is_open  # afterwards, the others are in backward

    @property
    def has_bogus_inputs(self) -> bool:
        return self._collectives.is_open and self._collectives.frozen

    def agree(self, point: str, loss_names: Sequence[str] = (), holds: bool = False) -> bool:
        ballots = self._vote(point, keys=loss_names, holds=holds)
        if any(ballot.failed for ballot in ballots):
            self._is_outvoted = True
            raise SkipStep
        if loss_names:
            are_alike = all(ballot.keys == ballots[0].keys for ballot in ballots)
            self.loss_names = () if are_alike else [ballot.keys for ballot in ballots]
        return any(ballot.holds for ballot in ballots)

    def leave(self, fault: Finding | None, is_own: bool) -> None:
        if not self._is_outvoted:
            if self._collectives.is_open:
                self._coordinator.drop_out()
            self._vote(FAULT if is_own else FOLLOWING, fault=fault)
        self.end_forward()

    def _vote(
        self,
        point: str,
        keys: Sequence[str] = (),
        fault: Finding | None = None,
        holds: bool = False,
    ) -> list[Ballot]:
        found = self.found
        ballot = Ballot(self._step, point, len(self._collectives.entries), keys, fault, holds=holds)
        if not found.agreed:
            ballot = ballot._replace(
                findings=found.findings, dropped=found.dropped, cost=found.cost
            )
        ballots = self._coordinator.vote(ballot)
        if not found.agreed:
            cost = sum(ballot.cost for ballot in ballots) / len(ballots)
            dropped = sum(ballot.dropped for ballot in ballots)
            found = StepFindings((), dropped, cost, agreed=True)
        if any(ballot.findings or ballot.fault for ballot in ballots):
            found = found._replace(findings=(*found.findings, *gather_findings(ballots)))
        self.found = found
        mismatch = find_mismatch(ballots)
        if mismatch:
            self._stop(mismatch)
        return ballots
