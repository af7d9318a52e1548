"""The one protocol between the core and a framework."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Iterable, Sequence

import torch
from typing_extensions import Protocol

from mmguard.findings import Position
from mmguard.rollback.trainable import Trainable
from mmguard.targets.labels import LabelSpace


class Integration(Trainable, Protocol):
    """A framework's live run.

    Beside implementing this, an integration runs each step in a ``StepTransaction``, and calls the
    transaction's checks around backward and the optimizer's step.

    Attributes:
        unsupported_reason: Why no step can be undone in this run, if so. It follows "as".
        excluded_buffers: Buffers that no step touches, such as an EMA's, and so need no backup.
    """

    label_space: LabelSpace
    unsupported_reason: str = ""
    excluded_buffers: Sequence[str] = ()

    @abstractmethod
    def wrapper(self) -> torch.nn.Module:
        """Return the model as the step calls it: inside DDP, if that is used."""

    @abstractmethod
    def accumulating(self) -> Sequence[Any]:
        """Return the optimizers that hold gradients of earlier batches. Called before a step."""

    def follow_head(self) -> None:
        """Read ``label_space`` again. A hook may have given the model more classes."""
        return None

    def parts_off(self) -> Iterable[str]:
        """Name the parts of the guard that this framework's set-up rules out, with the reason."""
        return ()

    def has_custom_step(self) -> bool:
        """Return whether the user's own code drives backward and the optimizer.

        Such a step may change the weights on its way, as SAM does, so they are backed up.
        """
        return False

    def step_owners(self) -> Sequence[object]:
        """Return the objects, other than the model, whose methods make up such a step."""
        return ()

    def changes_objective(self, position: Position) -> bool:
        """Return whether the loss has another meaning from this step on."""
        return False

    def undo_step(self, stepped: Sequence[Any]) -> None:
        """Put the framework's own counts back, except for the optimizers that have ``stepped``."""
        return None

    def finish_skipped_step(self, stepped: Sequence[Any]) -> None:
        """Go on as if the batch had never come. Gradients that waited for it may be applied."""
        return None
