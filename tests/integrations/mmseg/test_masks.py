"""Semantic masks in the real MMSegmentation, under the hook and in `mmguard check`."""

import logging
import os
import subprocess
import sys

import numpy as np
import pytest

from mmguard import GuardError
from mmguard.cli import main
from tests.conftest import ROOT
from tests.integrations.mmseg.projects import stain, stock
from tests.support.common import GUARD
from tests.support.records import differences, harm

HEADS = "model.decode_head", "model.auxiliary_head"
DATASETS = "train_dataloader.dataset", "val_dataloader.dataset"
SIGMOID = dict(out_channels=1, loss_decode=dict(type="CrossEntropyLoss", use_sigmoid=True))


def in_each(paths, **settings):
    return {f"{path}.{key}": value for path in paths for key, value in settings.items()}


def white_foreground(mask):
    return (mask > 0) * 255


def with_void(project):
    project.edit(stain(255))


def with_own_ignore_index(project):
    project.edit(stain(9), "train_masks/*.png")
    project.changes = in_each(HEADS, ignore_index=9)


def without_zero(project):
    project.edit(lambda mask: stain(0)(mask + 1))
    project.changes = in_each(DATASETS, reduce_zero_label=True)


def with_a_label_map(project):
    project.edit(lambda mask: stain(5)(mask * 7))
    subset = dict(classes=("background", "car", "motorbike"), palette=[[0, 0, 0]] * 3)
    project.changes = in_each(DATASETS, type="PascalVOCDataset", metainfo=subset)
    for dataset in DATASETS:
        (project.root / dataset).write_text("0\n1\n")
        project.changes[f"{dataset}.ann_file"] = dataset


def with_one_channel(project):
    project.edit(lambda mask: mask > 0)
    project.changes = in_each(HEADS, num_classes=1, **SIGMOID)
    project.changes.update(in_each(DATASETS, metainfo=dict(classes=("ground", "thing"))))


def with_a_head_for_edges(project):
    edges = dict(type="STDCHead", num_classes=2, loss_decode=dict(use_sigmoid=True))
    project.changes = in_each(HEADS[1:], **edges)


def with_a_transform_that_cleans(project):
    from mmseg.registry import TRANSFORMS

    @TRANSFORMS.register_module(force=True)
    class Threshold:
        def __call__(self, results):
            return {**results, "gt_seg_map": (results["gt_seg_map"] > 127).astype(np.uint8)}

    project.edit(white_foreground, format="JPEG")
    steps = "LoadImageFromFile", "LoadAnnotations", "Threshold", "PackSegInputs"
    project.changes = in_each(DATASETS, pipeline=[dict(type=step) for step in steps])


@pytest.mark.parametrize(
    "set_up",
    [
        with_void,
        with_own_ignore_index,
        without_zero,
        with_a_label_map,
        with_one_channel,
        with_a_head_for_edges,
        with_a_transform_that_cleans,
    ],
)
def test_a_correct_set_up_is_left_alone(segmenter, set_up):
    project = segmenter()
    set_up(project)
    guarded = project.run().train()
    assert guarded.logged() == [] and differences(guarded, project.run([]).train()) == []
    assert "mask values run 0 to" in guarded.logged(logging.INFO)[0]
    assert project.check() == {} and "Read the masks of" in project.steps


def test_a_stray_value_is_survived_and_its_file_named(segmenter):
    project = segmenter()
    project.edit(stain(7), "train_masks/5.png")
    assert "out of bounds" in harm(project.run([]))
    guarded = project.run().train()
    (finding,) = guarded.findings
    assert (finding["code"], finding["files"]) == ("mask-value", [project.mask(5)])
    (message,) = guarded.logged()[:1]
    assert finding["facts"]["count"] == 256 and "value 7" in message
    assert "model.decode_head.num_classes is 3" in message
    (found,) = project.check().items()
    assert found[0] == ("warning", "mask-value") and found[1]["files"] == [project.mask(5)]


def test_once_a_step_has_failed_on_a_value_its_pixels_are_ignored(segmenter):
    project = segmenter()
    project.edit(stain(7), "train_masks/[05].png")
    guarded = project.run().train()
    assert [finding["action"] for finding in guarded.findings] == ["skip", "drop"]
    assert "256 pixels" in guarded.logged()[1]
    project.edit(stain(255), "train_masks/5.png")
    assert differences(guarded, project.run().train()) == []


