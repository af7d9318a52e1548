"""Tell a GradScaler's ordinary overflows from a scale that no longer works."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, ContextManager, NamedTuple, Sequence

import torch

from mmguard.findings import Action, Code, Facts, Finding, advise, counted
from mmguard.old_torch.before_1_10 import autocast

_LARGE_LOSS = 1000  # above it, healthy gradients may be beyond float16
_DIVERGED_LOSS = 1e8


class Scaler(NamedTuple):
    """A GradScaler that is switched on. ``fixed``: its scale is reset after every step."""

    stock: Any
    fixed: bool = False

    def scale(self) -> float:
        return self.stock.get_scale()  # host sync

    def has_collapsed(self, scale: float, loss: float) -> bool:
        """At a scale of 1, the scale is not the cause of an overflow, unless the loss is large."""
        is_low = scale <= min(1, self._first_scale / 256)
        return not self.fixed and is_low and scale * min(abs(loss), _DIVERGED_LOSS) <= _LARGE_LOSS

    @property
    def _first_scale(self) -> float:
        return getattr(self.stock, "_init_scale", 2.0**16)

    def collapse(self, scale: float, overflowed: Sequence[str], has_bfloat16: bool) -> Finding:
        first, other = self._first_scale, ", or train in bfloat16" if has_bfloat16 else ""
        return Finding(
            Code.LOSS_SCALE,
            Action.SKIP,
            "the batch",
            (
                (
                    f"The loss scale has fallen from {first:g} to {scale:g}, yet NaN or infinity "
                    f"is in {counted(len(overflowed), 'gradient')}. Nearest to the loss: "
                    f"{overflowed[-1]}.",
                )
            ),
            advise(
                f"A lower scale would not help. Run the layers after that one in float32{other}."
            ),
            facts=Facts(scale=scale, tensors=list(overflowed[-10:])),
        )


def autocast_to(precision: str | None, device: torch.device) -> ContextManager[Any]:
    if precision in (None, "float32"):
        return nullcontext()
    return autocast(device.type, dtype=getattr(torch, str(precision)))
