"""Take a run back to a snapshot, and hold its learning rate down if that was the cause."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from mmguard.distributed.ballots import Ballot
from mmguard.findings import Action, Finding, as_stop, counted
from mmguard.patches import Patches
from mmguard.rollback import collapse_messages, fixes, trials
from mmguard.rollback.causes import Cause
from mmguard.rollback.loss_monitor import Shift
from mmguard.rollback.lr_cap import LrCap, highest_lr, scale_steps
from mmguard.rollback.snapshot_store import StoredSnapshot
from mmguard.rollback.watch import CollapseWatch, FoundCollapse

_FURTHER_CUT = 1 / 4  # each later rollback multiplies the learning rate by at most this
_WARMUP = 20  # iterations, after a rollback to the start


class RollbackController:
    """Each method returns the final finding: a rollback, a stop, or still a warning.

    Args:
        max_rollbacks: None if the user has not asked for rollbacks.
    """

    def __init__(self, watch: CollapseWatch, max_rollbacks: int | None) -> None:
        self._watch = watch
        self._run, self._voters = watch.run, watch.voters
        self._max_rollbacks = max_rollbacks
        self._restarted_at: int | None = None

    def cap_lr(self, patches: Patches, step: int) -> None:
        state = self._watch.state
        if state.lr_cap is not None:
            state.lr_cap = state.lr_cap.under(highest_lr(self._run.optimizers()) or 0.0)
            age = _WARMUP if self._restarted_at is None else step - self._restarted_at
            factor = state.lr_cap.factor * min(1, age / _WARMUP)
            scale_steps(patches, self._run.optimizers(), factor)

    def answer_collapse(
        self, collapsed: FoundCollapse, step: int, earlier_rollbacks: int
    ) -> Finding:
        """Only what a trial has confirmed is rolled back, or stops the run."""
        finding, cause, better = collapsed
        if better is None:
            return self._with_hint(finding)
        left = (self._run.last_step() or float("inf")) - step
        if cause.needs_training and left < trials.RELEARNING_STEPS:
            return _not_rolled_back(finding, "too few iterations are left to learn again")
        return self._go_back(finding, cause, better, step, earlier_rollbacks)

    def answer_stop(
        self, finding: Finding, step: int, earlier_rollbacks: int, batches: Sequence[object] = ()
    ) -> Finding:
        """Roll back instead of stopping, if a snapshot passes. ``batches`` are for a trial."""
        snapshots = self._watch.snapshots
        if snapshots is None:
            return self._with_hint(finding)
        candidates = snapshots.candidates(on_probation=False)
        if not candidates:
            return _not_rolled_back(finding, "there is no snapshot from before it began")
        chosen = next((c for c in candidates if not self._watch.trials.fails(c.snapshot)), None)
        if chosen is None:
            return _not_rolled_back(finding, "the earlier weights fail on these batches too")
        cause = self._watch.find_cause(batches)
        return self._go_back(finding, cause, chosen, step, earlier_rollbacks)

    def _go_back(
        self, finding: Finding, cause: Cause, chosen: StoredSnapshot, step: int, earlier: int
    ) -> Finding:
        watch, limit = self._watch, self._max_rollbacks
        assert watch.snapshots is not None and limit is not None
        if earlier >= limit:
            reason = f"{counted(limit, 'rollback')} did not help (max_rollbacks)"
            is_stop = finding.action is Action.STOP
            return _not_rolled_back(finding, reason) if is_stop else as_stop(finding, reason)
        present = watch.lr() or 0.0
        lr = self._agree(chosen, _lr_after(cause, present, earlier), step)
        if lr is None:
            return _not_rolled_back(finding, "the ranks do not have the same snapshot")
        config_lr = fixes.config_lr(watch, lr) if lr < present else None
        is_blamed = lr < present and bool(cause.safe_lr or earlier)
        cause = cause._replace(safe_lr=lr if is_blamed else None)
        finding = replace(finding, fixes=fixes.after_rollback(watch, finding, cause))
        chosen.snapshot.restore(self._run.train_state())
        watch.snapshots.go_back_to(chosen)
        watch.went_back(chosen, step)
        if lr < present:
            watch.state.lr_cap = LrCap(lr, highest_lr(self._run.optimizers()) or 0.0)
        self._restarted_at = None if chosen.step else step
        steps, count = (step, chosen.step), (earlier + 1, limit)
        shift, left_out = Shift(present, lr), chosen.snapshot.left_out
        return collapse_messages.rolled_back(finding, steps, count, shift, config_lr, left_out)

    def _agree(self, chosen: StoredSnapshot, lr: float, step: int) -> float | None:
        """Return the lowest lr of any rank, if all have chosen the same snapshot."""
        if self._voters is None:
            return lr
        ballots = self._voters.vote(Ballot(step, "a rollback", figures=[chosen.step, lr]))
        if any(list(ballot.figures[:1]) != [chosen.step] for ballot in ballots):
            return None
        return min(ballot.figures[1] for ballot in ballots)

    def _with_hint(self, finding: Finding) -> Finding:
        if self._max_rollbacks is not None or collapse_messages.has_own_fix(finding):
            return finding
        return finding.with_advice(f"{finding.advice} {collapse_messages.ROLLBACK_HINT}".strip())


def _lr_after(cause: Cause, present: float, earlier: int) -> float:
    """A repeated collapse is evidence against the learning rate too."""
    first = present * cause.cut if cause.cut else cause.safe_lr or present
    return min(first, present * _FURTHER_CUT if earlier else present)


def _not_rolled_back(finding: Finding, reason: str) -> Finding:
    return replace(
        finding, details=(*finding.details, f"The run was not rolled back, because {reason}.")
    )
