"""What only a GPU shows. These need MMDetection with mmcv's CUDA ops, and skip without CUDA."""

import subprocess
import sys
import warnings

import pytest
import torch
from mmdet.models.losses import FocalLoss, GIoULoss
from mmdet.models.task_modules import BboxOverlaps2D
from mmengine.hooks import Hook

import mmguard
from tests.conftest import ROOT
from tests.ops.inputs import assert_same, valid_boxes, value_and_gradient
from tests.support import faults
from tests.support.common import GUARD, At, differences
from tests.support.detectors import made_safe, small_model
from tests.support.runs import voc

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(autouse=True)
def deterministic(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


UNGUARDED = """
import sys, pathlib
from tests.support.faults import *
from tests.support.common import At
from tests.support.runs import Run, voc
Run(sys.argv[1], voc(pathlib.Path(sys.argv[2])), [At(2, {})], model={!r}).train()
"""


@pytest.mark.parametrize(
    ("model", "fault", "code"),
    [("tood", "nan_activations", "forward-numeric"), ("ssd", "set_label(9)", "label-range")],
)
def test_device_side_assert_is_prevented(model, fault, code, run, clean, tmp_path):
    command = [sys.executable, "-c", UNGUARDED.format(fault, model), tmp_path / "stock", clean]
    stock = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert stock.returncode and "device-side assert" in stock.stderr

    guarded = run(voc(clean), [At(2, eval(fault, vars(faults))), GUARD], model=model).train()
    assert guarded.codes == [code] and not guarded.poisoned


@pytest.mark.parametrize("model", ["ssd", "tood"])
def test_two_host_syncs_an_iteration(model, run, clean):
    class Count(Hook):
        priority = "HIGHEST"

        def before_train_iter(self, runner, batch_idx, data_batch=None):
            torch.cuda.set_sync_debug_mode("warn" if runner.iter else "default")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run(voc(clean), [Count(), GUARD], model=model).train()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    ours = [w for w in caught if w.filename.startswith(str(ROOT / "mmguard"))]
    assert len([w for w in ours if "synchroniz" in str(w.message)]) == 2 * 5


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
    a, b = valid_boxes(50).cuda(), valid_boxes(50).cuda()
    logits, labels = torch.randn(9000, 8).cuda(), torch.randint(9, (9000,)).cuda()
    cases = [
        (FocalLoss(), mmguard.SafeFocalLoss(), logits, labels),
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


def test_without_the_hook_bad_input_is_told_at_the_next_call():
    loss, pred = mmguard.SafeFocalLoss(), torch.zeros(1, 3).cuda()
    label = torch.tensor([1]).cuda()
    with pytest.warns(RuntimeWarning, match="SafeFocalLoss was given NaN"):
        assert loss(pred * faults.NAN, label).isnan().item()
        loss(pred, label)
    with pytest.raises(mmguard.GuardError, match="given 7 as a target"):
        assert loss(pred, label * 7).isnan().item()
        loss(pred, label)
    assert loss(pred, label).isfinite().item()


def test_safe_tood_under_the_hook(run, clean):
    model = made_safe(small_model("tood"))
    assert run(voc(clean), [At(2, faults.nan_activations), GUARD], model=model).train().codes == [
        "op-nonfinite"
    ]
    hooks = [At(2, faults.set_label(9)), dict(GUARD, num_classes=99)]
    with pytest.raises(mmguard.GuardError, match="given 9 as a target"):
        run(voc(clean), hooks, model=model).train()
