"""Keys of the guard's own in the job's TCP store, which all ranks share.

Nothing of the guard's goes through a process group. There it could pair with a collective of the
model's, and a rank that waits in one cannot be woken.
"""

from __future__ import annotations

import json
import os
import uuid
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from mmguard.distributed.lifeline import Lifeline

_CONNECTING = timedelta(seconds=60)
_WAITING = timedelta(days=20)  # the heartbeat ends a wait, not the store


class StoreClient:
    """One connection. It serves one thread, as a read blocks it until the key is there."""

    def __init__(self, store: Any, prefix: str) -> None:
        store.set_timeout(_WAITING)
        self._store = store
        self._prefix = prefix

    def write(self, key: str, value: Any) -> None:
        self._store.set(self._prefix + key, json.dumps(value))

    def write_if(self, key: str, value: Any, expected: str) -> None:
        """Write only over the JSON text ``expected``. The empty text stands for no entry."""
        self._store.compare_set(self._prefix + key, expected, json.dumps(value))

    def read(self, key: str) -> Any:
        return json.loads(self._store.get(self._prefix + key))

    def add(self, key: str, amount: int) -> int:
        return self._store.add(self._prefix + key, amount)

    def erase(self, key: str) -> None:
        self._store.delete_key(self._prefix + key)


class Connections(NamedTuple):
    main: StoreClient
    heartbeat: StoreClient
    group_timeout: float  # the seconds after which the process group gives a collective up
    lifeline: Lifeline


def connect() -> Connections | None:
    """Connect every rank, or none if one cannot. This is a collective."""
    if not hasattr(dist.TCPStore, "compare_set"):  # before torch 1.9
        return None
    try:
        host, port, timeout = _address()
        stores = [dist.TCPStore(host, port, is_master=False, timeout=_CONNECTING) for _ in range(2)]
        lifeline = Lifeline((host, port))
        offer = uuid.uuid4().hex[:12], lifeline.address
    except (KeyError, RuntimeError, ValueError):
        offer = None
    offers = _gather(offer)
    if not all(offers):
        return None
    lifeline.join(offers[(dist.get_rank() + 1) % len(offers)][1])
    _gather(None)
    lifeline.accept()
    main, heartbeat = (StoreClient(store, f"mmguard/{offers[0][0]}/") for store in stores)
    return Connections(main, heartbeat, timeout, lifeline)


def _gather(own: Any) -> list[Any]:
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered


def _address() -> tuple[str, int, float]:
    store: Any = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return store.host, store.port, store.timeout.total_seconds()
    if not isinstance(store, dist.PrefixStore):
        raise ValueError("not a TCP store")
    # An old torch does not show what is behind the prefix.
    timeout = dist.constants.default_pg_timeout.total_seconds()
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout
