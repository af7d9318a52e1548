"""Real detectors on a GPU. TOOD needs MMCV's CUDA ops."""

import pytest
import torch

pytest.importorskip("mmdet.models.task_modules")  # of 3.x

from mmdet.models.losses import GIoULoss
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from mmdet.models.task_modules import BboxOverlaps2D

import mmguard
from tests.gpu.hook_syncs import STEADY, WatchSyncs, count_syncs
from tests.gpu.processes import died_of_an_assert, python
from tests.support import faults
from tests.support.common import GUARD, At
from tests.support.detectors import made_safe, small_model
from tests.support.records import differences
from tests.support.runs import voc

pytestmark = pytest.mark.usefixtures("cuda")
UNGUARDED = """
import sys, pathlib, tests.conftest
from tests.support.faults import *
from tests.support.common import At
from tests.support.runs import Run, voc
Run(sys.argv[1], voc(pathlib.Path(sys.argv[2])), [At(2, {})], model={!r}).train()
"""


@pytest.fixture
def run(engine_run):
    return engine_run


@pytest.mark.parametrize(
    ("model", "fault", "code"),
    [
        ("tood", "nan_activations", "forward-numeric"),
        ("yolox", "nan_activations", "forward-numeric"),
        ("ssd", "set_label(9)", "label-range"),
    ],
)
def test_device_side_assert_is_prevented(model, fault, code, run, clean, tmp_path):
    stock = python("-c", UNGUARDED.format(fault, model), tmp_path / "stock", clean)
    assert died_of_an_assert(stock), stock.stdout

    guarded = run(voc(clean), [At(2, eval(fault, vars(faults))), GUARD], model=model).train()
    assert guarded.codes == [code] and not guarded.poisoned


@pytest.mark.parametrize("model", ["ssd", "yolox"])
def test_two_host_syncs_an_iteration(model, run, clean):
    assert count_syncs(run(voc(clean), [WatchSyncs(), STEADY], model=model)) == 2 * 5


def test_pinned_batches_carry_their_failures(run, data):
    (data / "JPEGImages/train_004.jpg").unlink()
    guarded = run(voc(data), loader=dict(num_workers=2, pin_memory=True)).train()
    assert guarded.codes == ["pipeline-error"]


@pytest.mark.parametrize("model", ["ssd", "yolox"])
def test_healthy_run_is_untouched_and_a_skip_exact(model, run, clean):
    """YOLOX calls binary cross-entropy, so it goes through the fence."""
    guarded = run(voc(clean), [At(6, faults.nan_activations), GUARD], model=model).train()
    assert differences(guarded, run(voc(clean, indices=10), [], model=model).train()) == []


def test_safe_ops_equal_stock_and_never_wait():
    pytest.importorskip("hypothesis")
    from tests.ops.inputs import assert_same, valid_boxes, value_and_gradient

    def focal(logits, labels):
        return py_sigmoid_focal_loss(logits, torch.nn.functional.one_hot(labels, 9)[:, :8])

    a, b = valid_boxes(50).cuda(), valid_boxes(50).cuda()
    logits, labels = torch.randn(9000, 8).cuda(), torch.randint(9, (9000,)).cuda()
    cases = [
        (focal, mmguard.SafeFocalLoss(), logits, labels),
        (GIoULoss(), mmguard.SafeGIoULoss(), a, b),
        (BboxOverlaps2D(), mmguard.SafeBboxOverlaps2D(), a, b),
    ]
    for twin, safe, pred, target in cases:
        assert_same(value_and_gradient(safe, pred, target), value_and_gradient(twin, pred, target))
        torch.cuda.set_sync_debug_mode("error")
        try:
            safe(pred.requires_grad_(), target).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(mmguard.SafeBboxOverlaps2D()(a.detach(), b), BboxOverlaps2D()(a.detach(), b))


def test_safe_ops_under_the_hook(run, clean):
    model = made_safe(small_model("atss"))
    assert run(voc(clean), [At(2, faults.nan_activations), GUARD], model=model).train().codes == [
        "op-nonfinite"
    ]
    hooks = [At(2, faults.set_label(9)), dict(GUARD, num_classes=99)]
    with pytest.raises(mmguard.GuardError, match="given 9 as a target"):
        run(voc(clean), hooks, model=model).train()