def test_a_loss_that_takes_any_value_keeps_its_masks(segmenter):
    project = segmenter()
    project.edit(stain(7), "train_masks/*.png")
    project.changes = in_each(HEADS, loss_decode=dict(_delete_=True, type="DiceLoss"))
    guarded = project.run().train()
    assert guarded.logged() == [] and differences(guarded, project.run([]).train()) == []
    assert list(project.check()) == [("note", "mask-value")]


def test_a_loss_that_fails_on_the_ignored_value_costs_the_batch(segmenter):
    project = segmenter()
    project.edit(stain(7), "train_masks/5.png")
    project.changes = {"model.decode_head.loss_decode.class_weight": [1.0, 2.0, 2.0]}
    guarded = project.run().train()
    assert [(f["code"], f["action"]) for f in guarded.findings] == [("mask-value", "skip")]


def test_a_head_that_is_too_small_stops_the_run(segmenter):
    project = segmenter()
    project.changes = {"model.auxiliary_head.num_classes": 2}
    assert "out of bounds" in harm(project.run([]))
    with pytest.raises(GuardError, match=r"auxiliary_head\.num_classes is 2") as stop:
        project.run().train()
    assert stop.value.code == "num-classes" and project.mask(0) in str(stop.value)
    found = project.check()
    assert list(found) == [("error", "num-classes")] and found["error", "num-classes"]["tried"]


def test_masks_saved_as_jpeg(segmenter):
    project = segmenter(2)
    project.edit(white_foreground, format="JPEG")
    assert "out of bounds" in harm(project.run([]))
    guarded = project.run(**{"train_cfg.max_epochs": 4})
    with pytest.raises(GuardError, match="is a JPEG"):
        guarded.train()
    assert guarded.codes[0] == "mask-value"
    found = project.check()
    assert "is a JPEG" in found["error", "mask-value"]["fix"] and ("warning", "mask-jpeg") in found


def test_255_as_foreground(segmenter):
    project = segmenter(2)
    project.edit(white_foreground)
    guarded, unguarded = project.run().train(), project.run([]).train()
    assert guarded.codes == ["mask-foreground"] and differences(guarded, unguarded) == []
    batch = next(iter(unguarded.runner.val_dataloader))
    assert not any(s.pred_sem_seg.data.any() for s in unguarded.runner.model.eval().val_step(batch))
    assert list(project.check()) == [("warning", "mask-foreground")]


def test_a_rare_foreground_beside_255_is_fine(segmenter):
    project = segmenter(2)
    project.edit(white_foreground, "train_masks/[0-6].png")
    assert project.run().train().codes == [] and project.check() == {}


def test_reduce_zero_label_on_two_classes(segmenter):
    project = segmenter(2)
    project.changes = in_each(DATASETS, reduce_zero_label=True)
    assert "reduce_zero_label=False" in project.check()["warning", "mask-foreground"]["fix"]


def test_reduce_zero_label_with_a_background_class(segmenter):
    project = segmenter(3)
    project.changes = in_each(DATASETS, reduce_zero_label=True)
    assert "reduce_zero_label=False" in project.check()["warning", "class-empty"]["fix"]


def test_masks_with_colours_or_missing(segmenter):
    project = segmenter()
    project.edit(lambda mask: np.dstack([mask * 100] * 3), "train_masks/3.png")
    (project.root / "train_masks/4.png").unlink()
    found = project.check()
    assert list(found) == [("error", "mask-invalid"), ("warning", "pipeline-error")]
    assert [item["files"] for item in found.values()] == [[project.mask(3)], [project.mask(4)]]


def test_the_check_reads_for_a_limited_time(segmenter, monkeypatch):
    monkeypatch.setattr("mmguard.check.target_reading._SECONDS", 0)
    project = segmenter()
    assert project.check() == {} and "Read the masks of 1 of 8 train samples" in project.steps


def test_through_its_own_train_script(segmenter, capsys):
    project = segmenter()
    project.edit(stain(7), "train_masks/5.png")
    with project.config.open("a") as file:
        file.write(f"custom_imports = dict(imports=['mmguard'])\ncustom_hooks = [{GUARD}]\n")
    command = [sys.executable, stock("mmseg") / "tools/train.py", project.config]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert f"skipped the batch with {project.mask(5)}" in result.stdout and "mIoU" in result.stdout
    main(["explain", str(project.root / "work")])
    assert "mask-value: 1 time, in 5.png" in capsys.readouterr().out
