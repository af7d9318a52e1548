"""What is known of one iteration."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence

from mmguard.checks.batch import Sample
from mmguard.findings import Action, Code, Finding, Position


@dataclass
class Iteration:
    """An iteration fills this in as it goes.

    Attributes:
        pending: Findings that have not been acted on yet.
        own_fault: Why this rank left the step, before the ranks pooled that.
        shared: Whether the ranks have pooled their findings, and so will all act alike.
    """

    position: Position | None = None
    batch: tuple[str, ...] = ()
    samples: Sequence[Sample] = ()
    pending: list[Finding] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    own_fault: Finding | None = None
    shared: bool = False
    skipped: bool = False
    dropped: int = 0
    cost: float = 0.0
    loss: float | None = None
    terms: dict[str, float] = field(default_factory=dict)
    gradient_norm: float | None = None
    has_boxes: bool = True

    def costly(self) -> list[Finding]:
        """Give the findings that are the reason for what was lost."""
        skips = [finding for finding in self.findings if finding.action is Action.SKIP]
        faults = [finding for finding in self.findings if finding.code is not Code.BOX_CLIPPED]
        return skips or faults or self.findings
