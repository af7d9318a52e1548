"""Collectives on a GPU, imitated on real gloo ranks: they are enqueued, and waited for later."""

import ctypes
import sys
import time
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mmguard.distributed.collective_log import CollectiveLog
from mmguard.distributed.coordinator import PeerFailed, RankCoordinator
from mmguard.distributed.step_votes import RankVotes
from mmguard.distributed.store import connect
from mmguard.findings import SkipStep
from mmguard.patches import Patches
from tests.support.ranks import launch


class OnGpu(torch.Tensor):
    is_cuda = True


class Stream:
    def __init__(self):
        self._all_reduce = dist.all_reduce
        self._queue = []

    def all_reduce(self, tensor, async_op=False):
        if not tensor.is_cuda:
            return self._all_reduce(tensor)
        self._queue.append(self._all_reduce(tensor, async_op=True))

    def synchronize(self):
        for work in self._queue:
            work.wait()

    def compiled_op(self):
        """Wait like ``.item()`` in one of mmcv's ops. A call through PyDLL keeps the GIL."""
        while not all(work.is_completed() for work in self._queue):
            ctypes.PyDLL(None).usleep(1000)


def drop_out_beside_a_compiled_op(rank, folder, async_op, waits):
    sys.setswitchinterval(1000)  # Python's lines too keep the GIL, as compiled code would
    stream = Stream()
    coordinator = RankCoordinator(connect(), 60 if waits else 0.9, print)
    votes = RankVotes(coordinator, 1, print)
    dist.all_reduce = stream.all_reduce
    torch.cuda.current_stream = lambda device: stream if waits else mock.Mock()
    coordinator.enter_step()
    votes.begin_forward()
    dist.barrier()
    try:
        with Patches() as patches, suppress(SkipStep):
            votes.watch_collectives(patches)
            if rank == 0:
                (folder / "begun").touch()
                dist.all_reduce(torch.ones(1).as_subclass(OnGpu), async_op=async_op)
                stream.compiled_op()
                votes.agree("the loss")
                return "went on"
            while not (folder / "begun").exists():
                time.sleep(0.01)
            time.sleep(0.3)
        votes.leave(None, is_own=rank == 1)
    except PeerFailed as error:
        return str(error)
    coordinator.finish(1)
    return "skipped"


@pytest.mark.parametrize("async_op", [False, True])
def test_a_rank_drops_out_while_another_would_wait_with_the_gil(async_op, tmp_path):
    outcomes = launch(2, tmp_path, drop_out_beside_a_compiled_op, async_op, True, patience=30)
    assert [outcome.value for outcome in outcomes] == ["skipped"] * 2


def test_without_the_wait_for_the_stream_that_is_a_deadlock(tmp_path):
    _, second = launch(2, tmp_path, drop_out_beside_a_compiled_op, False, False, wait_for=[1])
    assert second.value == "the lost connection to rank 0"


def test_only_an_asynchronous_collective_on_a_gpu_costs_a_vote(monkeypatch):
    stream, gated, log = mock.Mock(), [], CollectiveLog()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    on_cpu, on_gpu = torch.ones(1), torch.ones(1).as_subclass(OnGpu)
    for name in ("all_reduce", "all_gather"):
        monkeypatch.setattr(dist, name, lambda *args, **kwargs: None)
    log.is_open = True
    with Patches() as patches:
        log.watch(patches, gated.append)
        dist.all_reduce(on_cpu)
        dist.all_reduce(on_cpu, async_op=True)
        assert (len(log.entries), stream.synchronize.call_count) == (2, 0)
        dist.all_reduce(on_gpu)
        dist.all_gather([on_gpu], on_gpu, None, False)
        assert (len(log.entries), stream.synchronize.call_count, gated) == (4, 2, [])
        dist.all_reduce(on_gpu, dist.ReduceOp.SUM, None, True)
        dist.all_gather([on_gpu], on_gpu, async_op=True)
    assert (len(log.entries), gated) == (4, ["all_reduce", "all_gather"])


def find_devices(rank, folder):
    """No rank has called ``torch.cuda.set_device``, so the current GPU is the first."""
    current, gather, zeros = [0], dist.all_gather_object, torch.zeros

    @contextmanager
    def on_device(device):
        current.append(device.index)
        yield
        current.pop()

    def note_gather(*args):
        used.add(current[-1])
        with mock.patch.object(torch, "zeros", zeros):
            gather(*args)

    def note_zeros(shape, dtype, device):
        index = torch.device(device).index
        used.add(current[-1] if index is None else index)
        return zeros(shape, dtype=dtype)

    torch.cuda.device, dist.all_gather_object, torch.zeros = on_device, note_gather, note_zeros
    found = []
    for device in (None, torch.device("cuda", rank)):
        used = set()
        coordinator = RankCoordinator(connect(device), 60, print)
        coordinator.collectives.catch_up([("all_reduce", [[1]], "float32", "cuda")])
        coordinator.finish(0)
        found.append(used)
    return found


def test_the_guards_own_collectives_use_the_models_device(tmp_path):
    first, second = launch(2, tmp_path, find_devices, patience=30)
    assert (first.value, second.value) == ([{0}, {0}], [{0}, {1}])
