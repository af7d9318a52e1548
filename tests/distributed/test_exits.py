"""Exits and signals on several ranks are the user's, and no rank ends while another one saves."""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from mmguard import TrainGuard
from mmguard.distributed import heartbeat
from tests.support.ranks import launch

pytestmark = [pytest.mark.core, pytest.mark.torch_new, pytest.mark.slow]


class Preempted(RuntimeError):
    pass


def train(folder, is_guarded, after_step, in_backward=lambda step: None):
    """The guard's longest wait is shortened, so that a write of six seconds outlasts them all."""
    heartbeat._GRACE = 0.4
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(step):
        loss = model(torch.ones(1, 2)).sum()
        loss.register_hook(lambda gradient: in_backward(step))
        return loss

    with ExitStack() as stack:
        guard = is_guarded and stack.enter_context(TrainGuard(model, optimizer, folder))
        for step in range(4):
            guard.step(loss_of, step) if guard else loss_of(step).backward()
            after_step(step)


def write_slowly(folder):
    time.sleep(6)
    (folder / "checkpoint").touch()


def leave(rank, folder, is_guarded, how):
    def on_signal(number, frame):
        raise Preempted("the job has to make way")

    def after_step(step):
        if how == "all exit" and step == 1:
            if rank == 0:
                write_slowly(folder)
            sys.exit(7)
        if how == "one exits at the end" and (rank, step) == (0, 3):
            sys.exit(0)
        if how == "one exits early" and (rank, step) == (0, 1):
            sys.exit(0)
        if how == "a handler raises" and step == 1:
            time.sleep(rank)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)

    signal.signal(signal.SIGTERM, on_signal)
    try:
        train(folder, is_guarded, after_step)
    except BaseException as error:
        (folder / f"error{rank}").write_text(type(error).__name__)
        raise


@pytest.mark.parametrize(
    ("how", "codes"),
    [
        ("all exit", [7, 7]),
        ("one exits at the end", [0, 0]),
        ("one exits early", [0, 1]),
        ("a handler raises", [1, 1]),
    ],
)
def test_the_ranks_end_as_without_the_guard(how, codes, tmp_path):
    def ending(is_guarded):
        folder = tmp_path / str(is_guarded)
        outcomes = launch(2, folder, leave, is_guarded, how, patience=60)
        assert not any("mmguard [" in outcome.output for outcome in outcomes)
        assert [outcome.exit_code for outcome in outcomes] == codes
        files = [*folder.glob("error*"), *folder.glob("checkpoint")]
        return {path.name: path.read_text() for path in files}

    assert ending(True) == ending(False)


def fail_beside_a_save(rank, folder, how):
    """Rank 1 has a bug. In backward, that leaves the others stuck in a collective."""

    def after_step(step):
        if (rank, step) == (1, 1) and how == "in the loop":
            raise ValueError("a bug")
        if (rank, step) == (0, 1) and how == "in the loop":
            write_slowly(folder)
        if (rank, step) == (0, 1) and how == "in a thread":
            threading.Thread(target=write_slowly, args=[folder]).start()

    def in_backward(step):
        if (rank, step) == (1, 2):
            raise ValueError("a bug")

    try:
        train(folder, True, after_step, in_backward)
    finally:
        if rank == 1 and how == "in finally":
            write_slowly(folder)


@pytest.mark.parametrize(
    ("how", "first"), [("in the loop", 1), ("in a thread", 0), ("in finally", 0)]
)
def test_no_rank_ends_before_a_save_has(how, first, tmp_path):
    """As a launcher does, this kills the other rank once the first has ended."""
    outcomes = launch(2, tmp_path, fail_beside_a_save, how, patience=60, wait_for=[first])
    assert outcomes[first].exit_code == 1 and (tmp_path / "checkpoint").exists()
    assert "[rank-failed]" in outcomes[0].output
