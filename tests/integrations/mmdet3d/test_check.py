"""`mmguard check` on a 3D dataset, which it reads through its loader."""

import json
import re

import numpy as np
import pytest
from mmengine.config import Config

from mmguard.cli import main
from tests.conftest import ROOT
from tests.integrations.mmdet3d.scenes import cloud, edit_instances, make_scenes

pytest.importorskip("MinkowskiEngine", reason="needs the mmdet3d stack: make test-3d")


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """Check the shipped FCAF3D config, shrunk, on generated scenes."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    make_scenes(tmp_path)
    config = Config.fromfile(ROOT / "configs/fcaf3d_safe.py").to_dict()
    config["model"]["backbone"]["depth"] = 18
    config["model"]["bbox_head"].update(voxel_size=0.05, out_channels=32)
    dataset = config["train_dataloader"]["dataset"]["dataset"]["datasets"][0]
    dataset.update(data_root=str(tmp_path), ann_file="scenes.pkl")
    next(step for step in dataset["pipeline"] if "num_points" in step)["num_points"] = 2000
    config["train_dataloader"]["dataset"]["dataset"]["datasets"] = [dataset]
    config.update(val_dataloader=None, val_cfg=None, val_evaluator=None)
    config.update(test_dataloader=None, test_cfg=None, test_evaluator=None)
    (tmp_path / "config.py").write_text("".join(f"{k} = {v!r}\n" for k, v in config.items()))

    def run(*arguments):
        main(["check", str(tmp_path / "config.py"), "--json", *arguments])
        return json.loads(capsys.readouterr().out)

    return run


def test_sound_scenes(check):
    report = check()
    assert report["findings"] == [] and report["data"][0]["boxes_left"] == 8
    assert any(re.match(r"Ran \d train samples through", step) for step in report["steps"])


def test_a_loss_that_needs_a_gpu_is_no_mistake(check):
    report = check("--cfg-options", "model.bbox_head.cls_loss.type=mmdet.FocalLoss")
    assert report["findings"] == [] and "only on a GPU" in "".join(report["steps"])


def test_faulty_scenes(check, tmp_path):
    edit_instances(tmp_path, 0, lambda boxes: boxes[1].update(bbox_3d=[1, 1, 1, 0, 1, 1]))
    edit_instances(tmp_path, 3, list.clear)
    np.full(60, np.nan, np.float32).tofile(cloud(tmp_path, 1))
    np.zeros(61, np.float32).tofile(cloud(tmp_path, 2))
    page = tmp_path / "report.html"
    report = check("--html", str(page), "--cfg-options", "model.bbox_head.num_classes=1")
    assert {finding["code"]: finding["files"] for finding in report["findings"]} == {
        "num-classes": [],
        "box-degenerate": [cloud(tmp_path, 0)],
        "input-nonfinite": [cloud(tmp_path, 1)],
        "pipeline-error": [cloud(tmp_path, 2)],
    }
    assert (report["data"][0]["images"], report["data"][0]["images_left"]) == (4, 3)
    assert "top view of 2,000 points" in page.read_text()
