"""The promises, on one process."""

import logging
import os

import pytest
import torch

from mmguard import GuardError
from mmguard.demo.drawn import CLASSES, add_box
from tests.support import faults
from tests.support.common import GUARD, SGD, V2, At, image
from tests.support.detectors import made_safe, small_model
from tests.support.generations import without
from tests.support.records import differences, harm, load, nonfinite
from tests.support.releases import OLDEST

pytestmark = [pytest.mark.mmdet2, pytest.mark.onedl]
LOOPS = pytest.mark.parametrize("length", [dict(epochs=2), dict(iterations=12)], ids=str)


@pytest.mark.oldest
@pytest.mark.parametrize("model", ["ssd", "tood", "faster_rcnn"])
@pytest.mark.parametrize(
    "length", [dict(epochs=1, ema=True), dict(iterations=5, window=2)], ids=str
)
def test_healthy_run_is_untouched(model, length, run):
    settings = dict(model=model, clip=35, validate=CLASSES, **length)
    guarded = run(**settings).train()
    assert guarded.logged() == [] and not (guarded.folder / "mmguard").exists()
    first = guarded.logged(logging.INFO)[0]
    assert "num_classes is 3, so labels run 0 to 2" in first and "mmguard check CONFIG" in first
    assert ("naming a NaN's operation" in first) == OLDEST
    # Stock MMDetection 3.3.0 cannot validate an SSD.
    assert differences(guarded, run([], **dict(settings, validate=None)).train()) == []
    assert not {"train_step", "forward_test"} & set(vars(faults.detector(guarded.runner)))


@pytest.mark.mmdet3d
@pytest.mark.oldest
@pytest.mark.parametrize(
    ("model", "fault", "code"),
    [
        ("retinanet", faults.nan_pixel, "input-nonfinite"),
        ("retinanet", faults.nan_activations, "loss-nonfinite"),
        ("ssd", faults.nan_gradient, "grad-nonfinite"),
        ("ssd", faults.scale_gradient(1e25), "grad-nonfinite"),
        ("ssd", faults.scale_activations(1e20), "buffer-nonfinite"),
        ("tood", faults.nan_activations, "forward-numeric"),
        ("detr", faults.nan_activations, "forward-numeric"),
    ],
)
def test_skip_is_exact(model, fault, code, run, clean):
    settings = dict(model=model, ema=True)
    assert harm(run([At(3, fault)], **settings))

    guarded = run([At(3, fault), GUARD], **settings).train()
    assert differences(guarded, run([], images=without(3), **settings).train()) == []
    (finding,) = guarded.findings
    assert (finding["code"], finding["action"], finding["iteration"]) == (code, "skip", 3)
    if code == "input-nonfinite":
        assert finding["files"] == [image(clean, 5)]
    else:  # nothing shows that either image is to blame
        assert (finding["files"], finding["batch"]) == ([], [image(clean, 4), image(clean, 5)])
    assert any("guard/skipped: 1" in record.getMessage() for record in guarded.records)


@pytest.mark.parametrize("fault", [faults.nan_activations, faults.nan_gradient])
def test_what_forward_assigns_to_plain_attributes_is_taken_back(fault, run):
    def count(module, inputs):
        module.passes = getattr(module, "passes", 0) + 1

    def install(runner, batch):
        faults.detector(runner).backbone.register_forward_pre_hook(count)

    model = faults.detector(run([At(1, install), At([1, 4], fault), GUARD]).train().runner)
    assert model.backbone.passes == 4
    assert not any(map(callable, vars(model).values()))


def test_gradients_are_checked_before_clipping(run):
    """Clipping turns an overflowing norm into gradients of 0, which look healthy."""
    fault, reference = faults.scale_gradient(1e25), run([], images=without(3), clip=35).train()
    unguarded = run([At(3, fault)], clip=35).train()
    assert not unguarded.poisoned and differences(unguarded, reference)

    guarded = run([At(3, fault), GUARD], clip=35).train()
    assert differences(guarded, reference) == []
    assert "The largest is backbone.conv1.weight" in guarded.findings[0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [faults.nan_activations, faults.nan_gradient])
@pytest.mark.parametrize(
    ("window", "skipped"), [(2, [1]), (2, [2]), (2, [6]), (3, [2, 3]), (4, [3]), (4, [6])]
)
def test_accumulation(window, skipped, fault, run):
    guarded = run([At(skipped, fault), GUARD], window=window).train()
    assert differences(guarded, run([], images=without(*skipped), window=window).train()) == []


def test_accumulation_averages_a_last_window_that_a_skip_shortened(run):
    settings = dict(window=3, optimizer=SGD)
    guarded = run([At(5, faults.nan_gradient), GUARD], **settings).train()
    reference = run([], images=without(5), **settings).train()
    torch.testing.assert_close(guarded.state, reference.state, rtol=0, atol=5e-4)


def test_a_head_that_grows(run):
    hooks = [At(2, faults.add_class), At(3, faults.set_label(len(CLASSES)))]
    guarded = run([*hooks, GUARD], model="retinanet").train()
    assert guarded.logged() == []
    assert differences(guarded, run(hooks, model="retinanet").train()) == []
    beyond = run([*hooks, At(4, faults.set_label(9)), GUARD], model="retinanet").train()
    assert [(f["step"], f["code"]) for f in beyond.findings] == [(4, "label-range")]


@pytest.mark.mmdet3d
@pytest.mark.oldest
@pytest.mark.parametrize(
    ("fault", "code"),
    [(faults.set_box([9, 9, 9, 30]), "box-degenerate"), (faults.set_label(7), "label-range")],
)
def test_a_drop_is_exact(fault, code, run):
    reference = run([At(2, faults.remove_instance)]).train()
    unguarded = run([At(2, fault)])
    assert harm(unguarded) or differences(unguarded, reference)
    guarded = run([At(2, fault), GUARD]).train()
    assert differences(guarded, reference) == []
    assert (guarded.counters["dropped"], guarded.counters["skipped"]) == (1, 0)
    assert guarded.codes == ["box-clipped" if code == "box-degenerate" else code]


