"""The checks of every iteration, and the parts of them that only odd models reach."""

import gc
import sys
import tracemalloc

import pytest
import torch
from mmengine.hooks import Hook

from mmguard.boundary import ErrorBoundary
from mmguard.training.buffers import Buffers
from mmguard.training.screen import screen
from mmguard.training.step_checks import StepChecks
from tests.conftest import ROOT
from tests.support import faults
from tests.support.common import GUARD, At
from tests.support.runs import voc


@pytest.mark.slow
def test_memory_stays_flat_as_the_run_goes_on(engine_run, clean, monkeypatch):
    monkeypatch.setattr("mmguard.diagnosis.history.LENGTH", 20)  # so that both are full by then
    monkeypatch.setattr("mmguard.rollback.loss_monitor.MEMORY", 20)
    marks = {}

    class Meter(Hook):
        priority = "LOWEST"

        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            if runner.iter + 1 in (50, 300):
                gc.collect()
                sys._clear_type_cache()
                ours = [tracemalloc.Filter(True, f"{ROOT}/mmguard/*")]
                snapshot = tracemalloc.take_snapshot().filter_traces(ours)
                tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
                marks[runner.iter + 1] = snapshot, tensors

    hooks = [At(range(4, 999, 30), faults.nan_gradient), Meter(), dict(GUARD, diagnose=False)]
    guarded = engine_run(voc(clean), hooks, iterations=300, log_level="ERROR")
    tracemalloc.start()
    try:
        guarded.train()
    finally:
        tracemalloc.stop()
    losses = guarded.runner.message_hub.get_scalar("train/loss").data[0]
    assert losses[-20:].mean() < 0.8 * losses[:20].mean()
    assert guarded.counters["skipped"] == 10
    assert marks[300][1] == marks[50][1]
    # Python gives a function a frame at its first call, and two caches at its 1,024th.
    lines = marks[300][0].compare_to(marks[50][0], "lineno")
    lines = [s for s in lines if not (0 < s.count_diff <= 2 and s.size_diff < 1500)]
    assert marks[50][0].traces and sum(line.size_diff for line in lines) < 10_000


def test_buffers_are_restored_however_they_changed():
    module = torch.nn.Module()
    before = dict(grid=torch.ones(2, 2), count=torch.tensor(3), rebound=torch.ones(2), cache=None)
    before["grown"] = torch.ones(1, dtype=torch.float64)
    for name, value in before.items():
        module.register_buffer(name, None if value is None else value.clone())
    buffers = Buffers(module)
    for _ in range(4):
        buffers.save()
        module.grid.fill_(float("nan"))
        module.count += 1
        module.rebound = torch.zeros(5)
        module.cache = torch.zeros(1)
        module.grown.resize_(4).zero_()
        buffers.restore()
        torch.testing.assert_close(dict(module._buffers), before, rtol=0, atol=0)


def test_backward_still_runs_after_spoiled_statistics_were_put_back():
    norm = torch.nn.BatchNorm1d(2)
    buffers = Buffers(norm)
    buffers.save()
    loss = norm(torch.full((3, 2), float("nan"))).sum()
    buffers.restore_nonfinite()
    loss.backward()
    assert norm.running_mean.tolist() == [0, 0]


@pytest.mark.parametrize("kind", ["buffer", "parameter"])
def test_state_that_a_hook_registers_later_is_restored(kind):
    module = type("Own", (torch.nn.Module,), {})()
    buffers = Buffers(module)
    for _ in range(4):
        buffers.save()
    value = torch.nn.Parameter(torch.ones(2), False) if kind == "parameter" else torch.ones(2)
    getattr(module, f"register_{kind}")("mean", value)
    buffers.save()
    module.mean.fill_(float("nan"))
    buffers.restore()
    assert module.mean.tolist() == [1, 1]


@pytest.mark.parametrize("rows", [9, 300_000])
@pytest.mark.parametrize("kind", ["plain", "sparse", "half"])
def test_gradients_of_any_kind_and_size_are_judged_rightly(kind, rows):
    table = torch.nn.Embedding(rows, 4, sparse=kind == "sparse")
    table(torch.tensor([1, 2])).sum().backward()
    if kind == "half":
        table.half().weight.grad.fill_(60000)  # finite, though their norm is not, in float16
    checks = StepChecks(table, Buffers(table), ErrorBoundary())
    assert checks.read_gradients([table.weight], None).fault is None
    table.weight.grad.mul_(float("inf"))
    assert checks.read_gradients([table.weight], None).fault.code.value == "grad-nonfinite"


@pytest.mark.parametrize("exponent", [-3, 0, 16, 60, 100, 120])
@pytest.mark.parametrize("few_values", [True, False])
def test_the_norm_is_that_of_the_unscaled_gradients_at_any_scale(exponent, few_values, monkeypatch):
    monkeypatch.setattr("mmguard.training.screen._JOINED_VALUES", 20)
    torch.manual_seed(0)
    gradients = [torch.randn(size) for size in (3, 30, (2, 8), 0, 7, ())]
    scaled, mask = [g * 2.0**exponent for g in gradients], torch.full((9,), -3e38)
    seen = screen(scaled, [mask], few_values, lambda one: one * 2.0**exponent)
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
    assert seen == (pytest.approx(norm), True, 2.0**exponent)
    for index in (0, 1, 2, 4, 5):
        for value in (float("nan"), float("inf")):
            spoiled = [g + value if place == index else g for place, g in enumerate(scaled)]
            seen = screen(spoiled, spoiled, few_values, lambda one: one * 2.0**exponent)
            assert (str(seen.norm), seen.others_are_finite) == (str(value), False)
