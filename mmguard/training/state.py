"""What the guard keeps in a checkpoint: plain types only, so that it loads without mmguard."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Mapping

from mmguard.report.finding_counter import FindingCounter
from mmguard.rollback.loss_monitor import LossMonitorState
from mmguard.rollback.lr_cap import LrCap
from mmguard.training.skip_budget import SkipBudget

FORMAT_VERSION = 1


@dataclass
class Counters:
    iterations: int = 0
    skipped: int = 0  # batches
    replaced: int = 0  # samples
    dropped: int = 0  # instances
    overflows: int = 0  # steps that a GradScaler left out; not faults
    rollbacks: int = 0


@dataclass
class RunState:
    counters: Counters = field(default_factory=Counters)
    budget: SkipBudget = field(default_factory=SkipBudget)
    faults: FindingCounter = field(default_factory=FindingCounter)
    monitor: LossMonitorState = field(default_factory=LossMonitorState)
    lr_cap: LrCap | None = None
    summarised: object = None  # the faults as they were last summed up; not stored
    resumed_at: int = 0  # the iterations that ``load`` brought; not stored

    def scalars(self) -> dict[str, float]:
        """Return what belongs in the training log, by its name there."""
        shown = {k: count for k, count in vars(self.counters).items() if count}
        shown.pop("iterations", None)
        if self.lr_cap:
            shown["lr_factor"] = self.lr_cap.factor
        return {f"guard/{name}": value for name, value in shown.items()}

    def dump(self) -> dict[str, Any]:
        cap = self.lr_cap
        return {
            "format": FORMAT_VERSION,
            "counters": asdict(self.counters),
            "in_a_row": self.budget.in_a_row,
            "recent": [list(item) for item in self.budget.recent],
            "faults": self.faults.entries(),
            "course": self.monitor.dump(),
            "ceiling": cap and {"rate": cap.lr, "peak": cap.peak},
        }

    def load(self, stored: Mapping[str, Any]) -> None:
        """Take over all that is stored, or nothing."""
        if stored["format"] != FORMAT_VERSION:
            raise ValueError(
                f"its format is {stored['format']}; this release reads {FORMAT_VERSION}"
            )
        counters, faults = Counters(**stored["counters"]), FindingCounter(stored["faults"])
        recent = tuple((iteration, cost) for iteration, cost in stored["recent"])
        budget, cap = SkipBudget(stored["in_a_row"], recent), stored.get("ceiling")
        monitor = LossMonitorState.load(stored.get("course") or LossMonitorState().dump())
        cap = cap and LrCap(cap["rate"], cap["peak"])
        self.counters, self.budget, self.faults = counters, budget, faults
        self.monitor, self.lr_cap = monitor, cap
        self.resumed_at = counters.iterations
