"""Decide by trials whether the weights have gone bad, and which snapshot to go back to."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch

from mmguard.rollback import bands
from mmguard.rollback.bands import NARROW, TOTAL, Block, Values
from mmguard.rollback.snapshot_store import StoredSnapshot
from mmguard.rollback.trials import Relearning, Trials

_AS_GOOD = 1.1  # times the loss of the best snapshot
_ADAPTING = 3  # times a snapshot's loss: what a new objective or new layers may cost for a while


class Confirmation(NamedTuple):
    """The sum of the losses now and under a snapshot, on the same batches.

    Attributes:
        better: A snapshot that does better, as it is or after ``relearning``. Without one, the
            weights are fine.
    """

    present: float
    earlier: float
    step: int
    better: StoredSnapshot | None = None
    relearning: Relearning | None = None


def compare(
    trials: Trials, candidates: Sequence[StoredSnapshot], model: torch.nn.Module
) -> Confirmation | None:
    """``candidates`` start with the newest. The result is None if no trial could run."""
    present = trials.losses() if candidates else None
    measured = [(stored, trials.losses(stored.snapshot)) for stored in candidates if present]
    tried = [(stored, values) for stored, values in measured if values]
    if not (present and tried):
        return None
    better = [(s, values[TOTAL]) for s, values in tried if _is_worse(present, values, s, model)]
    if not better:
        return Confirmation(present[TOTAL], tried[0][1][TOTAL], tried[0][0].step)
    best = min(loss for _, loss in better)
    stored, loss = next(pair for pair in better if pair[1] <= _AS_GOOD * best)
    return Confirmation(present[TOTAL], loss, stored.step, stored)


def confirm(
    trials: Trials, candidates: Sequence[StoredSnapshot], model: torch.nn.Module, lr: float
) -> Confirmation | None:
    """Compare with the snapshots. If they are too early to be better, train the oldest a while."""
    tried = compare(trials, candidates, model)
    flip = trials.flip_test() if tried and not tried.better else None
    if not (tried and flip and flip.ignores_images):
        return tried
    relearning = trials.relearn(candidates[-1].snapshot, lr, flip)
    return tried._replace(better=candidates[-1], relearning=relearning) if relearning else tried


def _is_worse(
    present: Values, earlier: Values, stored: StoredSnapshot, model: torch.nn.Module
) -> bool:
    """If the snapshot's own loss has risen too, then the objective or the data has changed."""
    level = [Block(stored.step, earlier, 0.0)]
    if bands.fallen(present, level, NARROW):
        return True
    then = stored.monitor.healthy
    if (then and bands.risen(earlier, then)) or stored.snapshot.trains_less_than(model):
        return present[TOTAL] > _ADAPTING * earlier[TOTAL] > 0
    return bool(bands.risen(present, level, NARROW))
