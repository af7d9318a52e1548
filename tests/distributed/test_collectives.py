"""Which calls of ``torch.distributed`` the guard stands in front of."""

import inspect
import re
import signal
import threading
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from mmguard.distributed.collective_log import CollectiveLog, collectives
from mmguard.patches import Patches

pytestmark = [pytest.mark.core, pytest.mark.mmdet2, pytest.mark.torch_new]

# These take a group, but only ask about it, manage it, or involve two of its ranks.
NO_COLLECTIVES = re.compile(
    r"get_\w+|i?(send|recv)(_object_list)?|destroy_process_group|new_subgroups|shrink_group"
    r"|_coalescing_manager|_rank_not_in_group|_time_estimator"
)


def test_every_function_that_takes_a_group_is_known():
    functions = {name: f for name, f in vars(dist).items() if callable(f) and inspect.isfunction(f)}
    with_group = {
        name for name, f in functions.items() if "group" in inspect.signature(f).parameters
    }
    expected = {name for name in with_group if not NO_COLLECTIVES.fullmatch(name)}
    assert set(collectives()) == expected | {"_broadcast_coalesced"}


@pytest.fixture
def watched(monkeypatch):
    """A log that is open, and the names before which it has voted."""
    for name in ("all_reduce", "all_gather_single", "barrier"):
        monkeypatch.setattr(dist, name, lambda *args, **kwargs: None, raising=False)
    monkeypatch.setattr(dist, "shuffle", lambda tensor, async_op=False: None, raising=False)
    log, votes = CollectiveLog(), []
    log.is_open = True
    with Patches() as patches:
        log.watch(patches, votes.append)
        yield log, votes


def test_syncbn_is_noted_and_what_is_unknown_waits_for_a_vote(watched):
    log, votes = watched
    dist.all_gather_single(torch.ones(2), torch.ones(1), None, async_op=False)
    dist.shuffle(torch.ones(1))
    dist.all_gather_single(renamed=torch.ones(2))
    assert [entry.name for entry in log.entries] == ["all_gather_single"]
    assert votes == ["shuffle", "all_gather_single"]


def test_another_threads_collectives_are_left_alone(watched):
    log, votes = watched
    thread = threading.Thread(target=lambda: (dist.barrier(), dist.all_reduce(torch.ones(1))))
    thread.start()
    thread.join()
    assert (log.entries, votes) == ([], [])


def test_a_signal_handlers_barrier_is_left_alone(watched):
    _, votes = watched
    before = signal.signal(signal.SIGUSR1, lambda *args: votes.append(dist.barrier()))
    try:
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        dist.barrier()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert votes == [None, "barrier"]


@pytest.mark.parametrize(("world_size", "expected"), [(1, ["all_reduce"]), (2, [])])
def test_a_subgroups_collective_waits_for_no_other_rank(world_size, expected, watched, monkeypatch):
    _, votes = watched
    monkeypatch.setattr(dist, "get_world_size", lambda: world_size)
    dist.all_reduce(torch.ones(1), group=Mock(spec=dist.ProcessGroup, size=lambda: 1))
    dist.all_reduce(torch.ones(1), group=dist.GroupMember.NON_GROUP_MEMBER)
    assert votes == expected
