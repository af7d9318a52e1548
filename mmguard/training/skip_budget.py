"""How much may be lost before going on is worse than stopping.

Each iteration has a cost from 0 to 1: 1 if it was skipped, otherwise the share of its samples or
of its boxes that was lost. So one bad file in a batch of 16 weighs a sixteenth of a skip.
"""

from __future__ import annotations

from typing import NamedTuple

WINDOW = 100


class SkipBudget(NamedTuple):
    in_a_row: int = 0  # iterations that were lost whole, up to the latest
    recent: tuple[tuple[int, float], ...] = ()  # iteration and cost, if above 0, in the window

    def spend(self, iteration: int, cost: float) -> SkipBudget:
        recent = tuple(item for item in self.recent if item[0] > iteration - WINDOW)
        if cost > 0:
            recent += ((iteration, cost),)
        return SkipBudget(self.in_a_row + 1 if cost >= 1 else 0, recent)

    def exceeded(self, max_in_a_row: int, max_share: float) -> tuple[str, int] | None:
        """If a limit is passed, say how, and from which iteration on."""
        if not self.recent:
            return None
        first, last = self.recent[0][0], self.recent[-1][0]
        if self.in_a_row > max_in_a_row:
            how = f"{self.in_a_row} iterations in a row were lost"
            return f"{how} (max_consecutive_skips={max_in_a_row})", last - self.in_a_row + 1
        lost = sum(cost for _, cost in self.recent)
        if round(lost, 6) > round(max_share * WINDOW, 6):
            span = min(last, WINDOW)
            how = f"{lost / span:.0%} of the data of the last {span} iterations was lost"
            return f"{how} (max_skip_share={max_share:g})", first
        return None
