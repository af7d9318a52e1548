"""Run MMEngine's ``train_step`` so that it can be skipped.

Hook callbacks cannot do that: by ``after_train_iter`` the optimizer has stepped. So the guard
stands in front of the live objects' methods, for the length of one step. Between steps, and after
a crash, the model and the optimizer hold nothing of it, and can be copied or pickled.
"""

from __future__ import annotations

import importlib
import re
from contextlib import ExitStack
from typing import Any, Callable

import torch

from mmguard.checks.numbers import check_error
from mmguard.findings import Finding, limited
from mmguard.guard.run import Guard
from mmguard.guard.step import Veto
from mmguard.hosts.engine.optimizers import OptimizerWatch
from mmguard.hosts.patches import Patch, around

# Hooks that must not see a skipped iteration: those that average weights, and one that asserts.
_SITS_OUT = re.compile(r"EMA(?![A-Z]{2})|Ema(?![a-z])|MeanTeacher|CheckInvalidLoss")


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
        self._watches: list[OptimizerWatch] = []
        self._seams: list[Patch] = []

    def arm(self) -> None:
        """Take over the next call of ``train_step``."""
        wrapper = self._runner.optim_wrapper
        wrappers = list(getattr(wrapper, "optim_wrappers", {"": wrapper}).values())
        if wrappers != [watch.wrapper for watch in self._watches]:
            self._watch(wrappers)
        for watch in self._watches:
            watch.begin()
        self._entry = around(self._runner.model, "train_step", self._train_step)
        self._entry.apply()

    def disarm(self) -> None:
        """Step aside, and say so if the loop or the model went past the guard."""
        if self._entry is not None:
            self._entry.remove()
            self._entry = None
            self._guard.iteration.skipped = False
            self._guard.report(limited("cannot skip or check steps: the loop calls no train_step"))

    def _watch(self, wrappers: list[Any]) -> None:
        def eager(function: Callable[..., Any]) -> Callable[..., Any]:
            if self._runner.cfg.get("compile") in (None, False):
                return function
            return importlib.import_module("torch._dynamo").disable(function)

        self._watches = [OptimizerWatch(item, self._guard, self._terms) for item in wrappers]
        self._seams = [
            around(watch.wrapper, name, eager(getattr(watch, name)))
            for watch in self._watches
            for name in ("backward", "step")
        ]
        if hasattr(self._model, "parse_losses"):
            self._seams.append(around(self._model, "parse_losses", eager(self._parse_losses)))

    def _parse_losses(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        self._terms.clear()
        self._terms.update((k, v) for k, v in result[1].items() if "loss" in k and k != "loss")
        return result

    def _train_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._entry is not None
        self._entry.remove()
        self._entry = None
        guard = self._guard
        try:
            if not guard.iteration.skipped:
                outputs, fault = self._attempt(stock, *args, **kwargs)
                if fault is None:
                    if not any(watch.checked for watch in self._watches):
                        guard.report(limited(_BYPASSED))
                    return outputs
                guard.checks.buffers.restore()
            else:
                fault = None
            for watch in self._watches:
                watch.undo()
            if any(watch.stepped for watch in self._watches):
                guard.report(limited(_PARTIAL))
            if fault is not None:
                guard.skip(fault)
            for watch in self._watches:
                watch.shorten_run()
            self._excuse_hooks()
            return _NoOutputs()
        finally:
            self._terms.clear()
            for watch in self._watches:
                watch.release()

    def _attempt(
        self, stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tuple[Any, Finding | None]:
        """Give the outputs or the fault. The error ends here, and with it the failed graph."""
        try:
            with self._guard.checks.running(), ExitStack() as stack:
                for seam in self._seams:
                    stack.enter_context(seam)
                return stock(*args, **kwargs), None
        except Veto as veto:
            return None, veto.finding
        except Exception as error:
            fault = check_error(error)
            if fault is None or any(watch.busy for watch in self._watches):
                self._guard.note_error(error)
                raise
            return None, fault

    def _excuse_hooks(self) -> None:
        for hook in self._runner.hooks:
            if any(_SITS_OUT.search(base.__name__) for base in type(hook).__mro__):
                _skip_once(hook, "after_train_iter")


_BYPASSED = "cannot check losses and gradients: train_step does not use the optimizer wrapper"
_PARTIAL = "cannot undo all of a skipped batch: one optimizer had stepped before the fault"


def _skip_once(target: object, name: str) -> None:
    patch: Patch = Patch(target, name, lambda *args, **kwargs: patch.remove())
    patch.apply()
