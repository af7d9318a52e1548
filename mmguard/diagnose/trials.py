"""Run a batch through a model once more, and see how it fails."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import Any, ContextManager, Mapping, NamedTuple, Protocol, Sequence

import torch

from mmguard.checks import numbers
from mmguard.checks.batch import Sample
from mmguard.diagnose.alone import RandomState, on_copies, replaying, without_ranks
from mmguard.diagnose.births import Birth, Tracer
from mmguard.diagnose.checker import NAN_AS_INTEGER, OpChecker, OpError
from mmguard.findings import Action, Finding
from mmguard.ops.alarms import Listener


class Bench(Protocol):
    """A host's way to run a batch outside its loop.

    Attributes:
        precision: The type that autocast computes in, or None for float32.
        training: Whether a batch goes to ``losses``, or else to ``predict``.
    """

    model: torch.nn.Module
    precision: str | None
    training: bool

    def read(self, batch: Any) -> Sequence[Sample]: ...

    def select(self, batch: Any, places: Sequence[int]) -> Any:
        """Give a batch of these samples, or None if its layout does not allow that."""

    def computing_in(self, precision: str | None) -> ContextManager[Any]: ...

    def losses(self, batch: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        """Give the total and its terms."""

    def predict(self, batch: Any) -> Any: ...


class Trial(NamedTuple):
    """What to vary. ``random`` of None is another random state than the iteration's."""

    batch: Any
    random: RandomState | None
    precision: str | None
    backward: bool = True


class Outcome(NamedTuple):
    """``peak`` is the largest magnitude that the weights led to."""

    fault: Finding | None
    birth: Birth | None = None
    loss: float | None = None
    peak: float = 0.0


def run_trial(bench: Bench, trial: Trial) -> Outcome:
    """Model, gradients, batch and random state are as before afterwards, and no rank hears of it.

    An error that is no known fault passes through.
    """
    model, batch = bench.model, copy.deepcopy(trial.batch)
    with ExitStack() as stack:
        stack.enter_context(without_ranks())
        stack.enter_context(replaying(trial.random))
        stack.enter_context(on_copies(model))
        stack.enter_context(torch.set_grad_enabled(bench.training))
        tracer = Tracer(model.parameters())
        stack.callback(tracer.graph.release)
        try:
            return _run(bench, trial, batch, tracer)._replace(peak=tracer.peak)
        except Exception as error:
            fault = error.finding if isinstance(error, OpError) else numbers.check_error(error)
            if fault is None:
                raise
            from_nan = fault.action is not Action.STOP or fault.facts["value"] in NAN_AS_INTEGER
            return Outcome(fault, tracer.latest if from_nan else None, peak=tracer.peak)


def _run(bench: Bench, trial: Trial, batch: Any, tracer: Tracer) -> Outcome:
    model, listener = bench.model, Listener()
    buffers = dict(model.named_buffers())
    bounded = set(buffers) - set(numbers.nonfinite_names(buffers.items()))
    with bench.computing_in(trial.precision), listener, tracer, tracer.graph, OpChecker(model):
        if not bench.training:
            bench.predict(batch)
            return Outcome(None)
        loss, terms = bench.losses(batch)
        alarms = listener.alarms
    if heard := [message for alarm in alarms if (message := alarm.read())]:
        return Outcome(numbers.op_fault(heard), tracer.latest)
    if fault := numbers.check_loss(loss, terms):
        return Outcome(fault, tracer.birth_of([loss]))
    value = float(loss.detach().sum())
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in bounded}
    if fault := numbers.check_buffers(buffers.items()):
        return Outcome(fault, tracer.birth_of(buffers.values()), value)
    if not (trial.backward and loss.requires_grad):
        return Outcome(None, loss=value)
    tracer.graph.follow_backward()
    with listener, tracer:
        loss.sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    fault = numbers.check_gradients(gradients.items())
    spoilt = numbers.nonfinite_names(gradients.items())
    return Outcome(fault, tracer.birth_of(gradients.values()) if spoilt else None, value)
