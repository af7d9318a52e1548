"""What the user's own step has been seen to do with NaN. Some steps take it out by themselves."""

from __future__ import annotations

import copy
from typing import Any, Sequence

import torch

from mmguard.boundary import ignoring_errors
from mmguard.diagnosis.isolation import replaying
from mmguard.diagnosis.nonfinite import check_state, nonfinite_names
from mmguard.diagnosis.stock_code import is_from
from mmguard.findings import Code, Finding, limited, listing
from mmguard.training.backup import parameters_of
from mmguard.training.state import RunState
from mmguard.training.step_checks import GradientReading

_PERSISTENT = 2  # skips, after which a NaN may be a habit of the model's
_LASTING = 100  # batches, after which a NaN loss is no longer put down to a batch without objects


class Cleaning:
    """One for each model.

    Attributes:
        has_harmless_nan_loss: A NaN loss has come with finite gradients, as a mean of nothing does.
        cleans_gradients: The step is taken to clean its gradients before the update, so a NaN may
            stay in them while they accumulate.
        spoiled_in_a_row: Batches whose gradients had NaN while they waited for an update. The
            updates between them do not count, as those may have cleaned theirs.
        nan_losses_in_a_row: Batches whose NaN loss was left for the gradients to judge.
    """

    def __init__(self) -> None:
        self.has_finite_loss = self.has_harmless_nan_loss = self.cleans_gradients = False
        self.spoiled_in_a_row = self.nan_losses_in_a_row = 0
        self._cleaning_optimizers: dict[int, bool] = {}

    def is_done_by(self, optimizers: Sequence[Any]) -> bool:
        """Return whether they can take their present gradients, which are not finite."""
        for optimizer in optimizers:
            if id(optimizer) not in self._cleaning_optimizers and not _is_finite(optimizer):
                self._cleaning_optimizers[id(optimizer)] = _survives_a_step(optimizer)
        verdicts = [self._cleaning_optimizers.get(id(each)) for each in optimizers]
        return True in verdicts and False not in verdicts


class PendingNan:
    """The NaN of one step that the user's own code may yet prove harmless.

    Attributes:
        loss: The fault that a NaN loss is, if it reaches a gradient.
        gradients: The fault that NaN gradients are, if they reach the update.
    """

    def __init__(self, cleaning: Cleaning, state: RunState) -> None:
        self.loss: Finding | None = None
        self.gradients: Finding | None = None
        self._cleaning = cleaning
        self._state = state

    @property
    def is_first_finite_loss(self) -> bool:
        return not (self._cleaning.has_finite_loss or self.loss)

    def count_loss(self) -> Finding | None:
        """Return a warning if the loss stays NaN, as an L1 loss does on NaN targets."""
        cleaning = self._cleaning
        cleaning.nan_losses_in_a_row = cleaning.nan_losses_in_a_row + 1 if self.loss else 0
        if not (self.loss and cleaning.nan_losses_in_a_row == _LASTING):
            return None
        terms = listing(self.loss.facts.terms or ["the loss"])
        return limited(
            f"cannot watch the loss: it was not finite in {_LASTING} batches in a row",
            f"The model may be learning nothing from {terms}.",
            fix="Look for NaN targets, or for the mean of an empty tensor.",
        )

    def may_accumulate(self, is_own_step: bool) -> bool:
        """Return whether NaN may stay in gradients that wait for further batches."""
        in_a_row = max(self._state.budget.in_a_row, self._cleaning.spoiled_in_a_row)
        if is_own_step and in_a_row >= _PERSISTENT:
            self._cleaning.cleans_gradients = True  # the next update will show
        return self._cleaning.cleans_gradients

    def judge(
        self, reading: GradientReading, optimizers: Sequence[Any], may_wait: bool
    ) -> Finding | None:
        """Return the fault to skip the step for. With ``may_wait``, a later check will tell."""
        cleaning, fault = self._cleaning, reading.fault
        cleaning.has_finite_loss |= not self.loss
        is_of_gradients = fault is not None and fault.code is Code.GRAD_NONFINITE
        if is_of_gradients and (may_wait or cleaning.is_done_by(optimizers)):
            self.gradients = self.loss or fault
            return None
        if fault or not self.loss:
            return fault and (self.loss or fault)
        if not reading.overflowed:
            cleaning.has_harmless_nan_loss = True
            return None
        # Where NaN is usual, the scaler must see its overflows, or it could never lower its scale.
        has_always_been = (
            not cleaning.has_finite_loss and self._state.counters.skipped >= _PERSISTENT
        )
        return None if cleaning.has_harmless_nan_loss or has_always_been else self.loss

    def reach_the_update(self) -> None:
        """The last check has passed, so whatever NaN there was has been cleaned."""
        if self.gradients:
            self._cleaning.cleans_gradients, self.gradients = True, None


def _is_finite(optimizer: Any) -> bool:
    gradients = (p.grad for p in parameters_of([optimizer]) if p.grad is not None)
    return not nonfinite_names(("", gradient) for gradient in gradients)


def _survives_a_step(optimizer: Any) -> bool:
    """Step a copy. torch's own optimizers clean nothing, unless a hook does."""
    has_hooks = bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))
    if is_from(type(optimizer).step, "torch.") and not has_hooks:
        return False
    with ignoring_errors(), replaying(None, parameters_of([optimizer])[0].device):
        twin = _copy_of(optimizer)
        twin.step()
        parts = {"weights": parameters_of([twin]), "state": list(twin.state.values())}
        # A hook may have gone to the model's gradients, and not to those of the copy.
        return not check_state(parts, "", "", ()) or _is_finite(optimizer)
    return False


def _copy_of(optimizer: Any) -> Any:
    """``copy.deepcopy`` leaves out the gradients, the hooks and a subclass's attributes."""
    memo: dict[int, Any] = {}
    for weight in parameters_of([optimizer]):
        own = memo[id(weight)] = torch.nn.Parameter(weight.detach().clone(), weight.requires_grad)
        own.grad = None if weight.grad is None else weight.grad.clone()
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    # A callable that is set on the instance, as a scheduler's ``step`` is, leads to the original.
    settings = {name: value for name, value in vars(optimizer).items() if not callable(value)}
    vars(twin).update(copy.deepcopy(settings, memo))
    return twin
