"""Legitimate set-ups next to a fault. Stock finishes each, and so does the guard."""

import math
from contextlib import nullcontext
from importlib import import_module

import pytest
import torch

from mmguard import GuardError
from mmguard.demo.drawn import CLASSES
from mmguard.patches import Wrap
from tests.support import faults
from tests.support.common import GUARD, V2, At, Hook
from tests.support.forks import with_backbone
from tests.support.records import differences, harm

pytestmark = pytest.mark.mmdet2
ALWAYS = range(999)


def boxes_of(batch):
    return (
        batch["gt_bboxes"].data[0]
        if V2
        else [s.gt_instances.bboxes.tensor for s in batch["data_samples"]]
    )


def test_missing_pixels_that_the_model_fills_in(run):
    hooks, model = [At(ALWAYS, faults.nan_pixel)], with_backbone("FillingResNet")
    guarded = run([*hooks, GUARD], model=model, epochs=2).train()
    assert guarded.logged() == [] and not differences(
        guarded, run(hooks, model=model, epochs=2).train()
    )


def test_an_infinity_that_it_does_not_fill_in_is_still_skipped(run):
    hooks = [At(1, faults.nan_pixel), At(3, faults.set_pixels(float("inf")))]
    model = with_backbone("FillingResNet")
    assert harm(run(hooks, model=model))
    guarded = run([*hooks, GUARD], model=model).train()
    assert [(f["step"], f["action"]) for f in guarded.findings] == [(3, "skip")]
    assert not guarded.poisoned


@pytest.mark.parametrize("place", ["method", "function"])
def test_a_patch_that_maps_a_label(run, monkeypatch, place):
    def fold(labels):
        labels[labels == 7] = 1

    def assign(assigner, *args, **kwargs):
        result = stock(assigner, *args, **kwargs)
        fold(args[-1] if V2 else result.labels)  # on 2.x, the head reads the given labels again
        return result

    def unmap(data, *args, **kwargs):
        if data.dtype == torch.long:
            fold(data)
        return stock(data, *args, **kwargs)

    if place == "method":
        owner = import_module("mmdet.core" if V2 else "mmdet.models.task_modules").MaxIoUAssigner
    else:
        owner = import_module("mmdet.models.dense_heads.anchor_head")
    patch = assign if place == "method" else unmap
    stock = getattr(owner, patch.__name__)
    monkeypatch.setattr(owner, patch.__name__, patch)
    hooks = [At(3, faults.set_label(7))]
    guarded = run([*hooks, dict(GUARD, check_first=False)], model="retinanet").train()
    assert guarded.logged() == []
    assert differences(guarded, run(hooks, model="retinanet").train()) == []


def test_a_box_outside_the_image_is_left_to_a_backbone_that_may_enlarge_it(run):
    hooks, model = [At(3, faults.set_box([200, 200, 230, 230]))], with_backbone("FillingResNet")
    assert run([*hooks, GUARD]).train().codes == ["box-outside"]
    guarded = run([*hooks, GUARD], model=model).train()
    assert guarded.logged() == [] and differences(guarded, run(hooks, model=model).train()) == []


def reset_minimum(runner, batch):
    faults.detector(runner).backbone.running_min.fill_(float("inf"))


class ResetAfterEpoch(At):
    def after_train_epoch(self, runner):
        reset_minimum(runner, None)


def test_buffers_and_unused_weights_that_are_not_finite_on_purpose(run):
    reset = ResetAfterEpoch(3, reset_minimum)
    model = with_backbone("StatefulResNet", "retinanet")
    settings = dict(model=model, epochs=2, save_every=1, ema=True)
    settings.update(images=range(8), validate=CLASSES)
    guarded = run([reset, dict(GUARD, check_first=False)], **settings).train()
    assert guarded.logged() == [] and (guarded.folder / "epoch_2.pth").exists()
    assert differences(guarded, run([reset], **settings).train()) == []


@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
def test_a_hook_that_masks_a_part_of_a_parameter(run, value):
    def mask(runner, batch):
        faults.detector(runner).gate = torch.nn.Parameter(torch.tensor([0.0, value]))

    guarded = run([At(2, mask), GUARD], save_every=1)
    with nullcontext() if value < 0 else pytest.raises(GuardError, match="first gate"):
        guarded.train()
    assert (guarded.folder / "epoch_1.pth").exists() == (value < 0)


