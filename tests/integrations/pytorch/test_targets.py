"""Boxes and labels in torchvision's format."""

import pytest
import torch
from torchvision.ops import box_convert

from tests.support.loops import CLASSES, DETECTORS, NAN, batches, detect, detector, harm, without
from tests.support.records import differences

DECLARED = dict(box_format="xyxy", num_classes=CLASSES)
FAULTS = {
    "box-degenerate": ("boxes", [9, 9, 9, 20]),
    "box-inverted": ("boxes", [30, 9, 9, 20]),
    "box-nonfinite": ("boxes", [9, 9, NAN, 20]),
    "label-range": ("labels", CLASSES),
}


def planted(key, value):
    data = batches(4)
    data[2][1][1][key][0] = torch.tensor(value)
    return data


@pytest.mark.parametrize("code", FAULTS)
@pytest.mark.parametrize("model", DETECTORS)
def test_a_bad_object_is_dropped_and_the_users_target_is_unchanged(model, code, loop):
    data, clean = planted(*FAULTS[code]), batches(4)
    target = clean[2][1][1]
    target.update({key: target[key][1:] for key in ("boxes", "labels", "masks")})
    reference, stock = loop(model).by_hand(clean), loop(model)
    assert harm(stock, data) or differences(stock, reference)
    guarded = loop(model, max_incident_gb=0, **DECLARED).guarded(data)
    assert differences(guarded, reference) == []
    assert guarded.codes == [code] and guarded.findings[0]["files"] == ["5.jpg"]
    assert len(data[2][1][1]["boxes"]) == 2


@pytest.mark.parametrize("code", ["box-inverted", "label-range"])
def test_without_the_options_one_batch_is_skipped_before_drops_begin(code, loop):
    data = [*planted(*FAULTS[code]), planted(*FAULTS[code])[2]]
    assert harm(loop(), data)
    guarded = loop().guarded(data)
    assert guarded.codes == [code] and guarded.findings[0]["files"] == ["5.jpg"]
    assert [result.skipped for result in guarded.results] == [False, False, True, False, False]


@pytest.mark.parametrize("code", ["box-inverted", "label-range"])
def test_a_rare_value_that_loss_fn_mends_is_left_to_it(code, loop):
    def mend(target):
        boxes = target["boxes"].view(-1, 2, 2).sort(1)[0].view(-1, 4)
        return dict(target, boxes=boxes, labels=target["labels"].clamp(max=CLASSES - 1))

    def loss(model, batch):
        return detect(model, (batch[0], list(map(mend, batch[1]))))

    data = [*batches(3), *planted(*FAULTS[code])]
    guarded = loop(loss=loss).guarded(data)
    assert guarded.logged() == [] and differences(guarded, loop(loss=loss).by_hand(data)) == []


@pytest.mark.parametrize("model", DETECTORS)
def test_the_highest_label_and_an_image_without_objects_pass(model, loop):
    data = planted("labels", CLASSES - 1)
    target = data[1][1][0]
    target.update({key: target[key][:0] for key in ("boxes", "labels", "masks")})
    if harm(loop(model), data):
        pytest.skip("this release of the detector fails on an image without objects")
    guarded = loop(model).guarded(data)
    assert guarded.logged() == [] and differences(guarded, loop(model).by_hand(data)) == []


def test_a_nan_pixel_skips_the_batch(loop):
    data = batches(4)
    data[2][0][1][0, 5, 5] = NAN
    assert harm(loop(), data)
    guarded = loop().guarded(data)
    assert guarded.codes == ["input-nonfinite"]
    assert differences(guarded, loop().by_hand(without(data, 3))) == []


