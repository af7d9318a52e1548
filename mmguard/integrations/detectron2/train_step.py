"""Run a trainer's ``run_step`` as a transaction.

That method loads the batch too. So the guard loads it first, and hands it over in the iterator's
place. The checks hang on the model's forward, the scaler and the optimizer.
"""

from __future__ import annotations

import time
from contextlib import suppress
from functools import partial
from itertools import chain, count
from typing import Any, Callable, Iterator, Mapping

import torch

from mmguard.boundary import is_from_signal, is_own
from mmguard.findings import Position, limited
from mmguard.integrations.detectron2.adapter import loss_terms
from mmguard.integrations.detectron2.integration import Detectron2Integration, stepper_of, unwrap
from mmguard.integrations.detectron2.loader import (
    as_missing,
    began_unwatched,
    restarted,
    torch_loader,
)
from mmguard.integrations.hooks import suspend_hooks, take_load_failures
from mmguard.patches import Patches
from mmguard.training.run import GuardedRun
from mmguard.training.transaction import StepTransaction

_NOT_CALLED = "cannot check or skip steps: the loop does not call the trainer's run_step"
_RESTARTED = (
    "mmguard starts the dataloader again, so that it can replace samples that fail to load. The "
    "data begins anew, as after a resume. The error was:"
)
_BATCHES = "_data_loader_iter"
_BEHIND_A_PROPERTY = "_data_loader_iter_obj"  # after release 0.6


def unreachable_reason(trainer: Any) -> str:
    """Say why the guard cannot take the batch before the step does, if it cannot."""
    stepper = stepper_of(trainer)
    if not (hasattr(stepper, "model") and hasattr(stepper, "optimizer")):
        return "the trainer has no model and optimizer under those names"
    holds = {_BATCHES, _BEHIND_A_PROPERTY} & set(vars(stepper))
    steps = (getattr(owner.run_step, "__func__", None) for owner in (trainer, stepper))
    names = [step.__code__.co_names for step in steps if step and not hasattr(step, "__wrapped__")]
    if not holds or any(_BATCHES not in used and "run_step" not in used for used in names):
        return f"run_step does not take its batch from the trainer's {_BATCHES}"
    return ""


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
        self._source: Any = None
        self._waiting: list[Any] = []  # a batch that was loaded, until a step takes it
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
        self._was_called = True
        self._rest_of_iteration.close()
        step, start = partial(stock, *args, **kwargs), time.perf_counter()
        batches = getattr(self._holder, _BATCHES)
        if batches is not self._source:
            self._source, self._waiting = batches, []
        try:
            self._waiting = self._waiting or [self._load(batches)]
            batches = self._source
        except Exception as error:  # the step may catch it, and start the loader again
            with self._run.patches.scope().set(self._holder, self._slot, _failing(error, batches)):
                return step()
        try:
            return self._transact(step, batches, time.perf_counter() - start)
        except Exception as error:
            if is_own(error):  # the stock step is next, and must get this batch
                setattr(self._holder, self._slot, chain(self._waiting, batches))
            else:
                self._waiting = []
            raise

    def _load(self, batches: Iterator[Any]) -> Any:
        """Workers that began before the guard run on until they fail, as they have read ahead."""
        try:
            return next(batches)
        except Exception as error:
            is_fault = not (isinstance(error, StopIteration) or is_from_signal(error))
            if not (is_fault and self._can_restart(batches)):
                raise
            self._run.reporter.log.note(_RESTARTED, str(error).strip().rpartition("\n")[2])
        self._source = iter(self._stepper.data_loader)
        setattr(self._holder, self._slot, self._source)
        return next(self._source)

    def _can_restart(self, batches: Iterator[Any]) -> bool:
        return began_unwatched(batches, getattr(self._stepper, "data_loader", None))

    def _transact(self, step: Callable[[], Any], batches: Iterator[Any], loading: float) -> Any:
        run, integration, trainer = self._run, self._integration, self._trainer
        batch, outputs = as_missing(self._waiting[0]), []
        integration.model, integration.iteration = unwrap(self._stepper.model), trainer.iter
        loader = torch_loader(getattr(self._stepper, "data_loader", None))
        is_watched = loader is not None and not self._can_restart(batches)
        failures = take_load_failures(run, integration.loaders, loader) if is_watched else ()
        position = Position(None, trainer.iter + 1, trainer.iter + 1)
        transaction = StepTransaction(run, position, batch, failures)

        def part(batch: Any) -> None:
            self._waiting = [batch]
            with run.patches.scope() as patches:
                patches.set(self._holder, self._slot, self._hand_over(batches))
                if hasattr(self._stepper, "_write_metrics"):
                    patches.wrap(
                        self._stepper, "_write_metrics", partial(_write, transaction, loading)
                    )
                outputs.append(self._checked(transaction, patches, step))

        if transaction.run(part).skipped:
            self._waiting, outputs = [], [None]
            suspend_hooks(self._rest_of_iteration, trainer._hooks, "after_step")
        with suppress(AttributeError):  # a loop of the user's may keep its storage to itself
            trainer.storage.put_scalars(**run.state.scalars(), smoothing_hint=False)
        return outputs.pop()

    def _hand_over(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The user's step may take more batches. Not ``yield from``, which would close them."""
        return iter(lambda: self._waiting.pop() if self._waiting else next(batches), object())

    def _checked(
        self, transaction: StepTransaction, patches: Patches, step: Callable[[], Any]
    ) -> Any:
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

        patches.wrap(self._stepper.model, "forward", forward)
        patches.wrap(optimizers[0], "step", first_use)
        if scaler:
            patches.wrap(scaler.stock, "unscale_", first_use)
            patches.wrap(scaler.stock, "step", first_use)
        result = step()
        if "update" in seen:
            transaction.after_update(optimizers[0])
        elif seen:
            transaction.after_backward(optimizers, scaler)
        return result

    def _nan_may_pass(self) -> bool:
        """Stock raises for a NaN loss, as the user's step may. So one skip comes first."""
        run = self._run
        is_usual = run.model.cleaning.has_harmless_nan_loss or run.state.budget.in_a_row > 0
        return is_usual and not (run.voters and self._integration.has_custom_step())


def _write(
    transaction: StepTransaction,
    loading: float,
    stock: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Count the time that loading took. A NaN that may be harmless must not raise in here."""
    if len(args) < 2 or not (isinstance(args[0], Mapping) and isinstance(args[1], float)):
        return stock(*args, **kwargs)
    terms = dict(args[0])
    if transaction.pending_nan.loss:
        terms = {name: term.detach().nan_to_num(0.0) for name, term in terms.items()}
    return stock(terms, args[1] + loading, *args[2:], **kwargs)


def _failing(error: Exception, batches: Iterator[Any]) -> Iterator[Any]:
    """Raise the error once, and then go on with the batches."""

    def fetch(number: int) -> Any:
        if number == 0:
            raise error
        return next(batches)

    return map(fetch, count())
