"""The best score that a set-up can give. A stock run of an oracle shows that it is the real one."""

import copy
import json
import re
from pathlib import Path

import pytest

from tests.check import loaders
from tests.check.helpers import ERROR, HOOK, NOTE, WARNING, fixed, only_2x, only_3x
from tests.support.common import V2
from tests.support.detectors import small_model
from tests.support.projects import SETUP
from tests.support.recipes import Oracle
from tests.support.relatives import relative

EXPERIMENTS = "metric", "dry_run"
CEILING = "metric-ceiling"


def stock_score(recipe, answer=None):
    return recipe.launch(Oracle(answer or recipe.truth)).train().score


def crowd(image):
    return [[12 * (n % 10), 4 * (n // 10) + 2, 11, 3.5] for n in range(200)]


@pytest.mark.parametrize("form", ["coco", "voc", "masks"])
def test_a_correct_set_up_scores_1(all_experiments, recipe, form):
    dict(coco=lambda: None, voc=recipe.use_voc, masks=recipe.use_masks)[form]()
    recipe.set_all("img_scale" if V2 else "scale", (200, 150))
    result = recipe.check()
    assert result.found == []
    assert any("A perfect model scores" in s and " 1.000 " in s for s in result.report["steps"])


@only_3x
def test_annotations_that_are_loaded_before_resize(recipe):
    recipe.set_all("scale", (256, 192))
    recipe.config["val_evaluator"] = dict(type="VOCMetric")
    load, resize, annotate, pack = recipe.val["pipeline"]
    assert stock_score(recipe) == pytest.approx(1)
    recipe.val["pipeline"] = [load, annotate, resize, pack]
    assert stock_score(recipe) == 0
    run = recipe.launch(HOOK, Oracle(recipe.truth)).train()
    assert "the predictions are right" in run.said("low-map")
    fixed(
        recipe, (ERROR, CEILING), says="score pascal_voc/mAP 0.000: Resize moves the ground truth"
    )


def test_an_annotation_with_id_0(recipe):
    recipe.boxes[13]["id"] = 0
    result = recipe.check()
    assert result.found == [(WARNING, CEILING)]
    told = re.search(r"(\S+): an annotation has the id 0", result.text(CEILING))[1]
    real = stock_score(recipe)  # which depends on where the false detection ranks
    assert real < 0.99 and float(told) == pytest.approx(real, abs=0.02)


def test_more_objects_than_max_per_img(recipe):
    recipe.val_content = copy.deepcopy(recipe.content)
    recipe.boxes = recipe.val_content["annotations"]
    recipe.set_boxes(lambda image: crowd(image) * (image < 2))
    del recipe.val_content["images"][2:]
    recipe.set_all("max_per_img", 100)
    real = stock_score(recipe, lambda file: tuple(part[:100] for part in recipe.truth(file)))
    assert real == pytest.approx(0.5, abs=0.01)
    says = f"{real:.3f}: model.test_cfg.max_per_img is 100"
    fixed(recipe, (WARNING, CEILING), says=says, arguments=["--ignore", "object-scale"])


def test_nms_that_removes_overlapping_objects(recipe):
    recipe.val_content = copy.deepcopy(recipe.content)
    recipe.boxes = recipe.val_content["annotations"]
    recipe.set_boxes(lambda image: [[10 + 8 * (n // 3), 10, 40, 40] for n in range(6)])
    fixed(recipe, (WARNING, CEILING), says="NMS at an IoU of 0.45")


@only_3x
@pytest.mark.parametrize("kind", ["other ids", "same ids", "a copy"])
@pytest.mark.parametrize("own_code", [False, True])
def test_an_evaluator_with_another_file(recipe, kind, own_code):
    recipe.val["pipeline"][1:1] = [dict(type=loaders.Unchanged.__name__)] * own_code
    other = copy.deepcopy(recipe.content)
    for entry in other["images"] if kind != "a copy" else ():
        entry["id"] = entry["id"] + 100 if kind == "other ids" else 11 - entry["id"]
    for box in other["annotations"] if kind != "a copy" else ():
        box["image_id"] = box["image_id"] + 100 if kind == "other ids" else 11 - box["image_id"]
    (recipe.root / "other.json").write_text(json.dumps(other))
    recipe.own = f"val_evaluator = dict(ann_file={str(recipe.root / 'other.json')!r})"
    run = recipe.launch(HOOK, Oracle(recipe.truth))
    if kind == "a copy":
        assert run.train().score == 1 and run.codes == [] == recipe.check().found
        return
    if kind == "other ids":
        with pytest.raises(AssertionError, match="do not correspond"):
            run.train()
    else:
        assert run.train().score < 0.05
    first = run.findings[0]
    assert (first["code"], first["facts"]["severity"], first["step"]) == (
        "metric-file",
        ERROR,
        None,
    )
    fixed(recipe, (ERROR, "metric-file"), says="other.json, but the dataset")


@only_3x
def test_a_dataset_that_is_a_part_of_the_metrics_file(recipe):
    recipe.val["indices"] = 6
    assert stock_score(recipe) < 0.7
    fixed(recipe, (ERROR, CEILING), says="counts images that the dataset leaves out")


def test_proposal_nums_without_100(recipe):
    recipe.own = f"{'evaluation' if V2 else 'val_evaluator'} = dict(proposal_nums=(1, 10, 300))"
    run = recipe.launch(HOOK, Oracle(recipe.truth)).train()
    assert run.score == -1 and "is -1.000: the metric has nothing to average" in run.said("low-map")
    fixed(recipe, (ERROR, CEILING), says="without 100")


@only_3x
@pytest.mark.parametrize(
    "step",
    [dict(type="RandomFlip", prob=1.0), dict(type="CenterCrop", crop_size=(96, 64))],
    ids=["flip", "crop"],
)
def test_a_transform_that_the_head_does_not_undo(recipe, step):
    recipe.val["pipeline"].insert(2, step)
    fixed(recipe, (ERROR, CEILING), says=f"The head does not undo {step['type']}")


@only_3x
def test_a_padding_that_the_head_takes_off_is_no_fault(all_experiments, recipe):
    from tests.support.detectors import shrink, stock

    centernet = stock("centernet/centernet_r18_8xb16-crop512-140e_coco.py")
    recipe.val["pipeline"] = centernet["test_pipeline"]
    model = centernet["model"]
    model["backbone"].update(stem_channels=8, base_channels=8, init_cfg=None)
    model["neck"].update(in_channels=64, num_deconv_filters=(64, 64, 64))
    recipe.config["model"] = dict(model, bbox_head=dict(model["bbox_head"], num_classes=3))
    assert recipe.check().found == []
    recipe.config["model"] = shrink(stock("retinanet")["model"])
    assert (ERROR, CEILING) in recipe.check().found


@only_2x
def test_a_metric_of_another_dataset(recipe):
    recipe.own = "evaluation = dict(metric='mAP')"
    with pytest.raises(KeyError, match="mAP is not supported"):
        recipe.launch().train()
    fixed(recipe, (ERROR, "metric-error"), says="Use the metric 'bbox'")


@only_2x
def test_the_train_pipeline_on_the_val_set(recipe):
    recipe.val["pipeline"] = recipe.train["pipeline"]
    with pytest.raises(KeyError, match="ann_info"):
        recipe.launch().train()
    assert "Give that dataset the test pipeline" in recipe.check().text("pipeline-error")
    fixed(recipe, (ERROR, "pipeline-error"), says="test pipeline")


def test_a_mask_metric_for_a_model_without_masks(recipe):
    recipe.config["model"], recipe.metric = small_model("faster_rcnn"), ["bbox", "segm"]
    fixed(recipe, (ERROR, "metric-error"), says="segm is not in results")


@only_3x
def test_save_best_with_a_name_that_the_metric_lacks(recipe):
    recipe.own = "default_hooks = dict(checkpoint=dict(type='CheckpointHook', save_best='mAP'))"
    with pytest.raises(KeyError, match="mAP"):
        stock_score(recipe)
    fixed(recipe, (ERROR, "metric-error"), says="save_best names 'mAP'")


def test_the_train_file_as_the_val_file(recipe):
    recipe.val["ann_file"], recipe.ignore = recipe.train["ann_file"], []
    result = recipe.check("--quick", "--strict")
    assert (result.status, result.found) == (0, [(NOTE, "val-is-train")])


@only_3x
def test_the_metric_writes_nothing_and_a_formatter_is_left_out(recipe):
    metric = recipe.settings()["val_evaluator"]
    recipe.config["val_evaluator"] = dict(metric, outfile_prefix=str(recipe.root / "out/val"))
    dump = dict(type="DumpDetResults", out_file_path=str(recipe.root / "out/test.pkl"))
    recipe.config["test_evaluator"] = [dict(recipe.config["val_evaluator"], format_only=True), dump]
    result = recipe.check()
    assert result.found == [] and not (recipe.root / "out").exists()
    assert any("no metric of its evaluator can be tried" in s for s in result.report["steps"])


def test_thresholds_that_pycocotools_cannot_find(recipe):
    recipe.own = f"{'evaluation' if V2 else 'val_evaluator'} = dict(iou_thrs=[0.5])"
    scores = recipe.launch(Oracle(recipe.truth)).train().scores
    assert [value for name, value in scores.items() if name.endswith("_50")] == [-1]
    fixed(recipe, (WARNING, CEILING), says="mAP_50 -1")


def test_a_validation_set_without_a_class_or_without_any_box(recipe):
    kept = [box for box in recipe.boxes if box["category_id"]]
    recipe.val_content = dict(recipe.content, annotations=kept)
    result = recipe.check("--quick")
    assert result.found == [(NOTE, "class-empty")] and "no box of 'disc'" in result.text(
        "class-empty"
    )
    kept.clear()
    assert recipe.check("--quick").found == [(ERROR, "data-empty")]
    assert recipe.launch(HOOK).train().runner.iter == 6


@only_3x
def test_mmyolos_letterbox(all_experiments, recipe):
    root = Path(relative("mmyolo").__file__).parent / ".mim/configs"
    relative("mmyolo.models"), relative("mmyolo.datasets")
    model = SETUP.read_config(
        str(root / "yolov5/yolov5_n-v61_syncbn_fast_8xb16-300e_coco.py")
    ).model
    model.bbox_head.head_module.num_classes = 3
    letterbox = dict(type="mmyolo.LetterResize", scale=(128, 128))
    pack = dict(type="PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "img_shape"))
    pack["meta_keys"] += "scale_factor", "pad_param"
    recipe.val["pipeline"][1::2] = letterbox, pack
    assert (ERROR, CEILING) in recipe.check().found  # SSD's head does not take the padding off
    recipe.config["model"] = dict(model.to_dict(), _scope_="mmyolo")
    recipe.own = "train_dataloader = train_cfg = optim_wrapper = None"
    result = recipe.check()
    assert result.found == [] and "bbox_mAP 1.000" in "".join(result.report["steps"])