LAYOUTS = {
    "dict": (
        lambda images, targets: {0: images, "images": images, "targets": targets},
        lambda batch: (batch["images"], batch["targets"]),
    ),
    "pairs": (lambda images, targets: list(zip(images, targets)), lambda batch: zip(*batch)),
    "stacked": (lambda images, targets: [torch.stack(images), list(targets)], lambda batch: batch),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_ways_to_collate_are_read_too(layout, loop):
    pack, unpack = LAYOUTS[layout]
    data = [pack(*batch) for batch in planted(*FAULTS["box-inverted"])]
    guarded = loop(loss=lambda model, batch: detect(model, unpack(batch))).guarded(data)
    assert guarded.codes == ["box-inverted"]
    assert differences(guarded, loop().guarded(planted(*FAULTS["box-inverted"]))) == []


def test_labels_that_loss_fn_maps_are_not_taken_for_faults(loop):
    def scale(batch, by):
        return batch[0], [{**t, "labels": (t["labels"] * by).long()} for t in batch[1]]

    def loss(model, batch):
        return detect(model, scale(batch, 1 / 16))

    guarded = loop(loss=loss).guarded([scale(batch, 16) for batch in batches()])
    assert guarded.logged() == [] and differences(guarded, loop().by_hand(batches())) == []


def test_a_first_batch_with_mostly_bad_boxes_is_not_taken_for_another_format(loop):
    data = batches(2)
    data[0][1][0]["boxes"] = data[0][1][0]["boxes"].flip(1)
    assert harm(loop(), data)
    assert loop().guarded(data).codes == ["box-inverted"]


@pytest.mark.parametrize("model", ["the user's own", "torchvision's"])
@pytest.mark.parametrize(("form", "unit"), [("xywh", 1), ("cxcywh", 1), ("cxcywh", 128)])
def test_boxes_that_loss_fn_converts_are_not_taken_for_faults(form, unit, model, loop):
    def convert(batch, boxes):
        return batch[0], [{**target, "boxes": boxes(target["boxes"])} for target in batch[1]]

    def loss(model, batch):
        corners = convert(batch, lambda boxes: box_convert(boxes * unit, form, "xyxy"))
        return detect(getattr(model, "inner", model), corners)

    def make():
        inner = detector("RetinaNet")
        return loop(torch.nn.ModuleDict(dict(inner=inner)) if "own" in model else inner, loss)

    data = [convert(batch, lambda b: box_convert(b, "xyxy", form) / unit) for batch in batches()]
    guarded = make().guarded(data)
    assert guarded.logged() == [] and differences(guarded, make().by_hand(data)) == []


class OwnModel(torch.nn.Module):
    """Takes torchvision's keys, and needs every field at its full length."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = torch.nn.Conv2d(3, 1, 8, 8)

    def forward(self, images, targets):
        fields = [torch.stack([target[key] for target in targets]).sum() for key in targets[0]]
        return self.conv(torch.stack(images).nan_to_num()).square().mean() * sum(fields) / 1e3


OWN_CONVENTIONS = {
    "padding": lambda image, target: target["boxes"][1].mul_(target["labels"][0] != 1),
    "semantic mask": lambda image, target: target.update(masks=target["masks"][:1]),
    "image labels": lambda image, target: target.update(labels=torch.tensor([0, 1, 1])),
    "missing pixels": lambda image, target: image[0, 0].fill_(NAN),
}


@pytest.mark.parametrize("convention", OWN_CONVENTIONS)
def test_another_models_conventions_are_no_faults(convention, loop):
    data = batches()
    for sample in (sample for batch in data for sample in zip(*batch)):
        OWN_CONVENTIONS[convention](*sample)
    guarded = loop(OwnModel()).guarded(data)
    assert guarded.logged() == [] and differences(guarded, loop(OwnModel()).by_hand(data)) == []


def test_a_drop_leaves_the_images_own_fields_whole(loop):
    def loss(model, batch):
        seen.append({key: len(value) for key, value in batch[1][1].items() if key != "file_name"})
        return detect(model, batch)

    data, seen = planted(*FAULTS["box-degenerate"]), []
    for target in data[2][1]:
        target.update(img_size=torch.tensor([64, 96]), area=torch.ones(2))
    assert loop(loss=loss, **DECLARED).guarded(data[:3]).codes == ["box-degenerate"]
    assert seen[-1] == dict(boxes=1, labels=1, masks=1, area=1, img_size=2)


def test_a_field_that_may_be_the_images_or_the_boxes_costs_the_batch(loop):
    data = planted(*FAULTS["box-degenerate"])
    for target in data[2][1]:
        target.update(weather=torch.ones(2))
    guarded = loop(**DECLARED).guarded(data)
    assert guarded.codes == ["box-degenerate"] and "weather" in guarded.logged()[0]
    assert differences(guarded, loop().by_hand(without(data, 3))) == []


def test_nan_pixels_that_loss_fn_fills_in_are_no_fault(loop):
    def loss(model, batch):
        return detect(model, ([image.nan_to_num() for image in batch[0]], batch[1]))

    data = batches(3)
    data[1][0][1][0, 5, 5] = NAN
    assert loop(loss=loss).guarded(data).logged() == []


def test_the_class_count_follows_a_new_head(loop):
    def more_classes(loop):
        head = loop.model.head.classification_head
        head.num_classes, head.cls_logits = 9, torch.nn.Conv2d(32, 9, 3, padding=1)

    assert harm(loop(), planted("labels", 8))
    assert loop().guarded(planted("labels", 8), {2: more_classes}).logged() == []
