"""Run a batch through a model once more, and see how it fails."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from typing import NamedTuple

import torch

from mmguard.boundary import is_device_error, is_from_signal
from mmguard.diagnosis import nonfinite
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.checker import OpChecker, fault_behind
from mmguard.diagnosis.copies import Copier
from mmguard.diagnosis.input_scale import InputScale
from mmguard.diagnosis.isolation import RandomState, sandbox
from mmguard.diagnosis.line_tracing import LineTracer
from mmguard.diagnosis.nan_origin import NanOrigin, NanTracer
from mmguard.diagnosis.nan_tracing import OperationTracer
from mmguard.findings import Action, Finding, quote
from mmguard.old_torch.before_1_13 import HAS_MODES
from mmguard.ops.alarms import AlarmListener, read_alarms
from mmguard.targets.labels import is_cast_from_nan


class Rerun(NamedTuple):
    """How to run a batch again. If ``random`` is None, other random numbers are used."""

    batch: object
    random: RandomState | None
    precision: str | None = None  # in place of the run's
    backward: bool = True
    rescale_inputs: bool = False


class Outcome(NamedTuple):
    """How a rerun went.

    Attributes:
        peak: The largest magnitude that the weights led to.
        tracing_error: What the rerun raised when each operation was traced, but not otherwise.
    """

    fault: Finding | None
    origin: NanOrigin | None = None
    loss: float | None = None
    peak: float = 0.0
    input_spread: float = math.nan
    tracing_error: str = ""


def run_again(adapter: ModelAdapter, rerun: Rerun) -> Outcome:
    """The batch stays as it is. An error that is not a known fault is raised.

    A dispatch mode refuses some legal calls. So after such an error the batch runs again without
    the mode. If the error was the model's, it is raised. If not, the outcome reports it.
    """
    outcome = _trace(adapter, rerun, by_operation=HAS_MODES)
    if not outcome.tracing_error:
        return outcome
    return _trace(adapter, rerun, by_operation=False)._replace(tracing_error=outcome.tracing_error)


def passes(adapter: ModelAdapter, rerun: Rerun) -> bool:
    return loss_of(adapter, rerun) is not None


def loss_of(adapter: ModelAdapter, rerun: Rerun) -> float | None:
    """Return None if the training step fails."""
    try:
        outcome = run_again(adapter, rerun)
    except Exception as error:
        if not may_be_about_an_input(error):
            raise
        return None
    return None if outcome.fault else outcome.loss


def may_be_about_an_input(error: Exception) -> bool:
    """An error of another class is a bug, or the user's own control flow."""
    is_usual = type(error) in (AssertionError, IndexError, RuntimeError, ValueError)
    return is_usual and not (is_device_error(error) or is_from_signal(error))


def _trace(adapter: ModelAdapter, rerun: Rerun, by_operation: bool) -> Outcome:
    with sandbox(adapter, rerun.random) as twin, torch.set_grad_enabled(adapter.training):
        batch, originals = Copier()(rerun.batch), dict(adapter.model.named_modules())
        live = {id(module): originals[name] for name, module in twin.model.named_modules()}
        inputs = InputScale(twin.model, rerun.rescale_inputs)
        tracer: NanTracer = LineTracer(sys._getframe())
        if by_operation:
            tracer = OperationTracer(twin.model.parameters(), sys._getframe())
        try:
            outcome = _run(twin, rerun, batch, tracer)
        except Exception as error:
            fault = fault_behind(error)
            if is_from_signal(error) or not (fault or by_operation):
                raise
            if fault is None:
                return Outcome(None, tracing_error=quote(error))
            from_nan = fault.action is not Action.STOP or is_cast_from_nan(fault.facts.value)
            outcome = Outcome(fault, tracer.latest if from_nan else None)
        finally:
            tracer.release()
    adapter.precision = twin.precision  # in a plain loop, only a rerun finds it out
    origin = outcome.origin
    if origin:  # name the modules of the live model
        modules = tuple(live.get(id(module), module) for module in origin.site.modules)
        origin = replace(origin, site=origin.site._replace(modules=modules))
    return outcome._replace(origin=origin, peak=tracer.peak, input_spread=inputs.spread)


def _run(adapter: ModelAdapter, rerun: Rerun, batch: object, tracer: NanTracer) -> Outcome:
    model, listener = adapter.model, AlarmListener()
    buffers = dict(model.named_buffers())
    bounded = set(buffers) - set(nonfinite.nonfinite_names(buffers.items()))
    with adapter.autocast(rerun.precision), listener, tracer.forward(), OpChecker(model):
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
    if not (rerun.backward and loss.requires_grad):
        return Outcome(None, loss=value)
    with listener, tracer.backward():
        loss.sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    fault = nonfinite.check_gradients(gradients.items())
    has_nan = nonfinite.nonfinite_names(gradients.items())
    return Outcome(fault, tracer.origin_of(gradients.values()) if has_nan else None, value)
