"""One training step as a transaction: it takes effect on all ranks, or is undone on all."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum
from typing import Any, Callable, Generator, Mapping, NamedTuple, Sequence

import torch

from mmguard.boundary import blame_user_code, is_from_signal, is_own, shielded
from mmguard.diagnosis.checker import OpChecker, OpError
from mmguard.diagnosis.nonfinite import check_error
from mmguard.diagnosis.reruns import may_be_about_an_input
from mmguard.distributed.ddp import is_ddp, rebuild_buckets
from mmguard.distributed.rank_faults import unequal_keys
from mmguard.distributed.step_votes import RankVotes, StepFindings, StepVotes
from mmguard.findings import NUMERIC_CODES, Code, Finding, Position, SkipStep, limited, quote
from mmguard.training.amp import Scaler
from mmguard.training.backup import StepBackup, parameters_of
from mmguard.training.checked_batch import (
    BlamedBatch,
    CheckedBatch,
    blame_batch,
    check_and_repair,
    try_repairs,
)
from mmguard.training.oom import is_out_of_memory, out_of_memory
from mmguard.training.result import ScaledUpdate, StepNumbers, StepResult
from mmguard.training.run import GuardedRun
from mmguard.training.step_checks import GradientReading

# The framework's own code for a step, or for a part of one. It takes the repaired batch.
StepPart = Callable[[Any], None]

_UNSEEN = "cannot check losses and gradients: the step does not go through the optimizer it knows"
_PARTIAL = "cannot undo all of a skipped batch: one optimizer had stepped before the fault"

_WINDOW_LOST = (
    "cannot keep the earlier batches of this accumulation window: their gradients had NaN"
)
_PERSISTENT = 2  # skips in a row, after which a NaN may be a habit of the model's


class StepPhase(str, Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "the optimizer's step"


class _Abort(NamedTuple):
    """Why this rank left the step. A fault of the batch is among the batch's findings."""

    fault: Finding | None
    is_own: bool


