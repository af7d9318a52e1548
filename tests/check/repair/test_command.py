"""``check --fix`` as a user runs it: the folder, the config in it, and a stock run of that."""

import copy
import json
import os
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from mmguard.cli import main
from mmguard.demo.drawn import CLASSES, add_box
from tests.check.helpers import ERROR, WARNING, only_2x, only_3x
from tests.support.common import V2
from tests.support.fixed import Fixed
from tests.support.projects import SETUP, coco_set
from tests.support.recipes import Launch, Oracle

pytestmark = pytest.mark.onedl


def files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.oldest
def test_from_a_failing_set_up_to_a_perfect_score(recipe, capsys):
    truth = copy.deepcopy(recipe.content)
    answers = {i["file_name"]: recipe.truth(i["file_name"]) for i in truth["images"]}

    def score(set_up):
        return set_up.launch(Oracle(lambda file: answers[os.path.basename(file)])).train().score

    recipe.val_content = copy.deepcopy(truth)
    for box in recipe.val_content["annotations"]:
        x, y, w, h = box["bbox"]
        box.update(bbox=[x, y, x + w, y + h], id=box["id"] - 1)
    recipe.val_content["categories"].reverse()
    assert score(recipe) < 0.1
    recipe.boxes[3]["id"] = 1
    recipe.content["images"][2]["file_name"] = "C:\\export\\train_002.jpg"
    recipe.set_all("num_classes", 80)

    fixed = Fixed(recipe)
    assert (fixed.result.status, fixed.result.found) == (0, [])
    assert [item["code"] for item in fixed.done["settings"]] == ["num-classes"]
    assert [item["changes_metric"] for item in fixed.done["files"]] == [False, True]
    assert fixed.status() == 0
    assert score(fixed) == pytest.approx(1)
    assert {**fixed.copy("train"), "annotations": 0} == {**truth, "annotations": 0}

    capsys.readouterr()
    assert fixed.status("--quick", "--fix", recipe.root / "again") == 0
    assert capsys.readouterr().out.count("nothing to repair") == 2
    assert (recipe.root / "again/changes.jsonl").read_text() == ""
    (config,) = (recipe.root / "again").glob("*.py")
    assert config.read_text().splitlines()[1:] == [
        f"_base_ = '../fixed/{fixed.config.name}'",
        f"work_dir = 'work_dirs/{fixed.config.stem}_again'",
    ]


def test_the_text_says_what_was_done_and_what_is_left(recipe, monkeypatch):
    monkeypatch.chdir(recipe.root)
    recipe.val_content = copy.deepcopy(recipe.content)
    recipe.val_content["annotations"][4].update(bbox=[9, 9, 0, 0], segmentation=[])
    recipe.image(5).write_bytes(recipe.image(5).read_bytes()[:-700])
    if cv2.imdecode(np.fromfile(recipe.image(5), np.uint8), cv2.IMREAD_COLOR) is None:
        pytest.skip("this OpenCV refuses a truncated JPEG, so --fix drops it")
    status, text = recipe.run("--fix", "new folder")
    assert status == 0
    assert f"train: {recipe.file}: not changed" in text
    assert (
        f"val, test: {recipe.val_file} -> new folder/val.json\n"
        "        1  dropped   box without width or height\n"
        "  This changes the val and test set, so its mAP may differ"
    ) in text
    assert "[image-truncated]" in text.partition("need your decision")[2]
    assert "check 'new folder/own_" in text
    changes = list(map(json.loads, Path("new folder/changes.jsonl").read_text().splitlines()))
    assert [item["action"] for item in changes] == ["drop", "left", "left"]
    assert changes[0]["before"] == recipe.val_content["annotations"][4]
    assert changes[1]["file"] == str(recipe.image(5))


