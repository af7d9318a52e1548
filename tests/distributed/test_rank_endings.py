"""What cannot be survived ends every rank with the cause. No launcher helps: a hang would stay."""

import ctypes
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from mmguard.demo.drawn import CLASSES
from tests.support import faults
from tests.support.common import GUARD, V2, At, image
from tests.support.generations import CpuDistributedDataParallel, make_run
from tests.support.ranks import launch

pytestmark = [pytest.mark.mmdet2, pytest.mark.slow]


def drop_a_loss(runner, batch):
    """Leave the box loss out, and with it the gradients of the regression branch."""
    head = faults.detector(runner).bbox_head
    name = "loss" if V2 else "loss_by_feat"
    stock = getattr(head, name)
    setattr(head, name, lambda *args, **kw: dict(loss_cls=stock(*args, **kw)["loss_cls"]))


FAULTS = {
    "backward": faults.in_backward(faults.raise_bug),
    "forward": faults.in_forward("neck", faults.raise_bug),
    "hook": lambda runner, batch: faults.raise_bug(),
    "memory": faults.in_backward(faults.exhaust_memory),
    "killed": faults.in_forward("neck", lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "frozen": faults.in_forward("neck", lambda: os.kill(os.getpid(), signal.SIGSTOP)),
    "stuck": lambda runner, batch: threading.Event().wait(),
    "slow": lambda runner, batch: time.sleep(9),
    "keys": drop_a_loss,
    "collective": faults.in_forward("neck", lambda: dist.all_reduce(torch.ones(1))),
    "NaN": faults.nan_activations,
}


def train(rank, folder, root, fault, at=1, iterations=2, guard=(), settings=()):
    hooks = [At(iterations, FAULTS[fault])] if rank == at else []
    if guard is not None:
        hooks.append({**GUARD, "rank_timeout": 60, **dict(guard)})
    settings = {"model": "fcos", "images": list(range(12)) * 2, **dict(settings)}
    return make_run(folder, root, hooks, **settings).train().codes


def assert_ended(outcomes, *words):
    for outcome in outcomes:
        assert outcome.exit_code == 1
        for word in words:
            assert word in outcome.output


@pytest.mark.parametrize(
    ("fault", "size", "at"), [("backward", 2, 1), ("forward", 4, 0), ("hook", 2, 1)]
)
def test_an_error_on_one_rank(fault, size, at, tmp_path, clean):
    outcomes = launch(size, tmp_path, train, clean, fault, at)
    own = outcomes.pop(at)
    assert (own.exit_code, own.value) == (1, "ValueError: a bug of the user's")
    words = (
        "[rank-failed]",
        f"an error on rank {at}",
        "ValueError: a bug of the user's",
        "faults.py",
    )
    assert_ended(outcomes, *words)
    if fault != "hook":
        assert_ended(outcomes, image(clean, 2 * size + at))


def test_running_out_of_memory_in_backward(tmp_path, clean):
    first, second = launch(2, tmp_path, train, clean, "memory")
    assert_ended([first], "an error on rank 1", "can't allocate memory")
    assert_ended([second], "[step-error]", "GiB are in use")


@pytest.mark.parametrize(
    ("size", "at", "settings"),
    [
        (2, 1, {}),
        (2, 1, dict(model="ssd", workers=1)),
        (4, 2, dict(model="ssd")),
        (2, 0, dict(model="ssd")),
    ],
)
def test_a_rank_that_is_killed_is_missed_without_a_time_out(size, at, settings, tmp_path, clean):
    job = clean, "killed", at, 2, dict(rank_timeout=3000), settings
    outcomes = launch(size, tmp_path, train, *job, patience=60)
    assert outcomes.pop(at).exit_code == -signal.SIGKILL
    assert_ended(outcomes, "[rank-lost]", f"rank {at}", "probably killed")


@pytest.mark.once
@pytest.mark.parametrize("at", [0, 1])
def test_a_rank_that_falls_silent_with_its_sockets_open(at, tmp_path, clean):
    job = clean, "frozen", at, 2, dict(rank_timeout=3)
    outcomes = launch(2, tmp_path, train, *job, wait_for=[1 - at], patience=60)
    assert_ended([outcomes[1 - at]], "[rank-lost]", f"rank {at}")


@pytest.mark.once
def test_a_rank_that_is_stuck_is_named_and_then_ends_the_run(tmp_path, clean):
    job = clean, "stuck", 1, 2, dict(rank_timeout=3)
    outcomes = launch(2, tmp_path, train, *job, group_timeout=23)
    assert_ended(outcomes, "[rank-stalled]", "stopped at a wait of", "for rank 1")
    assert_ended(outcomes, "Rank 1: at ", "test_rank_endings.py")
    assert "The run stops when the wait reaches 8 s" in "".join(o.output for o in outcomes)


@pytest.mark.once
def test_a_slow_rank_is_waited_for(tmp_path, clean):
    first, second = launch(2, tmp_path, train, clean, "slow", 1, 2, dict(rank_timeout=3))
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert first.value == ["rank-stalled"] and "for rank 1" in first.output


def slow_phase(rank, folder, root, phase):
    """A call through PyDLL keeps the interpreter's lock, so the heartbeat stops too."""

    def slow_down(runner, batch):
        if phase == "saving":
            owner, name = runner, "save_checkpoint"
        else:
            hooks = [hook for hook in runner.hooks if hasattr(hook, "evaluate")]
            owner, name = hooks[0] if V2 else runner.val_loop.evaluator, "evaluate"
        stock, pauses = getattr(owner, name), [0, 7]
        setattr(
            owner, name, lambda *a, **k: (stock(*a, **k), ctypes.PyDLL(None).sleep(pauses.pop()))[0]
        )

    hooks = [*[At(1, slow_down)] * (rank == 0), dict(GUARD, rank_timeout=3)]
    settings = dict(model="fcos", images=range(4), epochs=2, save_every=1, validate=CLASSES)
    return make_run(folder, root, hooks, **settings).train().logged()


@pytest.mark.parametrize("phase", ["saving", "validating"])
def test_a_rank_that_saves_or_validates_is_not_even_mentioned(phase, tmp_path, clean):
    outcomes = launch(2, tmp_path, slow_phase, clean, phase)
    assert [(outcome.exit_code, outcome.value) for outcome in outcomes] == [(0, [])] * 2


def test_loss_keys_that_differ(tmp_path, clean):
    outcomes = launch(2, tmp_path, train, clean, "keys", 1, 2, (), dict(model="retinanet"))
    assert_ended(outcomes, "stopped at losses that differ", "Rank 1: no loss_bbox.")
    assert "[rank-failed]" not in outcomes[0].output


@pytest.mark.skipif(V2, reason="MMDetection 2.x cannot go on with them")
def test_loss_keys_that_differ_harmlessly_earn_one_warning(tmp_path, clean):
    settings = dict(model="retinanet", ddp=dict(find_unused_parameters=True))
    first, second = launch(2, tmp_path, train, clean, "keys", 1, 2, (), settings)
    assert (first.exit_code, second.exit_code, first.value) == (0, 0, ["rank-mismatch"])


@pytest.mark.parametrize("guard", [None, ()], ids=["unguarded", "guarded"])
def test_a_collective_on_one_rank_alone(guard, tmp_path, clean):
    job = clean, "collective", 1, 2, guard, dict(model="retinanet")
    outcomes = launch(2, tmp_path, train, *job, patience=60 if guard == () else 15)
    if guard is None:
        assert 0 not in [outcome.exit_code for outcome in outcomes]
    else:
        assert_ended(outcomes, "[rank-mismatch]", "collective")


@pytest.mark.parametrize(
    ("iterations", "guard", "words"),
    [
        (range(1, 7), dict(max_consecutive_skips=5), ["[skip-limit]", "the device of rank 1"]),
        (2, dict(on_fault="raise"), ["iteration 2, rank 1: stopped at the batch"]),
    ],
)
def test_all_ranks_stop_as_one(iterations, guard, words, tmp_path, clean):
    outcomes = launch(2, tmp_path, train, clean, "NaN", 1, iterations, guard)
    assert_ended(outcomes, *words)
    assert outcomes[0].value == outcomes[1].value
    assert [path.name for path in tmp_path.glob("mmguard/findings*")] == ["findings.jsonl"]


class ForeignWrapper(torch.nn.Module):
    """Like FSDP and DeepSpeed, it keeps ranks in step in a way that the guard does not know."""

    def __init__(self, module, **settings):
        super().__init__()
        self.module = module
        vars(self)["inner"] = CpuDistributedDataParallel(module=module, **settings)

    def train_step(self, *args, **kwargs):
        return self.inner.train_step(*args, **kwargs)


def under_a_foreign_wrapper(rank, folder, root):
    if not V2:
        from mmengine.registry import MODEL_WRAPPERS

        MODEL_WRAPPERS.register_module(module=ForeignWrapper)
    return train(rank, folder, root, "NaN", settings=dict(ddp=dict(type=ForeignWrapper)))


def test_under_a_wrapper_that_it_does_not_know_it_says_so_and_stops(tmp_path, clean):
    first, second = launch(2, tmp_path, under_a_foreign_wrapper, clean)
    assert "cannot skip a batch in this run, as a step under ForeignWrapper" in first.output
    assert_ended([first, second], "iteration 2", "Stopped, as a step under ForeignWrapper")
