"""Votes among simulated ranks: what they give, what they cost, and what ends a wait.

Each runs in a process of its own, which a heartbeat may end.
"""

import signal
import threading
import time
from unittest import mock

import pytest

from mmguard.distributed import heartbeat, store
from mmguard.distributed.ballots import Ballot
from mmguard.distributed.collective_log import CollectiveCall
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.distributed.rank_faults import guard_off
from mmguard.old_torch.before_1_9 import DELETES_KEYS_QUICKLY
from mmguard.old_torch.before_1_12 import IntegerTexts
from tests.distributed.simulated import (
    connect_all,
    count_requests,
    on_all,
    pass_a_second,
    without_threads,
)

pytestmark = [pytest.mark.core, pytest.mark.mmdet2, pytest.mark.torch_new]
BALLOT = Ballot(1, "the loss", keys=["loss_cls", "loss_bbox"])


def ballots_for(size):
    """Alike; alike at both ends; all different; very long; with a finding."""
    return [
        [BALLOT] * size,
        [BALLOT._replace(dropped=int(rank in (3, 4))) for rank in range(size)],
        [BALLOT._replace(figures=[rank, "a\nb é"]) for rank in range(size)],
        [BALLOT._replace(figures=["x" * 10**6 * (rank == 5)]) for rank in range(size)],
        [BALLOT._replace(fault=guard_off(rank) if rank == 2 else None) for rank in range(size)],
    ]


def are_votes_right(address, is_old):
    stock = store.is_get_safe
    with mock.patch.object(store, "is_get_safe", lambda version: stock(version) and not is_old):
        connections = connect_all(7, address)
    assert not is_old or isinstance(connections[0].main._texts, IntegerTexts)

    def plain(ballots):
        return [[list(part) for part in (b.keys, b.figures, [b.dropped, b.fault])] for b in ballots]

    ranks, verdicts = without_threads(connections), []
    for cast in ballots_for(len(ranks)):
        results = on_all(lambda pair: pair[0].vote(pair[1]), list(zip(ranks, cast)))
        verdicts += [plain(result) == plain(cast) for result in results]
    return verdicts


@pytest.mark.parametrize("is_old", [False, True])
def test_all_get_all_ballots(is_old, simulate):
    assert simulate(are_votes_right, is_old) == [True] * 35


def count_keys(address):
    connections = connect_all(3, address)
    ranks, counts = without_threads(connections), []
    for _ in range(2):
        on_all(lambda rank: [rank.vote(BALLOT) for _ in range(20)], ranks)
        counts.append(connections[0].main._store.num_keys())
    return counts


@pytest.mark.skipif(not DELETES_KEYS_QUICKLY, reason="keys stay on torch 1.8")
def test_the_store_does_not_grow_with_the_votes(simulate):
    early, late = simulate(count_keys)
    assert early == late


def count_costs(address, size):
    connections = connect_all(size, address)
    ranks = without_threads(connections, timeout=1)
    requests = count_requests([c for own in connections for c in (own.main, own.heartbeat)])
    costs = {}

    def note(name, keys=""):
        """The chunks in which an old torch needs a value are left out."""
        costs[name] = sum(keys in key and "#" not in key for c, key in requests if c != "wait")
        requests.clear()

    on_all(lambda rank: rank.vote(BALLOT), ranks)
    note("vote")
    pass_a_second(ranks)
    note("second")

    call = CollectiveCall("all_reduce", [[1]], "float32", "cpu")
    for rank in ranks:
        rank.collectives.entries = [call] * (rank.rank % 3)
    costs["logs"] = set(on_all(lambda rank: len(rank._longest_log()), ranks))
    note("skip")

    for rank in ranks:
        rank.enter_step()
    for _ in range(6):
        requests.clear()
        pass_a_second(ranks)
    note("stall", keys="beat/")
    return costs


@pytest.mark.parametrize("size", [8, 24])
def test_requests_grow_no_faster_than_the_ranks(size, simulate):
    costs = simulate(count_costs, size)
    assert 3 * size <= costs["vote"] <= 3 * size + 4
    assert costs["second"] == 12 * size
    assert costs["logs"] == {2} and costs["skip"] <= 5 * size + 4
    assert 3 * size <= costs["stall"] <= 10 * size


def halt_three_times(address):
    """Rank 1 is still in the last vote when rank 0 halts. Give the length of each longest log."""
    first, second = ranks = without_threads(connect_all(2, address))
    call, lengths = CollectiveCall("all_reduce", [[1]], "float32", "cpu"), []
    for length in (2, 0, 3):
        on_all(lambda rank: rank.vote(BALLOT), ranks)
        second.status.round -= 1
        leaving = threading.Thread(target=lambda: lengths.append(len(first._longest_log())))
        leaving.start()
        while first.status.awaited is None:
            time.sleep(0.01)
        pass_a_second([second])
        assert not second.collectives.frozen
        second.status.round += 1
        second.collectives.entries = [call] * length
        pass_a_second([second])
        leaving.join()
    return lengths


def test_a_halt_freezes_only_the_log_of_its_own_step(simulate):
    assert simulate(halt_three_times) == [2, 0, 3]


def vote_under_signals(address):
    """A dataloader's worker sends one when it ends."""
    first, second = without_threads(connect_all(2, address))
    received, main = [], threading.get_ident()
    signal.signal(signal.SIGCHLD, lambda *args: received.append(True))

    def come_late():
        while first.status.awaited is None:
            time.sleep(0.01)
        for _ in range(20):
            time.sleep(0.01)
            signal.pthread_kill(main, signal.SIGCHLD)
        second.vote(BALLOT._replace(dropped=1))

    threading.Thread(target=come_late).start()
    return [ballot.dropped for ballot in first.vote(BALLOT)], any(received)


def test_a_signal_does_not_end_a_wait(simulate):
    assert simulate(vote_under_signals) == ([0, 1], True)


def wait_in_the_store(address):
    connections = connect_all(3, address)
    first, *others = on_all(lambda own: RankCoordinator(own, 300, print), connections)
    threading.Timer(0.1, first.switch_off).start()
    errors = on_all(lambda rank: rank.vote(BALLOT), others)
    return [f"{type(error).__name__}: {error}" for error in errors]


def test_a_cause_ends_a_vote(simulate):
    assert simulate(wait_in_the_store) == ["PeerGuardOff: the guard failed on rank 0"] * 2


def finish_during_a_request(address):
    connections = connect_all(2, address)
    is_inside, is_done = threading.Event(), threading.Event()

    def slow_poll(self):
        if self._rank == 0:
            is_inside.set()
            is_done.wait(0.2)
            is_done.set()

    with mock.patch.object(heartbeat.Heartbeat, "_poll", slow_poll):
        ranks = [RankCoordinator(own, 300, print) for own in connections]
        is_inside.wait()
        return on_all(lambda rank: rank.finish(0), ranks), is_done.is_set()


def test_the_heartbeat_is_out_of_torch_when_the_run_has_finished(simulate):
    assert simulate(finish_during_a_request) == ([None, None], True)
