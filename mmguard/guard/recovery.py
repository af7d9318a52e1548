"""Notice a run that has gone bad as a whole, and take it back if that is wanted."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Callable, Protocol

from mmguard.checks import setbacks
from mmguard.checks.ballots import Ballot
from mmguard.checks.collapse import Shift, collapse, ends_block, expect_change, lacks_box_loss
from mmguard.checks.common_cause import Progress
from mmguard.findings import Action, Finding, Position, as_stop, counted, trouble
from mmguard.guard.course import close_block, take_in
from mmguard.guard.iteration import Iteration
from mmguard.guard.options import Options
from mmguard.guard.ranks.team import Team
from mmguard.guard.rollback.ceiling import Ceiling, scaled_steps
from mmguard.guard.rollback.shelf import Entry, Shelf
from mmguard.guard.rollback.snapshot import Trainee
from mmguard.guard.state import State
from mmguard.patches import Patches

# What a rollback leaves of the present rate, at most.
_FIRST_CUT, _FURTHER_CUT, _BLIND_CUT = 1 / 2, 1 / 4, 1 / 20


class Trainer(Protocol):
    def trainee(self) -> Trainee: ...

    def rate(self) -> float | None:
        """Give the highest rate that the schedule has set."""


class Recovery:
    """Every decision rests on numbers that all ranks share, so they take it together.

    Attributes:
        team: The ranks, if they vote.
        obstacle: Why nothing can be rolled back in this run, if so.
    """

    def __init__(
        self, host: Trainer, options: Options, state: State, report: Callable[[Finding], None]
    ) -> None:
        self.team: Team | None = None
        self.obstacle = ""
        self._host = host
        self._options = options
        self._state = state
        self._report = report
        self._shelf: Shelf | None = None
        self._saw_boxes = False
        self._switches = _switching_epochs(host.trainee())
        self._switched_at = 0

    def rate(self) -> float | None:
        """Give the rate that steps are really taken at."""
        scheduled, ceiling = self._host.rate(), self._state.ceiling
        return scheduled and scheduled * (ceiling.under(scheduled).factor if ceiling else 1)

    def open(self, position: Position) -> None:
        """Call this before each iteration."""
        step = position.step
        if position.iteration == 1 and position.epoch in self._switches:
            self._state.watch, self._switched_at = expect_change(self._state.watch), step
        if self._shelf or not self._options.rollback or self.obstacle:
            return
        self._shelf, watch = Shelf(), self._state.watch
        if not watch.absence:  # a run may be resumed from within a collapse
            rate = watch.healthy[-1].rate if watch.healthy else None
            self._keep(self._shelf.start, step - 1, rate)

    def holding_rate(self) -> Patches:
        """Give what must enclose the optimizer's step."""
        state = self._state
        if state.ceiling is None:
            return Patches()
        state.ceiling = state.ceiling.under(self._host.rate() or 0.0)
        return scaled_steps(self._host.trainee().optimizers, state.ceiling.factor)

    def follow(self, now: Iteration, step: int, progress: Callable[[], Progress]) -> Finding | None:
        """Take in an iteration, and give a collapse or a lack of positives when it is new."""
        state, shelf = self._state, self._shelf
        self._saw_boxes |= now.has_boxes
        before = state.watch = take_in(state.watch, now)
        if not ends_block(before, step):
            return None
        rate, has_time = self.rate() or 0.0, bool(shelf and shelf.has_time())
        state.watch, has_time = close_block(before, step, rate, self.team, has_time)
        if (found := collapse(state.watch)) and (shelf or not collapse(before)):
            return setbacks.collapsed(found, step, progress())
        if shelf and not (state.watch.absence or now.skipped) and shelf.is_due(step) and has_time:
            self._keep(shelf.add, step, rate)
        if lacks_box_loss(state.watch) and not lacks_box_loss(before):
            return setbacks.no_positives(step, self._saw_boxes)
        return None

    def answer(self, finding: Finding, step: int) -> Finding:
        """Roll back for weights that have gone bad, if possible. Give the finding as it ends up."""
        state, limit = self._state, self._options.max_rollbacks
        if not self._options.rollback:
            return replace(finding, fix=f"{finding.fix} {setbacks.OFFER}")
        if self._shelf is None:
            return finding
        if state.counters.rollbacks >= limit:
            return _stop(finding, f"{counted(limit, 'rollback')} did not help (max_rollbacks)")
        entry = self._shelf.choose()
        if not self._all_chose(entry, step) or entry is None:
            return _stop(finding, "there is no snapshot from before it began")
        entry.snapshot.restore(self._host.trainee())
        rate = self._lower_rate(entry)
        state.counters.rollbacks += 1
        state.watch = entry.watch._replace(closed=step if entry.watch.closed else 0)
        if entry.step < self._switched_at:
            state.watch = expect_change(state.watch)
        count = state.counters.rollbacks, limit
        advice = self._advice(entry, rate.before)
        return setbacks.rolled_back(finding, (step, entry.step), count, rate, advice)

    def _keep(self, keep: Callable[..., None], step: int, rate: float | None) -> None:
        try:
            keep(self._host.trainee(), step, rate, self._state.watch)
        except Exception as error:
            self._report(trouble(error, "take a snapshot", "A rollback may go further back."))

    def _all_chose(self, entry: Entry | None, step: int) -> bool:
        if self.team is None:
            return True
        mine = [entry and entry.step]
        ballots = self.team.vote(Ballot(step, "a rollback", figures=mine))
        return all(list(ballot.figures) == mine for ballot in ballots)

    def _lower_rate(self, entry: Entry) -> Shift:
        state, present = self._state, self.rate() or 0.0
        cut = _FURTHER_CUT if state.counters.rollbacks else _FIRST_CUT
        if entry.rate is None:  # no rate has proved healthy, not even that at which it began
            began = state.watch.absence.first.rate if state.watch.absence else math.inf
            rate = min(present, began) * _BLIND_CUT
        else:
            rate = min(entry.rate, present * cut)
        state.ceiling = Ceiling(rate, self._host.rate() or 0.0)
        return Shift(present, rate)

    def _advice(self, entry: Entry, present: float) -> setbacks.Advice | None:
        """Find the optimizer's ``lr`` under which the schedule would stay below the ceiling."""
        optimizer, ceiling = self._host.trainee().optimizers[0], self._state.ceiling
        configured = getattr(optimizer, "defaults", {}).get("lr")
        if not (configured and ceiling):
            return None
        full = max(group.get("initial_lr", configured) for group in optimizer.param_groups)
        earlier = min((block.rate for block in entry.watch.healthy), default=0.0)
        is_warming = earlier < present and ceiling.peak < full
        factor = (ceiling.under(full) if is_warming else ceiling).factor
        return setbacks.Advice(float(configured * factor), float(ceiling.peak / full))


def _switching_epochs(trainee: Trainee) -> set[int]:
    """Give the epochs from which the loss has another meaning: TOOD's and its relatives'."""
    ends = (vars(module).get("initial_epoch") for module in trainee.modules[0].modules())
    return {end + 1 for end in ends if isinstance(end, int)}


def _stop(finding: Finding, reason: str) -> Finding:
    if finding.action is Action.STOP:
        return replace(finding, details=(*finding.details, f"Not rolled back, as {reason}."))
    return as_stop(finding, reason)
