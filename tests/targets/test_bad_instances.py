"""One bad box or label costs that instance, and is blamed on what made it."""

import pytest
import torch
from PIL import Image

from mmguard import GuardError
from mmguard.demo.drawn import add_box
from tests.support import faults
from tests.support.common import GUARD, At, image
from tests.support.detectors import shrink, small_model, stock
from tests.support.records import differences
from tests.support.runs import LOAD, PACK, voc

RESIZE = dict(type="Resize", scale=(256, 192))


@pytest.mark.parametrize(
    ("box", "code", "poisons"),
    [
        ((40, 30, 40, 30), "box-degenerate", True),
        ((40, 30, 60, 30), "box-degenerate", True),
        ((90, 20, 60, 50), "box-inverted", True),
        ((300, 20, 340, 50), "box-outside", False),
    ],
)
def test_bad_annotation(box, code, poisons, engine_run, data, clean):
    add_box(data, "train_004", "square", box)
    reference = engine_run(voc(clean), [], epochs=2).train()
    unguarded = engine_run(voc(data), [], epochs=2).train()
    assert differences(unguarded, reference) and bool(unguarded.poisoned) == poisons

    guarded = engine_run(voc(data), epochs=2).train()
    assert differences(guarded, reference) == []
    (finding,) = guarded.findings  # told once, and then counted
    assert (finding["code"], finding["action"]) == (code, "drop")
    assert finding["files"] == [image(data, 4)]
    assert guarded.counters["dropped"] == 2
    told, summary = guarded.logged()
    assert f"[{code}] epoch 1, iteration 3: dropped 1 of 3 boxes in {image(data, 4)}" in told
    assert f"box 2 (square) is {[float(value - 1) for value in box]}" in told
    assert f"{code}: 2 times, in {image(data, 4)}" in summary


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (faults.set_box([5, 5, float("nan"), 30]), "box-nonfinite"),
        (faults.set_box([5, 5, float("inf"), 30]), "box-nonfinite"),
        (faults.set_label(3), "label-range"),
        (faults.set_label(255), "label-range"),
        (faults.set_label(-1), "label-range"),
    ],
)
def test_bad_instance_from_the_pipeline(fault, code, engine_run, clean):
    reference = engine_run(voc(clean), [At(2, faults.remove_instance)]).train()
    try:
        assert differences(engine_run(voc(clean), [At(2, fault)]).train(), reference)
    except IndexError as error:  # on a GPU, a device-side assert
        assert "out of bounds" in str(error)

    guarded = engine_run(voc(clean), [At(2, fault), GUARD]).train()
    assert differences(guarded, reference) == []
    (finding,) = guarded.findings
    assert (finding["code"], finding["files"]) == (code, [])
    assert "a transform did this" in finding["message"]


@pytest.mark.parametrize("bitmaps", [True, False])
def test_the_mask_goes_with_its_box(bitmaps, engine_run, coco):
    labels = dict(type="LoadAnnotations", with_mask=True, poly2mask=bitmaps)
    dataset = {**coco, "pipeline": [LOAD[0], labels, PACK], "indices": 4}
    guarded = engine_run(dataset, [At(2, faults.set_label(9)), GUARD], model="mask_rcnn").train()
    reference = engine_run(dataset, [At(2, faults.remove_instance)], model="mask_rcnn").train()
    assert differences(guarded, reference) == []


def test_counts_that_differ_skip_the_batch(engine_run, clean):
    def fault(runner, batch):
        instances = batch["data_samples"][0].gt_instances
        instances.set_field(instances.labels[:1], "labels")

    with pytest.raises(AssertionError, match="not consistent"):
        engine_run(voc(clean), [At(2, fault)]).train()
    (finding,) = engine_run(voc(clean), [At(2, fault), GUARD]).train().findings
    assert (finding["code"], finding["files"]) == ("count-mismatch", [image(clean, 2)])
    assert "It has 2 bboxes and 1 labels" in finding["message"]


