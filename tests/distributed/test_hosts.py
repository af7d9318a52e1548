"""Two machines, as network namespaces. Like Ubuntu, each resolves its own name to 127.0.1.1."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mmguard import TrainGuard
from mmguard.distributed import lifeline
from tests.conftest import ROOT
from tests.support.ranks import CHECKED_HEAP

pytestmark = [pytest.mark.core, pytest.mark.mmdet2, pytest.mark.torch_new, pytest.mark.slow]
ADDRESSES = {"first": "192.0.2.1", "second": "192.0.2.2"}
BECOME_THE_HOST = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


def call(*command):
    subprocess.run(command, check=True, capture_output=True, text=True)


@pytest.fixture
def hosts(tmp_path):
    """Give for each of the two the words that run a command on it."""
    spaces = [f"mmguard-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    prefixes = []
    with ExitStack() as stack:
        try:
            for space in spaces:
                call("ip", "netns", "add", space)
                stack.callback(call, "ip", "netns", "delete", space)
            cable = f"link add name eth0 type veth peer name eth0 netns {spaces[1]}"
            call("ip", "-n", spaces[0], *cable.split())
            for space, (name, address) in zip(spaces, ADDRESSES.items()):
                for words in (f"address add {address}/24 dev eth0", "link set eth0 up"):
                    call("ip", "-n", space, *words.split())
                call("ip", "-n", space, "link", "set", "lo", "up")
                names = {"localhost": "127.0.0.1", **ADDRESSES, name: "127.0.1.1"}
                (tmp_path / name).write_text("".join(f"{a} {n}\n" for n, a in names.items()))
                enter = ["ip", "netns", "exec", space, "unshare", "--uts", "--mount"]
                prefixes.append([*enter, "sh", "-c", BECOME_THE_HOST, "sh", name, tmp_path / name])
                call(*prefixes[-1], "true")
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or error
            pytest.skip(f"cannot make network namespaces, which needs root and iproute2: {reason}")
        yield prefixes


def train_on(hosts, folder, *arguments):
    """Return each rank's exit status and output."""
    env = {**os.environ, **CHECKED_HEAP, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "eth0"}
    env.update(MASTER_ADDR="first", MASTER_PORT="29500", WORLD_SIZE="2")
    logs, ranks = [folder / f"output{rank}" for rank in range(2)], []
    with ExitStack() as stack:
        for rank, host in enumerate(hosts):
            command = [*host, sys.executable, "-m", __name__, folder, *arguments]
            log, env["RANK"] = stack.enter_context(logs[rank].open("w")), str(rank)
            process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        codes = [process.wait(200) for process in ranks]
    return codes, [log.read_text() for log in logs]


def test_ranks_skip_together_and_miss_a_killed_rank_without_a_time_out(hosts, tmp_path):
    codes, (first, second) = train_on(hosts, tmp_path, "killed")
    assert codes == [1, -signal.SIGKILL], first + second
    assert "iteration 2, rank 1: skipped" in first and "[guard-limited]" not in first + second
    assert "[rank-lost]" in first and "the lost connection to rank 1" in first


@pytest.mark.once
def test_ranks_that_offer_a_loopback_address_say_so_and_skip_together(hosts, tmp_path):
    codes, (first, second) = train_on(hosts, tmp_path, "loopback")
    assert codes == [0, 0], first + second
    assert "iteration 2, rank 1: skipped" in first
    assert (first + second).count("[guard-limited]") == 1 and "GLOO_SOCKET_IFNAME" in first


def train(folder, case):
    assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"
    dist.init_process_group("gloo")
    del os.environ["GLOO_SOCKET_IFNAME"]  # a job on NCCL does not have it
    if case == "loopback":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        lifeline._CONNECTING = timedelta(seconds=1)
    model = DistributedDataParallel(torch.nn.Linear(2, 1))

    def loss_of(step):
        loss, here = model(torch.ones(1, 2)).sum(), (dist.get_rank(), step)
        if here == (1, 3) and case == "killed":  # rank 0 waits at a vote, and in no collective
            os.kill(os.getpid(), signal.SIGKILL)
        return loss * float("nan") if here == (1, 1) else loss

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with TrainGuard(model, optimizer, folder, rank_timeout=3000) as guard:
        for step in range(4):
            guard.step(loss_of, step)
    assert model.module.weight.isfinite().all()


if __name__ == "__main__":
    train(*sys.argv[1:])
