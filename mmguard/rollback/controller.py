"""Notice a run that has gone bad as a whole, and take it back if that is wanted."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from statistics import mean
from typing import Any, Callable, Mapping, Sequence

from mmguard.advice import Advice, RunProgress
from mmguard.boundary import ErrorBoundary
from mmguard.diagnosis.nonfinite import is_lazy
from mmguard.distributed.ballots import Ballot
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.findings import Action, Finding, as_stop, counted
from mmguard.patches import Patches
from mmguard.rollback import collapse_messages, loss_monitor
from mmguard.rollback.collapse_messages import LrAdvice
from mmguard.rollback.loss_monitor import NORM, LossMonitorState, Shift, collapse, lacks_box_loss
from mmguard.rollback.lr_cap import LrCap, highest_lr, scale_steps
from mmguard.rollback.snapshot import TrainState
from mmguard.rollback.snapshot_store import SnapshotStore, StoredSnapshot

# What a rollback leaves of the present learning rate, at most.
_FIRST_CUT, _FURTHER_CUT, _BLIND_CUT = 1 / 2, 1 / 4, 1 / 20


@dataclass
class RollbackState:
    """The part that checkpoints keep."""

    monitor: LossMonitorState = field(default_factory=LossMonitorState)
    lr_cap: LrCap | None = None


class RollbackController:
    """Every decision rests on numbers that all ranks share, so they take it together.

    Args:
        max_rollbacks: None if the user has not asked for rollbacks.
        can_undo: Whether the weights can be put back in this run.
        voters: The other ranks, if they vote.
    """

    def __init__(
        self,
        state: RollbackState,
        train_state: Callable[[], TrainState],
        optimizers: Callable[[], Sequence[Any]],
        max_rollbacks: int | None,
        can_undo: bool,
        voters: RankCoordinator | None,
        boundary: ErrorBoundary,
    ) -> None:
        self._state = state
        self._train_state = train_state
        self._optimizers = optimizers
        self._max_rollbacks = max_rollbacks
        self._keeps_snapshots = max_rollbacks is not None and can_undo
        self._voters = voters
        self._boundary = boundary
        self._snapshots: SnapshotStore | None = None
        self._is_first_step = True
        self._saw_boxes = False
        self._objective_changed_at = 0

    def lr(self) -> float | None:
        """Return the learning rate that steps are really taken at."""
        scheduled, cap = highest_lr(self._optimizers()), self._state.lr_cap
        return scheduled and scheduled * (cap.under(scheduled).factor if cap else 1)

    def before_step(self, step: int, objective_changes: bool) -> None:
        state = self._state
        if objective_changes:
            state.monitor = loss_monitor.expect_change(state.monitor)
            self._objective_changed_at = step
        if self._keeps_snapshots and self._snapshots is None and not self._has_lazy_weights():
            self._snapshots, healthy = SnapshotStore(), state.monitor.healthy
            if not state.monitor.excursion:  # a run may be resumed from within a collapse
                self._take_snapshot(
                    self._snapshots.start, step - 1, healthy[-1].lr if healthy else None
                )

    def forget_snapshots(self) -> None:
        """Take note that the user has loaded another state."""
        self._snapshots = None

    def cap_lr(self, patches: Patches) -> None:
        state = self._state
        if state.lr_cap is not None:
            state.lr_cap = state.lr_cap.under(highest_lr(self._optimizers()) or 0.0)
            scale_steps(patches, self._optimizers(), state.lr_cap.factor)

    def add(self, terms: Mapping[str, float], grad_norm: float | None, has_boxes: bool) -> None:
        """A batch without boxes rightly has no box loss. It counts only while none has had one."""
        self._saw_boxes |= has_boxes
        monitor = self._state.monitor
        if terms and (has_boxes or not monitor.has_box_loss):
            norm = {} if grad_norm is None else {NORM: grad_norm}
            self._state.monitor = loss_monitor.add(monitor, {**terms, **norm})

    def judge(
        self, step: int, skipped: bool, progress: Callable[[], RunProgress], advice: Advice
    ) -> Finding | None:
        """Return a collapse or a lack of positives when it is new. Take a snapshot when due."""
        state, snapshots, before = self._state, self._snapshots, self._state.monitor
        if not loss_monitor.ends_block(before, step):
            return None
        lr = self.lr() or 0.0
        all_have_time = self._close_block(step, lr, bool(snapshots and snapshots.has_time()))
        found = collapse(state.monitor)
        if found and (snapshots or not collapse(before)):
            return collapse_messages.collapsed(found, step, advice.for_divergence(progress()))
        is_healthy = not (state.monitor.excursion or skipped)
        if snapshots and is_healthy and snapshots.is_due(step) and all_have_time:
            self._take_snapshot(snapshots.add, step, lr)
        if lacks_box_loss(state.monitor) and not lacks_box_loss(before):
            return collapse_messages.no_positives(step, self._saw_boxes, advice)
        return None

    def answer(self, finding: Finding, step: int, earlier_rollbacks: int) -> Finding:
        """Roll back for weights that have gone bad, if possible. Return the finding as it ends."""
        state, limit = self._state, self._max_rollbacks
        if limit is None:
            return replace(finding, fix=f"{finding.fix} {collapse_messages.ROLLBACK_HINT}")
        if self._snapshots is None:
            return finding
        if earlier_rollbacks >= limit:
            return _stop(finding, f"{counted(limit, 'rollback')} did not help (max_rollbacks)")
        chosen = self._snapshots.choose()
        if not self._all_chose(chosen, step) or chosen is None:
            return _stop(finding, "there is no snapshot from before it began")
        chosen.snapshot.restore(self._train_state())
        lr = self._lower_lr(chosen, _FURTHER_CUT if earlier_rollbacks else _FIRST_CUT)
        state.monitor = chosen.monitor._replace(closed=step if chosen.monitor.closed else 0)
        if chosen.step < self._objective_changed_at:
            state.monitor = loss_monitor.expect_change(state.monitor)
        count, advice = (earlier_rollbacks + 1, limit), self._lr_advice(chosen, lr.before)
        return collapse_messages.rolled_back(finding, (step, chosen.step), count, lr, advice)

    def _close_block(self, step: int, lr: float, has_time: bool) -> bool:
        """Judge the block by its mean over the ranks. Return whether all have time to snapshot."""
        values = loss_monitor.summary(self._state.monitor)
        if self._voters:
            ballot = Ballot(step, "the loss monitor", figures=(values, lr, has_time))
            ballots = self._voters.vote(ballot)
            if any(not ballot.figures for ballot in ballots):  # the next vote will name that
                return False
            shares, lrs, times = zip(*(ballot.figures for ballot in ballots))
            values, lr, has_time = loss_monitor.pool(shares, mean), max(lrs), all(times)
        self._state.monitor = loss_monitor.close(self._state.monitor, step, values, lr)
        return has_time

    def _has_lazy_weights(self) -> bool:
        """Those have no values before the first forward pass. Some may never be used."""
        is_first, self._is_first_step = self._is_first_step, False
        modules = self._train_state().modules if is_first else ()
        return any(is_lazy(p) for m in modules for p in m.parameters())

    def _take_snapshot(self, keep: Callable[..., None], step: int, lr: float | None) -> None:
        with self._boundary.optional("take a snapshot", "A rollback may go further back."):
            keep(self._train_state(), step, lr, self._state.monitor)

    def _all_chose(self, chosen: StoredSnapshot | None, step: int) -> bool:
        if self._voters is None:
            return True
        mine = [chosen and chosen.step]
        ballots = self._voters.vote(Ballot(step, "a rollback", figures=mine))
        return all(list(ballot.figures) == mine for ballot in ballots)

    def _lower_lr(self, chosen: StoredSnapshot, cut: float) -> Shift:
        state, present = self._state, self.lr() or 0.0
        if chosen.lr is None:  # no lr has proved healthy, not even that at which it began
            began = state.monitor.excursion.first.lr if state.monitor.excursion else math.inf
            lr = min(present, began) * _BLIND_CUT
        else:
            lr = min(chosen.lr, present * cut)
        state.lr_cap = LrCap(lr, highest_lr(self._optimizers()) or 0.0)
        return Shift(present, lr)

    def _lr_advice(self, chosen: StoredSnapshot, present: float) -> LrAdvice | None:
        """Find the optimizer's ``lr`` under which the schedule would stay below the cap."""
        optimizer, cap = self._optimizers()[0], self._state.lr_cap
        configured = getattr(optimizer, "defaults", {}).get("lr")
        if not (configured and cap):
            return None
        full = max(group.get("initial_lr", configured) for group in optimizer.param_groups)
        earlier = min((block.lr for block in chosen.monitor.healthy), default=0.0)
        is_warming_up = earlier < present and cap.peak < full
        factor = (cap.under(full) if is_warming_up else cap).factor
        return LrAdvice(float(configured * factor), float(cap.peak / full))


def _stop(finding: Finding, reason: str) -> Finding:
    if finding.action is Action.STOP:
        return replace(finding, details=(*finding.details, f"Not rolled back, as {reason}."))
    return as_stop(finding, reason)
