"""Run MMEngine's ``train_step`` so that it can be skipped.

Hook callbacks cannot do that: by ``after_train_iter`` the optimizer has stepped. So the guard
stands in front of the live objects' methods, for the length of one step. Between steps, and after
a crash, the model and the optimizer hold nothing of it, and can be copied or pickled.
"""

from __future__ import annotations

import importlib
import re
from functools import partial
from typing import Any, Callable

import torch

from mmguard.checks.numbers import check_error
from mmguard.findings import Finding, limited
from mmguard.guard.run import Guard
from mmguard.guard.step import Veto
from mmguard.hosts.engine.optimizers import OptimizerWatch, members
from mmguard.hosts.patches import Patch, around

# Hooks that must not see a skipped iteration: those that average weights, and one that asserts.
_SITS_OUT = re.compile(r"EMA(?![A-Z]{2})|Ema(?![a-z])|MeanTeacher|CheckInvalidLoss")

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
        self._watch_optimizers()
        guard.checks.fence.stand_in = self._eager(guard.checks.fence.stand_in)

    def arm(self) -> None:
        """Take over the next call of ``train_step``."""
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
        self._watch = OptimizerWatch(members(self._runner.optim_wrapper), self._guard, self._terms)
        self._seams = [
            around(wrapper, name, partial(self._eager(getattr(self._watch, name)), wrapper))
            for wrapper in self._watch.wrappers
            for name in ("backward", "step")
        ]
        if hasattr(self._model, "parse_losses"):
            self._seams.append(around(self._model, "parse_losses", self._eager(self._note_terms)))

    def _note_terms(self, parse_losses: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = parse_losses(*args, **kwargs)
        if isinstance(result, tuple) and isinstance(result[-1], dict):
            self._terms.update((k, v) for k, v in result[-1].items() if "loss" in k and k != "loss")
        return result

    def _train_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._step_aside()
        guard, watch, fault = self._guard, self._watch, None
        if not guard.iteration.skipped:
            outputs, fault = self._attempt(stock, *args, **kwargs)
            if fault is None:
                if not watch.checked:
                    guard.report(limited(_NO_WRAPPER))
                return outputs
            guard.checks.buffers.restore()
        watch.undo()
        if watch.stepped:
            guard.report(limited(_PARTIAL))
        if fault is not None:
            guard.skip(fault)
        watch.shorten_run()
        self._excuse_hooks()
        return _NoOutputs()

    def _attempt(
        self, stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tuple[Any, Finding | None]:
        """Give the outputs or the fault. The error ends here, and with it the failed graph."""
        for seam in self._seams:
            seam.apply()
        try:
            with self._guard.checks:
                return stock(*args, **kwargs), None
        except Veto as veto:
            return None, veto.finding
        except Exception as error:
            fault = None if self._watch.busy else check_error(error)
            if fault is None:
                self._guard.note_error(error)
                raise
            return None, fault
        finally:
            for seam in self._seams:
                seam.remove()

    def _excuse_hooks(self) -> None:
        for hook in self._runner.hooks:
            if any(_SITS_OUT.search(base.__name__) for base in type(hook).__mro__):
                _skip_once(hook, "after_train_iter")


def _skip_once(target: object, name: str) -> None:
    patch: Patch = Patch(target, name, lambda *args, **kwargs: patch.remove())
    patch.apply()
