"""Run a batch through a model once more, and see how it fails."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from mmguard.diagnosis import nonfinite
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.checker import NAN_AS_INTEGER, OpChecker, OpError
from mmguard.diagnosis.compiled import run_eagerly
from mmguard.diagnosis.isolation import (
    CollectiveCalled,
    RandomState,
    on_copies,
    replaying,
    without_ranks,
)
from mmguard.diagnosis.modes import HAS_MODES, allow_constructors
from mmguard.diagnosis.nan_tracing import NanOrigin, Tracer
from mmguard.findings import Action, Finding
from mmguard.ops.alarms import Listener, read_alarms
from mmguard.patches import Patches


class Trial(NamedTuple):
    """What to vary. ``random`` of None is another random state than the iteration's."""

    batch: Any
    random: RandomState | None
    float32: bool = False
    backward: bool = True


class Outcome(NamedTuple):
    """``peak`` is the largest magnitude that the weights led to."""

    fault: Finding | None
    origin: NanOrigin | None = None
    loss: float | None = None
    peak: float = 0.0


def run_trial(adapter: ModelAdapter, trial: Trial) -> Outcome:
    """Model, gradients, batch and random state are as before afterwards, and no rank hears of it.

    An error that is no known fault passes through.
    """
    model, batch = adapter.model, copy.deepcopy(trial.batch)
    with ExitStack() as stack:
        patches = stack.enter_context(Patches())
        without_ranks(patches)
        run_eagerly(patches)
        if HAS_MODES:
            allow_constructors(patches)
        stack.enter_context(adapter.isolated())
        stack.enter_context(replaying(trial.random))
        stack.enter_context(on_copies(model))
        stack.enter_context(torch.set_grad_enabled(adapter.training))
        tracer = Tracer(model.parameters())
        stack.callback(tracer.graph.release)
        try:
            return _run(adapter, trial, batch, tracer)._replace(peak=tracer.peak)
        except CollectiveCalled as call:
            raise RuntimeError(f"the model calls {call}, which needs the other ranks") from None
        except Exception as error:
            fault = error.finding if isinstance(error, OpError) else nonfinite.check_error(error)
            if fault is None:
                raise
            from_nan = fault.action is not Action.STOP or fault.facts.value in NAN_AS_INTEGER
            return Outcome(fault, tracer.latest if from_nan else None, peak=tracer.peak)


def _run(adapter: ModelAdapter, trial: Trial, batch: Any, tracer: Tracer) -> Outcome:
    model, listener = adapter.model, Listener()
    buffers = dict(model.named_buffers())
    bounded = set(buffers) - set(nonfinite.nonfinite_names(buffers.items()))
    with adapter.autocast(trial.float32), listener, tracer, tracer.graph, OpChecker(model):
        if not adapter.training:
            adapter.predict(batch)
            return Outcome(None)
        loss, terms = adapter.losses(batch)
        alarms = listener.alarms
    heard = read_alarms(alarms)
    if heard:
        return Outcome(nonfinite.op_fault(heard), tracer.latest)
    fault = nonfinite.check_loss(loss, terms)
    if fault:
        return Outcome(fault, tracer.origin_of([loss]))
    value = float(loss.detach().sum())
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in bounded}
    fault = nonfinite.check_buffers(buffers.items())
    if fault:
        return Outcome(fault, tracer.origin_of(buffers.values()), value)
    if not (trial.backward and loss.requires_grad):
        return Outcome(None, loss=value)
    tracer.graph.follow_backward()
    with listener, tracer:
        loss.sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    fault = nonfinite.check_gradients(gradients.items())
    has_nan = nonfinite.nonfinite_names(gradients.items())
    return Outcome(fault, tracer.origin_of(gradients.values()) if has_nan else None, value)
