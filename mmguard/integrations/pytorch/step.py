"""The step of a hand-written PyTorch loop, with the transaction's checks at their moments."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from typing import Any, Callable, ContextManager, Mapping, NamedTuple

import torch

from mmguard.integrations.pytorch.losses import add_up
from mmguard.old_torch.before_1_10 import autocast
from mmguard.old_torch.before_2_4 import autocast_dtypes
from mmguard.training.amp import Scaler
from mmguard.training.transaction import StepTransaction

LossFn = Callable[[Any], Any]


class StepOutputs(NamedTuple):
    total: torch.Tensor
    terms: Mapping[str, Any]
    stepped: bool


class PlainStep:
    """``done`` counts the batches whose gradients wait for the next update."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: Any,
        max_grad_norm: float | None,
        accumulation_steps: int,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.scaler = Scaler(scaler) if scaler is not None and scaler.is_enabled() else None
        self.done = 0
        self.max_grad_norm = max_grad_norm
        self._window = accumulation_steps

    def run(
        self, loss_fn: LossFn, batch: object, checks: StepTransaction | None = None
    ) -> StepOutputs:
        """Without ``checks`` this is all that is left of the guard, once it is switched off."""
        optimizer, scaler, window = self.optimizer, self.scaler, self._window
        is_last = self.done + 1 == window
        if self.done == 0:
            optimizer.zero_grad()
        no_sync = getattr(self.model, "no_sync", nullcontext)
        with nullcontext() if is_last else no_sync():
            total, terms = add_up(loss_fn(batch))
            if checks:
                checks.before_backward(total, terms)
            with without_autocast():
                loss = total / window if window > 1 else total
                (scaler.stock.scale(loss) if scaler else loss).backward()
        if checks:
            checks.after_backward(None if is_last else [optimizer], scaler)
        if is_last:
            if checks:
                checks.before_update([optimizer], scaler)
            with without_autocast():
                self._update()
            if checks:
                checks.after_update(optimizer)
        self.done = 0 if is_last else self.done + 1
        return StepOutputs(total.detach(), terms, is_last)

    def _update(self) -> None:
        optimizer, scaler = self.optimizer, self.scaler and self.scaler.stock
        if self.max_grad_norm is not None:
            if scaler:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self._trained_parameters(), self.max_grad_norm)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()

    def _trained_parameters(self) -> list[torch.Tensor]:
        """In the model's order, as the rounding of the norm depends on it."""
        trained = {id(p): p for group in self.optimizer.param_groups for p in group["params"]}
        own = [trained.pop(id(p)) for p in self.model.parameters() if id(p) in trained]
        return [*own, *trained.values()]


def without_autocast() -> ContextManager[object]:
    """Leave an ``autocast`` that the user has put around the whole step."""
    stack = ExitStack()
    for device in autocast_dtypes():
        stack.enter_context(autocast(device, enabled=False))
    return stack
