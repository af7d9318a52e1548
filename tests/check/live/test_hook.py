"""The part of the check that the hook runs before training."""

import functools
import random

import numpy as np
import pytest
import torch
from mmdet.datasets import CocoDataset

from mmguard import GuardError
from mmguard.demo.drawn import CLASSES, add_box
from tests.support import faults
from tests.support.common import GUARD, V2, At
from tests.support.detectors import small_model
from tests.support.generations import make_run
from tests.support.ranks import launch
from tests.support.records import differences

pytestmark = pytest.mark.onedl
HOOK = dict(GUARD, checked_iterations=0)


def on_coco(project, name="run", hooks=(HOOK,)):
    """Make a run of two iterations on the project's COCO file."""
    project.content["images"] = project.content["images"][:4]
    project.content["annotations"] = project.boxes[:8]
    project.save()
    folder = project.root / name
    if V2:
        run = make_run(folder, project.root, hooks)
        run.config.data.train = project.train
        return run
    from tests.support.runs import Run

    return Run(folder, project.train, hooks)


def test_a_healthy_run_is_untouched(project):
    def states():
        return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()

    checked, after = on_coco(project).train(), states()
    stock = on_coco(project, "stock", hooks=()).train()
    assert differences(checked, stock) == [] and after == states()
    assert checked.logged() == [] and not (checked.folder / "mmguard").exists()


def test_what_the_loader_hides_is_told_once_and_training_goes_on(project):
    project.boxes[3]["bbox"][2] = 0
    project.set_classes(("disc", "sqare", "triangle"))
    project.boxes[3]["category_id"] = 0
    run = on_coco(project).train()
    assert run.codes == ["class-names", "box-degenerate"]
    names, box = run.findings
    assert "Did you mean 'square'?" in run.logged()[0] and names["facts"]["severity"] == "error"
    assert (box["files"], box["step"]) == ([str(project.image(1))], None)


def test_it_warns_when_no_box_is_left(project):
    for box in project.boxes:
        box["bbox"] = [value / 128 for value in box["bbox"]]
    assert on_coco(project).train().codes == ["box-format", "data-empty"]


def edit_the_loader(monkeypatch, edit):
    """As an edit of mmdet/datasets/coco.py would: the class still looks like the stock one."""
    name = "_parse_ann_info" if V2 else "parse_data_info"
    stock = getattr(CocoDataset, name)

    @functools.wraps(stock)
    def parse(dataset, *given):
        if V2:
            return stock(dataset, given[0], list(map(edit, given[1])))
        return stock(
            dataset, dict(given[0], raw_ann_info=list(map(edit, given[0]["raw_ann_info"])))
        )

    monkeypatch.setattr(CocoDataset, name, parse)


@pytest.mark.parametrize("step", [1, 2], ids=["all", "half"])
def test_boxes_that_an_edited_loader_keeps_are_not_called_lost(project, monkeypatch, step):
    for box in project.boxes[::step]:
        box["area"] = 0
    assert "annotation-form" in on_coco(project, "stock").train().codes
    edit_the_loader(monkeypatch, lambda box: dict(box, area=1))
    assert on_coco(project, hooks=[dict(HOOK, on_fault="raise")]).train().logged() == []


@pytest.mark.skipif(V2, reason="holds no parsed boxes to compare with")
def test_a_box_format_that_an_edited_loader_reads_is_no_fault(project, monkeypatch):
    def as_sizes(box):
        left, top, right, bottom = box["bbox"]
        return dict(box, bbox=[left, top, right - left, bottom - top])

    for box in project.boxes:
        left, top, width, height = box["bbox"]
        box["bbox"] = [left, top, left + width, top + height]
    assert on_coco(project, "stock").train().codes != []
    edit_the_loader(monkeypatch, as_sizes)
    assert on_coco(project).train().logged() == []


def test_raise_stops_at_an_error_and_the_check_can_be_turned_off(project):
    project.set_classes(("disc", "sqare", "triangle"))
    with pytest.raises(GuardError, match="class-names"):
        on_coco(project, hooks=[dict(HOOK, on_fault="raise")]).train()
    off = dict(HOOK, on_fault="raise", check_first=False)
    assert on_coco(project, "off", [off]).train().logged() == []


def test_what_would_end_the_first_validation_is_known_at_the_start(project):
    project.boxes[0]["id"] = "first"
    hooks = [dict(HOOK, on_fault="raise")]
    run = on_coco(project, hooks=hooks)
    if V2:
        run.config.data.val, run.config.evaluation.metric = project.val, "bbox"
    else:
        settings = {k: v for k, v in project.settings().items() if k.startswith("val_")}
        run = type(run)(project.root / "other", project.train, hooks, val_cfg={}, **settings)
    with pytest.raises(GuardError, match=r"\[id-type\] stopped at the start: 1 box whose id is"):
        run.train()


def test_the_settings_are_read_from_the_runs_config(tmp_path, clean):
    model = small_model("ssd")
    model["backbone"]["norm_eval"] = True
    run = make_run(tmp_path, clean, [HOOK], model=model, images=range(2), with_config=True)
    assert run.train().codes == ["norm-frozen"]


def test_a_box_that_reaches_a_batch_is_left_to_the_batch(tmp_path, data):
    add_box(data, "train_001", "disc", (40, 30, 40, 30))
    add_box(data, "train_005", "DISC", (10, 10, 40, 30))
    run = make_run(tmp_path / "run", data, [HOOK], images=range(6), validate=CLASSES).train()
    assert [(f["code"], f["step"]) for f in run.findings] == [
        ("class-names", None),
        ("box-degenerate", 1),
    ]


def test_its_own_trouble_costs_one_warning(project, monkeypatch):
    monkeypatch.setattr("mmguard.check.live.project.read_source", None)
    run = on_coco(project).train()
    assert run.codes == ["guard-limited"] and run.runner.iter == 2


def test_mistake_24_a_nan_in_one_gradient(tmp_path, clean):
    hooks = [At(1, faults.nan_gradient), dict(HOOK, diagnose=False)]
    run = make_run(tmp_path, clean, hooks, images=range(4), clip=35).train()
    assert run.codes == ["grad-nonfinite"] and not run.poisoned


def train_on_a_rank(rank, folder, root):
    run = make_run(folder, root, [HOOK], images=range(4)).train()
    return run.logged(), run.runner.iter


@pytest.mark.slow
@pytest.mark.skipif(V2, reason="is the same on both generations")
def test_only_rank_0_checks(tmp_path, data):
    add_box(data, "train_002", "DISC", (10, 10, 40, 30))
    (told, steps), other = (item.value for item in launch(2, tmp_path, train_on_a_rank, data))
    assert len(told) == 1 and "[class-names]" in told[0] and other == ([], steps)


def stop_on_a_rank(rank, folder, root):
    hooks, classes = [dict(HOOK, on_fault="raise")], ("disc", "sqare", "triangle")
    make_run(folder, root, hooks, images=range(4), classes=classes).train()


@pytest.mark.slow
@pytest.mark.skipif(V2, reason="is the same on both generations")
def test_its_stop_ends_every_rank_with_the_cause(tmp_path, clean):
    outcomes = launch(2, tmp_path, stop_on_a_rank, clean)
    assert all(
        outcome.exit_code and "Did you mean 'square'?" in outcome.output for outcome in outcomes
    )
