"""What the network sees: against the files, the weights, the other splits and a checkpoint."""

import cv2
import numpy as np
import pytest
import torch

from tests.check import loaders
from tests.check.helpers import ERROR, HOOK, WARNING, fixed, only_2x, only_3x
from tests.support.common import V2

EXPERIMENTS = "input_scale", "splits_agree"
FRACTIONS = dict(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])


def normalise(recipe, **values):
    for key, value in values.items():
        recipe.set_all(key, value)


def trained(recipe):
    return recipe.launch().train().folder / "epoch_1.pth"


def test_a_mean_and_std_for_pixels_from_0_to_1(recipe):
    normalise(recipe, **FRACTIONS)
    said = recipe.launch(HOOK).train().said("input-scale")
    assert "iteration 1:" in said and "Multiply mean and std by 255" in said
    result = fixed(recipe, (ERROR, "input-scale"), says="mean=[123.675,116.28,103.53]")
    assert "The files have values from" in result.text("input-scale")


@pytest.mark.parametrize("std", [[1, 1, 1], [255, 255, 255]])
def test_raw_pixels_and_fractions_are_both_usual(all_experiments, recipe, std):
    normalise(recipe, mean=[0, 0, 0], std=std)
    assert recipe.check().found == [] == recipe.launch(HOOK).train().codes


@only_3x
def test_images_that_are_normalised_twice(recipe):
    for dataset in (recipe.train, recipe.val):
        dataset["pipeline"].insert(1, dict(type="Normalize", mean=[124] * 3, std=[58] * 3))
    fixed(recipe, (WARNING, "input-scale"), says="normalised twice")


def test_a_transform_that_divides_by_255_as_well(recipe):
    for dataset in (recipe.train, recipe.val):
        dataset["pipeline"].insert(1, dict(type=loaders.ToFractions.__name__))
    fixed(recipe, (WARNING, "input-scale"), says="Divide mean and std by 255")


def test_files_of_16_bits(recipe):
    for entry in recipe.content["images"]:
        pixels = cv2.imread(str(recipe.images / entry["file_name"])).astype(np.uint16) * 257
        entry["file_name"] += ".png"
        cv2.imwrite(str(recipe.images / entry["file_name"]), pixels)
    for dataset in (recipe.train, recipe.val):
        dataset["pipeline"][0].update(color_type="unchanged", to_float32=True)
    fixed(recipe, (ERROR, "input-scale"), says="Set mean and std to those of your images")


def test_raw_pixels_for_frozen_weights_that_expect_none(recipe):
    recipe.set_epochs(6)
    recipe.config["load_from"] = str(recipe.launch().train().folder / "epoch_6.pth")
    recipe.set_epochs(1)
    recipe.config["model"]["backbone"]["norm_eval"] = True
    assert recipe.check().found == [] == recipe.launch(HOOK).train().codes
    normalise(recipe, std=[1, 1, 1])
    recipe.optimizer["lr"] = 1e-4
    assert "times the spread that the pretrained" in recipe.launch(HOOK).train().said("input-scale")
    fixed(recipe, (ERROR, "input-scale"), says="frozen BatchNorm does not adapt")


@only_2x
@pytest.mark.parametrize("change", [dict(std=[1, 1, 1]), dict(to_rgb=False)], ids=["std", "order"])
def test_normalize_that_differs_between_train_and_val(recipe, change):
    steps = recipe.val["pipeline"][1]["transforms"]
    steps[2] = dict(steps[2], **change)
    assert "values in val" in recipe.launch(HOOK).train().said("input-mismatch")
    fixed(recipe, (ERROR, "input-mismatch"), says=f"transforms[2].{next(iter(change))}")


@only_3x
def test_a_transform_that_only_validation_has(recipe):
    recipe.val["pipeline"].insert(1, dict(type="Normalize", mean=[124] * 3, std=[58] * 3))
    assert "values in val" in recipe.launch(HOOK).train().said("input-mismatch")
    fixed(recipe, (ERROR, "input-mismatch"), says="Only the val pipeline has Normalize")


