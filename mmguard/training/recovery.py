"""Answer weights that have gone bad: go back to a snapshot, or say what to change."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from mmguard.diagnosis.verdict import Remedy, has_own_fix
from mmguard.distributed.ballots import Ballot
from mmguard.findings import Action, Finding, Fix, as_stop, counted
from mmguard.patches import Patches
from mmguard.rollback import collapse_messages, trials
from mmguard.rollback.causes import Cause
from mmguard.rollback.loss_monitor import Shift
from mmguard.rollback.lr_cap import LrCap, highest_lr, scale_steps
from mmguard.rollback.snapshot_store import StoredSnapshot
from mmguard.training.context import RunContext
from mmguard.training.observers.collapse import CollapseWatch

_FURTHER_CUT = 1 / 4  # each later rollback multiplies the learning rate by at most this
_WARMUP = 20  # iterations, after a rollback to the start
_HINT = "With rollback=True, mmguard tests for this and restores a healthy state."


class Recovery:
    """After a rollback, it holds the learning rate down if that was the cause."""

    def __init__(self, run: RunContext) -> None:
        self.watch = CollapseWatch(run, self._answer_collapse)
        self._run, self._integration = run, run.integration
        self._restarted_at: int | None = None

    def capping_lr(self) -> Patches:
        """Return a scope in which the optimizers step at the lr that a rollback has left."""
        run, state, patches = self._run, self._run.state, self._run.patches.scope()
        with run.boundary.optional("lower the learning rate", "It follows the schedule."):
            if state.lr_cap is not None:
                state.lr_cap = state.lr_cap.under(self._scheduled_lr())
                step = run.steps_done + 1
                age = _WARMUP if self._restarted_at is None else step - self._restarted_at
                factor = state.lr_cap.factor * min(1, age / _WARMUP)
                scale_steps(patches, self._integration.optimizers(), factor)
        return patches

    def remedy(self, batches: Sequence[object]) -> Remedy:
        """Find out why the weights have gone bad. A trial may use the ``batches``."""
        cause = self.watch.find_cause(batches)
        return Remedy(self._fix_for_restart(cause), covers_inputs=cause.is_input_scale)

    def try_rollback(self, stop: Finding, batches: Sequence[object]) -> Finding:
        """For weights that cannot go on. Return the finding as a rollback, or still as a stop."""
        watch = self.watch
        if watch.snapshots is None:
            return self._with_hint(stop)
        candidates = watch.snapshots.candidates(on_probation=False)
        if not candidates:
            return _not_rolled_back(stop, "there is no snapshot from before it began")
        chosen = next((c for c in candidates if not watch.trials.fails(c.snapshot)), None)
        if chosen is None:
            return _not_rolled_back(stop, "the earlier weights fail on these batches too")
        return self._go_back(stop, watch.find_cause(batches), chosen)

    def _answer_collapse(
        self, finding: Finding, cause: Cause, better: StoredSnapshot | None
    ) -> Finding:
        """Only what a trial has confirmed is rolled back, or stops the run."""
        fix = self._fix_for_restart(cause)
        details = (*filter(None, [fix.cause]), *finding.details)
        finding = replace(finding, details=details, fixes=(fix,))
        if better is None:
            return self._with_hint(finding)
        left = (self._integration.last_step() or float("inf")) - self._run.position.step
        if cause.needs_training and left < trials.RELEARNING_STEPS:
            return _not_rolled_back(finding, "too few iterations are left to learn again")
        return self._go_back(finding, cause, better)

    def _go_back(self, finding: Finding, cause: Cause, chosen: StoredSnapshot) -> Finding:
        run, step = self._run, self._run.position.step
        earlier, limit = run.state.counters.rollbacks, run.options.max_rollbacks
        if earlier >= limit:
            reason = f"{counted(limit, 'rollback')} did not help (max_rollbacks)"
            is_stop = finding.action is Action.STOP
            return _not_rolled_back(finding, reason) if is_stop else as_stop(finding, reason)
        present = run.lr() or 0.0
        lr = self._agree(chosen, _lr_after(cause, present, earlier))
        if lr is None:
            return _not_rolled_back(finding, "the ranks do not have the same snapshot")
        config_lr = self._config_lr(lr) if lr < present else None
        if not has_own_fix(finding):
            is_blamed = lr < present and bool(cause.safe_lr or earlier)
            fix = self._fix_for(cause._replace(safe_lr=lr if is_blamed else None))
            advice = f"For the next run, {fix.advice[:1].lower()}{fix.advice[1:]}"
            finding = replace(finding, fixes=(Fix(advice, fix.changes),) if fix.advice else ())
        chosen.snapshot.restore(self._integration.train_state())
        self.watch.went_back(chosen)
        if lr < present:
            run.state.lr_cap = LrCap(lr, self._scheduled_lr())
        self._restarted_at = None if chosen.step else step
        number, shift = earlier + 1, Shift(present, lr)
        detail = collapse_messages.rolled_back(number, limit, chosen, step, shift)
        finding = replace(finding, action=Action.ROLLBACK, details=(*finding.details, detail))
        rollback = {"number": number, "to": chosen.step, "rate": lr, "config_rate": config_lr}
        return finding.with_facts(rollback=rollback)

    def _agree(self, chosen: StoredSnapshot, lr: float) -> float | None:
        """Return the lowest lr of any rank, if all have chosen the same snapshot."""
        voters, step = self._run.voters, self._run.position.step
        if voters is None:
            return lr
        ballots = voters.vote(Ballot(step, "a rollback", figures=[chosen.step, lr]))
        if any(list(ballot.figures[:1]) != [chosen.step] for ballot in ballots):
            return None
        return min(ballot.figures[1] for ballot in ballots)

    def _with_hint(self, finding: Finding) -> Finding:
        if self._run.options.rollback or has_own_fix(finding):
            return finding
        return finding.with_advice(f"{finding.advice} {_HINT}".strip())

    def _fix_for_restart(self, cause: Cause) -> Fix:
        """Return the fix for a run that the user must start again."""
        fix, clips = self._fix_for(cause), bool(self._integration.max_grad_norm())
        advice = self._integration.advice.for_divergence(self._run.progress(), fix.advice, clips)
        return Fix(advice, fix.changes, cause=cause.evidence)

    def _fix_for(self, cause: Cause) -> Fix:
        if cause.is_input_scale:
            return Fix(self._integration.advice.normalise_inputs)
        if not cause.safe_lr:
            return Fix()
        setting, lower = self._integration.lr_setting(), self._config_lr(cause.safe_lr)
        if not (setting and lower):
            return Fix(f"Keep the learning rate below {cause.safe_lr:.2g}.")
        if not self._run.options.rollback:  # without a trial, ``lower`` may still be far too high
            lower = min(lower, self._run.advised_lr.get(setting.key, lower))
        full, peak = self._schedule()
        advice = f"Lower {setting.key} from {setting.value:g} to {lower:.2g}"
        if peak > 1.5 * full and setting.key == self._integration.advice.lr_key:
            advice += f", or fix the schedule, which had multiplied it by {peak / full:.3g}"
        return Fix(f"{advice}.", {setting.key: float(f"{lower:.2g}")})

    def _config_lr(self, safe_lr: float) -> float | None:
        """Return the value of the lr's setting under which the schedule stays below ``safe_lr``."""
        setting, (_, peak) = self._integration.lr_setting(), self._schedule()
        return setting.value * safe_lr / peak if setting and peak else None

    def _schedule(self) -> tuple[float, float]:
        """Return the lr before any schedule, and the highest that is still to come."""
        optimizers, state = self._integration.optimizers(), self._run.state
        present = self._scheduled_lr()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        default = getattr(optimizers[0], "defaults", {}).get("lr") if groups else None
        starts = [group.get("max_lr", group.get("initial_lr", default)) for group in groups]
        full = float(max(filter(None, starts), default=present))
        has_decayed = present < (state.lr_cap.peak if state.lr_cap else state.monitor.top_lr)
        return full, present if has_decayed else max(present, full)

    def _scheduled_lr(self) -> float:
        return highest_lr(self._integration.optimizers()) or 0.0


def _lr_after(cause: Cause, present: float, earlier: int) -> float:
    """A repeated collapse is evidence against the learning rate too."""
    first = present * cause.cut if cause.cut else cause.safe_lr or present
    return min(first, present * _FURTHER_CUT if earlier else present)


def _not_rolled_back(finding: Finding, reason: str) -> Finding:
    detail = f"The run was not rolled back, because {reason}."
    return replace(finding, details=(*finding.details, detail))
