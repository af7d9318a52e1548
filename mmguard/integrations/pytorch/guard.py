"""``TrainGuard``: the guard in any PyTorch training loop."""

from __future__ import annotations

import logging
import os
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

import torch
import torch.distributed as dist

from mmguard.boundary import ErrorBoundary, shielded
from mmguard.findings import GuardError, Position, limited, listing
from mmguard.integrations.pytorch.batches import BOX_FORMATS
from mmguard.integrations.pytorch.integration import PyTorchIntegration, is_on_all_ranks
from mmguard.integrations.pytorch.step import LossFn, PlainStep, StepOutputs
from mmguard.options import (
    Options,
    Valid,
    at_least,
    between,
    either,
    one_of,
    require,
    takes_options,
)
from mmguard.report.finding_log import FindingLog
from mmguard.training.checkpoints import require_finite_checkpoint, require_finite_start
from mmguard.training.guard import Guard
from mmguard.training.result import StepNumbers, StepResult
from mmguard.training.state import RunState
from mmguard.training.transaction import StepTransaction

_NAN = float("nan")
_NEVER_CALLED = limited(
    "guarded nothing, because step was never called",
    "TrainGuard does not watch a training loop that runs by itself, such as a trainer's fit.",
    fix="Call guard.step(loss_fn, batch) for each batch, in place of backward and optimizer.step.",
)
_STILL_CHECKED = "The loss, the gradients and the buffers are still checked."
_LAYOUTS = (
    "Give step (images, targets), where each target is a dict with the tensors 'boxes' and "
    "'labels'; or a dict with 'pixel_values' and 'labels', as Hugging Face's detectors take."
)
_ARGUMENTS = {
    "model": Valid(lambda value: isinstance(value, torch.nn.Module), "a torch.nn.Module"),
    "optimizer": Valid(lambda value: hasattr(value, "param_groups"), "one optimizer"),
    "work_dir": Valid(lambda value: isinstance(value, (str, os.PathLike)), "a path"),
    "scaler": Valid(lambda value: value is None or hasattr(value, "unscale_"), "a GradScaler"),
    "max_grad_norm": either(between(0, float("inf"), "a number from 0"), one_of(None)),
    "accumulation_steps": at_least(1),
    "box_format": one_of(None, *BOX_FORMATS),
}


class _NoLosses(dict):
    """Gives a log nothing to average, and code that asks for a term a NaN, not a KeyError."""

    def __missing__(self, key: str) -> float:
        return _NAN


class TrainStepResult(NamedTuple):
    """What ``TrainGuard.step`` did.

    Attributes:
        skipped: Whether the batch was skipped. The model is then as it was before it.
        stepped: Whether the optimizer has updated the weights.
        loss: What was trained on: the sum of ``losses``, or the total among them.
            NaN if the batch was skipped.
        losses: Each term by its name, or a single loss as "loss". Empty if the batch was skipped.
        grad_norm: The norm before clipping, if the optimizer has stepped.
    """

    skipped: bool
    stepped: bool
    loss: float
    losses: Mapping[str, float]
    grad_norm: float | None


