"""Keep the latest steps at hand, to diagnose a fault and save its incident."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Iterable, Sequence

from mmguard.diagnosis.diagnoser import Diagnoser
from mmguard.diagnosis.history import HistoryPoint
from mmguard.diagnosis.recorder import IncidentRecorder
from mmguard.diagnosis.verdict import Remedy
from mmguard.distributed.ballots import Ballot
from mmguard.findings import Blame, Finding
from mmguard.training.context import RunContext
from mmguard.training.observers import Observer
from mmguard.training.result import StepResult


class DiagnosisObserver(Diagnoser, Observer):
    """``remedy`` finds out why the weights diverged, with the batches that it is given."""

    task = "diagnose faults"

    def __init__(self, run: RunContext, remedy: Callable[[Sequence[object]], Remedy]) -> None:
        Observer.__init__(self, run)
        adapter, log = run.integration, run.reporter.log
        super().__init__(
            adapter, run.options, log, run.boundary, run.progress, self._is_known, remedy
        )
        self.recorder = IncidentRecorder(self, adapter.label_space, run.policy.stop_for)

    def after_step(self, result: StepResult) -> Iterable[Finding]:
        numbers = result.numbers
        point = HistoryPoint(result.position.step, numbers.loss, numbers.grad_norm, self._run.lr())
        self.end_step(point, passed=not result.skipped)
        return ()

    def diagnose(self, finding: Finding, own_fault: Finding | None, is_quiet: bool) -> Finding:
        """Return the finding with its diagnosis and its incident. All ranks that vote call this.

        Each rank runs its own batch by itself. So a fault that the ranks shared, through gradients
        or statistics, shows only on those where it began.

        Args:
            own_fault: Why this rank left the step, before the ranks pooled their faults.
            is_quiet: Whether the log already shows the probable cause of this fault.
        """
        run, position, voters = self._run, self._run.position, self._run.voters
        over_limit = run.state.budget.spend(position.step, 1.0).exceeded(*run.options.limits)
        last = bool(run.policy.stop_for(finding) or over_limit)
        if not is_quiet:
            self.announce(finding, last)
        if voters is None:
            diagnosed = self.examine(finding, last)
        else:
            own = own_fault if voters.rank in finding.location.ranks else None
            own = own and self.examine(own, last)
            ballots = voters.vote(Ballot(position.step, "the diagnosis", fault=own))
            diagnosed = _combine(finding, [ballot.fault for ballot in ballots])
        if diagnosed:
            self.accept(diagnosed)
            finding = diagnosed
        elif self.is_enabled:  # a fault that gets no diagnosis gets no incident
            return finding
        if voters is None:
            return self.recorder.reserve(finding, last, weights=True)
        keeper, kept = finding.location.ranks[0], None
        if voters.rank == keeper:
            kept = self.recorder.reserve(finding, last, weights=True)
        ballots = voters.vote(Ballot(position.step, "the incident", fault=kept))
        return ballots[keeper].fault or finding

    def _is_known(self, finding: Finding) -> bool:
        return self._run.state.faults.knows(finding)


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
