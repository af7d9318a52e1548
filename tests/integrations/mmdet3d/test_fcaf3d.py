"""The real FCAF3D, on MinkowskiEngine, with the shipped config. `make test-3d` runs these."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import mmguard
from tests.conftest import ROOT
from tests.integrations.mmdet3d.scenes import cloud, edit_instances, fcaf3d, make_scenes
from tests.ops.inputs import assert_same, valid_boxes, value_and_gradient
from tests.support.common import At
from tests.support.records import harm

pytest.importorskip("MinkowskiEngine", reason="needs the mmdet3d stack: make test-3d")


@pytest.fixture
def scenes(tmp_path):
    make_scenes(tmp_path / "scenes")
    return tmp_path / "scenes"


def named(run):
    assert not run.poisoned
    return [(finding["code"], finding["action"], *finding["files"]) for finding in run.findings]


def test_it_learns_without_a_warning(scenes, tmp_path):
    guarded = fcaf3d(tmp_path, scenes, epochs=8).train()
    assert guarded.logged() == [] and not guarded.poisoned
    assert "model.bbox_head.num_classes is 5" in guarded.logged(0)[0]
    for term in ("cls_loss", "bbox_loss"):
        curve = guarded.runner.message_hub.get_scalar(f"train/{term}").data[0]
        assert 0 < curve[-2:].mean() < 0.9 * curve[:2].mean()


def test_stock_focal_loss_refuses_its_background_label_on_a_cpu(scenes, tmp_path):
    stock = dict(cls_loss=dict(type="mmdet.FocalLoss"))
    with pytest.raises(RuntimeError, match="must be non-negative"):
        fcaf3d(tmp_path, scenes, guarded=False, model=stock).train()


UNGUARDED = """
import pathlib, sys
from tests.integrations.mmdet3d.scenes import fcaf3d
sys.exit(bool(fcaf3d(sys.argv[1], pathlib.Path(sys.argv[2]), guarded=False).train().poisoned))
"""


def test_nan_point(scenes, tmp_path):
    points = np.fromfile(cloud(scenes, 1), dtype=np.float32)
    points[:6] = np.nan
    points.tofile(cloud(scenes, 1))
    command = [sys.executable, "-c", UNGUARDED, tmp_path / "stock", scenes]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, timeout=300).returncode != 0

    guarded = fcaf3d(tmp_path, scenes).train()
    assert named(guarded) == [("input-nonfinite", "skip", cloud(scenes, 1))]
    assert "point cloud has NaN or infinity in 6 of its 12,000 values" in guarded.logged()[0]


def flatten(instances):
    instances[0]["bbox_3d"][5] = 0


def test_flat_box(scenes, tmp_path):
    """No point is inside it, so stock passes over it without a word."""
    edit_instances(scenes, 2, flatten)
    guarded = fcaf3d(tmp_path, scenes).train()
    assert named(guarded) == [("box-degenerate", "drop", cloud(scenes, 2))]
    assert "box 0 (table)" in guarded.logged()[0] and "its z size is 0" in guarded.logged()[0]


def test_scene_without_boxes(scenes, tmp_path):
    edit_instances(scenes, 2, list.clear)
    with pytest.raises(IndexError, match="non-zero size"):
        fcaf3d(tmp_path / "stock", scenes, guarded=False, filter_empty_gt=False).train()
    guarded = fcaf3d(tmp_path, scenes, filter_empty_gt=False).train()
    assert named(guarded) == [("input-empty", "skip", cloud(scenes, 2))]


def test_dropping_a_scenes_only_box_does_not_leave_it_empty(scenes, tmp_path):
    edit_instances(scenes, 2, lambda instances: (instances.pop(), flatten(instances)))
    assert named(fcaf3d(tmp_path, scenes).train()) == [
        ("box-degenerate", "drop", cloud(scenes, 2)),
        ("input-empty", "skip", cloud(scenes, 2)),
    ]


def test_scene_without_points(scenes, tmp_path):
    np.zeros(0).tofile(cloud(scenes, 0))
    with pytest.raises(ValueError):
        fcaf3d(tmp_path / "stock", scenes, guarded=False).train()
    guarded = fcaf3d(tmp_path, scenes).train()
    assert named(guarded) == [("pipeline-error", "replace", cloud(scenes, 0))]
    assert "PointSample raised" in guarded.logged()[0] and "is empty" in guarded.logged()[0]


def test_label_out_of_range(scenes, tmp_path):
    def fault(runner, batch):
        batch["data_samples"][1].gt_instances_3d.labels_3d[0] = 7

    with pytest.raises(mmguard.GuardError, match="SafeFocalLoss was given 7 as a target"):
        fcaf3d(tmp_path / "no hook", scenes, guarded=False, hooks=[At(1, fault)]).train()
    guarded = fcaf3d(tmp_path, scenes, hooks=[At(1, fault)]).train()
    assert named(guarded) == [("label-range", "drop", cloud(scenes, 1))]


@pytest.mark.parametrize("seed", range(20))
def test_the_3d_loss_equals_stock(seed):
    from mmdet3d.models.losses import AxisAlignedIoULoss

    torch.manual_seed(seed)
    pred, target = valid_boxes(2, 50, dimensions=3)
    settings = dict(reduction=["none", "mean"][seed % 2], loss_weight=2.0)
    ours = mmguard.SafeAxisAlignedIoULoss(**settings)
    weight = torch.rand(50)
    result = value_and_gradient(ours, pred, target, weight, avg_factor=3.0)
    for dtype in (torch.float32, torch.float64):
        inputs = pred.to(dtype), target.to(dtype), weight
        assert_same(
            result, value_and_gradient(AxisAlignedIoULoss(**settings), *inputs, avg_factor=3.0)
        )


def test_4_a_sparse_op_that_comes_back_short_is_suspected_of_a_lack_of_memory(
    scenes, tmp_path, monkeypatch
):
    """The short result is a stand-in for an allocation that failed silently on a full GPU."""
    from MinkowskiEngine import SparseTensor

    whole = SparseTensor.features_at_coordinates
    monkeypatch.setattr(SparseTensor, "features_at_coordinates", lambda *a: whole(*a)[:-9])
    stock = harm(fcaf3d(tmp_path / "stock", scenes, guarded=False))
    guarded = fcaf3d(tmp_path, scenes)
    message = harm(guarded)
    assert "is out of bounds" in stock and "memory" not in stock
    assert "[index-range]" in message and "in _prune: score = interpolated_scores[" in message
    assert "GiB are in use" in message and "A lack of memory" in message
    report = (guarded.incidents[0] / "report.html").read_text()
    assert report.count("top view of 2,000 points") == 2 and "table" in report
