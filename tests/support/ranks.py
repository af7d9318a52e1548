"""Real processes on loopback, with no launcher to kill those that hang."""

import gc
import multiprocessing
import os
import pickle
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from random import SystemRandom
from typing import NamedTuple
from unittest import mock

import torch

# Python then aborts if its allocator is called without the GIL, instead of corrupting the heap.
CHECKED_HEAP = {"PYTHONMALLOC": "debug"}
_ROOT = str(Path(__file__).resolve().parents[2])
_STOCK = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")


class _Process(_STOCK.Process):
    def start(self):
        """The first start is also the fork server's. A benchmark keeps the usual allocator."""
        heap = CHECKED_HEAP if "PYTEST_CURRENT_TEST" in os.environ else {}
        # The server must find the tests' modules, also if a test has changed the folder.
        path = os.pathsep.join(filter(None, [_ROOT, os.environ.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, heap, PYTHONPATH=path):
            super().start()


class _Context(type(_STOCK)):
    Process = _Process


CONTEXT = _Context()
CONTEXT.set_forkserver_preload(
    # What each rank would import for itself. A stack skips those that it does not have.
    [
        "tests.conftest",
        "tests.support.generations",
        "mmdet.models",
        "mmdet.engine",
        "mmdet.visualization",
        "mmguard.integrations.pytorch.guard",
        "mmguard.check.command",
        "jinja2",
        "torch._dynamo",
        "torch.utils.cpp_extension",
    ]
)


class Outcome(NamedTuple):
    """``exit_code`` is None for a rank that hung. ``value`` is what it returned or raised."""

    exit_code: int
    value: object
    output: str


def free_port():
    """Give a port that is free on every address, as torch's store listens on all of them.

    It is below the ephemeral ports, of which any connection could take one before the store does.
    """
    for port in SystemRandom().sample(range(10_000, 29_000), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port
    raise OSError("Found no free port.")


def launch(
    size, folder, work, *args, patience=120, group_timeout=600, wait_for=None, backend="gloo"
):
    """Call ``work(rank, folder, *args)`` on each rank, and give their outcomes.

    What is left after ``patience`` seconds, or once the ranks ``wait_for`` have ended, is killed.
    """
    folder.mkdir(exist_ok=True)
    job = size, free_port(), backend, group_timeout, folder, work, args
    ranks = [CONTEXT.Process(target=_be_rank, args=(rank, *job)) for rank in range(size)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + patience
    for rank in wait_for or range(size):
        ranks[rank].join(max(0, deadline - time.monotonic()))
    codes = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    values = [folder / f"value{rank}" for rank in range(size)]
    values = [pickle.loads(path.read_bytes()) if path.exists() else None for path in values]
    outputs = [(folder / f"output{rank}").read_text() for rank in range(size)]
    for rank, output in enumerate(outputs):
        if codes[rank] != 0:
            print(f"--- rank {rank} ended with {codes[rank]}\n{output[-5000:]}")
    return list(map(Outcome, codes, values, outputs))


def _be_rank(rank, size, port, backend, group_timeout, folder, work, args):
    with open(folder / f"output{rank}", "w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    gc.freeze()  # or each collection would copy the forked memory
    gpus = torch.cuda.device_count()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % (gpus or 1)), WORLD_SIZE=str(size))
    if gpus:
        torch.cuda.set_device(rank % gpus)
    if gpus < size:  # NCCL lets ranks share a GPU only if it takes them for different hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.distributed.init_process_group(backend, timeout=timedelta(seconds=group_timeout))
    value = None
    try:
        value = work(rank, folder, *args)
    except Exception as error:
        value = f"{type(error).__name__}: {error}"
        raise
    finally:
        (folder / f"value{rank}").write_bytes(pickle.dumps(value))
