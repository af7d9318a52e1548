"""Tell all ranks why the job, or only the guard, ends."""

from __future__ import annotations

import time

from mmguard.distributed.store_client import StoreClient
from mmguard.findings import Finding

_LEASE = 2.0  # seconds in which the first rank with a cause must write it
_LOOK = 0.05  # seconds


def publish_cause(store: StoreClient, cause: Finding) -> Finding:
    """Return the first cause that any rank has published. If that rank dies first, publish this."""
    ticket = store.add("tickets", 1)
    deadline = time.monotonic() + (_LEASE if ticket > 1 else 0)
    while time.monotonic() < deadline and not store.read_number("cause"):
        time.sleep(_LOOK)
    if not store.read_number("cause"):
        store.write(f"cause/{ticket}", cause.dump())
        store.write_number("cause", ticket)
    return read_cause(store) or cause


def read_cause(store: StoreClient) -> Finding | None:
    ticket = store.read_number("cause")
    return Finding.load(store.read(f"cause/{ticket}")) if ticket else None