@takes_options
class TrainGuard:
    """Runs the steps of a training loop, and survives bad data and non-finite numbers in them::

        with mmguard.TrainGuard(model, optimizer, work_dir="out") as guard:
            for batch in loader:
                result = guard.step(loss_fn, batch)

    A healthy run equals the hand-written loop, bit for bit.

    Args:
        model: As ``loss_fn`` calls it: inside DistributedDataParallel, if that is used.
        work_dir: Findings and incidents go to its subfolder ``mmguard``.
        scaler: The GradScaler for AMP. Put ``autocast`` inside ``loss_fn``.
        max_grad_norm: Clip the gradients to this norm.
        accumulation_steps: Average the gradients of this many batches for each update.
        box_format: That of the targets' boxes: 'xyxy', 'xywh' or 'cxcywh'. Without it, no box is
            dropped until a step has failed on one like it.
    """

    __module__ = "mmguard"  # for pickles

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        work_dir: str | os.PathLike[str] = ".",
        *,
        scaler: Any = None,
        max_grad_norm: float | None = None,
        accumulation_steps: int = 1,
        box_format: str | None = None,
        **options: object,
    ) -> None:
        given = model, optimizer, work_dir, scaler, max_grad_norm, accumulation_steps, box_format
        for (name, valid), value in zip(_ARGUMENTS.items(), given):
            require("TrainGuard", name, value, valid)
        self._options = Options.parse("TrainGuard", options, others=_ARGUMENTS)
        self._step = PlainStep(model, optimizer, scaler, max_grad_norm, accumulation_steps)
        self._folder = Path(work_dir, "mmguard")
        self._box_format = box_format
        self._state = RunState()
        self._name = datetime.now().strftime("%Y%m%d_%H%M%S")
        self._incidents: list[Path] = []
        self._guard: Guard | None = None
        self._is_open = self._has_stepped = self._has_seen_a_batch = False
        self._boundary = ErrorBoundary()

    def __enter__(self) -> TrainGuard:
        """Under DDP every rank must enter, and later leave."""
        if self._is_open:
            raise GuardError("TrainGuard: it is already in use by an outer `with`")
        self._is_open, self._boundary = True, ErrorBoundary()
        try:
            self._start()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        guard, self._guard, self._is_open = self._guard, None, False
        if guard:
            with guard.boundary.essential():
                if not (self._has_stepped or error):
                    guard.reporter.report(_NEVER_CALLED, agreed=True)
                guard.close(error)

    def step(self, loss_fn: LossFn, batch: Any) -> TrainStepResult:
        """Zero the gradients, call ``loss_fn(batch)``, run backward, and step the optimizer.

        ``loss_fn`` returns a loss, or a dict of terms, which are added up unless one is their
        total. To diagnose a failed step, the guard calls it again, on copies of the weights
        and on other batches too.
        """
        if not self._is_open:
            raise GuardError("TrainGuard: call step inside `with TrainGuard(...) as guard:`")
        self._has_stepped = True
        done = self._boundary.intercept(self._guarded_step, self._step.run, (loss_fn, batch), {})
        return done if isinstance(done, TrainStepResult) else _read_outputs(done)

    def state_dict(self) -> dict[str, Any]:
        """Return the counters, the limits' state and a rollback's cap, in plain types.

        While it is open, this raises ``GuardError`` if the weights or the optimizer's state are
        not finite. So call it before you write a checkpoint.
        """
        self._check_checkpoint()
        return self._state.dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a ``state_dict``. Load the model and the optimizer before the next step."""
        try:
            self._state.load(state_dict)
        except (KeyError, TypeError, ValueError) as error:
            why = f"{type(error).__name__}: {error}"
            raise GuardError(
                f"TrainGuard: that is not a state_dict of TrainGuard ({why})"
            ) from error
        self._step.done = 0  # the gradients that were waiting belong to other weights
        if self._guard and self._guard.run:
            self._guard.run.recovery.watch.snapshots = None

    @shielded
    def _start(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        rank, logger = dist.get_rank() if is_distributed else 0, logging.getLogger("mmguard")
        silenced = self._options.silenced
        log = FindingLog(self._folder, logger, self._name, silenced, rank, self._incidents)
        guard = self._guard = Guard(self._options, log)
        self._boundary = guard.boundary
        with guard.boundary.essential():
            integrate = partial(PyTorchIntegration, self._step, self._options, self._box_format)
            world_size = dist.get_world_size() if is_on_all_ranks(self._step.model) else 1
            run = guard.start_run(integrate, self._state, world_size, self._step.model)
            run.status.set_phase_between_steps("outside guard.step")  # it may validate, or save
            require_finite_start(run)

    def _guarded_step(
        self, plain: Callable[..., StepOutputs], loss_fn: LossFn, batch: object
    ) -> TrainStepResult:
        assert self._guard and self._guard.run
        run, outputs = self._guard.run, []
        integration, number = run.integration, self._state.counters.iterations + 1
        assert isinstance(integration, PyTorchIntegration)
        integration.loss_fn = loss_fn
        with self._boundary.optional(
            "check this batch", "Its loss and gradients are still checked."
        ):
            integration.follow_head()
            self._require_readable(integration, batch)
        transaction = StepTransaction(run, Position(None, number, number), batch)

        def step(batch: object) -> None:
            outputs.append(plain(loss_fn, batch, transaction))

        result = transaction.run(step)
        if result.skipped:
            return TrainStepResult(True, False, _NAN, _NoLosses(), None)
        return _read_outputs(outputs[0], result)

    def _require_readable(self, integration: PyTorchIntegration, batch: object) -> None:
        """Say so once if the user has described targets that the guard cannot find."""
        is_first, self._has_seen_a_batch = not self._has_seen_a_batch, True
        given = dict(box_format=self._box_format, num_classes=self._options.num_classes)
        options = [name for name, value in given.items() if value is not None]
        if not (is_first and options and self._guard):
            return
        found = [item for sample in integration.read_batch(batch) for item in sample.instances]
        if not found or (given["num_classes"] and found[0].labels is None):
            subject = (
                f"cannot read the boxes and labels of a batch, so it cannot use {listing(options)}"
            )
            self._guard.reporter.report(limited(subject, _STILL_CHECKED, fix=_LAYOUTS), agreed=True)

    @shielded
    def _check_checkpoint(self) -> None:
        if self._guard and self._guard.run:
            require_finite_checkpoint(self._guard.run)


def _read_outputs(outputs: StepOutputs, result: StepResult | None = None) -> TrainStepResult:
    """Take what the guard has already read from the device, and read the rest."""
    loss, known, grad_norm, overflowed = result.numbers if result else StepNumbers()
    losses = {
        name: known[name] if name in known else float(torch.as_tensor(term).detach())
        for name, term in outputs.terms.items()
    }
    stepped = outputs.stepped and not overflowed
    total = float(outputs.total) if loss is None else loss
    return TrainStepResult(False, stepped, total, losses, grad_norm)
