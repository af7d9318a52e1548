"""What the pipeline and the assigners leave of the boxes."""

import copy

import pytest

from tests.check import loaders
from tests.check.helpers import ERROR, HOOK, NOTE, WARNING, fixed, only_3x
from tests.support.common import V2
from tests.support.detectors import FILES, small_model

EXPERIMENTS = "assignment", "augmentation"
UNMATCHED = "box-unmatched"
MODELS = [
    name for name in FILES if not V2 or name in ("ssd", "fcos", "faster_rcnn", "detr", "yolox")
]


def squares(side):
    return lambda image: [[9 + 3 * image, 9, side, side], [73, 41 + image, side, side]]


def logged_loss(run, name):
    lines = [record.getMessage() for record in run.records if f"{name}: " in record.getMessage()]
    return float(lines[-1].partition(f"{name}: ")[2].split()[0].rstrip(","))


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_the_shrunk_detectors_raise_no_alarm(all_experiments, recipe, model):
    recipe.config["model"] = small_model(model)
    if model == "mask_rcnn":
        recipe.use_masks()
    if V2 and model == "yolox":
        recipe.config["model"].update(input_size=(96, 128))
    result = recipe.check()
    assert result.found == []
    assert not [step for step in result.report["steps"] if step.startswith("Not checked")]
    assert any("anchor or point: 24 of 24 in" in step for step in result.report["steps"])


def test_objects_that_no_anchor_matches(recipe):
    recipe.config["model"] = small_model("faster_rcnn")
    recipe.set_boxes(squares(8))
    run = recipe.launch(HOOK).train()
    assert logged_loss(run, "loss_rpn_bbox") == 0 < logged_loss(run, "loss_bbox")
    assert run.codes == [UNMATCHED] and "probably fixes it" in run.said(UNMATCHED)
    result = fixed(
        recipe, (ERROR, UNMATCHED), says="100% of the boxes match no anchor or point of rpn_head"
    )
    assert "model.rpn_head.anchor_generator.scales=[2]" in result.findings[0]["paste"]
    assert "8 x 8 pixels" in result.text(UNMATCHED)


def test_a_match_that_is_only_the_least_bad(recipe):
    recipe.config["model"] = small_model("retinanet")
    recipe.set_boxes(squares(8))
    fixed(recipe, (WARNING, UNMATCHED), says="IoU of only about 0.06")


@pytest.mark.parametrize("model", ["fcos", "detr"])
def test_objects_of_3_pixels(recipe, model):
    recipe.config["model"] = small_model(model)
    recipe.set_boxes(lambda image: [[8, 8, 3, 3], [64, 48, 3, 3]])
    result = recipe.check()
    assert result.found == [(ERROR if model == "fcos" else WARNING, UNMATCHED)]
    assert "about 3 x 3 pixels" in result.text(UNMATCHED)
    assert result.findings[0]["tried"] and recipe.follow(result).found == []


def test_one_class_that_is_too_small(recipe):
    recipe.config["model"] = small_model("faster_rcnn")
    recipe.set_boxes(lambda image: [[5, 5, 36, 36], [60, 50, 36, 36], [100, 10, 7, 7]])
    run = recipe.check()
    assert run.found == [(WARNING, UNMATCHED)]
    assert "the boxes of 'triangle' match no anchor" in run.text(UNMATCHED)
    assert "under 8 px 0 of 12; 32 to 96 px 24 of 24" in run.text(UNMATCHED)


def test_a_few_small_objects_are_no_alarm(recipe):
    recipe.config["model"] = small_model("faster_rcnn")
    recipe.set_boxes(lambda image: [[5, 5, 36, 36], [60, 50, *[(7, 36)[image % 2]] * 2]])
    assert recipe.check().found == [] == recipe.launch(HOOK).train().codes


def test_a_filter_in_the_pipeline(recipe):
    step = dict(type="FilterAnnotations", min_gt_bbox_wh=(36, 36), keep_empty=False)
    recipe.train["pipeline"].insert(3, step)
    fixed(recipe, (WARNING, "box-filtered"), says="Lower its min_gt_bbox_wh=(36, 36)")


@pytest.mark.parametrize("setting", ["box", "crowd"] + ["image"] * (not V2))
def test_a_setting_that_removes_many_boxes(recipe, setting):
    if setting == "box":
        recipe.use_voc()
        recipe.train.update(dict(min_size=36) if V2 else dict(filter_cfg=dict(bbox_min_size=36)))
        fixed(recipe, (WARNING, "box-filtered"), says="under 36 pixels", arguments=["--quick"])
    elif setting == "image":
        for entry in recipe.content["images"][:6]:
            entry.update(width=256, height=192)
        recipe.train["filter_cfg"]["min_size"] = 100
        fixed(recipe, (WARNING, "box-filtered"), says="50% of the boxes", arguments=["--quick"])
    else:
        for box in recipe.boxes[::2]:
            box["iscrowd"] = 1
        assert "Set 'iscrowd' to 0" in recipe.check("--quick").text("box-filtered")