def test_empty_image_skips_the_batch(engine_run, clean):
    def fault(runner, batch):
        batch["inputs"] = [tensor[:, :0] for tensor in batch["inputs"]]

    with pytest.raises(RuntimeError):
        engine_run(voc(clean), [At(2, fault)]).train()
    guarded = engine_run(voc(clean), [At(2, fault), GUARD]).train()
    assert guarded.codes == ["input-empty"]
    assert guarded.counters["skipped"] == 1


def test_box_that_resize_clipped_to_nothing_is_blamed_on_its_annotation(engine_run, data):
    add_box(data, "train_004", "disc", (301, 21, 341, 51))
    (finding,) = engine_run(voc(data, [*LOAD, RESIZE, PACK])).train().findings
    assert finding["files"] == [image(data, 4)]
    assert "disc box [300.0, 20.0, 340.0, 50.0], which is outside the image" in finding["message"]


def test_mosaic_blames_the_image_that_has_the_bad_box(engine_run, data):
    add_box(data, "train_004", "disc", (64, 48, 64, 48))
    pipeline = [dict(type="Mosaic", img_scale=(64, 48), center_ratio_range=(1, 1)), PACK]
    dataset = dict(type="MultiImageMixDataset", dataset=voc(data, LOAD), pipeline=pipeline)
    guarded = engine_run(dataset, epochs=3).train()
    assert guarded.counters["dropped"] > 3  # so other samples than its own held the box
    assert [finding["files"] for finding in guarded.findings] == [[image(data, 4)]]


@pytest.mark.parametrize("on_fault", ["skip", "raise"])
def test_boxes_that_an_augmentation_clips_away_are_dropped_without_a_warning(
    on_fault, engine_run, clean
):
    shift = dict(type="TranslateX", min_mag=0.45, max_mag=0.5)
    tidy = dict(type="FilterAnnotations", min_gt_bbox_wh=(0, 0), keep_empty=False)
    assert engine_run(voc(clean, [*LOAD, shift, PACK]), []).train().poisoned

    hook = dict(GUARD, on_fault=on_fault, max_skip_share=0.0)
    guarded = engine_run(voc(clean, [*LOAD, shift, PACK]), [hook]).train()
    assert (
        differences(guarded, engine_run(voc(clean, [*LOAD, shift, tidy, PACK]), []).train()) == []
    )
    assert guarded.logged() == []
    assert [(f["code"], f["files"]) for f in guarded.findings] == [("box-clipped", [])]
    assert guarded.counters["dropped"] > 1


def test_too_few_classes_stop_at_once(engine_run, clean):
    model = small_model("ssd")
    model["bbox_head"]["num_classes"] = 2
    engine_run(voc(clean), [], model=model).train()  # stock trains triangles as background

    with pytest.raises(GuardError) as caught:
        engine_run(voc(clean), model=model).train()
    assert caught.value.code == "num-classes"
    assert "model.bbox_head.num_classes is 2" in str(caught.value)
    assert "Set num_classes=3" in str(caught.value)


@pytest.mark.parametrize("comes", [False, True], ids=["never comes", "is declared"])
def test_a_last_class_that_the_head_lacks_on_purpose(comes, engine_run, clean):
    def relabel(runner, batch):
        for sample in batch["data_samples"]:
            sample.gt_instances.labels.clamp_(max=1 + comes)

    model = small_model("ssd")
    model["bbox_head"]["num_classes"] = 2
    hooks, guard = [At(range(99), relabel)], dict(GUARD, ignore_labels=[2] * comes)
    guarded = engine_run(voc(clean), [*hooks, guard], model=model).train()
    assert differences(guarded, engine_run(voc(clean), hooks, model=model).train()) == []


def test_the_one_stage_with_too_few_classes_is_named(engine_run, clean):
    model = small_model("cascade_rcnn")
    model["roi_head"]["bbox_head"][1]["num_classes"] = 1
    with pytest.raises(GuardError, match=r"model.roi_head.bbox_head\[1\].num_classes is 1"):
        engine_run(voc(clean), model=model).train()


