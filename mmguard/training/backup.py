"""Copy what a step may change, and put it back when the step is skipped."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import torch

from mmguard.boundary import ErrorBoundary, is_from_signal
from mmguard.diagnosis.accounts import graph_of
from mmguard.diagnosis.nonfinite import nonfinite_names
from mmguard.distributed.ddp import DdpState, is_ddp
from mmguard.old_torch.before_1_9 import is_lazy
from mmguard.training.buffers import Buffers
from mmguard.training.held_step import WeightsAfterStep
from mmguard.training.integration import Integration
from mmguard.training.moving_weights import MovingWeights
from mmguard.training.plain_state import PlainState

UNDOING = "undo all of a step", "A skipped batch may leave a trace in the model."


class StepBackup:
    """One step's copies.

    Attributes:
        has_weights: Whether the weights are among them, as the step is the user's own.
        losses: Those that have gone into backward. Their graphs lead to all that got a gradient.
    """

    def __init__(
        self,
        integration: Integration,
        buffers: Buffers,
        plain_state: PlainState,
        moving_weights: MovingWeights,
        boundary: ErrorBoundary,
    ) -> None:
        is_custom, wrapper = integration.has_custom_step(), integration.wrapper()
        self.has_weights = is_custom and not integration.unsupported_reason
        self._integration = integration
        self._optional = boundary.optional(*UNDOING)
        self._parts: list[Any] = [buffers, plain_state]
        self._moving_weights = moving_weights
        self._switches = _Switches(buffers)
        if self.has_weights:
            self._parts.append(self._switches)
        if not integration.unsupported_reason:
            self._parts.append(moving_weights)
        if is_ddp(wrapper):
            self._parts.append(DdpState(wrapper))
        # A step of the user's may accumulate gradients by a plan of its own.
        self._accumulating = integration.optimizers() if is_custom else integration.accumulating()
        self.losses: list[torch.Tensor] = []
        self._saved: list[Any] = []
        self._weights: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] | None = None

    def save(self) -> None:
        """Call this before the model runs. Only the first call copies."""
        if self._saved:
            return
        for part in self._parts:
            with self._optional:
                part.save()
                self._saved.append(part)
        if self.has_weights:
            self.save_gradients()  # its backward may go past the guard
            self._save_weights()

    def settle(self, before: WeightsAfterStep, has_ended: bool) -> bool:
        """Call this before ``restore``. Return whether the weights will then be the right ones.

        The copies may hold what a hook has changed for this step only. A step that ``has_ended``
        has put that back, so what it has left is kept.
        """
        was_changed = False
        with self._optional:
            was_changed = before.differ_from({id(p): values for p, values in self._weights})
            if has_ended:
                self._switches.save()
            if has_ended and was_changed:
                self._save_weights()
        return has_ended or not was_changed

    def _save_weights(self) -> None:
        self._weights = []
        with self._optional:
            weights = parameters_of(self._integration.optimizers())
            trained = [p for p in weights if p.requires_grad and not is_lazy(p)]
            self._weights = list(zip(trained, _copies(trained)))

    def after_forward(self) -> None:
        with self._optional:
            self._moving_weights.after_forward()

    def are_weights_unchanged(self) -> bool:
        """Return False also where there is no copy to compare them with."""
        return bool(self._weights) and all(torch.equal(*pair) for pair in self._weights)

    def drop_gradients_if_spoiled(self) -> bool:
        """Return whether those of the window's earlier batches had a NaN, and so are given up."""
        saved = [("", gradient) for _, gradient in self._gradients or () if gradient is not None]
        is_spoiled = bool(nonfinite_names(saved))
        if is_spoiled:
            self._gradients = []
        return is_spoiled

    def save_gradients(self) -> None:
        """Call this before each backward pass. Only the first call copies."""
        if self._gradients is not None:
            return
        self._gradients = []
        if self._accumulating:
            with self._optional:
                waiting = parameters_of(self._accumulating)
                copies = iter(_copies([p.grad for p in waiting if p.grad is not None]))
                self._gradients = [(p, None if p.grad is None else next(copies)) for p in waiting]

    def restore(self, stepped: Sequence[Any]) -> None:
        """Undo the step, except for the updates of the optimizers that have ``stepped``."""
        updated = {id(parameter) for parameter in parameters_of(stepped)}
        parts = (part for part in self._saved if not (stepped and part is self._moving_weights))
        undo: list[Callable[[], None]] = [part.restore for part in parts]
        undo.append(lambda: self._restore_weights(updated))
        undo.append(lambda: self._restore_gradients(updated))
        undo.append(self._drop_other_gradients)
        undo.append(lambda: self._integration.undo_step(stepped))
        for action in undo:
            with self._optional:
                action()

    def _restore_weights(self, updated: set[int]) -> None:
        for parameter, values in self._weights:
            if id(parameter) not in updated:
                parameter.data.copy_(values)

    def _restore_gradients(self, updated: set[int]) -> None:
        if self._gradients is None:  # no backward pass has begun
            return
        state = self._integration.train_state()
        for optimizer in state.optimizers:
            optimizer.zero_grad()
        for scaler in state.scalers:  # or it would take the next gradients for unscaled ones
            scaler._per_optimizer_states.clear()
        for parameter, gradient in self._gradients:
            if id(parameter) not in updated:
                parameter.grad = gradient

    def _drop_other_gradients(self) -> None:
        """The user may step further parameters, with an optimizer that the guard does not know."""
        known = set(map(id, parameters_of(self._integration.optimizers())))
        for node in graph_of(self.losses):
            leaf: Any = getattr(node, "variable", None)
            is_other = torch.is_tensor(leaf) and id(leaf) not in known and leaf.grad is not None
            if is_other and nonfinite_names([("", leaf.grad)]):
                leaf.grad.detach().zero_()


class _Switches:
    """A step of the user's may freeze a part for a while, and a skip leaves before that ends."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers  # which has the list of modules
        self._saved: list[tuple[object, str, bool]] = []

    def save(self) -> None:
        modules = self._buffers.modules
        weights = (p for module in modules for p in module._parameters.values() if p is not None)
        self._saved = [(module, "training", module.training) for module in modules]
        self._saved += [(p, "requires_grad", p.requires_grad) for p in weights]

    def restore(self) -> None:
        for owner, name, value in self._saved:
            if getattr(owner, name) != value:
                setattr(owner, name, value)


def _copies(tensors: list[Any]) -> Sequence[torch.Tensor]:
    """On a GPU, one kernel copies many."""
    if not tensors:
        return ()
    with torch.no_grad():
        try:
            return torch._foreach_mul(tensors, 1)
        except RuntimeError as error:  # some versions refuse sparse tensors, or mixed types
            if is_from_signal(error):
                raise
            return [tensor.clone() for tensor in tensors]


def parameters_of(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    return [
        p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    ]