def test_the_originals_stay_and_nothing_is_overwritten(recipe, capsys):
    recipe.boxes[0]["id"] = 2
    config, folder = str(recipe.save()), recipe.root / "fixed"
    before = files(recipe.root)
    folder.mkdir()
    assert main(["check", config, "--quick", "--fix", str(folder)]) == 0
    after = files(recipe.root)
    assert {path: data for path, data in after.items() if path.parent != folder} == before
    for taken, says in (folder, "is not empty"), (recipe.file, "is not a folder"):
        assert main(["check", config, "--quick", "--fix", str(taken)]) == 2
        assert says in capsys.readouterr().err and files(recipe.root) == after


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError("No space left on device")])
def test_a_fix_that_fails_leaves_nothing(recipe, monkeypatch, error):
    def fail(*arguments):
        assert (recipe.root / "fixed/train.json").exists()
        raise error

    recipe.boxes[0]["id"] = 2
    monkeypatch.setattr("mmguard.check.repair.command.check_project", fail)
    assert recipe.run("--quick", "--fix", recipe.root / "fixed")[0] in (2, 130)
    assert not (recipe.root / "fixed").exists()


@pytest.mark.parametrize("folder", ["fixed", "it's {fixed}", "修复 1/deeper"])
def test_the_folder_has_any_name_and_the_options_are_kept(recipe, folder):
    recipe.boxes[0]["id"] = 2
    fixed = Fixed(recipe, "--quick", "--cfg-options", "model.test_cfg.score_thr=0.3", folder=folder)
    config = SETUP.read_config(str(fixed.config))
    assert config.model.test_cfg.score_thr == 0.3
    assert SETUP.dialect.datasets(config)["train"].ann_file == str(fixed.folder / "train.json")


def test_the_folder_moves_with_the_project(recipe):
    recipe.boxes[0]["id"] = 2
    fixed = Fixed(recipe, "--quick")
    moved = Path(shutil.copytree(recipe.root, recipe.root.with_name("moved")))
    config = SETUP.read_config(str(moved / "fixed" / fixed.config.name))
    assert SETUP.dialect.datasets(config)["train"].ann_file == str(moved / "fixed/train.json")


def test_a_fix_that_uncovers_the_next(recipe):
    """The right class list brings an order that the val file does not have."""
    recipe.val_content = copy.deepcopy(recipe.content)
    recipe.val_content["categories"].reverse()
    recipe.set_classes(None)
    fixed = Fixed(recipe, "--quick")
    assert fixed.result.found == [] and fixed.status("--quick") == 0
    assert tuple(item["name"] for item in fixed.copy("val")["categories"]) == CLASSES


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("fault", ["no boxes", "no entry", "Square"])
def test_a_class_that_one_file_lacks_is_kept(recipe, split, fault):
    truth = copy.deepcopy(recipe.content)
    recipe.val_content = copy.deepcopy(truth)
    content = recipe.content if split == "train" else recipe.val_content
    if fault == "no boxes":
        for version in content, truth:
            version["annotations"] = [b for b in version["annotations"] if b["category_id"] != 1]
    content["categories"][1:2] = [dict(id=1, name=fault)] * (fault == "Square")
    before = recipe.check("--quick")
    assert (ERROR, "class-names") in before.found
    assert fault == "Square" or not any(item["tried"] for item in before.findings)
    fixed = Fixed(recipe, "--quick")
    assert (fixed.result.status, fixed.done["settings"]) == (0, [])
    assert fixed.copy(split) == truth


@pytest.mark.slow
def test_a_setting_that_only_the_dry_run_finds(recipe):
    recipe.boxes[0]["id"] = 2
    recipe.own = "model = dict(bbox_head=dict(in_channels=(7, 7, 7)))"
    fixed = Fixed(recipe)
    assert fixed.result.found == []
    assert fixed.done["settings"][0]["settings"] == ["model.bbox_head.in_channels"]


def test_the_training_file_keeps_its_order_and_the_list_follows_it(recipe):
    recipe.set_classes(CLASSES[::-1])
    fixed = Fixed(recipe, "--quick")
    assert (fixed.result.found, fixed.changes) == ([], [])
    assert {item["code"] for item in fixed.done["settings"]} == {"class-order"}


@pytest.mark.parametrize("weights", ["--checkpoint", "load_from", "of other classes"])
def test_no_label_moves_under_weights_that_have_learned_these_classes(recipe, weights):
    file, is_other = recipe.checkpoint(), weights == "of other classes"
    content = torch.load(file)
    torch.save(dict(content, meta=dict(CLASSES=("cat", "dog") if is_other else CLASSES)), file)
    recipe.val_content = copy.deepcopy(recipe.content)
    recipe.val_content["categories"].reverse()
    recipe.set_all("num_classes", 80)
    if weights != "--checkpoint":
        recipe.config["load_from"] = str(file)
    fixed = Fixed(recipe, "--quick", *["--checkpoint", file] * (weights == "--checkpoint"))
    assert (fixed.folder / "val.json").exists() == is_other
    assert ("num-classes" in [item["code"] for item in fixed.done["settings"]]) == is_other
    assert fixed.result.status == (0 if is_other else 1)


