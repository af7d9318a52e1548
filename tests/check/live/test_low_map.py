"""Why a validation scored next to nothing."""

import copy
import logging

import numpy as np
import pytest

from mmguard.check.live import low_map
from mmguard.integrations.mmdet import scoring
from tests.check.helpers import HOOK, only_3x
from tests.support.common import V2, Hook
from tests.support.detectors import small_model
from tests.support.recipes import Oracle


def validate(recipe, change):
    def answer(file):
        boxes, labels = change(*recipe.truth(file))
        return boxes.astype(np.float32), labels

    return recipe.launch(HOOK, Oracle(answer)).train()


def elsewhere(boxes, labels):
    corners = np.random.default_rng(int(boxes.sum())).uniform(0, 100, (2, 2))
    return np.hstack([corners, corners + 12]), labels


@pytest.mark.parametrize(
    "change, says",
    [
        (
            lambda boxes, labels: (boxes, (labels + 1) % 3),
            "the boxes are right, and their classes are wrong",
        ),
        (lambda boxes, labels: (boxes * 2, labels), "boxes are scaled by 2.00 x 2.00\n"),
        (lambda boxes, labels: (boxes * [1, 0.4, 1, 0.4], labels), "scaled by 1.00 x 0.40\n"),
        (
            lambda boxes, labels: (boxes + np.array([0, 32] * 2), labels),
            "boxes are shifted by 0, 32 pixels",
        ),
    ],
    ids=["classes", "scale", "aspect", "shift"],
)
def test_predictions_that_are_right_in_all_but_one_way(recipe, change, says):
    recipe.set_epochs(2)
    run = validate(recipe, change)
    assert run.score <= 0.01 and run.codes == ["low-map"] and says in run.said("low-map")


def test_boxes_that_ignore_the_image_are_not_called_shifted():
    truth, labels = np.array([[10.0, 10, 40, 40]]), np.zeros(1, int)
    images = [low_map.Detections(truth + 30, labels, truth + n % 3, labels) for n in range(12)]
    found = low_map.explain_low_map(0, images, ["disc"], None, scoring.Training(6, 600))
    assert found.severity.value == "note"


def test_a_good_score_is_not_explained(recipe):
    run = validate(recipe, lambda *truth: truth)
    assert run.score == 1 and run.said("low-map") == ""


@pytest.mark.parametrize("change", [elsewhere, lambda boxes, labels: (boxes[:0], labels[:0])])
def test_a_model_that_has_not_learned_is_an_alarm_only_late(recipe, monkeypatch, change):
    says = "has not learned" if change is elsewhere else "predicts no box"
    early = validate(recipe, change)
    assert says in early.said("low-map") and "usual after 6 iterations" in early.said("low-map")
    assert early.logged(logging.WARNING) == [] == early.codes
    monkeypatch.setattr(scoring, "_LEARNED_BY", 6)
    late = validate(recipe, change)
    assert late.codes == ["low-map"] and says in late.said("low-map")


def test_a_threshold_that_nothing_passes(recipe):
    recipe.config["model"] = small_model("retinanet")
    recipe.own = "model = dict(test_cfg=dict(score_thr=0.9))"
    run = recipe.launch(HOOK).train()
    said = run.said("low-map")
    assert run.codes == [] and "model.test_cfg.score_thr is 0.9. If the head filters" in said
    assert "too high" not in said


@pytest.mark.parametrize(
    "change, switches", [(elsewhere, True), (lambda boxes, labels: (boxes[:0], labels[:0]), False)]
)
def test_a_score_that_falls_is_told_with_what_changed_before(recipe, change, switches):
    class SecondEpoch(Hook):
        has_begun = False

        def before_train_epoch(self, runner):
            SecondEpoch.has_begun = runner.epoch > 0
            dataset = (runner.data_loader if V2 else runner.train_dataloader).dataset
            if runner.epoch and switches:
                dataset.pipeline = copy.deepcopy(dataset.pipeline)

    def answer(file):
        boxes, labels = change(*recipe.truth(file)) if SecondEpoch.has_begun else recipe.truth(file)
        return boxes.astype(np.float32), labels

    recipe.set_epochs(3)
    run = recipe.launch(HOOK, Oracle(answer), SecondEpoch()).train()
    said = run.said("low-map")
    assert run.codes == ["low-map"] and "it fell from 1.000 at iteration 6" in said
    assert ("pipeline was switched" in said) == switches and "not learned" not in said


def test_a_threshold_is_not_blamed_in_a_head_of_the_users(recipe, monkeypatch):
    monkeypatch.setattr("mmdet.models.RetinaHead.__module__", "my_heads")
    recipe.config["model"] = small_model("retinanet")
    recipe.own = "model = dict(test_cfg=dict(score_thr=0.9))"
    run = recipe.launch(HOOK).train()
    assert run.codes == [] and run.said("low-map") and "score_thr" not in run.said("low-map")


@only_3x
def test_at_test_time(recipe):
    doubled = Oracle(lambda file: (recipe.truth(file)[0] * 2, recipe.truth(file)[1]))
    assert "scaled by 2.00" in recipe.launch(HOOK, doubled).test(recipe.checkpoint()).said(
        "low-map"
    )