def test_labels_that_count_from_one_are_recognised(engine_run, clean):
    guarded = engine_run(voc(clean, serialize_data=False))
    for record in guarded.runner.train_dataloader.dataset.data_list:
        for instance in record["instances"]:
            instance["bbox_label"] += 1
    assert "labels run from 1 to 3 and none is 0" in guarded.train().logged()[0]


def test_ignore_labels_are_no_fault(engine_run, clean):
    model = small_model("faster_rcnn")
    model["roi_head"]["bbox_head"]["loss_cls"]["ignore_index"] = 255
    dataset, fault = voc(clean, indices=4), faults.set_label(255)
    guarded = engine_run(dataset, [At(2, fault), GUARD], model=model).train()
    assert guarded.findings == []
    assert differences(guarded, engine_run(dataset, [At(2, fault)], model=model).train()) == []

    hooks = [At(2, faults.set_label(-100)), dict(GUARD, ignore_labels=[-100])]
    assert engine_run(dataset, hooks).train().findings == []


def test_rpn_has_no_upper_bound_unless_one_is_given(engine_run, clean):
    model = shrink(stock("rpn/rpn_r50_fpn_1x_coco.py")["model"])
    dataset, fault = voc(clean, indices=4), faults.set_label(7)
    guarded = engine_run(dataset, [At(2, fault), GUARD], model=model).train()
    assert guarded.findings == []
    assert "no upper bound" in guarded.logged(0)[0]
    bounded = engine_run(dataset, [At(2, fault), dict(GUARD, num_classes=3)], model=model).train()
    assert bounded.codes == ["label-range"]


def test_batch_is_skipped_if_the_instance_cannot_be_taken_out(engine_run, clean):
    def fault(runner, batch):
        instances = batch["data_samples"][0].gt_instances
        instances.notes = {"a", "b"}
        instances.labels = torch.tensor([0, 9])

    guarded = engine_run(voc(clean), [At(2, fault), GUARD]).train()
    assert [(f["code"], f["action"]) for f in guarded.findings] == [
        ("label-range", "drop"),
        ("guard-limited", "skip"),
    ]


def test_image_smaller_than_annotated_is_no_routine_clipping(engine_run, data):
    Image.open(image(data, 4)).resize((64, 48)).save(image(data, 4))
    guarded = engine_run(voc(data, [*LOAD, RESIZE, PACK])).train()
    assert [(f["code"], f["files"]) for f in guarded.findings] == [
        ("box-outside", [image(data, 4)])
    ]
    assert "The image is 64 x 48, but annotated as 128 x 96." in guarded.logged()[0]


def test_a_bad_annotation_that_is_filtered_out_is_not_blamed_for_clipping(engine_run, data):
    add_box(data, "train_003", "disc", (64, 48, 64, 48))
    inner = voc(data, [*LOAD, dict(type="FilterAnnotations", keep_empty=False)])
    shift = dict(type="TranslateX", min_mag=0.45, max_mag=0.5)
    pipeline = [dict(type="Mosaic", img_scale=(64, 48)), shift, PACK]
    guarded = engine_run(
        dict(type="MultiImageMixDataset", dataset=inner, pipeline=pipeline)
    ).train()
    assert guarded.counters["dropped"] > 10
    assert guarded.codes == ["box-clipped"]


def test_a_nan_pixel_in_a_mosaic_blames_no_file(engine_run, clean):
    pipeline = [dict(type="Mosaic", img_scale=(64, 48)), PACK]
    dataset = dict(type="MultiImageMixDataset", dataset=voc(clean, LOAD), pipeline=pipeline)
    (finding,) = engine_run(dataset, [At(2, faults.nan_pixel), GUARD]).train().findings
    assert (finding["code"], finding["files"]) == ("input-nonfinite", [])
    assert "Any of its images may be the cause" in finding["message"]
