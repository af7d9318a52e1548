"""Hold the learning rate down, under any scheduler."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

from mmguard.patches import Patches, around


class Ceiling(NamedTuple):
    """Scales the schedule so that its highest point since the rollback is ``rate``.

    A rise is thus flattened, and a decay is applied as the share that it is.
    """

    rate: float
    peak: float  # of the schedule

    @property
    def factor(self) -> float:
        return min(1.0, self.rate / self.peak) if self.peak else 1.0

    def under(self, scheduled: float) -> Ceiling:
        return self._replace(peak=max(self.peak, scheduled))


def scaled_steps(optimizers: Sequence[Any], factor: float) -> Patches:
    """Scale the rates inside ``step`` alone.

    No scheduler sees the change. One that works from the present rate would apply it again and
    again, and one that works from the first would undo it.
    """
    return Patches(around(o, "step", partial(_step, o.param_groups, factor)) for o in optimizers)


def _step(groups: Any, factor: float, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    rates = [group["lr"] for group in groups]
    try:
        for group, rate in zip(groups, rates):
            group["lr"] = rate * factor
        return stock(*args, **kwargs)
    finally:
        for group, rate in zip(groups, rates):
            group["lr"] = rate