class StepTransaction:
    """``iterate`` is the whole iteration.

    The framework's code runs forward, backward and the optimizer, and on its way calls
    ``before_backward``, ``after_backward``, ``before_update`` and ``after_update``. A fault leaves
    that code as a ``SkipStep``.

    Args:
        load_failures: The samples of this batch that did not load.
    """

    def __init__(
        self,
        run: GuardedRun,
        position: Position,
        batch: Any,
        load_failures: Sequence[Finding] = (),
    ) -> None:
        run.model.follow()
        self._run = run
        self._boundary = run.boundary
        self._position = position
        self._batch = batch
        self._load_failures = load_failures
        self._backup = StepBackup(
            run.integration,
            run.model.buffers,
            run.model.plain_state,
            run.model.moving_weights,
            run.boundary,
        )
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
        self._checked_batch = CheckedBatch(batch)
        self._blamed: BlamedBatch | None = None
        # Faults that the user's own code may yet prove harmless.
        self._nan_loss: Finding | None = None
        self._nan_gradients: Finding | None = None

    @property
    def has_nan_loss(self) -> bool:
        return self._nan_loss is not None

    @property
    def has_updated(self) -> bool:
        return bool(self._stepped)

    def run(self, step: StepPart) -> StepResult:
        return finish(self.iterate(step))

    def iterate(self, *parts: StepPart) -> Generator[None, None, StepResult]:
        """Pauses between the parts, for a framework that runs other code between them."""
        run, votes, position = self._run, self._votes, self._position
        run.before_step(position, self._batch)

        # Check the batch, and drop its invalid instances.
        batch = self._checked_batch = check_and_repair(
            run, position, self._batch, self._load_failures
        )
        abort = _Abort(None, is_own=True) if any(map(run.policy.skips, batch.findings)) else None
        found, handled = StepFindings(batch.findings, batch.dropped, batch.cost), []
        if not run.voters:  # there is nobody to wait for, and the model may crash the process
            handled, found = run.handler.handle(found), found._replace(findings=())
        votes.submit(found)
        votes.begin_forward()

        # Forward, check and vote; backward, check and vote; the optimizer's step.
        if not abort:
            self._backup.save()
            run.before_forward(batch.data, batch.samples)
            checker = run.diagnosis.diagnoser.new_checker(is_suspect=bool(batch.suspicions))
            for number, part in enumerate(parts):
                if number:
                    yield
                abort = self._attempt(part, batch, checker)
                if abort:
                    break

        with self._boundary.essential():
            # Let the other ranks leave too, and undo.
            if abort:
                votes.leave(abort.fault, abort.is_own)
                self._undo(abort)
            elif not (self._was_checked or self._boundary.is_off):
                run.reporter.report(limited(_UNSEEN))
            if batch.suspicions and not (abort or self._numbers.overflowed):
                run.model.experience.note_harmless(batch.symptoms)

            # Diagnose and report. This may roll back, or stop.
            handled += run.handler.handle(votes.found, abort.fault if abort else None)
            if self._blamed:
                with self._boundary.optional("try a repair", "Such batches are skipped.", True):
                    try_repairs(run, self._blamed.repairs)
            if abort:
                with run.collapse.capping_lr():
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
        reading = None
        with self._boundary.optional("check the loss", "Its gradients still are."):
            warning = run.model.memory.check_peak()
            if warning:
                run.reporter.report(warning)
            reading = None if loss is None else run.model.checks.read_loss(loss, terms)
        if reading and reading.fault:
            is_explained = any(map(run.model.experience.is_untried, self._checked_batch.symptoms))
            if not (nan_may_pass and reading.may_be_harmless) or is_explained:
                raise SkipStep(reading.fault)
            self._nan_loss = reading.fault
        if reading and math.isfinite(reading.value):
            value = divisor * reading.value
            self._numbers = StepNumbers(value, reading.terms or {"total": value})
        self.agree_on_losses("the loss", list(terms))
        self._backup.save_gradients()
        self._stage = StepPhase.BACKWARD

    @shielded
    def after_backward(
        self, accumulating: Sequence[Any] | None = None, scaler: Scaler | None = None
    ) -> None:
        """Check the gradients of the optimizers that now wait for further batches, if any do."""
        run, cleaning, self._has_unchecked_gradients = self._run, self._run.model.cleaning, True
        if accumulating is not None:
            if self._backup.has_weights and run.state.budget.in_a_row >= _PERSISTENT:
                cleaning.cleans_gradients = True  # the next update will show
            self._check_gradients(
                accumulating,
                scaler,
                lambda: cleaning.cleans_gradients or cleaning.is_done_by(accumulating),
            )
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
        self._was_checked, cleaning, had_nan = True, self._run.model.cleaning, self._nan_gradients
        self._backup.save_gradients()
        reading = self._check_gradients(
            optimizers, scaler, lambda: not is_final or cleaning.is_done_by(optimizers)
        )
        if is_final and (had_nan or self._nan_gradients):
            cleaning.cleans_gradients, self._nan_gradients = True, None
        if optimizers and self._stage is not StepPhase.UPDATE:
            self._numbers = self._numbers._replace(
                grad_norm=reading.norm, overflowed=reading.overflowed
            )
        if scaler:
            self._scaled_updates.append(ScaledUpdate(scaler, reading.overflowed))
        self._stage = StepPhase.UPDATE

    @shielded
    def after_update(self, optimizer: Any) -> None:
        if self._nan_gradients and self._poisoned_weights():  # they went past the optimizer
            raise SkipStep(self._nan_gradients)
        self._stepped.append(optimizer)
        self._stage = StepPhase.FORWARD

    @shielded
    def agree_on_losses(self, point: str, names: Sequence[str], must_match: bool = False) -> None:
        """Vote. With ``must_match``, the framework cannot go on if the ranks' losses differ."""
        self._votes.agree(point, names)
        mismatch = unequal_keys(self._votes.loss_names, must_match)
        if mismatch and must_match:
            self._run.stop_all(mismatch)
        elif mismatch:
            self._run.reporter.report_once(mismatch, agreed=True)

    def _attempt(
        self, part: StepPart, batch: CheckedBatch, checker: OpChecker | None
    ) -> _Abort | None:
        """Run the framework's code. The failed graph, and the error that holds it, end here."""
        run = self._run
        try:
            with ExitStack() as stack:
                patches = stack.enter_context(run.collapse.capping_lr())
                self._votes.watch_collectives(patches)
                run.model.checks.watch(stack, patches, checker)
                part(batch.data)
            return None
        except SkipStep as skip:
            fault = skip.finding and (self._poisoned_weights() or skip.finding)
            if fault and fault.code in NUMERIC_CODES:
                fault = self._blame_batch(" ".join(fault.details)) or fault
        except Exception as error:
            if is_own(error) or is_from_signal(error):
                raise
            fault = self._recognise(error, batch)
            # After another rank has left, an error may come from its zeros. A bug will show again.
            if not (fault or self._votes.has_bogus_inputs):
                run.report_error(error, self._votes.found.findings, batch.files)
                raise
        if fault is None:
            return _Abort(None, is_own=False)
        return _Abort(run.integration.advice.complete(fault.at(batch=batch.files)), True)

    def _undo(self, abort: _Abort) -> None:
        run = self._run
        if abort.fault and abort.fault.code is Code.OUT_OF_MEMORY:
            run.model.memory.release()
        # Under a wrapper that the guard does not know, even this may hang. Such a run stops.
        if not run.policy.cannot_skip:
            self._backup.after_forward()
            if run.model.cleaning.cleans_gradients and self._backup.drop_gradients_if_spoiled():
                run.model.cleaning.cleans_gradients = False
                run.reporter.report(limited(_WINDOW_LOST))
            self._backup.restore(self._stepped)
        if self._stepped:
            run.reporter.report(limited(_PARTIAL))

    def _check_gradients(
        self, optimizers: Sequence[Any], scaler: Scaler | None, are_cleaned: Callable[[], bool]
    ) -> GradientReading:
        run, cleaning = self._run, self._run.model.cleaning
        self._has_unchecked_gradients = False
        self._votes.end_forward()
        self._rebuild_buckets()
        reading, is_first = GradientReading(), not (cleaning.has_finite_loss or self._nan_loss)
        with self._boundary.optional("check the gradients", "The loss still is."):
            reading = run.model.checks.read_gradients(parameters_of(optimizers), scaler, is_first)
        cleaning.has_finite_loss |= not self._nan_loss
        fault = reading.fault
        if fault and fault.code is Code.GRAD_NONFINITE and are_cleaned():
            self._nan_gradients, fault = self._nan_loss or fault, None
        elif self._nan_loss:
            fault = self._judge_nan_loss(reading)
        fault = fault or self._poisoned_weights()
        if fault:
            raise SkipStep(fault)
        self._votes.agree("the gradients")
        return reading

    def _judge_nan_loss(self, reading: GradientReading) -> Finding | None:
        run, cleaning = self._run, self._run.model.cleaning
        if reading.fault:
            return self._nan_loss
        if not reading.overflowed:
            cleaning.has_harmless_nan_loss = True
            return None
        # Where NaN is usual, the scaler must see its overflows, or it could never lower its scale.
        has_always_been = not cleaning.has_finite_loss and run.state.counters.skipped >= _PERSISTENT
        return None if cleaning.has_harmless_nan_loss or has_always_been else self._nan_loss

    def _blame_batch(self, failure: str, refused: Sequence[float] = ()) -> Finding | None:
        """Return what was suspected of the batch, if that may be why the step has failed."""
        run, batch = self._run, self._checked_batch
        with self._boundary.optional("name a batch's fault", "The step's own is told."):
            self._blamed = blame_batch(run, batch, failure, refused)
            if self._blamed:
                found = [self._blamed.finding]
                return run.diagnosis.recorder.reserve_bad_data(
                    found, self._position, run.progress()
                )[0]
        return None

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
            with self._boundary.optional("check the weights within a step", "They are after it."):
                parameters = parameters_of(self._run.integration.optimizers())
                return self._run.model.checks.check_moved_weights(parameters)
        return None

    def _recognise(self, error: Exception, batch: CheckedBatch) -> Finding | None:
        """Return the fault behind an error, if the step can be skipped for it."""
        run, stage = self._run, self._stage
        if not self._votes.can_leave:
            return None
        is_alone = not (run.coordinator or is_ddp(run.integration.wrapper()))
        can_undo = stage is StepPhase.FORWARD or (stage is StepPhase.BACKWARD and is_alone)
        if is_out_of_memory(error):
            memory, advice = run.model.memory.read(), run.integration.advice
            return (
                out_of_memory(error, stage.value, batch.samples, memory, advice)
                if can_undo
                else None
            )
        fault = (
            error.finding if isinstance(error, OpError) else check_error(error) or self._nan_loss
        )
        poisoned = fault and self._poisoned_weights()
        if poisoned or not can_undo:
            return poisoned
        if isinstance(error, OpError):
            assert fault is not None
            hint = run.model.memory.hint(error)
            fix = " ".join([*hint[-1:], fault.advice]).strip()
            named = self._blame_batch(" ".join(fault.details), error.values)
            return named or replace(fault, details=(*fault.details, *hint[:-1])).with_advice(fix)
        if fault or may_be_about_an_input(error):
            return self._blame_batch(" ".join(fault.details) if fault else quote(error)) or fault
        return None


def resume(iteration: Generator[None, None, StepResult]) -> StepResult | None:
    """Run an iteration's next part. Return its result if it has ended."""
    try:
        next(iteration)
    except StopIteration as end:
        return end.value
    return None


def finish(iteration: Generator[None, None, StepResult]) -> StepResult:
    while True:
        result = resume(iteration)
        if result:
            return result
