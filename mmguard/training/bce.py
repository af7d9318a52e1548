"""Keep binary cross-entropy's range check from ending a GPU run.

On a CPU, a NaN score makes it raise an error that can be skipped. On a GPU the same check is a
device-side assert, after which nothing in the process can use the GPU again.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from mmguard.boundary import ErrorBoundary
from mmguard.diagnosis.checker import OpChecker
from mmguard.old_torch.before_1_10 import aminmax
from mmguard.old_torch.before_2_4 import is_compiling
from mmguard.patches import Patches

_LARGE = 2**22  # elements


class BceFence:
    """Gives ``F.binary_cross_entropy`` values in range, and notes any that weren't.

    Values in range, and their gradients, pass unchanged. A small tensor is copied, so that nothing
    waits for the device. A large one is looked at first, as its copy could exhaust the memory.
    """

    def __init__(self, boundary: ErrorBoundary) -> None:
        self._boundary = boundary
        self._extremes: list[torch.Tensor] = []
        self._checker: OpChecker | None = None
        self._stock = F.binary_cross_entropy
        self._both = checks_targets()

        # The same plain function in every step, which torch.compile can look through.
        def binary_cross_entropy(input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                input, target = self._fence(input, target)
            return self._stock(input, target, *args, **kwargs)

        self._stand_in = binary_cross_entropy

    def watch(self, patches: Patches, checker: OpChecker | None = None) -> None:
        """While a ``checker`` is active it does this job, and must see the values as they are."""
        self._stock, self._checker, self._extremes = F.binary_cross_entropy, checker, []
        patches.set(F, "binary_cross_entropy", self._stand_in)

    def breach(self) -> torch.Tensor | None:
        """Return a scalar that is NaN if a value was out of range so far; None if none was seen."""
        if not self._extremes:
            return None
        extremes = torch.stack(self._extremes)
        return (extremes * (1 - extremes)).sqrt().sum()

    def _fence(self, input: Any, target: Any) -> tuple[Any, Any]:
        if not (self._checker and self._checker.is_active):
            with self._boundary.optional(
                "check binary cross-entropy", "A NaN in it will end the run."
            ):
                return self._in_range(input), self._in_range(target) if self._both else target
        return input, target

    def _in_range(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() == 0 or not tensor.is_floating_point():
            return tensor
        extremes = aminmax(tensor.detach())
        if tensor.numel() > _LARGE:
            least, most = torch.stack(extremes).tolist()  # host sync
            if least >= 0 and most <= 1:
                return tensor
        self._extremes += extremes
        if not tensor.requires_grad:
            return tensor.nan_to_num(0.0).clamp_(0, 1)
        safe = tensor.clone()
        safe.data.nan_to_num_(0.0).clamp_(0, 1)  # behind autograd's back, which has no more to do
        return safe


def checks_targets() -> bool:
    """Return whether this torch refuses a target outside [0, 1]. Its GPU and CPU kernels agree."""
    score = torch.ones((), dtype=torch.float32, device="cpu") / 2
    try:
        F.binary_cross_entropy(score, score * 3)
    except RuntimeError as error:
        return "between 0 and 1" in str(error)
    return False