@only_3x
def test_annotations_that_are_loaded_after_the_augmentation(recipe):
    load, annotate, resize, pack = recipe.train["pipeline"]
    recipe.train["pipeline"] = [load, resize, dict(type="RandomFlip", prob=0.9), annotate, pack]
    fixed(recipe, (ERROR, "box-misaligned"), says="Load the annotations before")


def test_a_dataset_of_the_users_that_finds_no_object(recipe):
    recipe.train.update(type=loaders.OwnCocoDataset.__name__)
    assert recipe.check().found == []
    recipe.train.update(type=loaders.NoObjectsDataset.__name__)
    recipe.train.update(dict(filter_empty_gt=False) if V2 else dict(filter_cfg=None))
    assert recipe.check().found == [(WARNING, "data-empty")]


def test_a_transform_that_moves_only_the_pixels(recipe):
    recipe.train["pipeline"].insert(2, dict(type=loaders.TurnOver.__name__))
    says = "TurnOver moves the pixels but not the boxes"
    result = fixed(recipe, (ERROR, "box-misaligned"), says=says)
    blame = result.findings[0]["details"][1]
    assert "TurnOver" in blame and "Resize" not in blame  # whose scale is 1


@pytest.mark.slow
@only_3x
@pytest.mark.parametrize(
    "step",
    [
        dict(type="Rotate", min_mag=45.0, max_mag=45.0),
        dict(type="RandomCrop", crop_size=(64, 64), allow_negative_crop=True),
        dict(type="MinIoURandomCrop"),
        dict(type="CachedMosaic", img_scale=(128, 96)),
        dict(type="CachedMixUp", img_scale=(128, 96)),
        dict(type="CachedMixUp", img_scale=(128, 96), ratio_range=(0.6, 0.6), random_pop=False),
        dict(type="RandomAffine", max_rotate_degree=30),
        dict(type="RandAugment", aug_num=3),
        dict(type="CutOut", n_holes=8, cutout_shape=(16, 16)),
        dict(type="PhotoMetricDistortion"),
        dict(type="YOLOXHSVRandomAug"),
        *(dict(type=name) for name in ("Equalize", "AutoContrast")),
    ],
    ids=lambda step: step["type"],
)
def test_strong_augmentation_is_no_fault(all_experiments, recipe, step):
    recipe.train["pipeline"].insert(2, step)
    expected = [(WARNING, "input-mismatch")] * (step["type"] in ("Equalize", "AutoContrast"))
    assert recipe.check().found == expected


@pytest.mark.slow
def test_a_crowded_image_is_judged_by_the_real_anchors(recipe):
    recipe.val_content = copy.deepcopy(recipe.content)
    recipe.set_boxes(lambda image: [[n % 60, n % 37, 40, 40] for n in range(2 if image else 1200)])
    assert recipe.check("--quick").found == [(WARNING, "image-crowded")]
    assert recipe.check().found == []
    assert "image-crowded" not in recipe.launch(HOOK).train().codes
    recipe.config["model"] = small_model("retinanet")
    recipe.set_all("img_scale" if V2 else "scale", (512, 384))
    result = recipe.check()
    assert result.found == [(NOTE, "image-crowded")] and "36,828 anchors" in result.text(
        "image-crowded"
    )


@pytest.mark.oldest
@pytest.mark.parametrize("model", ["faster_rcnn", "fcos"])
def test_strides_that_are_not_those_of_the_features(recipe, model):
    recipe.config["model"] = small_model(model)
    recipe.set_all("scales", [4])
    level = 1 - recipe.config["model"]["neck"].get("start_level", 0)
    recipe.own = f"model = dict(neck=dict(start_level={level}))"
    fixed(recipe, (ERROR, "feature-strides"), says="but its feature maps have [")


def test_feature_maps_in_the_wrong_order(recipe, monkeypatch):
    from mmdet.models import FPN

    recipe.config["model"], stock = small_model("retinanet"), FPN.forward
    monkeypatch.setattr(FPN, "forward", lambda neck, maps: stock(neck, maps)[::-1])
    (finding,) = recipe.check().findings
    assert finding["subject"].endswith("its feature maps have [128, 64, 32, 16, 8]")
    assert "the largest first" in finding["fix"] and not finding["paste"]
