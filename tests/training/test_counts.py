"""As a stand-in for a GPU: the operations and the host reads that the hook adds to an iteration."""

import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from mmguard.diagnosis.accounts import Accounts
from mmguard.diagnosis.stock_code import is_library_layer
from tests.support import faults, sabotage
from tests.support.common import GUARD, V2, At
from tests.support.counting import Count
from tests.support.detectors import small_model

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


@pytest.mark.skipif(not V2, reason="only 2.x reads its losses before backward")
def test_the_read_of_the_loss_shares_the_wait_of_stock(run):
    counted = Count()
    assert run([At(1, as_on_a_gpu), GUARD, counting(counted)]).train().codes == []
    loss, gradients = counted.waited_for[-2:]
    assert loss == 1 and gradients > 100


def test_comparing_all_parameters_with_their_first_values_takes_one_read():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(9)))
    accounts = Accounts(model, [])
    model[1].weight.data[0, 0] += 1
    model[2].bias.data[0] = float("nan")
    model[3].bias.data = model[3].bias.data[:1]
    with Count() as count:
        accounts.see_values()
    assert accounts.changed == {"1.weight", "2.bias", "3.bias"} and count.totals[1] == 1


def test_the_layer_that_replaces_sync_bn_counts_as_a_librarys():
    library = import_module("mmcv.cnn.utils" if V2 else "mmengine.model")
    layer = library.revert_sync_batchnorm(torch.nn.SyncBatchNorm(2))
    assert not type(layer).__module__.startswith("torch") and is_library_layer(layer)
    assert not is_library_layer(type("Own", (type(layer),), {"__module__": __name__})(2))


@pytest.mark.skipif(V2, reason="there, the training script replaces SyncBN, and not the runner")
def test_sync_bn_on_one_device_costs_no_more_than_batch_norm(added):
    model = small_model("faster_rcnn")
    usual = added(model=model, clip=35)
    model["backbone"]["norm_cfg"] = dict(type="SyncBN")
    assert added(model=model, clip=35) == usual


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
    assert "read_gradients" in calls and len(calls) <= 650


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
