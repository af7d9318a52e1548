"""A peer for the guard: only the copies and the reads that a skip needs."""

from __future__ import annotations

import math

import torch

from mmguard.training.screen import screen
from mmguard.training.tensor_copies import TensorCopies


class BareChecks:
    """Copies the buffers, and reads the loss, the gradients and the buffers.

    It checks no batch, follows no change to the model, and keeps nothing for a diagnosis.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._weights = list(model.parameters())
        self._statistics = TensorCopies(b for b in model.buffers() if b.is_floating_point())
        self._counters = TensorCopies(b for b in model.buffers() if not b.is_floating_point())

    def before_forward(self) -> None:
        self._statistics.save()
        self._counters.save()

    def before_backward(self, loss: torch.Tensor) -> None:
        if not math.isfinite(loss.item()):
            raise SystemExit("the loss is not finite")

    def before_update(self) -> None:
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        seen = screen(gradients, self._statistics.digest(), few_values=True)
        if not (seen and seen.others_are_finite and math.isfinite(seen.norm)):
            raise SystemExit("a gradient or a buffer is not finite")
