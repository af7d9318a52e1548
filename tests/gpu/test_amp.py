"""float16 and bfloat16 under ``TrainGuard``."""

import math

import pytest

from mmguard import GuardError
from tests.gpu import faults
from tests.gpu.loops import without
from tests.support.records import differences
from tests.support.torch_detector import batches

pytestmark = pytest.mark.torch_new


@pytest.mark.parametrize("window", [1, 2])
def test_fp16_overflows_are_the_scalers_and_one_in_forward_is_skipped(window, loop):
    settings = dict(dtype="float16", scale=2.0**20, accumulation_steps=window, max_grad_norm=35)
    data, too_large = batches(10 * window + 1), {10 * window: faults.scale_activations(6e4)}
    assert loop(**settings).by_hand(data, too_large).poisoned

    stock = loop(**settings).by_hand(without(data, *too_large))
    guarded = loop(**settings).guarded(data, too_large)
    assert (guarded.codes, guarded.skipped) == (["loss-nonfinite"], list(too_large))
    assert differences(guarded, stock) == []
    assert guarded.scaler.state_dict() == stock.scaler.state_dict()
    overflows = 20 - math.log2(stock.scaler.get_scale())
    assert guarded.counters["overflows"] == overflows and 0 < overflows < 10
    assert sum(result.stepped for result in guarded.results) == 10 - overflows


def test_a_scale_that_collapses_stops_the_run(loop):
    settings = dict(dtype="float16", scale=256.0, max_consecutive_skips=2)
    always = dict.fromkeys(range(1, 15), faults.nan_gradient)
    stock = loop(**settings).by_hand(batches(14), always)
    assert not stock.optimizer.state and stock.scaler.get_scale() < 1  # no step, and not a word
    with pytest.raises(GuardError, match="loss scale has fallen from 256 to 1"):
        loop(**settings).guarded(batches(14), always)


@pytest.mark.parametrize("scale", [None, 2.0**16, 2.0**60], ids=["unscaled", "2**16", "2**60"])
def test_bf16_is_untouched_at_any_scale_and_a_nan_is_skipped(scale, loop):
    """Nothing overflows in bfloat16, so a dynamic scale doubles for as long as the run lasts."""
    settings, fault = dict(dtype="bfloat16", scale=scale), {4: faults.nan_activations}
    assert loop(**settings).by_hand(batches(), fault).poisoned

    guarded = loop(**settings).guarded(batches(), fault)
    assert (guarded.codes, guarded.skipped) == (["loss-nonfinite"], [4])
    assert differences(guarded, loop(**settings).by_hand(without(batches(), 4))) == []
    assert guarded.counters["overflows"] == 0
    unscaled = loop(dtype="bfloat16").guarded(batches(3))
    norms = [[result.grad_norm for result in run.results[:3]] for run in (guarded, unscaled)]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)
