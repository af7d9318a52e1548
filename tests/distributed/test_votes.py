"""Votes among simulated ranks: what they give, what they cost, and what a bad network does.

Each runs in a process of its own, which a heartbeat may end.
"""

import os
import socket
import struct
import threading
from unittest import mock

import pytest

from mmguard.distributed import heartbeat, links, store
from mmguard.distributed.announcements import Announcements
from mmguard.distributed.ballots import Ballot
from mmguard.distributed.collective_log import CollectiveCall
from mmguard.distributed.coordinator import RankCoordinator
from mmguard.distributed.rank_faults import guard_off
from mmguard.distributed.tree_vote import FAN_OUT, relatives
from mmguard.old_torch.before_1_12 import IntegerTexts
from tests.distributed.simulated import (
    Counted,
    connect_all,
    count_requests,
    on_all,
    pass_a_second,
    without_threads,
)

pytestmark = pytest.mark.core
BALLOT = Ballot(1, "the loss", keys=["loss_cls", "loss_bbox"])


@pytest.mark.parametrize("fan_out", [1, 2, FAN_OUT])
def test_the_tree_lists_the_ranks_in_order(fan_out):
    def walk(rank, parent, size):
        own_parent, children = relatives(rank, size, fan_out)
        assert own_parent == parent and len(children) <= fan_out
        return [rank, *(below for child in children for below in walk(child, rank, size))]

    for size in [*range(1, 40), 100]:
        assert walk(0, None, size) == list(range(size))


def test_the_tree_is_shallow():
    def depth(rank, size):
        return 1 + depth(relatives(rank, size)[0], size) if rank else 0

    deepest = [max(depth(rank, size) for rank in range(size)) for size in (17, 273, 4369)]
    assert deepest == [1, 2, 3]


def ballots_for(size):
    """Alike; alike at both ends; all different; too long for one read; with a finding."""
    return [
        [BALLOT] * size,
        [BALLOT._replace(dropped=int(rank in (3, 4))) for rank in range(size)],
        [BALLOT._replace(figures=[rank, "a\nb é"]) for rank in range(size)],
        [BALLOT._replace(figures=["x" * 10**6 * (rank == 5)]) for rank in range(size)],
        [BALLOT._replace(fault=guard_off(rank) if rank == 2 else None) for rank in range(size)],
    ]


def are_votes_right(connections):
    def plain(ballots):
        return [[list(part) for part in (b.keys, b.figures, [b.dropped, b.fault])] for b in ballots]

    ranks, verdicts = without_threads(connections), []
    for cast in ballots_for(len(ranks)):
        results = on_all(lambda pair: pair[0].vote(pair[1]), list(zip(ranks, cast)))
        are_alike = all(ballot == cast[0] for ballot in cast)
        verdicts += [plain(r) == plain(cast) and (r[0] is r[-1]) == are_alike for r in results]
    return all(verdicts)


def vote_behind(address, blocked, is_old):
    def dial(address, name):
        return None if name.endswith(blocked) else links.dial(address, name)

    with mock.patch.object(store, "dial", dial), mock.patch.object(links, "_CONNECTING", 30):
        stock = store.is_get_safe
        with mock.patch.object(store, "is_get_safe", lambda version: stock(version) and not is_old):
            connections = connect_all(7, address, fan_out=2)
    assert not is_old or isinstance(connections[0].main._texts, IntegerTexts)
    return [bool(own.tree) for own in connections], are_votes_right(connections)


@pytest.mark.parametrize(
    ("blocked", "is_old"), [((), False), (("votes 5",), False), (("lifeline 2",), True)]
)
def test_all_get_all_ballots_by_the_tree_or_else_by_the_store(blocked, is_old, simulate):
    assert simulate(vote_behind, blocked, is_old) == ([not blocked] * 7, True)


