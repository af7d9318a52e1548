"""Connect a rank to the job's TCP store, which all ranks share, and to the next rank.

After that, the guard never waits in a process group. There a vote could pair with a collective of
the model's, and a rank that waits in one cannot be woken.
"""

from __future__ import annotations

import uuid
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mmguard.boundary import is_from_signal
from mmguard.distributed.lifeline import Lifeline, address_towards, reachable_address
from mmguard.distributed.store_client import StoreClient
from mmguard.old_torch.before_1_12 import is_get_safe
from mmguard.old_torch.before_1_13 import default_store

_CONNECTING = timedelta(seconds=60)
_FAILURES = (AttributeError, KeyError, OSError, RuntimeError, ValueError)


class Connections(NamedTuple):
    rank: int
    size: int
    main: StoreClient
    heartbeat: StoreClient
    group_timeout: float  # the seconds after which the process group gives a collective up
    lifeline: Lifeline
    lifeline_error: str  # why no rank has one
    device: torch.device | None


def connect(device: torch.device | None = None) -> Connections | None:
    """Connect every rank, or none if one cannot. This is a collective.

    Args:
        device: The model's. Without it the guard's collectives use the current CUDA device, which
            is the same on all ranks unless the user's code has set it.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    try:
        host, port, timeout = _find_store()
        # A wait that times out can spoil a connection, so the lifeline gets one of its own.
        *stores, spare = (dist.TCPStore(host, port, -1, False, _CONNECTING) for _ in range(3))
        offer = uuid.uuid4().hex[:16], address_towards(host)
    except _FAILURES as error:
        if is_from_signal(error):
            raise
        offer = None
    offers = _gather(offer, device)
    if not all(offers):
        return None
    tokens, addresses = zip(*offers)
    prefix, lifeline, failure = f"mmguard/{tokens[0]}/", Lifeline(), ""
    try:
        address = reachable_address(rank, addresses)
        lifeline.connect(dist.PrefixStore(f"{prefix}lifeline", spare), rank, size, address)
    except _FAILURES as error:
        if is_from_signal(error):
            raise
        failure = f"Rank {rank}: {error}"
    failure = next(filter(None, _gather(failure, device)), "")
    if failure:
        lifeline.close()
    main, heartbeat = (StoreClient(s, prefix, is_get_safe(torch.__version__)) for s in stores)
    return Connections(rank, size, main, heartbeat, timeout, lifeline, failure, device)


def _gather(own: object, device: torch.device | None) -> list[Any]:
    gathered: list[Any] = [None] * dist.get_world_size()
    with torch.cuda.device(device) if device and device.type == "cuda" else nullcontext():
        dist.all_gather_object(gathered, own)
    return gathered


def _find_store() -> tuple[str, int, float]:
    """Return the store's host and port, and the process group's timeout."""
    store: Any = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return store.host, store.port, store.timeout.total_seconds()
    if not isinstance(store, (dist.PrefixStore, dist.TCPStore)):
        raise ValueError("not a TCP store")
    return default_store()
