"""Which snapshots are kept, and which can be trusted."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from mmguard.checks.collapse import Watch
from mmguard.guard.rollback.snapshot import Snapshot, Trainee

PROBATION = 50  # iterations that the run must stay healthy after a snapshot
TRUSTED = 2  # snapshots, beside the one on probation
_TIME_SHARE = 0.005


class Entry(NamedTuple):
    """The run after ``step``. ``rate`` is None at its start, when no rate has proved healthy."""

    step: int
    rate: float | None
    watch: Watch
    snapshot: Snapshot


class Shelf:
    def __init__(self) -> None:
        self._trusted: list[Entry] = []
        self._latest: Entry | None = None  # on probation
        self._tried: Entry | None = None
        self._cost = math.inf
        self._next_time = 0.0

    def has_time(self) -> bool:
        """Say whether training has run long enough to pay for another snapshot."""
        return time.monotonic() >= self._next_time

    def start(self, trainee: Trainee, step: int, rate: float | None, watch: Watch) -> None:
        """Keep the state that the user gave. There is nothing earlier, so it needs no probation."""
        self._trusted = [self._take(trainee, step, rate, watch)]

    def is_due(self, step: int) -> bool:
        """Note that the run is healthy at ``step``, and say whether there is room for another."""
        if self._latest and step - self._latest.step >= PROBATION:
            self._trusted, self._latest = [*self._trusted, self._latest][-TRUSTED:], None
        return not self._latest and all(step - e.step >= PROBATION for e in self._trusted)

    def add(self, trainee: Trainee, step: int, rate: float | None, watch: Watch) -> None:
        self._latest = self._take(trainee, step, rate, watch)

    def choose(self) -> Entry | None:
        """Give the newest trusted one; or the one before, if going on from that has failed."""
        self._latest = None
        if len(self._trusted) > 1 and self._trusted[-1] is self._tried:
            self._trusted.pop()
        self._tried = self._trusted[-1] if self._trusted else None
        return self._tried

    def _take(self, trainee: Trainee, step: int, rate: float | None, watch: Watch) -> Entry:
        if not any(entry is self._tried for entry in self._trusted):
            self._tried = None
        start = time.monotonic()
        snapshot = Snapshot(trainee)
        end = time.monotonic()
        if step:  # the first has no optimizer state yet
            self._cost = min(self._cost, end - start)
            self._next_time = end + self._cost / _TIME_SHARE
        return Entry(step, rate, watch, snapshot)
