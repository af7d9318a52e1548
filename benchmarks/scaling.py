"""How the cost of agreeing grows with the ranks.

The ranks are threads of one process on one core, each with real connections on loopback. The store
has a process of its own. Figures are CPU time, of the store and of all ranks together.

The peer is the vote in the store, on which ranks fall back behind a firewall. A store that polls
its sockets serves all that are ready in one pass. So the peer is timed at its best, with all ranks
arriving at once, and at its worst, one by one. The heartbeats too come one by one: in training,
with two votes a second, and in a wait with none, as for validation.
"""

from __future__ import annotations

import argparse
import json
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
from mmguard.distributed.store_vote import StoreVote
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
    ballot = json.dumps(BALLOT.dump())
    for turn in turns:
        for own in connections:  # a rank's wait is put off until all have voted
            StoreVote(own.main, own.rank, own.size, lambda key: []).exchange(ballot, turn)
        for own in connections[:-1]:
            own.main.read(f"result/{turn}")


def beat(ranks: Sequence[RankCoordinator], seconds: int, is_training: bool) -> None:
    for _ in range(seconds):
        pass_a_second(ranks, is_training)


def measure(size: int, repeats: int, cores: set[int]) -> str:
    pipe, far_end = multiprocessing.Pipe()
    os.sched_setaffinity(0, {min(cores)})
    server = multiprocessing.get_context("spawn").Process(
        target=serve, args=(far_end,), daemon=True
    )
    server.start()
    os.sched_setaffinity(0, {max(cores)})

    def clocks() -> tuple[float, float]:
        pipe.send(True)
        return pipe.recv(), time.process_time()

    def cost(work: Callable[..., None], *args: Any, count: int) -> list[str]:
        before = clocks()
        work(*args)
        return [f"{1000 * (new - old) / count:.2f} ms" for old, new in zip(before, clocks())]

    connections, few = connect_all(size, pipe.recv()), max(2, repeats // 10)
    assert all(own.tree for own in connections)
    ranks = without_threads(connections)
    peers = without_threads([own._replace(tree=None) for own in connections])
    tree = cost(vote_at_once, ranks, repeats, count=repeats)
    best = cost(vote_at_once, peers, repeats, count=repeats)
    worst = cost(vote_one_by_one, connections, range(repeats, repeats + few), count=few)
    training, waiting = (cost(beat, ranks, 4, flag, count=4) for flag in (True, False))
    pipe.send(False)
    server.join()
    return (
        f"{size} ranks. A vote: store {tree[0]}, ranks {tree[1]}. "
        f"The peer: store {best[0]} to {worst[0]}, ranks {best[1]}. "
        f"A second of heartbeats: store {training[0]} in training, {waiting[0]} in a wait."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[8, 64, 256])
    parser.add_argument("--ballots", type=int, default=20000, help="of all ranks, for each figure")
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
