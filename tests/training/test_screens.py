"""What a healthy iteration pays for, and the parts that only odd models reach."""

import gc
import sys
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from mmengine.hooks import Hook
from torch.overrides import TorchFunctionMode

from mmguard import NanGuardHook
from mmguard.boundary import ErrorBoundary
from mmguard.patches import Patches
from mmguard.training.bce import BceFence
from mmguard.training.buffers import Buffers
from mmguard.training.step_checks import StepChecks
from tests.conftest import ROOT
from tests.support import faults
from tests.support.common import GUARD, At
from tests.support.records import differences
from tests.support.runs import voc


class CountReads(TorchFunctionMode):
    """Counts what would wait for a GPU. The batch check uses NumPy, on the CPU by design."""

    reads = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = {"item", "tolist", "cpu", "__bool__", "__float__", "__int__", "equal", "nonzero"}
        self.reads += function.__name__ in waits
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("window", [1, 3])
def test_two_reads_an_iteration(window, engine_run, clean):
    def reads(hooks):
        mode = CountReads()

        class Window(Hook):
            def before_train_epoch(self, runner):
                mode.__enter__()

            def after_train_epoch(self, runner):
                mode.__exit__(None, None, None)

        engine_run(voc(clean), [Window(), *hooks], wrapper=dict(accumulative_counts=window)).train()
        return mode.reads

    assert reads([dict(GUARD, checked_iterations=0)]) - reads([]) == 2 * 6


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


@pytest.mark.parametrize(
    "value", [0.0, 1e-45, 0.3, 1.0, -1e-9, 1.0000002, float("nan"), float("inf")]
)
def test_fence_passes_what_stock_bce_accepts_and_flags_the_rest(value):
    def loss_and_gradient():
        scores = torch.tensor([value, 0.6], requires_grad=True)
        loss = F.binary_cross_entropy(scores, torch.tensor([1.0, 0.2]))
        return (loss, *torch.autograd.grad(loss, scores))

    fence = BceFence(ErrorBoundary())
    with Patches() as patches:
        fence.watch(patches)
        fenced = loss_and_gradient()
        flagged = bool(fence.breach().isnan())
    assert flagged == (not 0 <= value <= 1)
    if flagged:
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            loss_and_gradient()
    else:
        assert all(map(torch.equal, fenced, loss_and_gradient()))


@pytest.mark.parametrize("model", ["tood", "yolox"])
def test_a_run_behind_the_fence_is_untouched_and_its_skip_exact(model, engine_run, clean):
    """Only a GPU needs the fence, so it is switched on by hand here."""

    def fence(runner, batch):
        hook = next(hook for hook in runner.hooks if isinstance(hook, NanGuardHook))
        hook._run.checks.needs_fence = True

    stock = F.binary_cross_entropy
    hooks = [At(1, fence), At(6, faults.nan_activations), GUARD]
    guarded = engine_run(voc(clean), hooks, model=model).train()
    assert differences(guarded, engine_run(voc(clean, indices=10), [], model=model).train()) == []
    assert guarded.codes == ["forward-numeric"]
    assert "RuntimeError" not in guarded.logged()[0]  # so the kernel never saw the value
    assert F.binary_cross_entropy is stock
