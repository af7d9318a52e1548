"""What it costs ranks to agree, with no model in the way.

An iteration holds two votes, and notes each collective of its forward pass in a log. The peer is
the usual way to agree: an all-reduce of one flag on a gloo group of its own, which would be needed
twice an iteration and before every one of those collectives. Figures are medians of CPU time,
summed over the ranks. That includes the threads of the store and of gloo.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from mmguard.distributed.ballots import Ballot
from mmguard.distributed.collective_log import CollectiveLog
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.distributed.store import connect
from mmguard.patches import Patches
from tests.support.ranks import launch

SYNC_BN_LAYERS = 100


def measure(rank: int, folder: Path, rounds: int) -> dict[str, float]:
    coordinator, group = RankCoordinator(connect(), 300, print), dist.new_group(backend="gloo")
    flag, ballot = torch.zeros(1), Ballot(1, "the loss", keys=("loss_cls", "loss_bbox"))
    collectives = CollectiveLog()
    collectives.is_open = True

    def note() -> None:
        with Patches() as patches:
            patches.set(dist, "all_reduce", lambda tensor: None)  # time only the noting
            collectives.watch(patches, print)
            for _ in range(SYNC_BN_LAYERS):
                dist.all_reduce(flag)
        collectives.clear()

    works = dict(
        vote=lambda: coordinator.vote(ballot), peer=lambda: dist.all_reduce(flag, group=group)
    )
    works.update(collectives=note)
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            start = time.process_time()
            for _ in range(10):
                work()
            times[name].append((time.process_time() - start) / 10)
    coordinator.finish(0)
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[2])
    parser.add_argument("--rounds", type=int, default=50)
    options = parser.parse_args()
    for size in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            ranks = [own.value for own in launch(size, Path(folder), measure, options.rounds)]
        ms = {name: sum(own[name] for own in ranks) for name in ranks[0]}
        ours, gated = 2 * ms["vote"] + ms["collectives"], (2 + SYNC_BN_LAYERS) * ms["peer"]
        vote = f"{ms['vote']:.3f} ms, {ms['vote'] / ms['peer']:.2f} of the peer's"
        print(
            f"{size} ranks: a vote {vote}. "
            f"An iteration with {SYNC_BN_LAYERS} SyncBN layers {ours:.2f} ms, "
            f"{ours / gated:.3f} of the peer's.",
            flush=True,
        )


if __name__ == "__main__":
    main()
