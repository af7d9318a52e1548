"""How the cost of agreeing grows with the ranks.

The ranks are threads of one process on one core, each with real connections on loopback. The store
has a process of its own. Figures are the store's CPU time, as its one thread sets the limit.

Before torch 2.4, the store polls all its sockets, and serves those that are ready in one pass. So a
vote is timed at its best, with all ranks arriving at once, and at its worst, one by one. The
heartbeats too come one by one.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import sys
import time
from multiprocessing.connection import Connection
from typing import Any, Callable, Sequence

import torch

from mmguard.distributed.ballots import Ballot
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.distributed.store import Connections
from mmguard.distributed.store_vote import VOTES, cast, result_key
from tests.distributed.simulated import (
    connect_all,
    on_all,
    pass_a_second,
    serve_store,
    without_threads,
)

BALLOT = Ballot(1, "the loss", keys=("loss_cls", "loss_bbox"))


def serve(pipe: Connection) -> None:
    _store, address = serve_store()
    pipe.send(address)
    while pipe.recv():
        pipe.send(time.process_time())


def vote_at_once(ranks: Sequence[RankCoordinator], votes: int) -> None:
    counts = on_all(lambda rank: sum(len(rank.vote(BALLOT)) for _ in range(votes)), ranks)
    assert counts == [votes * len(ranks)] * len(ranks)


def vote_one_by_one(connections: Sequence[Connections], turns: range) -> None:
    for turn in turns:
        for own in connections:  # a rank's wait is put off until all have voted
            cast(own.main, own.rank, own.size, VOTES, turn, BALLOT.dump())
        for own in connections[:-1]:
            own.main.read(result_key(VOTES, turn))


def measure(size: int, repeats: int, cores: set[int]) -> str:
    pipe, far_end = multiprocessing.Pipe()
    os.sched_setaffinity(0, {min(cores)})
    server = multiprocessing.get_context("spawn").Process(
        target=serve, args=(far_end,), daemon=True
    )
    server.start()
    os.sched_setaffinity(0, {max(cores)})

    def clock() -> float:
        pipe.send(True)
        return pipe.recv()

    def cost(work: Callable[..., None], *args: Any, count: int) -> str:
        before = clock()
        work(*args)
        return f"{1000 * (clock() - before) / count:.2f} ms"

    connections = connect_all(size, pipe.recv())
    assert not connections[0].lifeline_error, connections[0].lifeline_error
    ranks = without_threads(connections)
    best = cost(vote_at_once, ranks, repeats, count=repeats)
    worst = cost(vote_one_by_one, connections, range(repeats, 2 * repeats), count=repeats)
    beats = cost(pass_a_second, ranks, count=1)
    pipe.send(False)
    server.join()
    return f"{size} ranks. A vote: {best} to {worst}. A second of heartbeats: {beats}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[8, 32, 64])
    parser.add_argument("--ballots", type=int, default=2000, help="of all ranks, for each figure")
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.setswitchinterval(10)  # or each thread that waits for the GIL wakes 200 times a second
    cores = os.sched_getaffinity(0)
    print(f"torch {torch.__version__}")
    for size in options.ranks:
        print(measure(size, max(10, options.ballots // size), cores), flush=True)


if __name__ == "__main__":
    main()
