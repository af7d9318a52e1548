"""Run MMCV's training step as a transaction.

It comes in two parts: the model's ``train_step`` is the forward pass, and an OptimizerHook later
does backward and the update. The guard wraps both, and the transaction pauses between them.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch

from mmguard.findings import Position, limited
from mmguard.integrations.hooks import NoOutputs, prepare_hooks_for_a_skip, take_load_failures
from mmguard.integrations.mmcv1.integration import Mmcv1Integration
from mmguard.integrations.mmdet.fields import loss_terms, total_loss
from mmguard.integrations.mmdet.hook import NO_TRAIN_STEP
from mmguard.integrations.mmdet.integration import scaler_of
from mmguard.patches import Patches
from mmguard.training.custom_step import watch_optimizers
from mmguard.training.dataloader import LoaderWatch
from mmguard.training.result import StepResult
from mmguard.training.run import GuardedRun
from mmguard.training.transaction import Iteration, StepTransaction, finish, resume

_OWN_PLAN = (
    "cannot move the updates of an optimizer hook that accumulates by its own plan",
    "If a skipped batch was due for an update, the gradients of the earlier batches wait for the "
    "next one, unless your hook clears them first.",
)


class Mmcv1Step:
    """Takes over one iteration after each ``begin_iteration``."""

    def __init__(
        self, runner: Any, run: GuardedRun, integration: Mmcv1Integration, loaders: LoaderWatch
    ) -> None:
        self._runner = runner
        self._run = run
        self._integration = integration
        self._loaders = loaders
        self._hook: Any = integration.optimizer_hook
        self._forward_entry = run.patches.scope()
        self._rest_of_iteration = run.patches.scope()
        self._was_called = False
        self._has_open_window = False  # by a plan that the hook does not declare
        self._call_hook: Any = None  # only during the second part
        if not integration.sees_gradients:
            run.reporter.report(limited("cannot check gradients under Apex"), agreed=True)

    def begin_iteration(self, position: Position) -> None:
        self._rest_of_iteration.close()
        self._forward_entry.close()
        self._was_called = False
        self._integration.model = getattr(self._runner.model, "module", self._runner.model)
        wrapper = partial(self._train_step, position)
        self._forward_entry.wrap(self._runner.model, "train_step", wrapper)

    def end_iteration(self) -> None:
        self._forward_entry.close()
        if not self._was_called:
            self._run.reporter.report(limited(NO_TRAIN_STEP))

    def _train_step(
        self, position: Position, stock: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._forward_entry.close()
        self._was_called, outputs = True, []
        failures = take_load_failures(self._run, self._loaders, self._integration.loader())
        transaction = StepTransaction(self._run, position, batch, failures)

        def forward(batch: Any) -> None:
            outputs.append(self._forward(transaction, lambda: stock(batch, *args, **kwargs)))

        update = [partial(self._update, transaction)] if self._hook else []
        iteration = transaction.iterate(forward, *update)
        result = resume(iteration)
        if result is None:
            self._rest_of_iteration.wrap(
                self._hook, "after_train_iter", partial(self._go_on, iteration)
            )
            return outputs.pop()
        self._end(result)
        if not result.skipped:
            return outputs.pop()
        # An OptimizerHook that the guard no longer holds back must be able to call backward.
        loss = torch.tensor(float("nan"), requires_grad=self._run.boundary.is_off)
        # No log_vars: a NaN would spoil the log's means.
        return NoOutputs(loss=loss, num_samples=_batch_size(batch))

    def _forward(self, transaction: StepTransaction, train_step: Callable[[], Any]) -> Any:
        model = self._integration.model
        with self._scope(transaction) as patches:
            if self._run.voters and hasattr(model, "_parse_losses"):
                patches.wrap(model, "_parse_losses", partial(_agree_on_losses, transaction))
            outputs = train_step()
        if self._hook and isinstance(outputs, dict):
            terms = loss_terms(outputs.get("log_vars", {}))
            loss, can_tell = total_loss(outputs.get("loss")), self._integration.sees_gradients
            transaction.before_backward(loss, terms, nan_may_pass=can_tell)
            if transaction.hold.is_on and loss is not None:
                # The hook may test the loss, and must then do the same on all ranks.
                outputs = NoOutputs(outputs, loss=loss + float("nan"))
                outputs.pop("log_vars", None)
        return outputs

    def _go_on(self, iteration: Iteration, stock: Callable[..., None], runner: Any) -> None:
        self._rest_of_iteration.close()
        self._call_hook = partial(stock, runner)
        try:
            result = finish(iteration)
        finally:
            self._call_hook = None
        if result.skipped:
            runner.outputs["loss"] = torch.tensor(float("nan"))
        self._end(result)

    def _update(self, transaction: StepTransaction, batch: Any) -> None:
        """Call the hook, and check the gradients before the first thing that it does with them."""
        hook, optimizer, scaler = self._hook, self._runner.optimizer, scaler_of(self._hook)
        visible = self._integration.optimizers() if self._integration.sees_gradients else []
        is_updating, is_final = False, bool(scaler) or not self._integration.has_custom_step()

        def first_use(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal is_updating
            if not is_updating:
                is_updating = True
                transaction.before_update(visible, scaler, is_final)
            return stock(*args, **kwargs)

        with self._scope(transaction) as patches:
            self._integration.accumulation.shift(patches)
            for each in visible:
                patches.wrap(each, "step", first_use)
            if visible:
                patches.wrap(hook, "clip_grads", first_use)
            if scaler:
                patches.wrap(scaler.stock, "unscale_", first_use)
            self._call_hook()
        if is_updating:
            transaction.after_update(optimizer)
        elif not transaction.has_updated:
            transaction.after_backward(visible, scaler)
        if visible and not (transaction.hold.is_on or hasattr(hook, "cumulative_iters")):
            self._has_open_window = not transaction.has_updated

    def _scope(self, transaction: StepTransaction) -> Patches:
        patches = self._run.patches.scope()
        if self._integration.has_custom_step():
            watch_optimizers(patches, transaction, self._integration.optimizers())
        return patches

    def _end(self, result: StepResult) -> None:
        """This comes before any hook can save a checkpoint, or write the log."""
        runner, patches = self._runner, self._rest_of_iteration
        if result.skipped and self._hook:
            patches.wrap(self._hook, "after_train_iter", lambda stock, runner: None)
        with self._run.boundary.optional("end an iteration", "The EMA and the log may be wrong."):
            runner.log_buffer.output.update(self._run.state.scalars())
            if result.skipped:
                prepare_hooks_for_a_skip(self._run, patches, runner.hooks)
            if result.skipped and self._has_open_window:
                self._run.reporter.report(limited(*_OWN_PLAN), agreed=True)


def _agree_on_losses(
    transaction: StepTransaction, stock: Callable[..., Any], losses: Any, *args: Any, **kwargs: Any
) -> Any:
    """The stock method averages each loss over the ranks, by its position and not its name."""
    transaction.require_equal_losses(list(losses))
    return stock(losses, *args, **kwargs)


def _batch_size(batch: Any) -> int:
    metas = batch.get("img_metas") if isinstance(batch, dict) else None
    return sum(map(len, getattr(metas, "data", ())))
