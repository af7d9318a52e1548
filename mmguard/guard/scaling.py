"""Tell a GradScaler's ordinary overflows from a scale that no longer works."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from mmguard.findings import Action, Code, Finding, counted
from mmguard.guard.budget import Budget
from mmguard.guard.options import Options


class Scaler(NamedTuple):
    """A host's GradScaler. ``fixed`` says that the host resets its scale after every step."""

    stock: Any
    fixed: bool

    @classmethod
    def of(cls, owner: Any) -> Scaler | None:
        """Give the scaler of an optimizer wrapper or hook, if it has one that is switched on."""
        stock = getattr(owner, "loss_scaler", None)
        if stock is None or not hasattr(stock, "is_enabled") or not stock.is_enabled():
            return None
        return cls(stock, getattr(owner, "_scale_update_param", None) is not None)

    def scale(self) -> float:
        return self.stock.get_scale()  # host sync

    def check_collapse(self, overflowed: Sequence[str]) -> Finding | None:
        """Judge an overflow of these gradients. At a scale of 1, the scale is not its cause."""
        scale, first = self.scale(), getattr(self.stock, "_init_scale", 2.0**16)
        if self.fixed or scale > min(1, first / 256):
            return None
        return Finding(
            Code.LOSS_SCALE,
            Action.SKIP,
            "the batch",
            (
                f"The loss scale has fallen from {first:g} to {scale:g}, yet NaN or infinity is "
                f"in {counted(len(overflowed), 'gradient')}. Nearest to the loss: "
                f"{overflowed[-1]}.",
            ),
            "A lower scale would not help. Run the layers after that one in float32, or train in "
            "bfloat16. If it also happens without mixed precision, lower the learning rate.",
            facts={"scale": scale, "tensors": list(overflowed[-10:])},
        )


class FixedScaleWatch:
    """A fixed scale never backs off, so the steps that it loses are held to the skip limits."""

    def __init__(self, options: Options) -> None:
        self._limits = options.limits
        self._budget = Budget()
        self._steps = 0

    def count(self, scaler: Scaler, overflowed: bool) -> Finding | None:
        self._steps += 1
        self._budget = self._budget.spend(self._steps, float(overflowed))
        if not (overflowed and (overdraft := self._budget.overdraft(*self._limits))):
            return None
        scale = scaler.scale()
        return Finding(
            Code.LOSS_SCALE,
            Action.STOP,
            f"a fixed loss scale of {scale:g}, at which the gradients keep overflowing",
            (f"The scaler leaves out each such step: {overdraft[0]}.",),
            "Set loss_scale='dynamic', or a lower scale.",
            facts={"scale": scale},
        )
