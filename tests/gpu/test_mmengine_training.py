"""The hook under MMEngine: half precision, the GPU's memory, and an iteration's host syncs."""

import re

import pytest
import torch

pytest.importorskip("mmengine.runner")

from mmguard import GuardError
from tests.gpu.hook_syncs import STEADY, WatchSyncs, count_syncs
from tests.support import faults
from tests.support.common import ADAMW, GUARD, At
from tests.support.records import differences, harm

pytestmark = pytest.mark.usefixtures("cuda")
TEN = list(range(10))


def amp(loss_scale, dtype="float16", window=1):
    wrapper = dict(type="AmpOptimWrapper", loss_scale=loss_scale, dtype=dtype)
    wrapper.update(accumulative_counts=window, clip_grad=dict(max_norm=35))
    return dict(wrapper=wrapper, optimizer=ADAMW, style="softmax")


def overflows(run):
    counts = run.runner.message_hub.log_scalars.get("train/guard/overflows")
    return counts.current() if counts else 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("window", [1, 2])
def test_overflows_are_the_scalers_and_an_overflow_in_forward_is_skipped(dtype, window, plain):
    settings = dict(amp(dict(init_scale=2.0**22), dtype, window), epochs=6)
    reference = plain([], TEN, **settings).train()
    assert reference.runner.optim_wrapper.optimizer.state  # so it did step
    healthy = plain([GUARD], TEN, **settings).train()
    assert differences(healthy, reference) == [] and healthy.logged() == []
    assert (overflows(healthy) > 0) == (dtype == "float16")
    scale = healthy.runner.optim_wrapper.loss_scaler.get_scale()
    assert scale == 2.0 ** (22 - overflows(healthy))

    too_large = faults.scale_activations(6e4 if dtype == "float16" else 3e38)
    hooks = [At(range(6, 37, 6), too_large)]
    assert plain(hooks, **settings).train().poisoned
    guarded = plain([*hooks, GUARD], **settings).train()
    assert differences(guarded, reference) == []
    assert guarded.runner.optim_wrapper.loss_scaler.get_scale() == scale


def test_a_fixed_scale_that_always_overflows_stops_the_run(plain):
    settings = dict(amp(2.0**30), epochs=3)
    assert not plain([], **settings).train().runner.optim_wrapper.optimizer.state  # no step at all
    with pytest.raises(GuardError, match="a fixed loss scale of"):
        plain(**settings).train()


def test_a_scale_that_collapses_stops_the_run(plain):
    hooks = [At(range(1, 99), faults.nan_gradient), GUARD]
    with pytest.raises(GuardError, match="loss scale has fallen from 65536 to 1"):
        plain(hooks, **amp("dynamic"), epochs=6).train()


def test_out_of_memory_frees_what_the_step_held(plain):
    def grow():
        held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
        torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=held.dtype, device="cuda")

    fault, reserved = faults.in_forward("neck", grow), []
    look = At(7, lambda *_: reserved.append(torch.cuda.memory_reserved()))
    guarded = plain([At([6, 12], fault), look, GUARD], epochs=2).train()
    assert reserved[0] < 2**30
    assert differences(guarded, plain([], TEN, epochs=2).train()) == []
    message = guarded.logged()[0]
    assert re.search(r"\[out-of-memory\].*\n.*GiB could not be allocated in forward", message)
    assert re.search(r"On cuda:0, 1\.\d\d GiB are in use", message)
    assert "11.jpg: 128 x 96 pixels, 2 boxes." in message
    assert "CUDA out of memory" in harm(plain([At(6, fault)]))


def test_a_peak_close_to_the_capacity_earns_one_warning(plain):
    def fill():
        torch.empty(int(0.94 * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device="cuda")

    torch.cuda.empty_cache()
    guarded = plain([At(2, faults.in_forward("neck", fill)), dict(GUARD, on_fault="raise")])
    codes = guarded.train().codes
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert codes == ["memory-tight"]
    assert re.search(r"the peak is 9\d% of", guarded.logged()[0])


@pytest.mark.parametrize("settings", [{}, amp(64.0), amp(64.0, window=2)], ids=["32", "16", "16x2"])
def test_two_host_syncs_an_iteration(settings, plain):
    assert count_syncs(plain([WatchSyncs(), STEADY], **settings)) == 2 * 5