def crowded(recipe):
    recipe.config["model"]["test_cfg"]["max_per_img"] = 1


def another_class(recipe):
    recipe.set_classes((*CLASSES[:2], "triangles"))


def an_unknown_argument(recipe):
    recipe.own = "model = dict(bbox_head=dict(no_such_thing=3))"


@pytest.mark.parametrize("mistake", [crowded, another_class, an_unknown_argument])
def test_a_change_that_only_removes_the_finding_stays_advice(recipe, mistake):
    mistake(recipe)
    fixed = Fixed(recipe)
    assert (fixed.result.status, fixed.done["settings"]) == (1, [])
    assert any(item["paste"] for item in fixed.result.findings)


def test_the_printed_command_converts_the_files_that_it_names(recipe, monkeypatch):
    monkeypatch.chdir(recipe.root)
    for box in recipe.boxes:
        box.update(segmentation=[], area=100)
    truth, recipe.val_content = copy.deepcopy(recipe.content), copy.deepcopy(recipe.content)
    for box in recipe.boxes:
        x, y, w, h = box["bbox"]
        box["bbox"] = [x, y, x + w, y + h]
    recipe.content["images"][2]["file_name"] = "C:\\export\\train_002.jpg"
    status, text = recipe.run("--quick", "--fix", "converted")
    assert status == 1 and "Train with" not in text
    (command,) = (line for line in text.splitlines() if "--box-format" in line)
    assert main([*shlex.split(command)[1:], "--quick"]) == 0
    assert json.loads(Path("converted_2/train.json").read_text()) == truth
    assert not Path("converted_2/val.json").exists()
    for_all = Fixed(recipe, "--quick", "--box-format", "xyxy")
    assert (for_all.result.status, for_all.result.found) == (1, [(WARNING, "box-format")])
    assert for_all.copy("train") == truth and not (for_all.folder / "val.json").exists()
    for wrong in ["--fix", "other", "--box-format", "absent.json=xyxy"], ["--box-format", "xyxy"]:
        assert recipe.run("--quick", *wrong)[0] == 2 and not Path("other").exists()


@only_3x
def test_a_resume_keeps_its_work_folder(recipe, monkeypatch):
    monkeypatch.chdir(recipe.root)
    config = recipe.root / "mine.py"
    config.write_text(f"_base_ = {recipe.save().name!r}\nresume = True")
    run = Launch(config, Path("work_dirs/mine"), ())
    run.config.update(default_hooks=dict(checkpoint=dict(type="CheckpointHook", interval=1)))
    run.train()
    main(["check", "mine.py", "--quick", "--fix", "fixed"])
    assert SETUP.read_config("fixed/mine_fixed.py").work_dir == "work_dirs/mine"


def test_training_with_the_fixed_config_overwrites_no_earlier_run(recipe, monkeypatch):
    monkeypatch.chdir(recipe.root)
    Path("mine.py").write_text(f"_base_ = {recipe.save().name!r}\nwork_dir = 'runs/first/'")
    for name in ("first", "first_fixed"):
        Path("runs", name).mkdir(parents=True)
    main(["check", "mine.py", "--quick", "--fix", "fixed"])
    assert SETUP.read_config("fixed/mine_fixed.py").work_dir == "runs/first_fixed_2"
    main(["check", "mine.py", "--quick", "--fix", "named", "--cfg-options", "work_dir=own"])
    assert SETUP.read_config("named/mine_fixed.py").work_dir == "own"


