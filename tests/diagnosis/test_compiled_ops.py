"""mmcv's and torchvision's kernels take labels and boxes on trust. The checker does not."""

import signal
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import torchvision

from mmguard import GuardError, checked_ops
from tests.support.common import GUARD, At
from tests.support.faults import detector
from tests.support.records import differences

pytestmark = pytest.mark.mmdet2
ops = pytest.importorskip("mmcv.ops")
FEATURES = torch.arange(2 * 64.0).reshape(2, 1, 8, 8)
POOLS = {
    "roi_align": lambda rois: ops.RoIAlign(2)(FEATURES, rois),
    "roi_align_rotated": lambda rois: ops.RoIAlignRotated(2, 1.0)(
        FEATURES, rois[:, [*range(5), 1]]
    ),
    "torchvision": lambda rois: torchvision.ops.roi_align(FEATURES, rois, 2),
}


def regions(image=0, right=5):
    return torch.tensor([[1, 0, 0, 4, 4], [image, 1, 1, right, 5]]).float()


@pytest.mark.parametrize("name", POOLS)
def test_the_boxes_of_roi_align(name):
    for rois in (regions(), regions(right=900), regions()[:0]):  # a box may leave the image
        with checked_ops():
            pooled = POOLS[name](rois)
        assert torch.equal(pooled, POOLS[name](rois))
    for image in (-1, 2):
        with pytest.raises(GuardError, match=f"image {image} went into roi_align") as caught:  # noqa: SIM117
            with checked_ops():
                POOLS[name](regions(image))
        assert caught.value.code == "index-range" and "batch has 2 images" in str(caught.value)
    for value in ("nan", "inf"):
        with pytest.raises(GuardError, match="was NaN or infinite") as caught, checked_ops():
            POOLS[name](regions(right=float(value)))
        assert caught.value.code == "forward-numeric"


@pytest.mark.slow
def test_without_the_checker_a_bad_image_index_crashes_the_process():
    code = "from tests.diagnosis.test_compiled_ops import *; POOLS['roi_align'](regions(2**24))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGSEGV


@pytest.fixture
def kernel_calls(monkeypatch):
    """The focal losses have kernels only for CUDA. These note their labels instead."""
    calls = []
    for name in ("sigmoid_focal_loss_forward", "softmax_focal_loss_forward"):
        note = lambda logits, labels, *_, **__: calls.append(labels[-1].item())  # noqa: E731
        monkeypatch.setattr(import_module("mmcv._ext"), name, note)
    return calls


@pytest.mark.parametrize(
    ("loss", "weight", "valid", "invalid"),
    [
        ("sigmoid_focal_loss", None, [-1, 0, 3], [4]),  # 3 and -1 are background
        ("sigmoid_focal_loss", torch.ones(3), [0, 2], [-1, 3]),
        ("softmax_focal_loss", None, [-1, 0, 2], [3]),
    ],
)
def test_the_labels_of_the_focal_losses(loss, weight, valid, invalid, kernel_calls):
    def call(label):
        with checked_ops():
            getattr(ops, loss)(torch.zeros(2, 3), torch.tensor([0, label]), 2.0, 0.25, weight)

    for label in valid:
        call(label)
    for label in invalid:
        with pytest.raises(GuardError, match=f"{label} went into {loss}, which has 3 classes"):
            call(label)
    assert kernel_calls == valid


def test_under_the_hook_a_bad_box_never_reaches_roi_align(run):
    def spoil(runner, batch):
        def change(module, inputs):
            return inputs[0], torch.cat([inputs[1], regions(right=float("inf"))[1:]])

        layer = detector(runner).roi_head.bbox_roi_extractor.roi_layers[0]
        return layer.register_forward_pre_hook(change)

    settings = dict(model="faster_rcnn", images=range(4))
    assert differences(run(**settings).train(), run([], **settings).train()) == []
    guarded = run([At(2, spoil), GUARD], **settings).train()
    assert guarded.codes == ["forward-numeric"]
    assert "roi_align in roi_head.bbox_roi_extractor.roi_layers.0" in guarded.logged()[0]


def test_torchvisions_pools_are_seen_without_a_function_mode(monkeypatch):
    """The torchvision of the oldest stack has no compiled ops, so its way is imitated here."""
    monkeypatch.setattr("mmguard.diagnosis.calls.HAS_MODES", False)
    monkeypatch.setattr("mmguard.old_torch.before_1_13.HAS_MODES", False)
    monkeypatch.setattr("mmguard.diagnosis.calls._torch_wraps", list)
    with checked_ops():
        pooled = POOLS["torchvision"](regions())
    assert torch.equal(pooled, POOLS["torchvision"](regions()))
    with pytest.raises(GuardError, match="image 2 went into roi_align"), checked_ops():
        POOLS["torchvision"](regions(2))
