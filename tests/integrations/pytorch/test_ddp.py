"""``TrainGuard`` on two real ranks."""

import time

import pytest
import torch
from torch.distributed import all_reduce
from torch.nn.parallel import DistributedDataParallel

from mmguard.diagnosis.isolation import sandbox
from mmguard.integrations.pytorch.adapter import PyTorchAdapter
from tests.support import loops
from tests.support.loops import Loop, batches, detector, without
from tests.support.ranks import launch
from tests.support.records import differences

pytestmark = pytest.mark.slow


def make(folder, **settings):
    return Loop(folder, DistributedDataParallel(detector("RetinaNet")), **settings)


def skip_together(rank, folder, window):
    data = batches(8, first=10 * rank)
    faults = [{2: loops.nan_activations}, {5: loops.nan_gradient}][rank]
    healthy = make(folder / "healthy", accumulation_steps=window).guarded(data)
    guarded = make(folder / "guarded", accumulation_steps=window).guarded(data, faults)
    return (
        differences(healthy, make(folder, accumulation_steps=window).by_hand(data)),
        differences(guarded, make(folder, accumulation_steps=window).by_hand(without(data, 2, 5))),
        [number for number, result in enumerate(guarded.results, 1) if result.skipped],
        bool(make(folder, accumulation_steps=window).by_hand(data, faults).poisoned),
    )


@pytest.mark.parametrize("window", [1, 2])
def test_the_ranks_equal_the_hand_written_loop_and_skip_together(window, tmp_path):
    outcomes = launch(2, tmp_path, skip_together, window)
    assert [outcome.value for outcome in outcomes] == [([], [], [2, 5], True)] * 2


def diagnose_and_roll_back(rank, folder):
    data = batches(8, first=10 * rank)
    data[2][0][1][0, 5, 5] = -3.4e38 * rank
    guarded = make(folder, rollback=True).guarded(data, {6: loops.nan_weights} if rank else {})
    return guarded.poisoned, guarded.first_conv.weight.tolist(), guarded.findings


def test_one_ranks_bad_image_is_named_and_its_bad_weights_roll_back_all(tmp_path):
    first, second = (o.value for o in launch(2, tmp_path, diagnose_and_roll_back, patience=60))
    assert first[0] == second[0] == [] and first[1] == second[1]
    skip, rollback = first[2]
    assert (skip["ranks"], rollback["action"]) == ([1], "rollback")
    assert skip["files"] == ["25.jpg"]


def fail_on_one(rank, folder):
    make(folder).guarded(batches(), {3: lambda loop: 1 / (1 - rank) and None})


def test_an_error_on_one_rank_ends_the_other_with_its_cause(tmp_path):
    first, second = launch(2, tmp_path, fail_on_one, patience=60)
    assert second.value.startswith("ZeroDivisionError")
    assert first.value.startswith("GuardError") and "ZeroDivisionError" in first.value


def try_alone(rank, folder):
    if rank:
        with sandbox(PyTorchAdapter(detector("RetinaNet"), None, None, None, ()), None):
            all_reduce(torch.ones(1))
    time.sleep(60)


def test_a_trial_refuses_a_collective_that_was_imported_by_name(tmp_path):
    """The other rank is not in it, so it would wait for ever."""
    _, second = launch(2, tmp_path, try_alone, patience=40, wait_for=[1])
    assert second.value == "RuntimeError: the model calls allreduce, which needs the other ranks"
