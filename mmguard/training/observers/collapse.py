"""Watch the losses for a collapse, and roll back if the user has asked for that."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ContextManager, Iterator, Sequence

from mmguard.findings import Code, Finding, Fix, Position
from mmguard.patches import Patches
from mmguard.rollback.controller import RollbackController
from mmguard.rollback.fixes import for_restart
from mmguard.rollback.watch import CollapseWatch
from mmguard.targets.samples import Sample
from mmguard.training.context import RunContext
from mmguard.training.observers import Observer
from mmguard.training.observers.positives import lacks_box_loss
from mmguard.training.result import StepResult


class CollapseObserver(Observer):
    task = "watch for a collapse"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        integration, options, state = run.integration, run.options, run.state.rollback
        can_undo, voters = not run.policy.cannot_skip, run.voters
        limit = options.max_rollbacks if options.rollback else None
        self.watch = CollapseWatch(
            state, integration, options.rollback and can_undo, voters, run.boundary, self._note
        )
        self._controller = RollbackController(self.watch, limit)

    def boundary(self) -> ContextManager[Any]:
        return self._run.voting(self.task)

    def is_agreed(self, result: StepResult) -> bool:
        return self._run.voters is not None

    def before_step(self, position: Position, batch: Any) -> None:
        self.watch.before_step(position.step, self._run.integration.changes_objective(position))

    def before_forward(self, batch: Any, samples: Sequence[Sample]) -> None:
        with super().boundary():  # this takes no vote
            self.watch.before_forward(batch)

    def after_step(self, result: StepResult) -> Iterator[Finding]:
        step, terms = result.position.step, result.terms
        # A batch without boxes rightly has no box loss, and says nothing of the usual level.
        if terms and (result.has_boxes or not lacks_box_loss(terms)):
            self.watch.add(terms, result.numbers.grad_norm)
        found = self.watch.judge(step, result.skipped)
        if found:
            fix = for_restart(self.watch, found.cause, self._run.progress())
            details = (*filter(None, [fix.cause]), *found.finding.details)
            found = found._replace(finding=replace(found.finding, details=details, fixes=(fix,)))
            yield self._controller.answer_collapse(found, step, self._run.state.counters.rollbacks)

    def fix_for_weights(self, batches: Sequence[Any]) -> Fix:
        """Find out why the weights have gone bad. A trial may use the ``batches``."""
        return for_restart(self.watch, self.watch.find_cause(batches), self._run.progress())

    def try_rollback(self, stop: Finding, batches: Sequence[Any]) -> Finding:
        """For weights that cannot go on. Return the finding as a rollback, or still as a stop."""
        step, rollbacks = self._run.position.step, self._run.state.counters.rollbacks
        return self._controller.answer_stop(stop, step, rollbacks, batches)

    def capping_lr(self) -> Patches:
        """Return a scope in which the optimizers step at the lr that a rollback has left."""
        patches = self._run.patches.scope()
        with self._run.boundary.optional("lower the learning rate", "It follows the schedule."):
            self._controller.cap_lr(patches, self._run.steps_done + 1)
        return patches

    def _note(self, *lines: str) -> None:
        run = self._run
        is_wanted = Code.COLLAPSE.value not in run.options.silence
        if is_wanted and run.reporter.speaks(agreed=run.voters is not None):
            run.reporter.log.note(*lines)
