"""A vote in the store, for ranks that cannot connect to each other.

It takes a few requests from each rank. Torch's store before 2.4 polls all its sockets for each
request, so there the cost grows faster than the ranks.
"""

from __future__ import annotations

import zlib
from itertools import groupby
from typing import Any, Callable

from mmguard.distributed.store_client import StoreClient

_ALIKE = "="
_COUNT_BITS = 20


class StoreVote:
    """One rank's part. ``wait_for`` reads a key, unless the job ends first."""

    def __init__(
        self, store: StoreClient, rank: int, size: int, wait_for: Callable[[str], Any]
    ) -> None:
        self._store = store
        self._rank, self._size = rank, size
        self._wait_for = wait_for

    def exchange(self, ballot: str, turn: int) -> list[tuple[int, str]]:
        """Return all ballots in the order of the ranks, as runs of a count and a ballot.

        The last rank to arrive counts them. Each rank adds a checksum of its ballot to the count,
        so that one sum shows that all are alike, however many ranks there are.
        """
        store, size = self._store, self._size
        store.write(f"ballot/{self._rank}", ballot)
        mine = zlib.crc32(ballot.encode()) << _COUNT_BITS | 1
        total = store.add(f"count/{turn}", mine)
        if total % (1 << _COUNT_BITS) < size:
            result = self._wait_for(f"result/{turn}")
        else:
            result = _ALIKE if total == mine * size else self._collect()
            store.write(f"result/{turn}", result)
            store.erase_number(f"count/{turn}")
            store.erase(f"result/{turn - 1}")
        return [(size, ballot)] if result == _ALIKE else result

    def _collect(self) -> list[tuple[int, str]]:
        ballots = [self._store.read(f"ballot/{rank}") for rank in range(self._size)]
        return [(len(list(run)), ballot) for ballot, run in groupby(ballots)]
