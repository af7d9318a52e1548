"""A stand-in for the run's model, to measure and to train without a trace in the run."""

from __future__ import annotations

import inspect
import math
from contextlib import contextmanager
from itertools import cycle
from statistics import median
from typing import Iterator, Sequence

import torch

from mmguard.boundary import is_from_signal
from mmguard.diagnosis import nonfinite
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.checker import OpChecker, fault_behind
from mmguard.diagnosis.copies import Copier
from mmguard.diagnosis.input_scale import InputScale
from mmguard.diagnosis.isolation import replaying, sandbox
from mmguard.rollback.bands import TOTAL, Values, pool
from mmguard.rollback.kept_batches import KeptBatch
from mmguard.rollback.loss_monitor import with_total
from mmguard.rollback.snapshot import Snapshot
from mmguard.rollback.trainable import Trainable

FAILED: Values = {TOTAL: math.inf}
_DIVERGED = 5  # times the highest loss before any step


@contextmanager
def trial_model(run: Trainable, snapshot: Snapshot | None = None) -> Iterator[TrialModel]:
    """It has the present weights, or the snapshot's. The loss is always the present one."""
    with sandbox(run, None) as twin:
        if snapshot:
            snapshot.lend_weights(twin.model)
        yield TrialModel(run, twin)


class TrialModel:
    """``twin`` has the copy of the model. The live ``run`` is only read, for its optimizers."""

    def __init__(self, run: Trainable, twin: ModelAdapter) -> None:
        self.inputs = InputScale(twin.model)
        self._run = run
        self._twin = twin
        own = dict(twin.model.named_parameters())
        self._weights = {id(weight): own[name] for name, weight in run.model.named_parameters()}

    @torch.no_grad()
    def measure(self, batches: Sequence[KeptBatch], upside_down: bool = False) -> Values:
        """Return the median of each term and of their sum, under the same random numbers each time.

        ``upside_down`` turns the images, and leaves their boxes where they were.
        """
        rows = []
        for batch in map(KeptBatch.copy, batches):
            if upside_down:
                for sample in self._twin.list_samples(batch):
                    for image in sample.images:
                        image.copy_(image.flip(-2, -1))
            with replaying(None, self._run.device):
                rows.append(self._forward(batch)[1])
        return pool(rows, median)

    def fails(self, batch: KeptBatch) -> bool:
        """Return whether the loss or a gradient is not finite."""
        return not math.isfinite(self._backward(batch))

    def train(self, batches: Sequence[KeptBatch], steps: int, lr: float, warmup: int) -> bool:
        """Train as the run does, with ``lr`` as its highest. Return False if that diverges.

        The optimizer starts without its moments, hence the steps of ``warmup``.
        """
        optimizers = [self._twin_of(optimizer) for optimizer in self._run.optimizers()]
        groups = [(g, float(g["lr"])) for optimizer in optimizers for g in optimizer.param_groups]
        highest, max_norm = max(own for _, own in groups), self._run.max_grad_norm()
        first = [abs(self.measure([batch])[TOTAL]) for batch in batches]
        usable = [batch for batch, loss in zip(batches, first) if math.isfinite(loss)]
        limit = _DIVERGED * max(filter(math.isfinite, first), default=0.0)
        for step, batch in zip(range(1, steps + 1), cycle(usable)):
            if not abs(self._backward(batch)) <= limit:
                return False
            if max_norm:
                torch.nn.utils.clip_grad_norm_(self._twin.model.parameters(), max_norm)
            for group, own in groups:
                group["lr"] = own / highest * lr * min(1, step / warmup)
            for optimizer in optimizers:
                optimizer.step()
        return bool(usable)

    def _forward(self, batch: object) -> tuple[torch.Tensor | None, Values]:
        run = self._twin
        try:
            # The checker keeps a trial's NaN from a device-side assert, or from a crash.
            with run.autocast(), OpChecker(run.model, on_a_cpu=run.device.type == "cpu"):
                loss, terms = run.losses(batch)
        except Exception as error:
            if is_from_signal(error) or not fault_behind(error):
                raise
            return None, FAILED
        values = {
            k: float(v.detach() if torch.is_tensor(v) else v)
            for k, v in terms.items()
            if k != TOTAL
        }
        values = with_total(values or {"total": float(loss.detach().sum())})
        return (loss, values) if math.isfinite(values[TOTAL]) else (None, FAILED)

    @torch.enable_grad()
    def _backward(self, batch: KeptBatch) -> float:
        weights = list(self._twin.model.parameters())
        for weight in weights:
            weight.grad = None
        loss, values = self._forward(batch.copy())
        if loss is not None and loss.requires_grad:
            loss.sum().backward()
        gradients = (("", weight.grad) for weight in weights if weight.grad is not None)
        return math.inf if nonfinite.nonfinite_names(gradients) else values[TOTAL]

    def _twin_of(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Build another of its kind, which shares nothing with it."""
        optimizer = getattr(optimizer, "optim", optimizer)  # ZeRO keeps the real one in there
        groups, own = [], self._weights
        for group in optimizer.param_groups:
            settings = Copier()({key: value for key, value in group.items() if key != "params"})
            weights = [own[id(weight)] for weight in group["params"] if id(weight) in own]
            groups.append({**settings, "lr": float(group["lr"]), "params": weights})
        accepted = inspect.signature(type(optimizer)).parameters
        settings = {name: value for name, value in optimizer.defaults.items() if name in accepted}
        return type(optimizer)([group for group in groups if group["params"]], **Copier()(settings))
