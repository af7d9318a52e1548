"""What every part of a guarded run may use."""

from __future__ import annotations

from dataclasses import dataclass, field
from os.path import exists
from typing import Any, ContextManager, NoReturn

from mmguard.advice import RunProgress
from mmguard.boundary import ErrorBoundary
from mmguard.diagnosis.diagnoser import STILL_GUARDED
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.findings import Finding, Position
from mmguard.options import Options
from mmguard.patches import Patches
from mmguard.rollback.lr_cap import effective_lr
from mmguard.training.integration import Integration
from mmguard.training.policy import Policy
from mmguard.training.reporter import Reporter
from mmguard.training.state import RunState


@dataclass(eq=False)
class RunContext:
    """The parts that last from the first step to the last.

    Attributes:
        coordinator: The other ranks, if there are any and they share a store.
        good_checkpoint: The latest that was written while the run was healthy.
        advised_lr: What the check at the start has advised for the learning rate, by its key.
    """

    integration: Integration
    options: Options
    policy: Policy
    state: RunState
    reporter: Reporter
    boundary: ErrorBoundary
    patches: Patches
    coordinator: RankCoordinator | None
    good_checkpoint: str | None = None
    steps_done: int = 0
    advised_lr: dict[str, float] = field(default_factory=dict)

    @property
    def voters(self) -> RankCoordinator | None:
        """The other ranks, if they can skip together."""
        return None if self.policy.cannot_skip else self.coordinator

    @property
    def position(self) -> Position:
        assert self.reporter.position is not None
        return self.reporter.position

    def lr(self) -> float | None:
        return effective_lr(self.integration.optimizers(), self.state.lr_cap)

    def progress(self) -> RunProgress:
        path = self.good_checkpoint
        kept = path if path and ("://" in path or exists(path)) else None
        return RunProgress(self.steps_done > self.state.counters.skipped, self.lr(), kept)

    def stop_all(self, finding: Finding) -> NoReturn:
        """Stop with a finding that every rank which votes has."""
        self.reporter.stop(finding, agreed=self.voters is not None)

    def voting(self, task: str) -> ContextManager[Any]:
        """Enclose an optional part in which the ranks vote. One rank alone cannot leave it out."""
        if self.voters:
            return self.boundary.essential()
        return self.boundary.optional(task, STILL_GUARDED)