def test_a_buffer_that_every_step_fills_with_nan(run):
    model = with_backbone("StatefulResNet", clears=True)
    guarded = run(model=model).train()
    assert guarded.logged() == [] and differences(guarded, run([], model=model).train()) == []


def test_one_that_begins_to_later_is_put_back_and_costs_no_batch(run):
    def begin(runner, batch):
        faults.detector(runner).backbone.clears = True

    model = with_backbone("StatefulResNet")
    guarded = run([At(2, begin), GUARD], model=model).train()
    assert [(f["code"], f["action"]) for f in guarded.findings] == [("buffer-nonfinite", "none")]
    stock = run([At(2, begin)], model=model).train()
    scratch = "module.backbone.scratch" if V2 else "backbone.scratch"
    assert differences(guarded, stock) == [scratch]
    assert scratch in set(stock.poisoned) - set(guarded.poisoned)


def test_a_placeholder_that_does_reach_the_loss_is_named(run):
    def use(runner, batch):
        backbone = faults.detector(runner).backbone
        conv = faults.first_conv(runner)
        return conv.register_forward_hook(lambda m, x, output: output + backbone.placeholder[1])

    guarded = run([At(2, use), GUARD], model=with_backbone("StatefulResNet")).train()
    assert "The model holds such values in" in guarded.logged()[0]
    assert "backbone.placeholder" in guarded.logged()[0]


def test_a_loss_that_is_the_mean_of_nothing(run):
    def add_term(runner, batch):
        def loss(stock, scores, *args, **kwargs):
            return {**stock(scores, *args, **kwargs), "loss_extra": scores[0][:0].mean()}

        patch = Wrap(faults.detector(runner).bbox_head, "loss" if V2 else "loss_by_feat", loss)
        patch.apply()
        return patch

    guarded = run([At(ALWAYS, add_term), GUARD], epochs=2).train()
    assert guarded.logged() == [] and not guarded.poisoned
    assert differences(guarded, run([At(ALWAYS, add_term)], epochs=2).train()) == []


def test_placeholder_boxes_in_many_batches_earn_one_warning(run):
    def flatten(runner, batch):
        for boxes in boxes_of(batch):
            boxes.zero_()

    hooks, settings = [At(range(2, 99), flatten)], dict(model="fcos", epochs=3)
    assert not harm(run(hooks, **settings))
    guarded = run([*hooks, GUARD], **settings).train()
    assert sum("many boxes are dropped" in message for message in guarded.logged()) == 1


@pytest.mark.slow
def test_images_that_are_nearly_all_background(run, data):
    for path in sorted(data.glob("Annotations/train_*.xml"))[1:]:
        text = path.read_text()
        path.write_text(f"{text[: text.index('<object>')]}</annotation>")
    images = [*list(range(1, 11)) * 11, 0, 1]  # the first box comes in iteration 56
    guarded = run([dict(GUARD, check_first=False)], root=data, images=images)
    assert guarded.train().logged() == [] and guarded.runner.iter == 56


@pytest.mark.torch_new
@pytest.mark.skipif(not (V2 or hasattr(torch.amp, "GradScaler")), reason="make test-new, test-2x")
def test_a_fixed_loss_scale_that_overflows_now_and_then(run):
    hooks, settings = [At(range(2, 7), faults.nan_gradient)], dict(loss_scale=4.0, epochs=2)
    guarded = run([*hooks, dict(GUARD, max_consecutive_skips=2)], **settings).train()
    assert [(f["code"], f["action"]) for f in guarded.findings] == [("loss-scale", "none")]
    assert differences(guarded, run(hooks, **settings).train()) == []
    with pytest.raises(GuardError, match="stopped at a fixed loss scale"):
        run([At(ALWAYS, faults.nan_gradient), GUARD], **settings).train()


class AddClass(Hook):
    priority = "HIGHEST"

    def __init__(self, name):
        self.names = (*CLASSES, name)

    def before_run(self, runner):
        runner.train_dataloader.dataset._metainfo["classes"] = self.names


@pytest.mark.skipif(V2, reason="2.x has no dataset before its first epoch")
def test_a_class_list_may_end_in_the_background(run):
    hard_negative = At(2, faults.set_label(len(CLASSES)))
    guarded = run([AddClass("background"), hard_negative, GUARD]).train()
    assert not differences(guarded, run([hard_negative]).train())
    with pytest.raises(GuardError) as stop:
        run([AddClass("cone"), hard_negative, GUARD]).train()
    assert stop.value.code == "num-classes"
