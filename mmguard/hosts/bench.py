"""What the two generations' ways to run a batch outside a loop have in common."""

from __future__ import annotations

import copy
import io
import logging
import os
import warnings
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any, ContextManager, Iterable, Iterator, Mapping, Sequence

import torch

from mmguard.checks.settings import walk
from mmguard.hosts.fields import loss_terms


class ModelBench:
    """See ``mmguard.diagnose.trials.Bench``."""

    def __init__(self, model: Any, precision: str | None, training: bool) -> None:
        self.model = model
        self.precision = precision
        self.training = training

    @property
    def device(self) -> torch.device:
        return next((weight.device for weight in self.model.parameters()), torch.device("cpu"))

    def computing_in(self, precision: str | None) -> ContextManager[Any]:
        if precision is None:
            return nullcontext()
        return torch.autocast(self.device.type, dtype=getattr(torch, precision))

    def losses(self, batch: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        total, logged = self._forward(batch)
        return total, loss_terms(logged)

    def _forward(self, batch: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        raise NotImplementedError


def pick(column: Any, places: Sequence[int]) -> Any:
    """Take samples out of a list or a stacked tensor, each as a copy of its own."""
    if isinstance(column, torch.Tensor):
        return column[list(places)]
    return [copy.deepcopy(column[place]) for place in places]


def without_pretraining(settings: Any) -> Any:
    """Copy a model's config less the weights that it names, so that nothing is downloaded."""
    settings = copy.deepcopy(settings)
    for _, node in walk(settings):
        starts = node.get("init_cfg")
        starts = starts if isinstance(starts, (list, tuple)) else [starts]
        if any(isinstance(start, dict) and "checkpoint" in start for start in starts):
            node["init_cfg"] = None
        node.update({key: None for key in ("pretrained", "teacher_ckpt") if node.get(key)})
    return settings


@contextmanager
def quietly() -> Iterator[None]:
    """Keep the host's logs, prints and warnings from the terminal."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def highest_rate(optimizers: Iterable[Any]) -> float | None:
    """Some optimizers choose their own rate, and have none."""
    rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
    known = [rate for rate in rates if rate is not None]
    return float(max(known)) if known else None


def local_file(path: Any) -> str | None:
    return os.path.abspath(path) if path and os.path.isfile(path) else None
