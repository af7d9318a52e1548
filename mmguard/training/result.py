"""What became of one training step."""

from __future__ import annotations

from types import MappingProxyType
from typing import Mapping, NamedTuple

from mmguard.findings import NUMERIC_CODES, Action, Code, Finding, Position
from mmguard.training.amp import Scaler

_HARMLESS_ONCE_DROPPED = {Code.BOX_CLIPPED, Code.BOX_DEGENERATE, Code.BOX_OUTSIDE}


class StepNumbers(NamedTuple):
    """What a step did not get to, or what was not finite, is None or empty."""

    loss: float | None = None
    terms: Mapping[str, float] = MappingProxyType({})
    grad_norm: float | None = None
    overflowed: bool = False  # so that a GradScaler left the update out


class ScaledUpdate(NamedTuple):
    scaler: Scaler
    overflowed: bool


class StepResult(NamedTuple):
    """On several ranks, the findings and their counts are those of all.

    Attributes:
        cost: The share of the batch that was lost, from 0 to 1, had it not been skipped.
        agreed: Whether all ranks have this result.
    """

    position: Position
    skipped: bool
    findings: tuple[Finding, ...] = ()
    numbers: StepNumbers = StepNumbers()
    has_boxes: bool = True
    dropped: int = 0
    cost: float = 0.0
    agreed: bool = False
    scaled_updates: tuple[ScaledUpdate, ...] = ()

    @property
    def terms(self) -> Mapping[str, float]:
        """The loss terms that were trained on."""
        return {} if self.skipped else self.numbers.terms

    @property
    def rolled_back(self) -> bool:
        return any(finding.action is Action.ROLLBACK for finding in self.findings)

    @property
    def has_numeric_fault(self) -> bool:
        return any(finding.code in NUMERIC_CODES for finding in self.findings)

    @property
    def only_dropped_boxes(self) -> bool:
        """Whether all that was lost is boxes that are flat or off their image."""
        if self.skipped or not self.findings:
            return False
        return all(finding.code in _HARMLESS_ONCE_DROPPED for finding in self.findings)

    def costly(self) -> list[Finding]:
        """Return the findings that are the reason for what was lost."""
        skips = [finding for finding in self.findings if finding.action is Action.SKIP]
        faults = [finding for finding in self.findings if finding.code is not Code.BOX_CLIPPED]
        return skips or faults or list(self.findings)
