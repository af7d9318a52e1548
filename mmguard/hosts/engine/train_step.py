"""Run MMEngine's ``train_step`` so that it can be skipped.

Hook callbacks cannot do that: by ``after_train_iter`` the optimizer has stepped. So the guard
stands in front of the live objects' methods, for the length of one step. Between steps, and after
a crash, the model and the optimizer hold nothing of it, and can be copied or pickled.
"""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any, Callable

import torch

from mmguard.findings import limited
from mmguard.guard.attempt import Attempt
from mmguard.guard.run import Guard
from mmguard.hosts.base import excuse
from mmguard.hosts.engine.optimizers import OptimizerWatch, members
from mmguard.hosts.fields import loss_terms
from mmguard.patches import Patch, Patches, around

_NO_TRAIN_STEP = "cannot check or skip steps: the loop does not call the model's train_step"
_NO_WRAPPER = "cannot check losses and gradients: train_step does not use the optimizer wrapper"
_PARTIAL = "cannot undo all of a skipped batch: one optimizer had stepped before the fault"


class _NoOutputs(dict):
    """Gives the log nothing to average, and a hook that asks for the loss a NaN, not a KeyError."""

    def __missing__(self, key: str) -> torch.Tensor:
        return torch.tensor(float("nan"))


class GuardedStep:
    def __init__(self, runner: Any, model: torch.nn.Module, guard: Guard) -> None:
        self._runner = runner
        self._model = model
        self._guard = guard
        self._terms: dict[str, torch.Tensor] = {}
        self._entry: Patch | None = None
        self._excused = Patches()
        self._attempt = Attempt(guard, runner.model)
        self._watch_optimizers()
        guard.checks.fence.stand_in = self._eager(guard.checks.fence.stand_in)

    def arm(self) -> None:
        """Take over the next call of ``train_step``."""
        self.readmit_hooks()
        if members(self._runner.optim_wrapper) != self._watch.wrappers:
            self._watch_optimizers()
        self._watch.reset()
        self._entry = around(self._runner.model, "train_step", self._train_step)
        self._entry.apply()

    def settle(self) -> None:
        """Let go of the step's tensors, and say so if the loop went past the guard."""
        self._terms.clear()
        self._watch.release()
        if self._step_aside():
            self._guard.iteration.skipped = False
            self._guard.report(limited(_NO_TRAIN_STEP))

    def readmit_hooks(self) -> None:
        self._excused.remove_all()

    def _step_aside(self) -> bool:
        entry, self._entry = self._entry, None
        if entry is not None:
            entry.remove()
        return entry is not None

    def _eager(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Keep torch.compile from tracing the guard."""
        if self._runner.cfg.get("compile") in (None, False):
            return function
        return importlib.import_module("torch._dynamo").disable(function)

    def _watch_optimizers(self) -> None:
        wrappers = members(self._runner.optim_wrapper)
        self._watch = OptimizerWatch(wrappers, self._attempt, self._terms)
        if not self._watch.sees_gradients:
            subject = f"cannot check gradients under {type(wrappers[0]).__name__}"
            self._guard.report(limited(subject), agreed=True)
        self._seams = Patches(
            around(wrapper, name, partial(self._eager(getattr(self._watch, name)), wrapper))
            for wrapper in self._watch.wrappers
            for name in ("backward", "step")
        )
        if hasattr(self._model, "parse_losses"):
            self._seams.append(around(self._model, "parse_losses", self._eager(self._note_terms)))

    def _note_terms(self, parse_losses: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = parse_losses(*args, **kwargs)
        if isinstance(result, tuple) and isinstance(result[-1], dict):
            self._terms.update(loss_terms(result[-1]))
        return result

    def _train_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._step_aside()
        guard, watch = self._guard, self._watch
        with self._seams, guard.recovery.holding_rate():
            outputs = self._attempt.begin(lambda: stock(*args, **kwargs))
        if not guard.iteration.skipped:
            if not watch.checked:
                guard.report(limited(_NO_WRAPPER))
            return outputs
        self._terms.clear()  # and with them the failed graph, before the batch is run again
        watch.undo()
        if watch.stepped:
            guard.report(limited(_PARTIAL))
        guard.conclude()
        with guard.recovery.holding_rate():
            watch.shorten_run(guard.votes)
        self._excused = excuse(self._runner.hooks)
        return _NoOutputs()