@LOOPS
def test_bad_annotations_and_files_are_named(length, run, data):
    add_box(data, "train_003", "disc", (9, 9, 9, 9))
    os.remove(image(data, 7))
    with pytest.raises(FileNotFoundError):
        run([], root=data, **length).train()
    guarded = run(root=data, workers=1, **length).train()
    assert [(f["code"], f["files"], f["iteration"]) for f in guarded.findings] == [
        ("box-degenerate", [image(data, 3)], 2),
        ("pipeline-error", [image(data, 7)], 4),
    ]
    assert "Its annotation has disc box" in guarded.logged()[0]
    assert "LoadImageFromFile raised FileNotFoundError" in guarded.logged()[1]
    assert guarded.counters["replaced"] == 2 and not guarded.poisoned


def test_a_head_with_too_few_classes_stops(run):
    model = small_model("retinanet")
    model["bbox_head"]["num_classes"] = 1
    with pytest.raises(GuardError, match="Set num_classes=3") as caught:
        run(model=model).train()
    assert caught.value.code == "num-classes"


def test_too_many_skips_stop_with_clean_weights(run):
    guarded = run([At(range(3, 99), faults.nan_activations), GUARD], epochs=4)
    with pytest.raises(GuardError, match="11 iterations in a row were lost"):
        guarded.train()
    assert differences(guarded, run([], images=range(4)).train()) == []


@pytest.mark.parametrize("fault", [faults.nan_pixel, faults.nan_activations, faults.nan_gradient])
def test_raise_stops_at_the_first_fault_with_clean_state(fault, run):
    guarded = run([At(3, fault), dict(GUARD, on_fault="raise")])
    with pytest.raises(GuardError, match="iteration 3: stopped at"):
        guarded.train()
    assert differences(guarded, run([], images=range(4)).train()) == []


@pytest.mark.parametrize(
    "fault", [faults.in_forward("neck", faults.raise_bug), faults.in_backward(faults.raise_bug)]
)
def test_other_errors_pass_through_with_the_files_in_the_log(fault, run, clean):
    guarded = run([At(2, fault), GUARD])
    with pytest.raises(ValueError, match="a bug of the user's"):
        guarded.train()
    assert guarded.codes == ["step-error"]
    assert f"{image(clean, 2)} and {image(clean, 3)}" in guarded.logged()[0]


def test_the_stock_check_of_the_loss_sits_a_skip_out(run):
    check = dict(type="CheckInvalidLossHook", interval=1)
    with pytest.raises(AssertionError):
        run([At(2, faults.nan_pixel), check]).train()
    assert run([At(2, faults.nan_pixel), check, GUARD]).train().counters["skipped"] == 1


@pytest.mark.parametrize(
    ("length", "file"),
    [
        (dict(epochs=2, save_every=1), "epoch_1.pth"),
        (dict(iterations=12, save_every=6), "iter_6.pth"),
    ],
)
def test_a_resume_keeps_the_counters(length, file, run):
    first = run([At(6, faults.nan_gradient), GUARD], **length).train()
    assert first.counters["skipped"] == 1
    resumed = run([At(9, faults.nan_pixel), GUARD], resume=first.folder / file, **length).train()
    assert resumed.counters["skipped"] == 2


@LOOPS
def test_no_checkpoint_is_poisoned_or_lost(length, run):
    def spoil(runner, batch):  # where no forward pass would notice
        optimizer = runner.optimizer if V2 else runner.optim_wrapper.optimizer
        optimizer.state[faults.first_conv(runner).weight]["exp_avg_sq"].fill_(float("inf"))

    settings = dict(save_every=6 if "iterations" in length else 1, keep=1, **length)
    (file,) = run([At(8, spoil)], **settings).train().folder.glob("*_*.pth")
    assert nonfinite(load(file)["optimizer"]["state"][0])

    guarded = run([At(8, spoil), GUARD], **settings)
    with pytest.raises(GuardError, match="a checkpoint, which was not written"):
        guarded.train()
    (file,) = guarded.folder.glob("*_*.pth")
    assert not nonfinite(load(file)["optimizer"]["state"][0])


def test_saving_goes_on_after_a_checkpoint_at_a_skip(run):
    guarded = run([At(2, faults.nan_gradient), GUARD], iterations=4, save_every=2).train()
    assert sorted(path.name for path in guarded.folder.glob("iter*")) == [
        "iter_2.pth",
        "iter_4.pth",
    ]


@pytest.mark.oldest
@pytest.mark.parametrize("model", ["tood", "ssd", "retinanet"])
def test_safe_ops_train_as_their_twins(model, run):
    settings = dict(images=range(4), optimizer=SGD)
    safe = run(model=made_safe(small_model(model)), **settings).train()
    twin = run([], model=model, **settings).train()
    torch.testing.assert_close(safe.state, twin.state, rtol=1e-2, atol=1e-3)


def test_safe_ops_report_to_the_hook(run):
    model = made_safe(small_model("tood"))
    guarded = run([At(2, faults.nan_activations), GUARD], model=model).train()
    assert guarded.codes == ["op-nonfinite"] and not guarded.poisoned


def test_the_hook_by_its_scoped_name_and_given_twice(run):
    guarded = run([At(2, faults.nan_pixel), dict(type="mmguard.NanGuardHook"), GUARD]).train()
    assert guarded.codes == ["input-nonfinite"]
    assert "given twice" in guarded.logged()[0]
