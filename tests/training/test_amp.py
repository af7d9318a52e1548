"""With a real GradScaler. MMDetection 3.x needs torch 2.3 for that on a CPU: `make test-new`."""

import re

import pytest
import torch

from mmguard import GuardError
from tests.support import faults
from tests.support.common import GUARD, V2, At
from tests.support.generations import without
from tests.support.records import differences

pytestmark = [
    pytest.mark.mmdet2,
    pytest.mark.torch_new,
    pytest.mark.skipif(
        not (V2 or hasattr(torch.amp, "GradScaler")), reason="needs torch 2.3: make test-new"
    ),
]

DYNAMIC = dict(init_scale=2.0**16)
overflow = faults.scale_gradient(float("inf"))


def overflows(run):
    lines = [record.getMessage() for record in run.records]
    counts = [line.split("guard/overflows: ")[1] for line in lines if "guard/overflows" in line]
    return int(float(counts[-1].split()[0].strip(","))) if counts else 0


@pytest.mark.skipif(V2, reason="MMCV 1.x has no autocast on a CPU")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_real_overflows_are_counted_and_are_no_faults(dtype, run):
    settings = dict(loss_scale=DYNAMIC, dtype=dtype, clip=35, epochs=2)
    reference, guarded = run([], **settings).train(), run(**settings).train()
    assert any(key.startswith("optimizer") for key in reference.state)  # so it did step
    assert differences(guarded, reference) == [] and guarded.logged() == []
    assert (overflows(guarded) > 0) == (dtype == "float16")
    assert guarded.scaler.get_scale() == 2.0 ** (16 - overflows(guarded))


@pytest.mark.parametrize("loss_scale", [DYNAMIC, 512.0], ids=["dynamic", "fixed"])
@pytest.mark.parametrize(("window", "clip"), [(1, None), (1, 35), (2, 35)])
def test_an_overflow_is_the_scalers_and_a_nan_loss_is_kept_from_it(loss_scale, window, clip, run):
    settings = dict(loss_scale=loss_scale, window=window, clip=clip)
    hooks = [At(1, overflow), At([3, 6], faults.nan_activations)]
    assert run(hooks, **settings).train().poisoned

    reference = run(hooks[:1], images=without(3, 6), **settings).train()
    guarded = run([*hooks, GUARD], **settings).train()
    assert differences(guarded, reference) == []
    assert guarded.scaler.state_dict() == reference.scaler.state_dict()
    assert guarded.scaler.get_scale() == (512 if loss_scale == 512 else 2**15)
    assert set(guarded.codes) == {"loss-nonfinite"} and overflows(guarded) == 1


def test_on_fault_raise_lets_an_overflow_pass(run):
    guarded = run([At(2, overflow), dict(GUARD, on_fault="raise")], loss_scale=DYNAMIC).train()
    assert overflows(guarded) == 1


@pytest.mark.parametrize("window", [1, 2])
def test_a_scale_that_collapses_stops_the_run(window, run):
    settings = dict(loss_scale=dict(init_scale=256.0), window=window, epochs=6)
    hooks = [At(range(3, 99), faults.nan_gradient)]
    unguarded = run(hooks, **settings).train()  # it learns nothing, and says nothing
    assert unguarded.scaler.get_scale() < 0.01

    guarded = run([*hooks, GUARD], **settings)
    with pytest.raises(GuardError, match="loss scale has fallen from 256 to 1") as caught:
        guarded.train()
    assert caught.value.code == "skip-limit" and "after that one in float32" in str(caught.value)
    assert ("train in bfloat16" in str(caught.value)) == (not V2)
    assert set(guarded.codes) == {"loss-scale", "skip-limit"} and not guarded.poisoned


@pytest.mark.parametrize(
    ("iterations", "how"),
    [(range(3, 99), "11 iterations in a row"), (range(2, 99, 2), "max_skip_share=0.05")],
)
def test_a_fixed_scale_that_keeps_overflowing_is_told(iterations, how, run):
    hooks, settings = [At(iterations, overflow)], dict(loss_scale=512.0, epochs=3)
    stock = run(hooks, **settings).train()
    assert stock.scaler.get_scale() == 512

    guard = dict(GUARD, max_skip_share=0.05) if "share" in how else GUARD
    guarded = run([*hooks, guard], **settings).train()
    assert guarded.codes == ["loss-scale"] and differences(guarded, stock) == []
    assert re.search(f"(?s)a fixed loss scale of 512.*{how}", guarded.logged()[0])


def test_a_fixed_scale_at_which_no_step_is_taken_any_more_stops_the_run(run, monkeypatch):
    monkeypatch.setattr("mmguard.training.observers.skip_limit.WINDOW", 14)
    with pytest.raises(GuardError, match=r"(?s)a fixed loss scale of 512.*14 iterations") as caught:
        run([At(range(3, 99), overflow), GUARD], loss_scale=512.0, epochs=3).train()
    assert caught.value.code == "loss-scale"
