"""Notice a run that has gone bad as a whole. For a rollback, confirm it and find the cause."""

from __future__ import annotations

from statistics import mean
from typing import Callable, ContextManager, Iterator, Sequence

from mmguard.distributed.ballots import Ballot
from mmguard.findings import Code, Finding, Position
from mmguard.old_torch.before_1_9 import is_lazy
from mmguard.rollback import causes, collapse_messages, loss_monitor, trials
from mmguard.rollback.bands import NORM, pool
from mmguard.rollback.causes import Cause
from mmguard.rollback.kept_batches import KEPT
from mmguard.rollback.loss_monitor import Collapse, LossMonitorState, collapse
from mmguard.rollback.snapshot_store import SnapshotStore, StoredSnapshot
from mmguard.rollback.trials import FlipTest
from mmguard.targets.samples import Sample
from mmguard.training.context import RunContext
from mmguard.training.observers import Observer
from mmguard.training.observers.positives import lacks_box_loss
from mmguard.training.result import StepResult

# The steps at which a run must have learned something. They double.
FIRST_INSPECTION, _LAST_INSPECTION = 40, 2560


class CollapseWatch(Observer):
    """Every decision uses numbers that all ranks share, so all ranks decide the same.

    Unless the run rolls back, the watch only reads the losses: it keeps and runs nothing.

    Args:
        answer: Acts on a collapse, and returns the final finding. It gets the cause, and a
            snapshot if a trial has shown one to be worth going back to.
    """

    task = "watch for a collapse"

    def __init__(
        self, run: RunContext, answer: Callable[[Finding, Cause, StoredSnapshot | None], Finding]
    ) -> None:
        super().__init__(run)
        self.snapshots: SnapshotStore | None = None
        self.trials = trials.Trials(run.integration, run.voters, run.boundary)
        self._state = run.state
        self._answer = answer
        self._rolls_back = run.options.rollback and not run.policy.cannot_skip
        self._is_first_step = True
        self._has_told_suspicion = False
        self._objective_changed_at = self._began = self._keeps_batches_until = 0
        self._next_inspection = FIRST_INSPECTION
        self._compared_lr = 0.0  # at this lr, the run did as well as a fresh start
        self._cause: Cause | None = None

    def boundary(self) -> ContextManager[object]:
        return self._run.voting(self.task)

    def is_agreed(self, result: StepResult) -> bool:
        return self._run.voters is not None

    def before_step(self, position: Position, batch: object) -> None:
        step = self.trials.step = position.step
        if self._run.integration.changes_objective(position):
            self._state.monitor = loss_monitor.expect_change(self._state.monitor)
            self._objective_changed_at = step
        if self._rolls_back and self.snapshots is None and not self._has_lazy_weights():
            self.snapshots = SnapshotStore()
            if not self._state.monitor.excursion:  # a run may be resumed from within a collapse
                self._take_snapshot(self.snapshots.start, step - 1)

    def before_forward(self, batch: object, samples: Sequence[Sample]) -> None:
        """Keep the batch, if a trial may soon need it."""
        step, excursion = self.trials.step, self._state.monitor.excursion
        may_collapse = excursion is not None and not excursion.is_collapse
        is_needed = may_collapse or step <= self._keeps_batches_until
        if self.snapshots and self.snapshots.first:
            is_needed = is_needed or step > self._began + self._next_inspection - KEPT
        if self.snapshots and is_needed:
            with super().boundary():  # this takes no vote
                self.trials.keep(batch)
        else:
            self.trials.forget()

    def note_numeric_fault(self) -> None:
        self._keeps_batches_until = self.trials.step + KEPT

    def after_step(self, result: StepResult) -> Iterator[Finding]:
        """Report a collapse when it is new. Take a snapshot when one is due."""
        state, snapshots = self._state, self.snapshots
        step, terms, grad_norm = result.position.step, result.terms, result.numbers.grad_norm
        # A batch without boxes rightly has no box loss, and says nothing of the usual level.
        if terms and (result.has_boxes or not lacks_box_loss(terms)):
            norm = {} if grad_norm is None else {NORM: grad_norm}
            state.monitor = loss_monitor.add(state.monitor, {**terms, **norm})
        before = state.monitor
        if not loss_monitor.ends_block(before, step):
            return
        lr = self._run.lr() or 0.0
        all_have_time = self._close_block(step, lr, bool(snapshots and snapshots.has_time()))
        found = None if collapse(before) else collapse(state.monitor)
        finding = self._confirm(found, step, lr) if found else self._inspect_model(before, step, lr)
        if finding:
            yield finding
        elif not (state.monitor.excursion or result.skipped):
            if step > self._keeps_batches_until:
                self._cause = None
            if snapshots and snapshots.is_due(step) and all_have_time:
                self._take_snapshot(snapshots.add, step)

    def find_cause(
        self, batches: Sequence[object] = (), monitor: LossMonitorState | None = None
    ) -> Cause:
        """Say why the weights have gone bad, once for each collapse. This needs no vote."""
        if self._cause is None:
            lr = self._run.lr() or 0.0
            jump = causes.find_jump(monitor or self._state.monitor, lr)
            self._cause = causes.of_jump(jump) if jump else self._try_lr(lr, batches)
        return self._cause

    def went_back(self, chosen: StoredSnapshot) -> None:
        assert self.snapshots is not None
        self.snapshots.go_back_to(chosen)
        monitor, step = chosen.monitor, self._run.position.step
        monitor = monitor._replace(closed=step if monitor.closed else 0)
        monitor = monitor._replace(began=monitor.began + step - chosen.step)
        if chosen.step < self._objective_changed_at:
            monitor = loss_monitor.expect_change(monitor)
        self._state.monitor, self._cause, self._keeps_batches_until = monitor, None, 0
        self.trials.forget()
        if not chosen.step:
            self._began, self._next_inspection, self._compared_lr = step, FIRST_INSPECTION, 0.0

    def _confirm(self, found: Collapse, step: int, lr: float) -> Finding | None:
        run = self._run
        candidates = self.snapshots.candidates(on_probation=True) if self.snapshots else []
        tried = self.trials.confirm(candidates, lr)
        if tried and not tried.better:
            self._state.monitor = loss_monitor.take_new_level(self._state.monitor)
            is_wanted = Code.COLLAPSE.value not in run.options.silence
            if is_wanted and run.reporter.speaks(agreed=run.voters is not None):
                run.reporter.log.note(*collapse_messages.new_level(found, tried))
            return None
        if not tried:  # a planned change may come again and again
            if self._has_told_suspicion:
                return None
            self._has_told_suspicion = True
        finding = collapse_messages.collapsed(found, step, tried)
        if tried and tried.relearning and not causes.find_jump(self._state.monitor, lr):
            self._cause = causes.of_relearning(tried.relearning, lr)
        return self._answer(finding, self.find_cause(), tried.better if tried else None)

    def _inspect_model(self, before: LossMonitorState, step: int, lr: float) -> Finding | None:
        """A model may lose its features, or never gain any, with too small a jump in its loss.

        So test it a few times early in the run, and when a rise is accepted as the new level.
        """
        snapshots = self.snapshots
        if snapshots is None:
            return None
        first = snapshots.first if step >= self._began + self._next_inspection else None
        if not (first or loss_monitor.took_new_level(before, self._state.monitor)):
            return None
        if first:
            snapshots.first = first if self._next_inspection < _LAST_INSPECTION else None
            self._next_inspection *= 2
        flip = self.trials.flip_test()
        if not (flip and (first or flip.ignores_images)):
            return None
        trained = [stored for stored in snapshots.candidates(on_probation=True) if stored.step]
        tried = self.trials.compare(trained)
        if not (tried and tried.better):
            return self._try_a_fresh_start(first, flip, step, lr) if first else None
        if not flip.ignores_images:  # it may recover, so leave this to the loss monitor
            return None
        finding = collapse_messages.stopped_using_images(flip, tried, lr)
        return self._answer(finding, self.find_cause(monitor=before), tried.better)

    def _try_a_fresh_start(
        self, first: StoredSnapshot, flip: FlipTest, step: int, lr: float
    ) -> Finding | None:
        found, is_old_enough = None, step - self._began >= 2 * trials.RELEARNING_STEPS
        if flip.ignores_images:
            found = self.trials.relearn(first.snapshot, lr, flip)
        elif is_old_enough and lr > 1.5 * self._compared_lr and not self._state.monitor.excursion:
            found, self._compared_lr = self.trials.beat_by_fresh_start(first.snapshot, lr, flip), lr
        if not found:
            return None
        self._cause = causes.of_relearning(found, lr)
        finding = collapse_messages.never_learned(found, self._began + 1, step, lr)
        return self._answer(finding, self._cause, first)

    def _try_lr(self, lr: float, batches: Sequence[object]) -> Cause:
        trusted = self.snapshots.candidates(on_probation=False) if self.snapshots else []
        found = self.trials.stability(trusted[0].snapshot, lr, batches) if trusted else None
        if found is None:
            return causes.of_circumstances(self._state.monitor, lr)
        return causes.of_trial(found, self._state.monitor, lr, trusted[0].step)

    def _close_block(self, step: int, lr: float, has_time: bool) -> bool:
        """Judge the block by its mean over the ranks. Return whether all have time to snapshot."""
        values = loss_monitor.summary(self._state.monitor)
        if self._run.voters:
            ballot = Ballot(step, "the loss monitor", figures=(values, lr, has_time))
            ballots = self._run.voters.vote(ballot)
            if any(not ballot.figures for ballot in ballots):  # the next vote will name that
                return False
            shares, lrs, times = zip(*(ballot.figures for ballot in ballots))
            values, lr, has_time = pool(shares, mean), max(lrs), all(times)
        self._state.monitor = loss_monitor.close(self._state.monitor, step, values, lr)
        return has_time

    def _has_lazy_weights(self) -> bool:
        """Lazy weights have no values before the first forward pass. Some may never be used."""
        if not self._is_first_step:
            return False
        self._is_first_step = False
        modules = self._run.integration.train_state().modules
        return any(is_lazy(p) for m in modules for p in m.parameters())

    def _take_snapshot(self, keep: Callable[..., None], step: int) -> None:
        with self._run.boundary.optional("take a snapshot", "An earlier snapshot is used instead."):
            keep(self._run.integration.train_state(), step, self._state.monitor)
