"""As a stand-in for a GPU: the operations and the host reads that the hook adds to an iteration."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support import faults, sabotage
from tests.support.common import GUARD, V2, At
from tests.support.counting import Count

pytestmark = [pytest.mark.mmdet2, pytest.mark.torch_new]
has_amp = pytest.mark.skipif(
    not (V2 or hasattr(torch.amp, "GradScaler")), reason="needs torch 2.3: make test-new"
)


def counting(count):
    """Count the fourth iteration, which follows those under the checker and the first copies."""

    def begin(runner, batch):
        count.__enter__()
        return SimpleNamespace(remove=count.__exit__)

    return At(4, begin)


def as_on_a_gpu(runner, batch):
    """Fence binary cross-entropy, and take the model for one of full size."""
    for hook in runner.hooks:
        if type(hook).__name__ == "NanGuardHook":
            hook._run.model.checks.needs_fence, hook._run.model.checks._is_small = True, False


@pytest.fixture
def added(run):
    def count(hooks, **settings):
        counted = Count()
        hooks = [At(1, as_on_a_gpu), *hooks, counting(counted)]
        # It must not be the last iteration, after which the hook compares the parameters once.
        assert run(hooks, images=range(12), **settings).train().codes == []
        assert counted.totals[0] > 500
        return counted

    def measure(hooks=(), **settings):
        stock, guarded = count(hooks, **settings), count([*hooks, GUARD], **settings)
        print(stock.totals, guarded.operations - stock.operations, guarded.reads - stock.reads)
        operations, reads = (ours - theirs for ours, theirs in zip(guarded.totals, stock.totals))
        images = 2 * V2  # whose float pixels are summed while they are still on the host
        return operations - 2 * images, reads - images

    return measure


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({}, 15),
        (dict(model="faster_rcnn", clip=35), 14),
        (dict(window=2), 16),
        (dict(model="tood"), 55),  # with five calls of binary cross-entropy
    ],
    ids=str,
)
def test_a_healthy_iteration(settings, most, added):
    operations, reads = added(**settings)
    assert 0 < operations <= most and reads == 2


@pytest.mark.parametrize("model", ["ssd", "faster_rcnn", "tood"])
def test_the_calls_of_a_healthy_iteration(model, run):
    """Anchor heads store new objects in each step, which must not cost a scan of every module."""
    calls = []

    def note(frame, event, arg):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(sabotage.PACKAGE):
            calls.append(code.co_name)

    def begin(runner, batch):
        sys.setprofile(note)
        return SimpleNamespace(remove=lambda: sys.setprofile(None))

    later = At(23, begin)  # than the 20 iterations in which the hook accounts for parameters
    assert run([GUARD, later], model=model, images=range(12), epochs=4).train().codes == []
    assert "read_gradients" in calls and len(calls) <= 750


@has_amp
@pytest.mark.parametrize("exponent", [10, 60, 100])
def test_at_any_loss_scale(exponent, added):
    operations, reads = added(loss_scale=dict(init_scale=2.0**exponent))
    assert 0 < operations <= 17 and reads == 2


@has_amp
@pytest.mark.parametrize(("value", "most", "waits"), [("nan", 17, 2), ("inf", 111, 4)])
def test_an_overflow(value, most, waits, added):
    """An infinity without any NaN may be a norm's alone, so each of the 86 gradients is summed."""

    def overflow(runner, batch):
        return faults.first_conv(runner).weight.register_hook(lambda grad: grad + float(value))

    operations, reads = added([At(4, overflow)], loss_scale=dict(init_scale=8.0))
    assert 0 < operations <= most and reads == waits
