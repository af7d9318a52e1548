"""The store is used only by calls that leave the heap whole, and outlives a writer's death."""

import ctypes
import os
import random
import resource
import signal
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mmguard.distributed import announcements
from mmguard.distributed.announcements import publish_cause, read_cause
from mmguard.distributed.rank_faults import guard_off
from mmguard.distributed.store import connect
from mmguard.distributed.store_client import StoreClient
from mmguard.old_torch.before_1_12 import is_get_safe
from tests.distributed.simulated import Counted, on_all, serve_store
from tests.support.ranks import free_port, launch

pytestmark = [pytest.mark.core, pytest.mark.mmdet2, pytest.mark.torch_new]
TORCH = tuple(map(int, torch.__version__.split(".")[:2]))
LONG = [[random.Random(seed).getrandbits(400), seed] for seed in range(3)]


class Died(Exception):
    pass


class Interrupted:
    """A store that calls ``action`` before its request number ``at``, counted from 0."""

    def __init__(self, store, at, action):
        self._store, self._left, self._action = store, at, action

    def __getattr__(self, name):
        self._left -= 1
        if self._left == -1:
            self._action()
        return getattr(self._store, name)


def die():
    raise Died


@pytest.fixture(scope="module")
def server():
    return serve_store()


@pytest.fixture
def client(server, request):
    def make(prefix=""):
        store = dist.TCPStore(*server[1], -1, False, timedelta(seconds=60))
        return StoreClient(store, f"{request.node.name}/{prefix}", can_get=False)

    return make


def misuse(rank, folder, call):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    store, _ = serve_store()
    store.set("key", "value")
    if call == "malloc":
        ctypes.CDLL(None).PyObject_Malloc(8)  # a call through CDLL releases the GIL
    elif call == "get":
        store.get("key")
    else:
        store.compare_set("key", "value", "other")


@pytest.mark.parametrize(
    ("call", "is_unsafe"),
    [
        ("malloc", True),
        ("get", not is_get_safe(torch.__version__)),
        *[("compare_set", TORCH < (2, 4))] * (TORCH > (1, 8)),
    ],
)
def test_a_rank_in_a_test_aborts_if_it_allocates_without_the_gil(call, is_unsafe, tmp_path):
    (outcome,) = launch(1, tmp_path, misuse, call)
    assert outcome.exit_code == (-signal.SIGABRT if is_unsafe else 0)
    assert ("without holding the GIL" in outcome.output) == is_unsafe


def test_the_versions_whose_get_is_safe():
    unsafe = ["1.8.0.post3", "1.9.1+cu111", "1.11.0", "1.12.0a0+2c916ef", "1.12.0.dev20220301"]
    safe = ["1.12.0", "1.12.0+cu113", "1.13.0a0+d321be6", "2.1.2", "2.10.0"]
    assert list(filter(is_get_safe, unsafe + safe)) == safe


def test_values_come_back_from_integers(client):
    writer, reader = client(), client()
    calls = []
    reader._store = reader._texts._store = Counted(reader._store, calls)
    for value in [None, 0, -1, "", [], "12345", "123456", "\0é", *LONG, "x" * 10**5, "="]:
        writer.write("key", value)
        writer.read_number("sync")  # a write has no answer
        assert reader.read("key") == value
    assert {name for name, _ in calls} == {"wait", "add"}


def test_a_read_waits_for_its_key(client):
    writer, reader = client(), client()
    threading.Timer(0.05, writer.write, ("key", LONG[0])).start()
    assert reader.read("key") == LONG[0]


@pytest.mark.skipif(TORCH < (1, 9), reason="keys stay on torch 1.8")
def test_erasing_a_value_leaves_no_key(client):
    own = client()
    before = own._store.num_keys()
    own.write("key", LONG[0])
    assert own._store.num_keys() > before + 2
    own.erase("key")
    assert own._store.num_keys() == before


@pytest.mark.parametrize("at", [0, 1, 5])
def test_a_writer_that_dies_leaves_its_last_value(at, client):
    writer = client()
    writer.write("key", LONG[0])
    writer._store = writer._texts._store = Interrupted(writer._store, at, die)
    with pytest.raises(Died):
        writer.write("key", LONG[1])
    writer.read_number("sync")
    assert client().read("key") == LONG[0]


@pytest.mark.parametrize("writes", [1, 2])
def test_a_reader_that_is_overtaken_gets_a_whole_value(writes, client):
    writer, reader = client(), client()

    def overtake():
        for value in LONG[1 : 1 + writes]:
            writer.write("key", value)
        writer.read_number("sync")

    writer.write("key", LONG[0])
    reader._store = reader._texts._store = Interrupted(reader._store, 4, overtake)
    assert reader.read("key") == (LONG[0] if writes == 1 else LONG[2])


def test_of_many_causes_one_holds(client, monkeypatch):
    monkeypatch.setattr(announcements, "_LEASE", 60)  # none dies here, however busy the machine is
    clients = [client() for _ in range(8)]
    held = on_all(lambda rank: publish_cause(clients[rank], guard_off(rank)), range(8))
    cause = read_cause(client())
    assert held == [cause] * 8 and cause in map(guard_off, range(8))


def test_a_cause_gets_out_wherever_an_earlier_writer_died(client, monkeypatch):
    monkeypatch.setattr(announcements, "_LEASE", 0.01)
    counted, calls = client("counted"), []
    counted._store = counted._texts._store = Counted(counted._store, calls)
    publish_cause(counted, guard_off(0))
    last_write = max(at for at, (name, _) in enumerate(calls) if name == "set")
    winners = []
    for at in (1, 2, 3, last_write, last_write + 1):
        dying, second, onlooker = (client(f"{at}/") for _ in range(3))
        dying._store = dying._texts._store = Interrupted(dying._store, at, die)
        with pytest.raises(Died):
            publish_cause(dying, guard_off(0))
        dying.read_number("sync")
        winners.append(publish_cause(second, guard_off(1)))
        assert read_cause(onlooker) == winners[-1]
    assert winners == [guard_off(1)] * 4 + [guard_off(0)]


@pytest.mark.skipif(not is_get_safe(torch.__version__), reason="needs torch 1.12")
def test_where_get_is_safe_a_value_takes_one_call(server):
    calls = []
    own = StoreClient(Counted(server[0], calls), "plain/")
    own.write("key", LONG)
    assert own.read("key") == LONG
    assert [name for name, _ in calls] == ["set_timeout", "set", "get"]


def connect_as_on_torch_1_10(rank, folder, port):
    """Up to 1.12, the default store hides its address. Detectron2 starts the group in this way."""
    dist.destroy_process_group()
    del os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=1, rank=0)
    opaque = mock.Mock(spec=[], __class__=dist.PrefixStore)
    dist.distributed_c10d._get_default_store = lambda: opaque
    with mock.patch("mmguard.distributed.store.Lifeline"):  # one rank has no neighbour
        return connect().main.add("key", 3)


def test_the_store_is_found_without_master_addr(tmp_path):
    (outcome,) = launch(1, tmp_path, connect_as_on_torch_1_10, free_port())
    assert outcome.value == 3
