"""What the guard keeps in a checkpoint: plain types only, so that it loads without mmguard."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Mapping

from mmguard.checks.collapse import Watch
from mmguard.guard.budget import Budget
from mmguard.guard.rollback.ceiling import Ceiling
from mmguard.report.tally import Tally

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
class State:
    counters: Counters = field(default_factory=Counters)
    budget: Budget = field(default_factory=Budget)
    tally: Tally = field(default_factory=Tally)
    watch: Watch = field(default_factory=Watch)
    ceiling: Ceiling | None = None

    def scalars(self) -> dict[str, float]:
        """Give what belongs in the training log, by its name there."""
        shown = {k: count for k, count in vars(self.counters).items() if count}
        shown.pop("iterations", None)
        if self.ceiling:
            shown["lr_factor"] = self.ceiling.factor
        return {f"guard/{name}": value for name, value in shown.items()}

    def dump(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "counters": asdict(self.counters),
            "in_a_row": self.budget.in_a_row,
            "recent": [list(item) for item in self.budget.recent],
            "faults": self.tally.entries(),
            "course": self.watch.dump(),
            "ceiling": self.ceiling and self.ceiling._asdict(),
        }

    def load(self, stored: Mapping[str, Any]) -> None:
        """Take over all that is stored, or nothing."""
        if stored["format"] != FORMAT_VERSION:
            raise ValueError(
                f"its format is {stored['format']}; this release reads {FORMAT_VERSION}"
            )
        recent = tuple((iteration, cost) for iteration, cost in stored["recent"])
        loaded = State(
            Counters(**stored["counters"]),
            Budget(stored["in_a_row"], recent),
            Tally(stored["faults"]),
            Watch.load(stored["course"]) if "course" in stored else Watch(),
            Ceiling(**stored["ceiling"]) if stored.get("ceiling") else None,
        )
        vars(self).update(vars(loaded))