def test_validation_images_that_are_darker_or_partly_blank_are_no_mismatch(all_experiments, recipe):
    folder = recipe.root / "night"
    folder.mkdir()
    for number, entry in enumerate(recipe.content["images"]):
        pixels = cv2.imread(str(recipe.images / entry["file_name"]))
        cv2.imwrite(str(folder / entry["file_name"]), pixels // (5 if number > 8 else 255))
    recipe.val.update(
        dict(img_prefix=str(folder)) if V2 else dict(data_prefix=dict(img=str(folder)))
    )
    assert recipe.launch(HOOK).train().codes == []


def test_objects_of_another_size_in_validation(recipe):
    recipe.val["pipeline"][1]["img_scale" if V2 else "scale"] = (448, 336)
    assert "3.5 times as large in val" in recipe.launch(HOOK).train().said("object-scale")
    fixed(recipe, (WARNING, "object-scale"), says="3.5 times as large in val")
    recipe.val["pipeline"][1]["img_scale" if V2 else "scale"] = (192, 144)
    assert recipe.check().found == [] == recipe.launch(HOOK).train().codes


def test_the_channel_order_of_a_checkpoint(recipe):
    checkpoint = trained(recipe)
    assert recipe.check("--checkpoint", checkpoint).found == []
    if V2:
        recipe.train["pipeline"][4]["to_rgb"] = False
        recipe.val["pipeline"][1]["transforms"][2]["to_rgb"] = False
        result = recipe.check("--checkpoint", checkpoint)
        assert result.found == [(ERROR, "checkpoint-config")]
        assert "to_rgb is False, but was True" in result.text("checkpoint-config")
        return
    assert recipe.launch(HOOK).test(checkpoint).codes == []
    recipe.own = "model = dict(data_preprocessor=dict(bgr_to_rgb=False))"
    says = "model.data_preprocessor.bgr_to_rgb is False, but was True"
    assert says in recipe.launch(HOOK).test(checkpoint).said("checkpoint-config")
    fixed(recipe, (ERROR, "checkpoint-config"), says=says, arguments=["--checkpoint", checkpoint])


def test_other_settings_of_a_checkpoint(recipe):
    arguments = "--quick", "--checkpoint", trained(recipe)
    recipe.own = "model = dict(test_cfg=dict(score_thr=0.1), backbone=dict(with_cp=True))"
    assert recipe.check(*arguments).found == []
    recipe.own = "model = dict(bbox_head=dict(bbox_coder=dict(target_stds=[1, 1, 1, 1])))"
    fixed(recipe, (ERROR, "checkpoint-config"), says="target_stds", arguments=arguments)
    recipe.own, size = "", recipe.val["pipeline"][1]
    size["img_scale" if V2 else "scale"] = (512, 384)
    fixed(recipe, (WARNING, "object-scale"), says="resized 4 times as large", arguments=arguments)
    size["img_scale" if V2 else "scale"] = (128, 96)
    recipe.own, content = "", torch.load(arguments[-1])
    content["meta"].update(dataset_meta=dict(classes=("square", "disc", "triangle")))
    torch.save(content, arguments[-1])
    assert "in a different order" in recipe.check(*arguments).text("checkpoint-config")


@pytest.mark.parametrize("size", [1, 2])
def test_one_flat_image_at_the_start_is_no_fault_of_the_set_up(all_experiments, recipe, size):
    flat = np.full((96, 128, 3), 120, np.uint8)
    flat[40:44] = 121
    cv2.imwrite(str(recipe.image(0)), flat)
    recipe.own = (
        f"data = dict(samples_per_gpu={size})"
        if V2
        else f"train_dataloader = dict(batch_size={size})"
    )
    assert recipe.check().found == [] == recipe.launch(HOOK).train().codes


@only_2x
def test_a_training_pipeline_without_normalize(recipe):
    del recipe.train["pipeline"][4]
    fixed(recipe, (ERROR, "input-mismatch"), says="The training pipeline has no Normalize")
