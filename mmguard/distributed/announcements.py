"""Messages from one rank to all others: that the forward pass halts, or why the job ends.

One counter says whether there is anything new, so a look costs the store one request.
"""

from __future__ import annotations

import itertools
import time
from typing import Sequence

from mmguard.distributed.store_client import StoreClient
from mmguard.findings import Finding

_LEASE = 2.0  # seconds in which the rank that has claimed the cause must write it
_LOOK = 0.05  # seconds


class Announcements:
    """One thread's view, as of its last ``refresh``.

    Attributes:
        halt: The last round of votes before which a rank left the forward pass.
        cause: Why the job, or only the guard, ends.
    """

    def __init__(self, store: StoreClient, size: int) -> None:
        self.halt = -1
        self.cause: Finding | None = None
        self._store = store
        self._size = size
        self._seen = 0

    def refresh(self) -> None:
        count = self._store.read_number("news")
        if count != self._seen:
            self._seen = count
            self.halt = self._store.read_number("halt") - 1
            self._read_cause()

    def publish_cause(self, cause: Finding) -> Finding:
        """Publish a cause. Return the first one that any rank has published.

        A rank may die between its claim and its write. The claim then expires, and is made again.
        """
        for attempt in itertools.count(1):
            if self._read_cause():
                break
            if self._store.claim(f"claim/{attempt}"):
                self._store.write(f"cause/{attempt}", cause.dump())
                self._store.write_number("cause", attempt)
                self.cause = cause
                break
            deadline = time.monotonic() + _LEASE
            while not self._read_cause() and time.monotonic() < deadline:
                time.sleep(_LOOK)
        self._store.add("news", 1)  # also for a writer that died just before this line
        return self.cause or cause

    def publish_halt(self, turn: int) -> None:
        """Have every rank freeze its log of collectives, and hand it in."""
        self._store.write_number("halt", turn + 1)
        self._store.add("news", 1)

    def hand_in(self, turn: int, log: Sequence[object]) -> None:
        """Each rank does so once after a halt. The last writes the longest log to ``longest_key``.

        Logs of one length are equal, so only the first of each length is written.
        """
        store, folder = self._store, f"logs/{turn}"
        if store.claim(f"{folder}/length/{len(log)}"):
            store.write(f"{folder}/{store.add(f'{folder}/written', 1)}", log)
        if store.add(f"{folder}/ranks", 1) < self._size:
            return
        keys = [f"{folder}/{n + 1}" for n in range(store.read_number(f"{folder}/written"))]
        logs = [store.read(key) for key in keys]
        store.write(longest_key(turn), max(logs, key=len))
        for key in keys:
            store.erase(key)
        for name in ("written", "ranks", *(f"length/{len(log)}" for log in logs)):
            store.erase_number(f"{folder}/{name}")

    def _read_cause(self) -> Finding | None:
        attempt = 0 if self.cause else self._store.read_number("cause")
        if attempt:
            self.cause = Finding.load(self._store.read(f"cause/{attempt}"))
        return self.cause


def longest_key(turn: int) -> str:
    return f"logs/{turn}/longest"
