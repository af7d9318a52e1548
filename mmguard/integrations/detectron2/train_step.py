"""Run a trainer's ``run_step`` as a transaction.

That method loads the batch too. So the guard stands in the iterator's place, and begins the
transaction when the step takes its batch. The checks hang on the model's forward, the scaler and
the optimizer.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Iterator, Mapping

import torch

from mmguard.boundary import is_from_signal
from mmguard.findings import Position, SkipStep, limited
from mmguard.integrations.detectron2.adapter import loss_terms
from mmguard.integrations.detectron2.integration import Detectron2Integration, stepper_of, unwrap
from mmguard.integrations.detectron2.loader import (
    as_missing,
    began_unwatched,
    restarted,
    torch_loader,
)
from mmguard.integrations.hooks import prepare_hooks_for_a_skip, take_load_failures
from mmguard.patches import Patches
from mmguard.training.backup import StepBackup
from mmguard.training.result import StepResult
from mmguard.training.run import GuardedRun
from mmguard.training.transaction import (
    Iteration,
    StepTransaction,
    fail,
    finish,
    new_backup,
    resume,
)

_BATCHES = "_data_loader_iter"
_USUAL_MISSES = 3  # steps in a row, as a step may start a new iterator or use another loader
_NOT_CALLED = "cannot check or skip steps: the loop does not call the trainer's run_step"
_NO_BATCH = f"cannot check or skip steps that do not take their batch from {_BATCHES} with next()"
_RESTARTED = (
    "mmguard starts the dataloader again, so that it can replace samples that fail to load. The "
    "data begins anew, as after a resume. The error was:"
)
_BEHIND_A_PROPERTY = "_data_loader_iter_obj"  # after release 0.6


def unreachable_reason(trainer: Any) -> str:
    """Say why the guard cannot reach the step, if it cannot."""
    stepper = stepper_of(trainer)
    if not (hasattr(stepper, "model") and hasattr(stepper, "optimizer")):
        return "the trainer has no model and optimizer under those names"
    holds = {_BATCHES, _BEHIND_A_PROPERTY} & set(vars(stepper))
    return "" if holds else f"the trainer has no {_BATCHES}"


class Detectron2Step:
    """Takes over every ``run_step`` until the run ends."""

    def __init__(self, trainer: Any, run: GuardedRun, integration: Detectron2Integration) -> None:
        self._trainer = trainer
        self._run = run
        self._integration = integration
        self._stepper = stepper = integration.stepper
        self._holder = holder = trainer if _BATCHES in vars(trainer) else stepper
        self._slot = _BATCHES if _BATCHES in vars(holder) else _BEHIND_A_PROPERTY
        self._was_called = False
        self._misses = 0
        # Only during a step.
        self._waiting_thread: int | None = None  # that of a step which has no batch yet
        self._backup: StepBackup | None = None
        self._iteration: Iteration | None = None
        self._result: StepResult | None = None
        self._rest_of_iteration = run.patches.scope()
        integration.loaders.start(run.patches)
        loader = getattr(stepper, "data_loader", None)
        setattr(holder, self._slot, restarted(getattr(holder, self._slot), loader))
        run.patches.wrap(trainer, "run_step", self._run_step)
        run.patches.wrap(trainer, "after_step", self._after_step)

    def _after_step(self, stock: Callable[[], None]) -> None:
        if not self._was_called:
            self._run.reporter.report(limited(_NOT_CALLED))
        stock()

    def _run_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._was_called, integration = True, self._integration
        self._rest_of_iteration.close()
        integration.model, integration.iteration = unwrap(self._stepper.model), self._trainer.iter
        self._backup, self._waiting_thread = new_backup(self._run), threading.get_ident()
        if integration.has_custom_step():  # it may change the model before it takes its batch
            self._backup.save()
        batches = _Batches(getattr(self._holder, _BATCHES), self._fetch)
        try:
            with self._run.patches.scope().set(self._holder, self._slot, batches):
                output = stock(*args, **kwargs)
        except (Exception, SkipStep) as error:
            if isinstance(error, StopIteration) or not (self._iteration or self._result):
                raise
            output = None
            if self._iteration:
                self._result = fail(self._iteration, error)
        else:
            if self._iteration:
                self._result = finish(self._iteration)
        finally:
            iteration, result = self._iteration, self._result
            self._waiting_thread = self._backup = self._iteration = self._result = None
            if iteration:
                iteration.close()
        if result and result.skipped:
            output = None
            prepare_hooks_for_a_skip(
                self._run, self._rest_of_iteration, self._trainer._hooks, "step"
            )
        self._misses = 0 if result else self._misses + 1
        if self._misses == _USUAL_MISSES:
            self._run.reporter.report(limited(_NO_BATCH))
        with suppress(AttributeError):  # a loop of the user's may keep its storage to itself
            self._trainer.storage.put_scalars(**self._run.state.scalars(), smoothing_hint=False)
        return output

    def _fetch(self, batches: Iterator[Any]) -> Any:
        """The step's first batch begins the transaction. It may take more."""
        if threading.get_ident() != self._waiting_thread:
            return next(batches)
        batch, batches = self._load(batches)
        self._waiting_thread = None
        with self._run.boundary.essential():
            batch = self._begin(batch, batches)
        return batch

    def _load(self, batches: Iterator[Any]) -> tuple[Any, Iterator[Any]]:
        """Workers that began before the guard run on until they fail, as they have read ahead."""
        try:
            return next(batches), batches
        except Exception as error:
            is_fault = not (isinstance(error, StopIteration) or is_from_signal(error))
            if not (is_fault and self._can_restart(batches)):
                raise
            self._run.reporter.log.note(_RESTARTED, str(error).strip().rpartition("\n")[2])
        batches = iter(self._stepper.data_loader)
        setattr(self._holder, self._slot, batches)
        return next(batches), batches

    def _can_restart(self, batches: Iterator[Any]) -> bool:
        return began_unwatched(batches, getattr(self._stepper, "data_loader", None))

    def _begin(self, batch: Any, batches: Iterator[Any]) -> Any:
        """Return the repaired batch, or leave the step if the model must not see it."""
        run, integration, trainer = self._run, self._integration, self._trainer
        loader = torch_loader(getattr(self._stepper, "data_loader", None))
        is_watched = loader is not None and not self._can_restart(batches)
        failures = take_load_failures(run, integration.loaders, loader) if is_watched else ()
        position = Position(None, trainer.iter + 1, trainer.iter + 1)
        transaction = StepTransaction(run, position, as_missing(batch), failures, self._backup)
        repaired = []

        def part(batch: Any) -> Iterator[None]:
            repaired.append(batch)
            with run.patches.scope() as patches:
                yield from self._checked(transaction, patches)

        iteration = transaction.iterate(part)
        self._result = resume(iteration)
        if self._result:
            raise SkipStep
        self._iteration = iteration
        return repaired.pop()

    def _checked(self, transaction: StepTransaction, patches: Patches) -> Iterator[None]:
        """Pauses while the rest of the trainer's step runs."""
        optimizers, scaler = self._integration.optimizers(), self._integration.scaler()
        seen: set[str] = set()

        def forward(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            outputs = stock(*args, **kwargs)
            terms = loss_terms(outputs) if torch.is_grad_enabled() else {}
            if terms:
                seen.add("loss")
                total = sum(term.detach() for term in terms.values())
                transaction.before_backward(total, terms, nan_may_pass=self._nan_may_pass())
            return outputs

        def first_use(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if "update" not in seen:
                seen.add("update")
                transaction.before_update(optimizers, scaler)
            return stock(*args, **kwargs)

        def update(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return None if transaction.hold.is_on else stock(*args, **kwargs)

        patches.wrap(self._stepper.model, "forward", forward)
        patches.wrap(optimizers[0], "step", update)
        patches.wrap(optimizers[0], "step", first_use)
        if scaler:
            patches.wrap(scaler.stock, "unscale_", first_use)
            patches.wrap(scaler.stock, "step", first_use)
        if hasattr(self._stepper, "_write_metrics"):
            patches.wrap(self._stepper, "_write_metrics", partial(_write, transaction))
        yield
        if "update" in seen:
            transaction.after_update(optimizers[0])
        elif seen:
            transaction.after_backward(optimizers, scaler)

    def _nan_may_pass(self) -> bool:
        """Stock raises for a NaN loss, as the user's step may. So one skip comes first."""
        run = self._run
        is_usual = run.model.cleaning.has_harmless_nan_loss or run.state.budget.in_a_row > 0
        return is_usual and not (run.voters and self._integration.has_custom_step())


def _write(
    transaction: StepTransaction, stock: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """A NaN must not raise in here, if it may be harmless or the step is to be undone."""
    if transaction.hold.is_on:
        return None
    if transaction.pending_nan.loss and args and isinstance(args[0], Mapping):
        terms = {name: term.detach().nan_to_num(0.0) for name, term in args[0].items()}
        args = (terms, *args[1:])
    return stock(*args, **kwargs)


class _Batches:
    """Stands for the trainer's iterator, which may be a prefetcher with members of its own."""

    def __init__(self, batches: Iterator[Any], fetch: Callable[[Iterator[Any]], Any]) -> None:
        vars(self).update(_mmguard_batches=batches, _mmguard_fetch=fetch)

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        return self._mmguard_fetch(self._mmguard_batches)

    def __len__(self) -> int:
        return len(self._mmguard_batches)

    def __bool__(self) -> bool:
        return bool(self._mmguard_batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_mmguard_batches"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._mmguard_batches, name, value)
