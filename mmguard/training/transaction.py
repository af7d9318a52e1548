"""One training step as a transaction: it takes effect on all ranks, or is undone on all."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum
from typing import Any, Callable, Generator, Iterator, Mapping, Optional, Sequence

import torch

from mmguard.boundary import blame_user_code, is_from_signal, is_own, shielded
from mmguard.diagnosis.checker import OpChecker, OpError
from mmguard.diagnosis.nonfinite import check_error
from mmguard.distributed.ddp import is_ddp, rebuild_buckets
from mmguard.distributed.rank_faults import unequal_keys
from mmguard.distributed.step_votes import RankVotes, StepFindings, StepVotes
from mmguard.findings import (
    Action,
    Code,
    Finding,
    GuardError,
    Position,
    SkipStep,
    as_stop,
    limited,
)
from mmguard.training.amp import Scaler
from mmguard.training.backup import UNDOING, StepBackup, parameters_of
from mmguard.training.checked_batch import CheckedBatch, check_and_repair
from mmguard.training.cleaning import PendingNan
from mmguard.training.held_step import StepHold
from mmguard.training.oom import is_out_of_memory, out_of_memory
from mmguard.training.result import ScaledUpdate, StepNumbers, StepResult
from mmguard.training.run import GuardedRun
from mmguard.training.spoiled_buffers import end_unchecked_step, restore_buffers
from mmguard.training.step_checks import GradientReading, LossReading
from mmguard.training.suspect_batch import Abort, SuspectBatch

# The framework's own code for a step, or for a part of one. It takes the repaired batch.
# A part may be a generator, which pauses while that code runs further up the stack.
StepPart = Callable[[Any], Optional[Iterator[None]]]
Iteration = Generator[None, None, StepResult]

_PARTIAL = "cannot undo all of a skipped batch: one optimizer had stepped before the fault"
_WINDOW_LOST = "cannot keep the earlier batches of this accumulation: their gradients had NaN"
_CUT_SHORT = (
    "a hook had changed the weights, and your step could not run to its end, where it may put "
    "them back"
)


class StepPhase(str, Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "the optimizer's step"


class StepTransaction:
    """``iterate`` is the whole iteration.

    The framework's code runs forward, backward and the optimizer, and on its way calls
    ``before_backward``, ``after_backward``, ``before_update`` and ``after_update``. A fault leaves
    that code as a ``SkipStep``. If the code is the user's, it runs to its end under ``hold``.

    Args:
        load_failures: The samples of this batch that did not load.
        backup: One that was saved earlier, where the user's step begins before it has its batch.
    """

    def __init__(
        self,
        run: GuardedRun,
        position: Position,
        batch: Any,
        load_failures: Sequence[Finding] = (),
        backup: StepBackup | None = None,
    ) -> None:
        self._run = run
        self._boundary = run.boundary
        self._position = position
        self._batch = batch
        self._load_failures = load_failures
        self._backup = backup or new_backup(run)
        self._votes = StepVotes()
        if run.voters:
            self._votes = RankVotes(run.voters, position.step, run.stop_all)
        # What the framework's code has done so far.
        self._stage = StepPhase.FORWARD
        self._numbers = StepNumbers()
        self._scaled_updates: list[ScaledUpdate] = []
        self._stepped: list[Any] = []
        self._was_checked = False
        self._has_unchecked_gradients = False
        self._is_undone = True
        self.pending_nan = PendingNan(run.model.cleaning, run.state)
        self.hold = StepHold()

    @property
    def has_updated(self) -> bool:
        return bool(self._stepped)

    def run(self, step: StepPart) -> StepResult:
        return finish(self.iterate(step))

    def iterate(self, *parts: StepPart) -> Iteration:
        """Pauses between the parts, for a framework that runs other code between them."""
        run, votes, position = self._run, self._votes, self._position
        run.before_step(position, self._batch)

        # Check the batch, and drop its invalid instances.
        batch = check_and_repair(run, position, self._batch, self._load_failures)
        self._suspect = SuspectBatch(run, batch)
        abort = Abort(None, is_own=True) if any(map(run.policy.skips, batch.findings)) else None
        found, handled = StepFindings(batch.findings, batch.dropped, batch.cost), []
        if not run.voters:  # there is nobody to wait for, and the model may crash the process
            handled, found = run.handler.handle(found), found._replace(findings=())
        votes.submit(found)
        votes.begin_forward()

        # Forward, check and vote; backward, check and vote; the optimizer's step.
        if not abort:
            self._backup.save()
            run.before_forward(batch.data, batch.samples)
            checker = run.diagnosis.new_checker(is_suspect=bool(batch.suspicions))
            for part in parts:
                abort = yield from self._attempt(part, batch, checker, part is parts[-1])
                if abort or part is parts[-1]:
                    break
                yield

        with self._boundary.essential():
            # Let the other ranks leave too, and undo.
            if abort and run.voters:
                abort = self._leave(abort)
                self._undo(abort)
                self._suspect.test_blame(abort)
            elif abort:
                self._undo(abort)
                abort = self._leave(self._suspect.test_blame(abort))
            elif not (self._was_checked or self._boundary.is_off):
                end_unchecked_step(run, self._backup)
            self._backup.losses.clear()
            if batch.suspicions and not (abort or self._numbers.overflowed):
                run.model.experience.note_harmless(batch.symptoms)

            # Diagnose and report. This may roll back, or stop.
            handled += run.handler.handle(votes.found, abort.fault if abort else None)
            if not self._is_undone:
                self._stop_for_cut_step(handled)
            if abort:
                with run.recovery.capping_lr():
                    run.integration.finish_skipped_step(self._stepped)

        _, dropped, cost, agreed = votes.found
        result = StepResult(
            position,
            bool(abort),
            tuple(handled),
            self._numbers,
            batch.has_boxes,
            dropped,
            cost,
            agreed,
            tuple(self._scaled_updates),
        )
        run.after_step(result)
        run.model.end_step()
        return result

    @shielded
    def before_backward(
        self,
        loss: torch.Tensor | None,
        terms: Mapping[str, Any],
        divisor: float = 1,
        nan_may_pass: bool = True,
    ) -> None:
        """Check the loss. ``divisor`` is what it was divided by, for gradient accumulation.

        With ``nan_may_pass``, a NaN is a fault only if it goes on to reach a gradient.
        """
        run, self._was_checked = self._run, True
        self._votes.end_forward()
        self._backup.after_forward()
        reading = fault = None
        with self._boundary.optional("check the loss", "The gradients are still checked."):
            warning = run.model.memory.check_peak()
            if warning:
                run.reporter.report(warning)
            if loss is not None and not self.hold.is_on:
                reading = self._read_loss(loss, terms)
        if reading and reading.fault:
            if not (nan_may_pass and reading.may_be_harmless) or self._suspect.has_untried_symptoms:
                fault = reading.fault
            else:
                self.pending_nan.loss = reading.fault
        warning = self.pending_nan.count_loss()
        if warning:
            run.reporter.report(warning)
        if reading and math.isfinite(reading.value):
            value = divisor * reading.value
            self._numbers = StepNumbers(value, reading.terms or {"total": value})
        self._vote("the loss", fault, list(terms))
        self._compare_loss_names(must_match=False)
        self._backup.save_gradients()
        if loss is not None:
            self._backup.losses.append(loss)
        self._stage = StepPhase.BACKWARD

    @shielded
    def after_backward(
        self, accumulating: Sequence[Any] | None = None, scaler: Scaler | None = None
    ) -> None:
        """Check the gradients of the optimizers that now wait for further batches, if any do."""
        self._has_unchecked_gradients = True
        if accumulating is not None:
            may_wait = self.pending_nan.may_accumulate(is_own_step=self._backup.has_weights)
            reading = self._check_gradients(accumulating, scaler, may_wait)
            cleaning = self._run.model.cleaning
            cleaning.spoiled_in_a_row = cleaning.spoiled_in_a_row + 1 if reading.fault else 0
        self._stage = StepPhase.FORWARD
        if self._backup.has_weights:  # such a step may run the model again
            self._votes.begin_forward()

    @shielded
    def after_own_step(self, optimizers: Sequence[Any], scaler: Scaler | None) -> None:
        """Check the gradients that a step of the user's has left, to accumulate by its own plan."""
        has_gradients = any(weight.grad is not None for weight in parameters_of(optimizers))
        if self._has_unchecked_gradients or (has_gradients and not self._was_checked):
            self._was_checked = True
            self.after_backward(optimizers, scaler)

    @shielded
    def before_update(
        self, optimizers: Sequence[Any], scaler: Scaler | None = None, is_final: bool = True
    ) -> None:
        """Check the gradients before they are unscaled, clipped or applied.

        It is not final where the user's code may still clean them. Another call must then follow.
        """
        self._was_checked = True
        self._backup.save_gradients()
        if self.pending_nan.gradients and not self.pending_nan.may_accumulate(is_own_step=True):
            optimizers = self._run.integration.optimizers()  # the NaN may be in a later one's
        reading = self._check_gradients(optimizers, scaler, may_wait=not is_final)
        if self.hold.is_on:
            return
        if is_final:
            self.pending_nan.reach_the_update()
        if optimizers and self._stage is not StepPhase.UPDATE:
            self._numbers = self._numbers._replace(
                grad_norm=reading.norm, overflowed=reading.overflowed
            )
        if scaler:
            self._scaled_updates.append(ScaledUpdate(scaler, reading.overflowed))
        self._stage = StepPhase.UPDATE

    @shielded
    def after_update(self, optimizer: Any) -> None:
        if self.hold.is_on:
            return
        if self.pending_nan.gradients and self._poisoned_weights():  # they went past the optimizer
            raise SkipStep(self.pending_nan.gradients)
        self._stepped.append(optimizer)
        self._stage = StepPhase.FORWARD

    @shielded
    def require_equal_losses(self, names: Sequence[str]) -> None:
        """Vote, where the framework cannot go on if the ranks' losses differ."""
        self._vote("the names of the losses", None, names)
        self._compare_loss_names(must_match=True)

    def _vote(self, point: str, fault: Finding | None, loss_names: Sequence[str] = ()) -> None:
        """Go on, leave or hold the step, alike on all ranks."""
        if fault and not (self._backup.has_weights and self._poisoned_weights() is None):
            raise SkipStep(fault)
        is_held = self._votes.agree(point, loss_names, holds=fault is not None)
        if is_held and not self.hold.is_on:
            self.hold.is_on, self.hold.fault = True, fault
            integration = self._run.integration
            with self._boundary.optional(*UNDOING):
                self.hold.save(integration.step_owners(), integration.train_state().scalers)

    def _compare_loss_names(self, must_match: bool) -> None:
        names = self._votes.loss_names
        mismatch = unequal_keys(names, must_match) if names else None
        if mismatch and must_match:
            self._run.stop_all(mismatch)
        elif mismatch:
            self._run.reporter.report_once(mismatch, agreed=True)

    def _read_loss(self, loss: torch.Tensor, terms: Mapping[str, Any]) -> LossReading:
        try:
            return self._run.model.checks.read_loss(loss, terms)
        except GuardError as error:  # a safe loss has refused a target
            if not self._suspect.has_untried_symptoms:
                raise
            fault = Finding(Code.TARGET_RANGE, Action.SKIP, "the batch", (str(error),))
            return LossReading(math.nan, {}, fault)

    def _attempt(
        self, part: StepPart, batch: CheckedBatch, checker: OpChecker | None, is_last: bool
    ) -> Generator[None, None, Abort | None]:
        """Run the framework's code. The failed graph, and the error that holds it, end here."""
        run = self._run
        try:
            with run.recovery.capping_lr() as patches:
                self._votes.watch_collectives(patches)
                with run.model.checks.watch(patches, checker), checker or nullcontext():
                    yield from part(batch.data) or ()
            if not (is_last and self.hold.is_on):
                return None
            self._votes.end_forward()
            self.hold.has_ended = True
        except SkipStep as skip:
            if not self.hold.is_on:
                fault = skip.finding and (self._poisoned_weights() or skip.finding)
                return self._suspect.abort_for(fault)
        except Exception as error:
            if is_own(error) or is_from_signal(error):
                raise
            if not self.hold.is_on:
                fault = self._recognise(error, batch)
                abort = self._suspect.abort_for_error(error, fault, self._can_undo())
                # An error may come from the zeros of a rank that has left. A bug will show again.
                if not (abort.fault or self._votes.has_bogus_inputs):
                    run.report_error(error, self._votes.found.findings, batch.files)
                    raise
                return abort
        return self._suspect.abort_for(self.hold.fault)

    def _leave(self, abort: Abort) -> Abort:
        run = self._run
        if abort.fault and self._suspect.finding and abort.fault is not abort.symptom:
            recorder = run.diagnosis.recorder
            (fault,) = recorder.reserve_bad_data([abort.fault])
            abort = abort._replace(fault=fault)
        self._votes.leave(abort.fault, abort.is_own)
        return abort

    def _undo(self, abort: Abort) -> None:
        run = self._run
        if abort.fault and abort.fault.code is Code.OUT_OF_MEMORY:
            run.model.memory.release()
        # Under a wrapper that the guard does not know, even this may hang. Such a run stops.
        if not run.policy.cannot_skip:
            self._backup.after_forward()
            if run.model.cleaning.cleans_gradients and self._backup.drop_gradients_if_spoiled():
                run.model.cleaning.cleans_gradients = False
                run.reporter.report(limited(_WINDOW_LOST))
            has_ended = self.hold.has_ended and not self._poisoned_weights()
            self._is_undone = self._backup.settle(run.model.weights_after_step, has_ended)
            with self._boundary.optional(*UNDOING):
                self.hold.restore()
            self._backup.restore(self._stepped)
            self._backup.losses.clear()  # a diagnosis needs their memory
        if self._stepped:
            run.reporter.report(limited(_PARTIAL))

    def _stop_for_cut_step(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            if finding.action is Action.SKIP:
                self._run.reporter.stop(as_stop(finding, _CUT_SHORT))

    def _check_gradients(
        self, optimizers: Sequence[Any], scaler: Scaler | None, may_wait: bool
    ) -> GradientReading:
        self._has_unchecked_gradients = False
        self._votes.end_forward()
        self._rebuild_buckets()
        reading, is_first = GradientReading(), self.pending_nan.is_first_finite_loss
        if self.hold.is_on:
            self._vote("the gradients", None)
            return reading
        with self._boundary.optional("check the gradients", "The loss is still checked."):
            checks = self._run.model.checks
            reading = checks.read_gradients(parameters_of(optimizers), scaler, is_first)
        fault = self.pending_nan.judge(reading, optimizers, may_wait) or self._poisoned_weights()
        if reading.spoiled_buffers and not fault:
            if self._run.options.on_fault == "raise":
                raise SkipStep(reading.spoiled_buffers)
            # The gradients are finite, so the batch need not be lost for a buffer.
            restore_buffers(self._run, reading.spoiled_buffers)
        self._vote("the gradients", fault)
        return reading

    def _rebuild_buckets(self) -> None:
        wrapper = self._run.integration.wrapper()
        if not (self._run.voters and is_ddp(wrapper)):
            return
        try:
            rebuild_buckets(wrapper)
        except RuntimeError as error:
            mismatch = unequal_keys(self._votes.loss_names, stop=True)
            if mismatch and not is_from_signal(error):
                self._run.reporter.stop(mismatch, cause=error)
            blame_user_code(error)
            raise

    def _poisoned_weights(self) -> Finding | None:
        """A step that moves the weights by a bad gradient fails later, in some other way."""
        if self._backup.has_weights and not self._stepped:
            with self._boundary.optional(
                "check the weights within a step", "They are checked after it."
            ):
                parameters = parameters_of(self._run.integration.optimizers())
                return self._run.model.checks.check_moved_weights(parameters)
        return None

    def _can_undo(self) -> bool:
        """Return whether the step can be left where an error has come."""
        run = self._run
        is_alone = not (run.coordinator or is_ddp(run.integration.wrapper()))
        is_early = self._stage is StepPhase.FORWARD or (
            self._stage is StepPhase.BACKWARD and is_alone
        )
        return self._votes.can_leave and is_early

    def _recognise(self, error: Exception, batch: CheckedBatch) -> Finding | None:
        """Return the fault behind an error, if the step can be skipped for it."""
        memory, advice = self._run.model.memory, self._run.integration.advice
        if is_out_of_memory(error):
            if not self._can_undo():
                return None
            return out_of_memory(error, self._stage.value, batch.samples, memory.read(), advice)
        fault = error.finding if isinstance(error, OpError) else check_error(error)
        fault = fault or self.pending_nan.loss
        poisoned = self._poisoned_weights() if fault and self._votes.can_leave else None
        if poisoned or not (fault and self._can_undo()):
            return poisoned
        hint = memory.hint(error) if isinstance(error, OpError) else ()
        fix = " ".join([*hint[-1:], fault.advice]).strip()
        return replace(fault, details=(*fault.details, *hint[:-1])).with_advice(fix)


def new_backup(run: GuardedRun) -> StepBackup:
    model = run.model
    model.follow()
    return StepBackup(
        run.integration, model.buffers, model.plain_state, model.moving_weights, run.boundary
    )


def resume(iteration: Iteration) -> StepResult | None:
    """Run an iteration's next part. Return its result if it has ended."""
    try:
        next(iteration)
    except StopIteration as end:
        return end.value
    return None


def fail(iteration: Iteration, error: BaseException) -> StepResult:
    """Raise in a paused part what its code has raised. That comes back, unless it is skipped."""
    try:
        iteration.throw(error)
    except StopIteration as end:
        return end.value
    return finish(iteration)


def finish(iteration: Iteration) -> StepResult:
    while True:
        result = resume(iteration)
        if result:
            return result
