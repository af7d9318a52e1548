"""Take a skipped batch out of MMEngine's gradient accumulation.

It takes no place in its window: the next batch does. Every update thus averages as many batches as
configured, and no good batch is lost.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from mmguard.distributed.ddp import average_gradients
from mmguard.training.backup import parameters_of

if TYPE_CHECKING:
    from mmengine.optim import OptimWrapper


def is_mid_window(wrapper: OptimWrapper) -> bool:
    """Return whether the wrapper holds gradients that wait for further batches."""
    return getattr(wrapper, "_accumulative_counts", 1) > 1 and not wrapper.should_update()


def loss_divisor(wrapper: OptimWrapper) -> int:
    is_planned = getattr(wrapper, "_max_counts", -1) > getattr(wrapper, "_inner_count", 0)
    return _window_size(wrapper) if is_planned else 1


def shorten_plan(wrapper: OptimWrapper, several_ranks: bool) -> None:
    """Plan for one batch less, so that the last window is still averaged and applied."""
    if getattr(wrapper, "_max_counts", -1) <= 0:
        return
    is_waiting, old_size = is_mid_window(wrapper), _window_size(wrapper)
    wrapper._max_counts -= 1
    wrapper._remainder_counts = wrapper._max_counts % wrapper._accumulative_counts
    if not is_waiting:
        return
    parameters = parameters_of([wrapper.optimizer])
    if _window_size(wrapper) != old_size:
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(old_size / _window_size(wrapper))
    if wrapper.should_update():
        if several_ranks:  # the batch that would have synchronised them was skipped
            average_gradients(parameters)
        wrapper.step()
        wrapper.zero_grad()


def _window_size(wrapper: OptimWrapper) -> int:
    full = wrapper._accumulative_counts
    return min(full, wrapper._max_counts - wrapper._inner_count // full * full)
