"""Validation during training. Test runs, which only MMEngine gives hooks, are in test_testing."""

from contextlib import suppress

import pytest

from mmguard import GuardError
from mmguard.demo.drawn import CLASSES
from tests.support import faults
from tests.support.common import GUARD, V2, At, image
from tests.support.detectors import small_model
from tests.support.generations import make_run
from tests.support.ranks import launch

pytestmark = [pytest.mark.mmdet2, pytest.mark.mmdet3d, pytest.mark.onedl]
SHORT = dict(images=range(4), validate=CLASSES)


def from_now_on(part, change):
    """Change what a part of the detector gives, whenever it predicts."""

    def fault(runner, batch):
        module = faults.detector(runner).get_submodule(part)
        module.register_forward_hook(lambda m, i, output: None if m.training else change(output))

    return At(1, fault)


def spoil_second_image(features):
    features = [level.clone() for level in features]
    features[0][1] = faults.NAN
    return tuple(features)


def metrics(run):
    lines = [record.getMessage() for record in run.records]
    return [line.split("mAP: ")[1][:6] for line in lines if "Epoch(val)" in line and "mAP" in line]


@pytest.mark.parametrize("model", ["retinanet", "faster_rcnn"])
def test_nonfinite_predictions_name_the_image_and_nothing_is_skipped(model, run, clean):
    fault = from_now_on("neck", spoil_second_image)
    unguarded = run([fault], model=model, **SHORT).train()  # it hides them
    guarded = run([fault, GUARD], model=model, **SHORT).train()
    assert metrics(guarded) == metrics(unguarded) != []
    assert [(f["code"], f["loop"], f["iteration"], f["files"]) for f in guarded.findings] == [
        ("prediction-nonfinite", "validation", 1, [image(clean, 1)]),
        ("prediction-nonfinite", "validation", 2, [image(clean, 3)]),
    ]
    head = "bbox_head" if model == "retinanet" else "rpn_head"
    assert "epoch 1, validation batch 1: " in guarded.logged()[0]
    assert f"NaN came out of {head}." in guarded.logged()[0]
    assert "not finite for 2 of 4 images" in guarded.logged()[-1]


def test_on_fault_raise_stops_at_one(run):
    hooks = [from_now_on("neck", spoil_second_image), dict(GUARD, on_fault="raise")]
    with pytest.raises(GuardError, match="stopped at a prediction for"):
        run(hooks, model="retinanet", **SHORT).train()


def test_nonfinite_weights_stop_it_at_the_first_batch(run):
    def spoil(runner, batch):
        optimizer = runner.optimizer if V2 else runner.optim_wrapper.optimizer
        optimizer.param_groups[0]["lr"] = float("inf")

    assert metrics(run([At(2, spoil)], model="retinanet", **SHORT).train()) == ["0.0000"]
    guarded = run([At(2, spoil), GUARD], model="retinanet", **SHORT)
    with pytest.raises(GuardError, match="batch 1: stopped at weights that are not finite"):
        guarded.train()


def test_a_label_beyond_the_class_list_is_told_at_the_first_batch(run):
    model = small_model("retinanet")
    model["test_cfg"]["score_thr"] = 0.0
    guarded = run(model=model, images=range(4), validate=CLASSES[:1])
    with suppress(IndexError):  # from the metric, on 2.x
        guarded.train()
    assert "may leave it out, or fail on it" in guarded.logged()[1]
    told = [(finding["code"], finding["iteration"]) for finding in guarded.findings]
    assert told == [("num-classes", None), ("prediction-label", 1)]


def test_an_error_passes_through_with_the_files_in_the_log(run, clean):
    guarded = run([from_now_on("neck", lambda _: faults.exhaust_memory()), GUARD], **SHORT)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        guarded.train()
    assert guarded.codes == ["step-error"]
    assert f"{image(clean, 0)} and {image(clean, 1)}" in guarded.logged()[0]
    assert "nothing can be skipped" in guarded.logged()[0]


def validate_on_a_rank(rank, folder, root):
    hooks = [from_now_on("neck", spoil_second_image)] * rank
    return make_run(folder, root, [*hooks, GUARD], model="retinanet", **SHORT).train().logged()


@pytest.mark.slow
def test_the_log_of_rank_0_has_what_another_rank_found(tmp_path, clean):
    first, _ = launch(2, tmp_path, validate_on_a_rank, clean)
    (message,) = first.value
    assert "rank 1 has 1 finding in" in message and image(clean, 3) in message
