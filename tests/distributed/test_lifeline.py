"""A closed connection names a dead rank at once, and harms no rank that lives."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from mmguard.distributed.store import connect
from tests.distributed.simulated import connect_all, pass_a_second, without_threads
from tests.support.ranks import launch

pytestmark = [pytest.mark.core, pytest.mark.mmdet2, pytest.mark.torch_new]


def watch_rank_2(address, events):
    """Give what rank 1 makes of it in 45 seconds, and then of 10 in which rank 2 is silent."""
    connections, announced = connect_all(5, address), []
    ranks = without_threads(connections, announce=announced.append)
    watcher, heart = ranks[1], ranks[1]._heartbeat
    pass_a_second(ranks)
    if "closed" in events:
        connections[2].lifeline.close()
        while not connections[1].lifeline.error:  # gloo's thread has to see it
            time.sleep(0.01)
            connections[1].lifeline.probe()
        connections[1].lifeline.error = ""
    if "left" in events:
        ranks[2]._heartbeat.leave(connections[2].main)
    beating = [watcher] if "silent" in events else [ranks[2], watcher]
    for second in range(55):
        pass_a_second(beating if second < 45 else [watcher])
        if heart.cause:
            return heart.cause.code, heart.cause.location.ranks, second < 5
    return [finding.code for finding in announced]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ("closed, silent", ("rank-lost", (2,), True)),
        ("silent", []),  # it holds the GIL
        ("closed", ["guard-limited"]),  # by a firewall
        ("closed, silent, left", []),  # for a stop that all ranks have agreed on
    ],
)
def test_what_a_rank_makes_of_its_neighbour(events, expected, simulate):
    assert simulate(watch_rank_2, events) == expected


def make_a_group_after_the_guard(rank, folder):
    """Torch names a group by a count of all groups so far."""
    c10d = dist.distributed_c10d
    world = getattr(c10d, "_world", None)

    def count():
        return world.group_count if world else c10d._group_count

    groups = count()
    connections = connect()
    added = count() - groups
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group())
    return connections.lifeline_error, added, count() - groups, total.item()


def test_the_users_groups_keep_their_numbers(tmp_path):
    outcomes = launch(2, tmp_path, make_a_group_after_the_guard)
    assert [outcome.value for outcome in outcomes] == [("", 0, 1, 2)] * 2


def die_and_leave_a_child(rank, folder):
    """The child stands for a dataloader's worker that hangs. It stays until rank 0 has finished."""
    lifeline, finished = connect().lifeline, folder / "finished"
    deadline = time.monotonic() + 30
    if rank == 1:
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        while not finished.exists() and time.monotonic() < deadline + 10:
            time.sleep(0.05)
        os._exit(0)
    while not lifeline.error and time.monotonic() < deadline:
        time.sleep(0.05)
        lifeline.probe()
    finished.touch()
    return bool(lifeline.error)


def test_a_child_that_outlives_its_rank_does_not_hide_the_death(tmp_path):
    assert launch(2, tmp_path, die_and_leave_a_child, wait_for=[0])[0].value is True
