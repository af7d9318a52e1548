"""Hold the learning rate down, under any scheduler."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Callable, NamedTuple, Sequence

from mmguard.patches import Patches

if TYPE_CHECKING:  # `explain` imports this package without torch
    from torch.optim import Optimizer


class LrCap(NamedTuple):
    """Scales the schedule so that its highest point since the rollback is ``lr``.

    So a later rise has no effect, and a later decay applies by the same factor.
    """

    lr: float
    peak: float  # of the schedule

    @property
    def factor(self) -> float:
        return min(1.0, self.lr / self.peak) if self.peak else 1.0

    def under(self, scheduled: float) -> LrCap:
        return self._replace(peak=max(self.peak, scheduled))


def highest_lr(optimizers: Sequence[Optimizer]) -> float | None:
    """Some optimizers choose their own learning rate, and have none."""
    lrs = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
    known = [lr for lr in lrs if lr is not None]
    return float(max(known)) if known else None


def effective_lr(optimizers: Sequence[Optimizer], cap: LrCap | None) -> float | None:
    """Return the learning rate that steps are really taken at."""
    scheduled = highest_lr(optimizers)
    return scheduled and scheduled * (cap.under(scheduled).factor if cap else 1)


def scale_steps(patches: Patches, optimizers: Sequence[Optimizer], factor: float) -> None:
    """Scale the learning rates inside ``step`` alone.

    No scheduler sees the change. One that works from the present value would apply it again and
    again, and one that works from the first would undo it.
    """
    for optimizer in optimizers:
        patches.wrap(optimizer, "step", partial(_step, optimizer.param_groups, factor))


def _step(
    groups: list[dict[str, float]],
    factor: float,
    stock: Callable[..., object],
    *args: object,
    **kwargs: object,
) -> object:
    lrs = [group["lr"] for group in groups]
    try:
        for group, lr in zip(groups, lrs):
            group["lr"] = lr * factor
        return stock(*args, **kwargs)
    finally:
        for group, lr in zip(groups, lrs):
            group["lr"] = lr
