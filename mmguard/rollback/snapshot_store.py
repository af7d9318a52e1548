"""Which snapshots are kept, and which can be trusted."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from mmguard.rollback.loss_monitor import LossMonitorState
from mmguard.rollback.snapshot import Snapshot, TrainState

PROBATION = 50  # iterations that the run must stay healthy after a snapshot
_TIME_SHARE = 0.005


class StoredSnapshot(NamedTuple):
    """The run after ``step``."""

    step: int
    monitor: LossMonitorState
    snapshot: Snapshot


class SnapshotStore:
    """Holds two that are trusted, one on probation, and for a while the first.

    Attributes:
        first: The state that the user gave, until the run has shown that it learns.
    """

    def __init__(self) -> None:
        self.first: StoredSnapshot | None = None
        self._trusted: list[StoredSnapshot] = []
        self._latest: StoredSnapshot | None = None  # on probation
        self._tried: StoredSnapshot | None = None
        self._cost = math.inf
        self._next_time = 0.0

    def has_time(self) -> bool:
        """Return whether another snapshot would keep their cost within its share of the time."""
        return time.monotonic() >= self._next_time

    def start(self, train_state: TrainState, step: int, monitor: LossMonitorState) -> None:
        """Keep the state that the user gave. There is nothing earlier, so it needs no probation."""
        self._trusted = [self._take(train_state, step, monitor)]
        self.first = None if step else self._trusted[0]

    def is_due(self, step: int) -> bool:
        """Note that the run is healthy at ``step``. Return whether there is room for another."""
        if self._latest and step - self._latest.step >= PROBATION:
            self._trusted, self._latest = [*self._trusted, self._latest][-2:], None
        return not self._latest and all(step - e.step >= PROBATION for e in self._trusted)

    def add(self, train_state: TrainState, step: int, monitor: LossMonitorState) -> None:
        self._latest = self._take(train_state, step, monitor)

    def candidates(self, on_probation: bool) -> list[StoredSnapshot]:
        """Return them, newest first. Leave one out if a rollback to it has just failed."""
        trusted = self._trusted
        if len(trusted) > 1 and trusted[-1] is self._tried:
            trusted = trusted[:-1]
        latest = [self._latest] if on_probation and self._latest else []
        return [*latest, *reversed(trusted)]

    def go_back_to(self, chosen: StoredSnapshot) -> None:
        """Forget what came after it."""
        self._trusted = [*(e for e in self._trusted if e.step < chosen.step), chosen][-2:]
        self._latest, self._tried = None, chosen

    def _take(
        self, train_state: TrainState, step: int, monitor: LossMonitorState
    ) -> StoredSnapshot:
        if not any(entry is self._tried for entry in self._trusted):
            self._tried = None
        start = time.monotonic()
        snapshot = Snapshot(train_state, self._trusted[-1].snapshot if self._trusted else None)
        end = time.monotonic()
        if step:  # the first has no optimizer state yet
            self._cost = min(self._cost, end - start)
            self._next_time = end + self._cost / _TIME_SHARE
        return StoredSnapshot(step, monitor, snapshot)
