"""What is measured after each transform, in the first pipeline and in those that follow it."""

import copy
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from mmguard.check import pipelines
from mmguard.check.rules import loading_time
from tests.check import loaders
from tests.check.helpers import ERROR, NOTE, WARNING, fixed, only_3x
from tests.support.common import V2

EXPERIMENTS = "input_scale", "splits_agree", "augmentation", "later_pipelines", "loading_time"
SCALE = "img_scale" if V2 else "scale"


def save_with_16_bits(recipe, factor, mode=cv2.IMREAD_COLOR):
    for entry in recipe.content["images"]:
        pixels = cv2.imread(str(recipe.images / entry["file_name"]), mode).astype(np.uint16)
        entry["file_name"] += ".png"
        cv2.imwrite(str(recipe.images / entry["file_name"]), pixels * factor)


@pytest.mark.parametrize(
    "mode, says",
    [(cv2.IMREAD_COLOR, "color_type='unchanged'"), (cv2.IMREAD_GRAYSCALE, "color_type=3")],
    ids=["colour", "grey"],
)
def test_10_bit_values_in_16_bit_files(recipe, mode, says):
    save_with_16_bits(recipe, 4, mode)
    result = fixed(recipe, (ERROR, "input-scale"), says=says)
    assert "cuts 16-bit files to 8 bits" in result.findings[0]["subject"]


def test_files_that_use_all_16_bits_lose_little(recipe):
    save_with_16_bits(recipe, 257)
    assert recipe.check().found == []


def test_the_transform_that_scales_the_objects_is_named(recipe):
    recipe.val["pipeline"][1][SCALE] = (448, 336)
    says = (
        "In training, no transform scales the objects. In val, objects are scaled by 3.5 in Resize"
    )
    assert says in recipe.check().text("object-scale")


def test_a_transform_that_leaves_the_masks_behind(recipe):
    recipe.use_masks()
    recipe.train["pipeline"].insert(2, dict(type=loaders.Mirror.__name__, masks=True))
    assert recipe.check().found == []
    recipe.train["pipeline"][2]["masks"] = False
    fixed(recipe, (ERROR, "box-misaligned"), says="after Mirror, the masks are outside")


@only_3x
def test_a_switched_pipeline_with_the_old_image_size(recipe):
    later = copy.deepcopy(recipe.train["pipeline"])
    recipe.hooks = [dict(type="PipelineSwitchHook", switch_epoch=1, switch_pipeline=later)]
    assert recipe.check().found == []
    later[2]["scale"] = (640, 480)
    result = fixed(recipe, (WARNING, "object-scale"), says="objects are scaled by 5 in Resize")
    assert result.findings[0]["settings"] == ["custom_hooks[0].switch_pipeline"]
    assert result.findings[0]["subject"].startswith("once PipelineSwitchHook has switched")


def test_a_pipeline_that_is_only_right_with_what_yolox_switches_off(recipe):
    steps = recipe.train["pipeline"]
    shrink = dict(type="RandomAffine", scaling_ratio_range=(0.25, 0.25), max_rotate_degree=0)
    steps[2] = dict(steps[2], **{SCALE: (512, 384)})
    recipe.train = dict(
        type="MultiImageMixDataset",
        dataset=dict(recipe.train, pipeline=steps[:2]),
        pipeline=[steps[2], dict(shrink, max_shear_degree=0), *steps[3:]],
    )
    recipe.hooks = [dict(type="YOLOXModeSwitchHook", num_last_epochs=1)]
    result = recipe.check()
    assert result.found == [(WARNING, "object-scale")]
    assert "once YOLOXModeSwitchHook has switched" in result.text("object-scale")


@pytest.mark.parametrize("side, found", [(12, WARNING), (5, NOTE), (2, None)])
def test_files_that_are_far_larger_than_the_input(recipe, monkeypatch, side, found):
    monkeypatch.setattr(loading_time, "_LARGE", 0)
    monkeypatch.setattr(loading_time, "_SLOW", np.inf)
    for entry in recipe.content["images"]:
        file = str(recipe.images / entry["file_name"])
        cv2.imwrite(file, cv2.resize(cv2.imread(file), None, fx=side, fy=side))
        entry.update(width=entry["width"] * side, height=entry["height"] * side)
    for box in recipe.boxes:
        box.update(bbox=[value * side for value in box["bbox"]], area=box["area"] * side**2)
        del box["segmentation"]
    result = recipe.check()
    assert result.found == ([(found, "loading-slow")] if found else [])
    assert ("Save smaller copies" in result.text("loading-slow")) == bool(found)


def test_the_slowest_transform_is_named_by_its_cpu_time(recipe, monkeypatch):
    """The clock is a counter that only ``TurnOver`` moves."""
    clock = SimpleNamespace(process_time=lambda: loaders.TurnOver.calls, monotonic=lambda: 0)
    monkeypatch.setattr(pipelines, "time", clock)
    recipe.train["pipeline"][2:2] = [dict(type=loaders.TurnOver.__name__)] * 2
    result = recipe.check()
    assert result.found == [(NOTE, "loading-slow")]
    assert "takes 2,000 ms of CPU time here: 100% in TurnOver" in result.text("loading-slow")
