"""Connect a rank to the job's TCP store, which all ranks share, and to its neighbours.

After that, nothing of the guard's goes through a process group. There it could pair with a
collective of the model's, and a rank that waits in one cannot be woken.
"""

from __future__ import annotations

import socket
import uuid
from contextlib import ExitStack, closing
from datetime import timedelta
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from mmguard.boundary import is_from_signal
from mmguard.distributed.links import Address, Lifeline, Listener, dial
from mmguard.distributed.store_client import StoreClient
from mmguard.distributed.tree_vote import FAN_OUT, TreeVote, relatives
from mmguard.old_torch.before_1_12 import is_get_safe
from mmguard.old_torch.before_1_13 import default_store

_CONNECTING = timedelta(seconds=60)


class Connections(NamedTuple):
    rank: int
    size: int
    main: StoreClient
    heartbeat: StoreClient
    group_timeout: float  # the seconds after which the process group gives a collective up
    lifeline: Lifeline
    tree: TreeVote | None  # None on all ranks, or on none
    device: torch.device | None = None


class Group(NamedTuple):
    """What ``join`` needs of the process group. ``gather`` returns every rank's argument."""

    rank: int
    size: int
    gather: Callable[[Any], list[Any]]
    find_store: Callable[[], tuple[Address, float]]  # with the group's timeout


class _Offer(NamedTuple):
    token: str
    address: Address | None
    can_get: bool


def connect(device: torch.device | None = None) -> Connections | None:
    """Connect every rank, or none if one cannot. This is a collective.

    Args:
        device: The model's. Without it the guard's collectives use the current CUDA device, which
            is the same on all ranks unless the user's code has set it.
    """

    def gather(own: Any) -> list[Any]:
        gathered: list[Any] = [None] * dist.get_world_size()
        with ExitStack() as stack:
            if device is not None and device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            dist.all_gather_object(gathered, own)
        return gathered

    connections = join(Group(dist.get_rank(), dist.get_world_size(), gather, _find_store))
    return connections and connections._replace(device=device)


def join(group: Group, fan_out: int = FAN_OUT) -> Connections | None:
    """``connect`` without a process group. No port stays open afterwards."""
    with ExitStack() as stack:
        try:
            address, timeout = group.find_store()
            stores = [dist.TCPStore(*address, -1, False, _CONNECTING) for _ in range(2)]
            listener = stack.enter_context(closing(Listener(address)))
            offer = _Offer(uuid.uuid4().hex[:16], listener.address, is_get_safe(torch.__version__))
        except (KeyError, RuntimeError, ValueError) as error:
            if is_from_signal(error):
                raise
            offer = None
        offers = group.gather(offer)
        if not all(offers):
            return None
        lifeline, tree = _link(group, listener, offers, fan_out)
    prefix, can_get = f"mmguard/{offers[0].token}/", all(offer.can_get for offer in offers)
    main, heartbeat = (StoreClient(store, prefix, can_get) for store in stores)
    return Connections(group.rank, group.size, main, heartbeat, timeout, lifeline, tree)


def _link(
    group: Group, listener: Listener, offers: list[_Offer], fan_out: int
) -> tuple[Lifeline, TreeVote | None]:
    """A link counts once both ends have it, as an address may lead to some other program."""
    rank = group.rank
    following, previous = (rank + 1) % group.size, (rank - 1) % group.size
    parent, children = relatives(rank, group.size, fan_out)

    def call(peer: int, purpose: str) -> socket.socket | None:
        return dial(offers[peer].address, f"{offers[peer].token} {purpose} {rank}")

    to_next = call(following, "lifeline")
    to_parent = None if parent is None else call(parent, "votes")
    dialled = group.gather((bool(to_next), bool(to_parent)))
    token = offers[rank].token
    names = {child: f"{token} votes {child}" for child in children if dialled[child][1]}
    lifeline = f"{token} lifeline {previous}"
    expected = list(names.values())
    if dialled[previous][0]:
        expected.append(lifeline)
    accepted = listener.accept(expected)
    links = {child: accepted[name] for child, name in names.items() if name in accepted}
    reports = group.gather((lifeline in accepted, len(links) == len(children)))
    if to_next and not reports[following][0]:
        to_next.close()
        to_next = None
    if parent is not None and to_parent:
        links[parent] = to_parent
    is_whole = all(map(all, reports))  # the tree relies on the lifelines to name a dead rank
    if not is_whole:
        for end in links.values():
            end.close()
    return Lifeline(to_next, accepted.get(lifeline)), TreeVote(rank, links) if is_whole else None


def _find_store() -> tuple[Address, float]:
    store: Any = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return (store.host, store.port), store.timeout.total_seconds()
    if not isinstance(store, (dist.PrefixStore, dist.TCPStore)):
        raise ValueError("not a TCP store")
    return default_store()
