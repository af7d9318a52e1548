"""What the guard keeps in a checkpoint: plain types only, so that it loads without mmguard."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Mapping

from mmguard.guard.budget import Budget
from mmguard.report.tally import Tally

FORMAT_VERSION = 1


@dataclass
class Counters:
    iterations: int = 0
    skipped: int = 0  # batches
    replaced: int = 0  # samples
    dropped: int = 0  # instances
    overflows: int = 0  # steps that a GradScaler left out; not faults


@dataclass
class State:
    counters: Counters = field(default_factory=Counters)
    budget: Budget = field(default_factory=Budget)
    tally: Tally = field(default_factory=Tally)

    def dump(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "counters": asdict(self.counters),
            "in_a_row": self.budget.in_a_row,
            "recent": [list(item) for item in self.budget.recent],
            "faults": self.tally.entries(),
        }

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> State:
        if stored["format"] != FORMAT_VERSION:
            raise ValueError(
                f"its format is {stored['format']}; this release reads {FORMAT_VERSION}"
            )
        recent = tuple((iteration, cost) for iteration, cost in stored["recent"])
        budget = Budget(stored["in_a_row"], recent)
        return cls(Counters(**stored["counters"]), budget, Tally(stored["faults"]))
