"""Run MMEngine's ``train_step`` as a transaction.

Hook callbacks cannot skip a step: by ``after_train_iter`` the optimizer has stepped. So the guard
wraps the live objects' methods, for the length of one iteration.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch

from mmguard.diagnosis.compiled import is_compiled, not_compiled
from mmguard.findings import Position, limited
from mmguard.integrations.hooks import NoOutputs, prepare_hooks_for_a_skip, take_load_failures
from mmguard.integrations.mmdet.fields import loss_terms, total_loss
from mmguard.integrations.mmdet.hook import NO_TRAIN_STEP
from mmguard.integrations.mmdet.integration import scaler_of
from mmguard.integrations.mmengine.accumulation import is_mid_window, loss_divisor
from mmguard.integrations.mmengine.integration import MMEngineIntegration
from mmguard.patches import Wrap
from mmguard.training.checked_batch import check_without_step
from mmguard.training.custom_step import watch_optimizers
from mmguard.training.dataloader import LoaderWatch
from mmguard.training.run import GuardedRun
from mmguard.training.transaction import StepTransaction


class MMEngineStep:
    """Takes over the calls of ``train_step`` between ``begin_iteration`` and ``end_iteration``."""

    def __init__(
        self, runner: Any, run: GuardedRun, integration: MMEngineIntegration, loaders: LoaderWatch
    ) -> None:
        self._runner = runner
        self._run = run
        self._integration = integration
        self._loaders = loaders
        self._entry = run.patches.scope()
        self._suspended = run.patches.scope()
        self._was_called = True
        # They are made once, as compiled code would be compiled again for new ones.
        self._wraps: list[Wrap] = []
        self._wrapped: object = None
        # Only during a step.
        self._transaction: Any = None
        self._terms: dict[str, torch.Tensor] = {}

    def begin_iteration(self, position: Position, batch: Any) -> None:
        self._suspended.close()
        self._entry.close()
        if not self._was_called:
            check_without_step(self._run, position, batch, self._load_failures())
        self._was_called, model = False, self._runner.model
        self._entry.wrap(model, "train_step", partial(self._train_step, position, model.train_step))

    def end_iteration(self) -> None:
        self._entry.close()
        if not self._was_called:
            self._run.reporter.report(limited(NO_TRAIN_STEP))

    def _train_step(
        self, position: Position, method: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._transaction:  # it calls itself
            return stock(*args, **kwargs)
        self._was_called, integration, outputs = True, self._integration, []
        self._suspended.close()
        integration.begin_step(method)
        self._prepare_wraps(is_compiled(method))
        batch = args[0] if args else kwargs.get("data")
        transaction = StepTransaction(self._run, position, batch, self._load_failures())

        def step(batch: Any) -> None:
            try:
                with self._run.patches.scope() as patches:
                    self._transaction = transaction
                    patches.add(*self._wraps)
                    if integration.has_custom_step():
                        watch_optimizers(patches, transaction, integration.optimizers())
                    outputs.append(stock(*args, **kwargs))
                if integration.has_custom_step():
                    scaler = scaler_of(integration.wrappers[0])
                    transaction.after_own_step(integration.optimizers(), scaler)
            finally:  # the terms hold the graph
                self._transaction, self._terms = None, {}

        if not transaction.run(step).skipped:
            return outputs[0]
        with self._run.boundary.optional(
            "keep a skip from the EMA", "The EMA takes one step more."
        ):
            prepare_hooks_for_a_skip(self._run, self._suspended, self._runner.hooks)
        return NoOutputs()

    def _note_terms(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if isinstance(result, tuple) and isinstance(result[-1], dict):
            self._terms.update(loss_terms(result[-1]))
        return result

    def _backward(self, wrapper: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = total_loss(args[0] if args else next(iter(kwargs.values()), None))
        can_tell = self._integration.sees_gradients
        self._transaction.before_backward(loss, self._terms, loss_divisor(wrapper), can_tell)
        result = stock(*args, **kwargs)
        waiting = self._integration.visible([wrapper]) if is_mid_window(wrapper) else None
        self._transaction.after_backward(waiting, scaler_of(wrapper))
        return result

    def _step(self, wrapper: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scaler, wrappers = scaler_of(wrapper), self._integration.wrappers
        alike = [wrapper] if scaler else [other for other in wrappers if not scaler_of(other)]
        is_final = bool(scaler) or not self._integration.has_custom_step()
        self._transaction.before_update(self._integration.visible(alike), scaler, is_final)
        result = stock(*args, **kwargs)
        self._transaction.after_update(wrapper.optimizer)
        return result

    def _prepare_wraps(self, is_compiled: bool) -> None:
        wrappers, model = self._integration.wrappers, self._integration.model
        if self._wrapped == (wrappers, model, is_compiled):
            return
        self._wrapped = wrappers, model, is_compiled
        wrap = partial(Wrap, decorate=not_compiled) if is_compiled else Wrap
        self._wraps = [wrap(w, "backward", partial(self._backward, w)) for w in wrappers]
        self._wraps += [wrap(w, "step", partial(self._step, w)) for w in wrappers]
        if hasattr(model, "parse_losses"):
            self._wraps.append(wrap(model, "parse_losses", self._note_terms))
        if not self._integration.sees_gradients:
            subject = f"cannot check gradients under {type(wrappers[0]).__name__}"
            self._run.reporter.report(limited(subject), agreed=True)

    def _load_failures(self) -> Any:
        return take_load_failures(self._run, self._loaders, self._integration.loader())
