"""Follow a step that the user wrote, which may go to the optimizers past the framework."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterable, Iterator

import torch

from mmguard.findings import SkipStep
from mmguard.patches import Patches
from mmguard.training.transaction import StepTransaction


def watch_optimizers(
    patches: Patches, transaction: StepTransaction, optimizers: Iterable[Any]
) -> None:
    """Check the gradients at each ``step``, also of an optimizer within another, as in SAM."""
    for outer in optimizers:
        for optimizer in _within(outer):
            patches.wrap(optimizer, "step", partial(_step, transaction, outer, optimizer))


def _within(optimizer: Any) -> Iterator[Any]:
    yield optimizer
    for value in vars(optimizer).values():
        if isinstance(value, torch.optim.Optimizer) and value is not optimizer:
            yield value


def _step(
    transaction: StepTransaction,
    outer: Any,
    optimizer: Any,
    stock: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    hold = transaction.hold
    if hasattr(optimizer, "found_inf") or "grad_scaler" in kwargs:  # it handles overflows itself
        return None if hold.is_on else stock(*args, **kwargs)

    def checked(closure: Callable[[], Any]) -> Any:
        loss = closure()
        transaction.before_update([outer])
        if hold.is_on:  # the optimizer is in the middle of its update
            raise SkipStep(hold.fault)
        return loss

    transaction.before_update([outer])
    closure = args[0] if args else kwargs.get("closure")
    if hold.is_on:
        return closure() if callable(closure) else None
    if callable(closure) and args:
        args = (partial(checked, closure), *args[1:])
    elif callable(closure):
        kwargs["closure"] = partial(checked, closure)
    result = stock(*args, **kwargs)
    transaction.after_update(outer)
    return result
