"""Run MMCV's training step so that it can be skipped.

It comes in two parts: the model's ``train_step`` is the forward pass, and an OptimizerHook later
does backward and the step. The guard stands in front of both.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

from mmguard.findings import limited
from mmguard.guard.attempt import BACKWARD, STEP, Attempt
from mmguard.guard.run import Guard
from mmguard.guard.scaling import Scaler
from mmguard.hosts.base import excuse
from mmguard.hosts.fields import loss_terms
from mmguard.hosts.mmcv1.windows import Windows
from mmguard.patches import Patches, around

_NO_HOOK = "cannot check losses and gradients: no OptimizerHook does the backward pass"
_NO_TRAIN_STEP = "cannot check or skip steps: the runner does not call the model's train_step"


class GuardedStep:
    """Takes over one iteration after each ``arm``.

    Args:
        hook: The OptimizerHook, if there is one.
        opened: Called with the batch, once all hooks have had their turn to change it.
        settled: Called as soon as the step is over, before any hook can save a checkpoint.
    """

    def __init__(
        self,
        runner: Any,
        model: Any,
        hook: Any,
        guard: Guard,
        opened: Callable[[Any], None],
        settled: Callable[[], None],
    ) -> None:
        self._runner = runner
        self._hook = hook
        self._guard = guard
        self._opened = opened
        self._settled = settled
        self._attempt = Attempt(guard, runner.model)
        self._windows = Windows(runner, hook)
        self._entries = Patches()
        self._excused = Patches()
        self._forward_seams = Patches()
        self._ran = self._stepping = False
        if guard.votes and hasattr(model, "_parse_losses"):
            self._forward_seams.append(around(model, "_parse_losses", self._compare_keys))
        self._sees_gradients = hook and not hasattr(runner.optimizer, "_amp_stash")
        if not self._sees_gradients:
            guard.report(limited("cannot check gradients under Apex" if hook else _NO_HOOK), True)

    def arm(self) -> None:
        self.readmit_hooks()
        self._entries.remove_all()
        self._ran = False
        self._entries = Patches([around(self._runner.model, "train_step", self._forward)])
        if self._hook:
            self._entries.append(around(self._hook, "after_train_iter", self._optimise))
        self._entries.apply()

    def after_iteration(self) -> None:
        """End the iteration, if there is no OptimizerHook to end it."""
        if not self._hook:
            self._settle()

    def readmit_hooks(self) -> None:
        self._excused.remove_all()

    def _settle(self) -> None:
        self._entries.remove_all()
        if not self._ran:
            self._guard.report(limited(_NO_TRAIN_STEP))
            return
        if self._guard.iteration.skipped:
            self._excused = excuse(self._runner.hooks)
        self._settled()

    def _forward(self, stock: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        def work() -> Any:
            outputs = stock(batch, *args, **kwargs)
            if self._hook:
                self._attempt.check_loss(outputs["loss"], loss_terms(outputs.get("log_vars", {})))
            return outputs

        self._entries[0].remove()
        self._ran = True
        self._opened(batch)
        with self._forward_seams, self._guard.recovery.holding_rate():  # a model may step itself
            outputs = self._attempt.begin(work)
        if not self._guard.iteration.skipped:
            return outputs
        self._guard.conclude()
        # No log_vars: a NaN would spoil the log's means.
        return {
            "loss": torch.tensor(float("nan")),
            "num_samples": len(self._guard.iteration.samples),
        }

    def _compare_keys(
        self, stock: Callable[..., Any], losses: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The stock method averages each loss over the ranks, by its place and not its name."""
        self._attempt.agree("the names of the losses", list(losses), same_keys=True)
        return stock(losses, *args, **kwargs)

    def _optimise(self, stock: Callable[[Any], None], runner: Any) -> None:
        now = self._guard.iteration
        if not self._ran:
            stock(runner)
        elif not now.skipped:
            self._attempt.resume(lambda: self._attempt.during(BACKWARD, self._update, stock))
            if now.skipped:
                self._windows.undo()
                runner.outputs["loss"] = runner.outputs["loss"].detach()
                self._guard.conclude()
        if self._ran and now.skipped:
            with self._guard.recovery.holding_rate():
                self._windows.shorten_run(stock)
        self._windows.release()
        self._settle()

    def _update(self, stock: Callable[[Any], None]) -> None:
        """Call the hook, and check the gradients before the first thing that it does with them."""
        self._stepping = False
        self._windows.save()
        with self._guard.recovery.holding_rate(), self._gradient_seams(), self._windows.shifted():
            stock(self._runner)
        if not self._stepping:
            self._check(stepping=False)

    def _gradient_seams(self) -> Patches:
        hook, optimizer = self._hook, self._runner.optimizer
        seams = Patches()
        if self._sees_gradients:
            seams.append(around(hook, "clip_grads", self._first_use))
            seams.append(around(optimizer, "step", self._first_use))
        if Scaler.of(hook):
            seams.append(around(hook.loss_scaler, "unscale_", self._first_use))
        return seams

    def _first_use(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._stepping:
            self._check(stepping=True)
            self._stepping = True
            self._attempt.stage = STEP
        return stock(*args, **kwargs)

    def _check(self, stepping: bool) -> None:
        parameters = self._windows.parameters() if self._sees_gradients else []
        self._attempt.check_gradients(parameters, Scaler.of(self._hook), stepping)
