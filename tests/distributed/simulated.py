"""Many ranks as threads of one process, with real connections on loopback and no process group."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch.distributed as dist

from mmguard.distributed import store
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.distributed.heartbeat import _TICKS_PER_BEAT, Heartbeat
from tests.support.ranks import free_port

# Kept until the process ends: torch 1.9 can crash if a store is dropped while it has clients.
_SERVERS = []


def serve_store():
    """Return a store, which serves until it is dropped, and its address."""
    address = "127.0.0.1", free_port()
    return dist.TCPStore(*address, 1, True, timedelta(seconds=60)), address


def serving(rank, folder, work, *args):
    server, address = serve_store()
    _SERVERS.append(server)
    return work(address, *args)


def on_all(work, items):
    """Call ``work`` with each item at the same time. Return what each gave or raised."""
    with ThreadPoolExecutor(len(items)) as pool:
        futures = [pool.submit(work, item) for item in items]
    return [future.exception() or future.result() for future in futures]


def connect_all(size, address):
    """Return each rank's ``Connections``."""
    barrier, values, own = threading.Barrier(size, timeout=300), [None] * size, threading.local()

    def gather(gathered, value):
        values[own.rank] = value
        barrier.wait()
        gathered[:] = values
        barrier.wait()

    def connect(rank):
        own.rank = rank
        return store.connect()

    group = dict(get_rank=lambda: own.rank, get_world_size=lambda: size, all_gather_object=gather)
    find_store = mock.patch.object(store, "_find_store", lambda: (*address, 600))
    with mock.patch.multiple(dist, **group), find_store:
        return on_all(connect, range(size))


def without_threads(connections, timeout=300, announce=print):
    """Return coordinators whose hearts beat only in ``pass_a_second``."""
    with mock.patch.multiple(Heartbeat, _listen=lambda self: None, _reap=lambda self: None):
        return [RankCoordinator(own, timeout, announce) for own in connections]


def pass_a_second(ranks):
    """Do what the heartbeats do in a second, one rank at a time."""
    for _ in range(_TICKS_PER_BEAT):
        for rank in ranks:
            rank._heartbeat._poll()


class Counted:
    """Stands for a store, and notes each call as its name and its first argument."""

    def __init__(self, inner, calls):
        self._inner = inner
        self._calls = calls

    def __getattr__(self, name):
        def call(*args):
            self._calls.append((name, args[0] if args else None))
            return getattr(self._inner, name)(*args)

        return call


def count_requests(clients):
    """Return a list that gets each call which these ``StoreClient``s make of torch."""
    calls = []
    for client in clients:
        client._store, client._texts = Counted(client._store, calls), Counted(client._texts, calls)
    return calls