def is_open(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def vote_among_strays(address):
    strays, addresses = [], []

    def call_first(rank, gathered):
        if rank == 0 and not addresses:
            addresses.extend(offer.address for offer in gathered)
            for words in (None, b"", b"GET / HTTP/1.1\r\n", b"other-job votes 1".ljust(99)):
                for target in addresses:
                    strays.append(socket.create_connection(target))
                    strays.pop().close() if words is None else strays[-1].sendall(words)

    connections = connect_all(7, address, 2, call_first)
    has_tree, is_right = all(own.tree for own in connections), are_votes_right(connections)
    for stray in strays:
        stray.close()
    is_cut = any(own.lifeline.is_cut() for own in connections)
    return has_tree, is_right, is_cut, any(map(is_open, addresses))


def test_a_stray_connection_is_no_rank_and_no_port_stays_open(simulate):
    assert simulate(vote_among_strays) == (True, True, False, False)


def vote_with_a_wrong_address(address):
    with socket.socket() as stranger:
        stranger.bind(("127.0.0.1", 0))
        stranger.listen(8)

        def mislead(rank, gathered):
            if hasattr(gathered[0], "address"):
                gathered[1] = gathered[1]._replace(address=stranger.getsockname())

        with mock.patch.object(links, "_CONNECTING", 0.3):
            connections = connect_all(7, address, 2, mislead)
        stranger.accept()[0].shutdown(socket.SHUT_WR)
        is_cut = any(own.lifeline.is_cut() for own in connections)
    return any(own.tree for own in connections), are_votes_right(connections), is_cut


def test_another_program_at_a_ranks_address_is_not_taken_for_it(simulate):
    assert simulate(vote_with_a_wrong_address) == (False, True, False)


def count_costs(address, size):
    connections = connect_all(size, address, fan_out=3)
    ranks = without_threads(connections, timeout=1)
    in_store = without_threads([own._replace(tree=None) for own in connections])
    requests = count_requests([c for own in connections for c in (own.main, own.heartbeat)])
    messages, costs = [], {}
    for own in connections:
        own.tree._links = {peer: Counted(end, messages) for peer, end in own.tree._links.items()}

    def note(name, keys=""):
        """The chunks in which an old torch needs a value are left out."""
        costs[name] = sum(keys in key and "#" not in key for c, key in requests if c != "wait")
        requests.clear()

    on_all(lambda rank: rank.vote(BALLOT), in_store)
    note("store vote")
    on_all(lambda rank: rank.vote(BALLOT), ranks)
    note("vote")
    sent = [len(data) for name, data in messages if name == "send"]
    costs.update(messages=len(sent), longest=max(sent))
    pass_a_second(ranks, is_training=True)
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


@pytest.mark.parametrize("size", [16, 48])
def test_requests_and_messages_grow_no_faster_than_the_ranks(size, simulate):
    costs = simulate(count_costs, size)
    assert costs["store vote"] >= 3 * size and costs["vote"] == 0
    assert costs["messages"] == 2 * (size - 1) and costs["longest"] < 100
    assert 0 < costs["second"] <= 6 * min(size, 32)
    assert costs["logs"] == {2} and costs["skip"] <= 5 * size + 25
    assert 3 * size <= costs["stall"] <= 10 * size


def hear_in_a_large_job(address):
    """Rank 0 alone runs, as one of 1,024. Give the seconds until it has obeyed, and has heard."""
    own, other = connect_all(2, address)
    (rank,), news = without_threads([own._replace(size=1024)]), Announcements(other.main, 1024)
    without_threads([other])
    pass_a_second([rank], is_training=True)
    seconds = []
    for publish, has_arrived in [
        (lambda: news.publish_halt(rank.status.round), lambda: rank.collectives.frozen),
        (lambda: news.publish_cause(guard_off(1)), lambda: rank._heartbeat.cause),
    ]:
        publish()
        seconds.append(0)
        while not has_arrived():
            pass_a_second([rank])
            seconds[-1] += 1
    return seconds


def test_news_arrives_within_two_beats_however_large_the_job(simulate):
    assert simulate(hear_in_a_large_job) == [2, 2]


def vote_after(address, event):
    """Rank 2 has rank 1 for its parent, and is a leaf."""
    heartbeat._NEWS_WAIT, heartbeat._BEAT_WAIT, heartbeat._TICK = 0.2, 1.0, 0.04
    connections = connect_all(7, address, fan_out=2)
    ranks = on_all(lambda own: RankCoordinator(own, 300, lambda cause: None), connections)
    link = connections[2].tree._links[1]
    if event == "reset":
        link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    if event == "switched off":
        ranks[2].switch_off()
    elif event == "silent":
        ranks[2]._heartbeat.stop()
    link.close()
    errors = on_all(lambda rank: rank.vote(BALLOT), ranks[:2] + ranks[3:])
    on_all(lambda rank: rank._heartbeat.stop(), ranks)
    return [f"{type(error).__name__}: {error}" for error in errors]


@pytest.mark.parametrize(
    ("event", "words"),
    [
        ("reset", "PeerGuardOff: the guard's connection between ranks 1 and 2 broke"),
        ("closed", "PeerGuardOff: the guard's connection between ranks 1 and 2 broke"),
        ("switched off", "PeerGuardOff: the guard failed on rank 2"),
        ("silent", "PeerFailed: the lost connection to rank 2"),
    ],
)
def test_a_broken_link_ends_every_wait_alike(event, words, simulate):
    errors = simulate(vote_after, event)
    assert [error[: len(words)] for error in errors] == [words] * 6


def wait_in_the_store(address):
    connections = [own._replace(tree=None) for own in connect_all(3, address)]
    first, *others = on_all(lambda own: RankCoordinator(own, 300, print), connections)
    threading.Timer(0.1, first.switch_off).start()
    errors = on_all(lambda rank: rank.vote(BALLOT), others)
    return [f"{type(error).__name__}: {error}" for error in errors]


def test_a_cause_ends_a_vote_in_the_store_too(simulate):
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


def count_links_in_a_child(address):
    connections = connect_all(3, address)
    ends = [end for own in connections for end in own.tree._links.values()]
    child = os.fork()
    if not child:
        os._exit(sum(end.fileno() >= 0 for end in ends))
    return sum(end.fileno() >= 0 for end in ends), os.waitpid(child, 0)[1]


def test_a_forked_worker_keeps_no_link_open(simulate):
    assert simulate(count_links_in_a_child) == (4, 0)
