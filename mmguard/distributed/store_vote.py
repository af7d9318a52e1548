"""A vote in the job's store. It takes a few requests from each rank."""

from __future__ import annotations

import json
import zlib
from typing import Any

from mmguard.distributed.store_client import StoreClient

VOTES, LOGS = "votes", "logs"  # the topics; each counts its own turns

_COUNT_BITS = 15  # with these, the sum for 32,767 ranks still fits in the store's 64 bits


def cast(store: StoreClient, rank: int, size: int, topic: str, turn: int, value: object) -> Any:
    """Hand in a value. Only the last rank returns the result, and writes it to ``result_key``.

    The result lists all values by rank, or is empty if they are all alike. Each rank adds a
    checksum of its value to the count, so that one sum shows this for any number of ranks.
    """
    store.write(f"{topic}/{rank}", value)
    mine = zlib.crc32(json.dumps(value).encode()) << _COUNT_BITS | 1
    total = store.add(f"{topic}/count/{turn}", mine)
    arrived = total % (1 << _COUNT_BITS)
    if arrived == 1:  # the first has time to tidy up, but a rank may still read the last result
        store.erase(f"{topic}/count/{turn - 2}")
        store.erase(result_key(topic, turn - 2))
    if arrived < size:
        return None
    result = [] if total == mine * size else [store.read(f"{topic}/{r}") for r in range(size)]
    store.write(result_key(topic, turn), result)
    return result


def result_key(topic: str, turn: int) -> str:
    return f"{topic}/result/{turn}"