def test_category_ids_stay_as_other_files_may_use_them(recipe):
    recipe.content["categories"].reverse()
    recipe.set_classes(CLASSES[::-1])
    metric = dict(metric=["bbox"], classwise=True)
    if not V2:
        metric.update(type="CocoMetric", ann_file=str(recipe.val_file))
    recipe.config["evaluation" if V2 else "val_evaluator"] = metric

    def only_discs(file):
        boxes, ids = recipe.truth(file)
        return boxes[ids == 0], 2 - ids[ids == 0]

    records = recipe.launch(Oracle(only_discs)).train().records
    lines = "\n".join(record.getMessage() for record in records).split("\n")
    assert float(next(x for x in lines if "| disc" in x).split("disc")[1].split("|")[1]) == 0
    fixed = Fixed(recipe, "--quick")
    assert fixed.result.found == [(WARNING, "class-order")]
    assert {item["action"] for item in fixed.changes} == {"left"}


def test_each_part_of_a_wrapped_dataset_gets_its_own_copy(recipe):
    recipe.boxes[0]["id"] = 2
    other = recipe.root / "other/coco.json"
    other.parent.mkdir()
    other.write_text(json.dumps(dict(recipe.content, annotations=recipe.boxes[:9])))
    second = dict(recipe.train, **coco_set(other, recipe.images))
    parts = dict(type="ConcatDataset", datasets=[recipe.train, second])
    recipe.train = dict(type="RepeatDataset", times=2, dataset=parts)
    fixed = Fixed(recipe, "--quick")
    assert [len(fixed.copy(name)["annotations"]) for name in ("train", "train_2")] == [24, 9]
    parts = SETUP.dialect.datasets(SETUP.read_config(str(fixed.config)))["train"].dataset.datasets
    assert [Path(part.ann_file).name for part in parts] == ["train.json", "train_2.json"]


@only_2x
@pytest.mark.parametrize("form", ["coco", "voc"])
def test_a_dataset_that_lists_several_files(recipe, form):
    if form == "voc":
        recipe.use_voc()
        add_box(recipe.root, "train_003", "disc", (40, 30, 40, 30))
    recipe.boxes[0]["id"] = 2
    recipe.train["ann_file"] = [recipe.val["ann_file"], recipe.train["ann_file"]]
    fixed = Fixed(recipe)
    assert fixed.result.found == [] and fixed.changes


def test_voc_trains_to_nan_before_and_not_after(recipe):
    def is_finite(run):
        return all(map(torch.Tensor.all, map(torch.isfinite, run.train().state.values())))

    recipe.use_voc()
    add_box(recipe.root, "train_003", "disc", (40, 30, 40, 30))
    add_box(recipe.root, "train_004", "square", (90, 20, 60, 50))
    assert not is_finite(recipe.launch())
    recipe.image(7).write_bytes(b"")
    fixed = Fixed(recipe)
    assert fixed.result.found == [] and is_finite(fixed.launch())
    assert [(item["image_id"], item["annotation_id"]) for item in fixed.changes] == [
        ("train_007", None),
        ("train_007", 1),
        ("train_007", 2),
        ("train_004", 3),
        ("train_003", 3),
    ]


def test_what_cannot_be_repaired_is_named(recipe):
    recipe.train["type"] = "OwnCocoDataset"
    recipe.config["custom_imports"] = dict(imports=["tests.check.loaders"])
    recipe.val["ann_file"] = str(recipe.image(0))
    fixed = Fixed(recipe, "--quick")
    assert (fixed.result.status, fixed.result.found[0]) == (1, (ERROR, "file-encoding"))
    assert list(fixed.done["not_repaired"].values()) == [
        "it is read by OwnCocoDataset, whose format mmguard does not know",
        "it is not in UTF-8 or UTF-16",
    ]


@only_3x
def test_a_config_in_pure_python(recipe):
    recipe.boxes[0]["id"] = 2
    recipe.set_all("num_classes", 80)
    recipe.save()
    text = "".join(f"{key} = {value!r}\n" for key, value in recipe.settings().items())
    text = "from mmdet.datasets import CocoDataset\n" + text.replace("'CocoDataset'", "CocoDataset")
    (recipe.root / "pure.py").write_text(text)
    arguments = "--quick", "--strict", "--fix", str(recipe.root / "fixed")
    assert main(["check", str(recipe.root / "pure.py"), *arguments]) == 0
    config = SETUP.read_config(str(recipe.root / "fixed/pure_fixed.py"))
    assert config.model.bbox_head.num_classes == 3
    assert config.train_dataloader.dataset.ann_file == str(recipe.root / "fixed/train.json")
