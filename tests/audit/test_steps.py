"""The audit names the fault that was planted, and its figures are those of a count by hand."""

import random
from dataclasses import replace

import numpy as np
import pytest

from mmguard.audit.files import read_files
from mmguard.audit.gather import gather
from mmguard.audit.split import Predicted
from mmguard.data.probes import no_progress
from tests.audit.made_up import dataset, detect, guess, write

pytestmark = [pytest.mark.audit, pytest.mark.core]
BIRD = 3


@pytest.fixture
def audit(tmp_path):
    def audit(val, train=None, scale=np.nan, own_metric=""):
        """Each split is its annotations and its results."""
        splits = []
        for name, files in dict(val=val, train=train).items():
            if files:
                split = read_files(**write(tmp_path, *files, name), images=None).splits[0]
                split.images = replace(split.images, scales=np.full(len(split.images), scale))
                splits.append(split)
        return gather(Predicted(splits, {}, own_metric=own_metric), (), no_progress)

    return audit


def found(content):
    return content, detect(content)


def without_birds(content):
    return content, [each for each in detect(content) if each["category_id"] != BIRD]


def moved(each, across, down):
    x, y, w, h = each["bbox"]
    return dict(each, bbox=[x + across * w, y + down * h, w, h])


FAULTS = {
    "wrong-class": lambda each, rng: [dict(each, category_id=each["category_id"] % 3 + 1)],
    "poor-box": lambda each, rng: [moved(each, rng.choice([-0.5, 0.5]), 0)],
    "duplicate": lambda each, rng: [dict(each, score=0.95)] * 4,
    "background": lambda each, rng: [each, dict(each, bbox=[0, 0, 9, 9], score=0.95)],
    "missed": lambda each, rng: [],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_step_is_the_planted_fault(fault, audit):
    content, rng, results = dataset(), random.Random(0), []
    for each in detect(content):
        results += FAULTS[fault](each, rng) if rng.random() < 0.4 else [each]
    steps = audit((content, results)).steps
    steps = [step for step in steps if step.code != "suspect-labels"]  # they would look the same
    assert steps[0].code == fault and "This costs 0." in steps[0].evidence[0]
    assert len(steps) <= 3 and [s.gain for s in steps] == sorted(s.gain for s in steps)[::-1]


def test_the_gain_of_wrong_labels_is_the_map_with_the_right_ones(audit):
    content = dataset(images=80)
    results, labels = detect(content, jitter=0), content["annotations"]
    for label in labels[:40:10]:
        label["category_id"] = label["category_id"] % 3 + 1
    del labels[100]
    result = audit((content, [dict(each, score=0.8) for each in results]))
    step = next(step for step in result.steps if step.code == "suspect-labels")
    assert step.title == "5 labels are probably wrong or missing."
    assert step.gain == pytest.approx(1 - result.evaluations[0].map)


def test_a_perfect_model_has_nothing_to_do(audit):
    content = dataset()
    result = audit((content, detect(content, jitter=0)))
    assert result.evaluations[0].map == 1 and result.passed
    assert not (result.steps or result.notes or result.class_reasons or result.suspects)


def test_a_model_that_has_learned_nothing(audit):
    content = dataset()
    result = audit((content, guess(content)))
    assert [step.code for step in result.steps] == ["not-learned"]
    assert not result.passed and result.suspect_notes


def test_a_class_with_too_few_examples(audit):
    train = dataset(1, images=60)
    birds = [label for label in train["annotations"] if label["category_id"] == BIRD]
    train["annotations"] = [label for label in train["annotations"] if label not in birds[4:]]
    result = audit(without_birds(dataset()), without_birds(train))
    assert result.steps[0].code == "class-too-few-examples"
    assert result.steps[0].title == "bird has an AP near 0."
    assert list(result.class_reasons) == ["bird"]
    assert "4 boxes in train" in result.class_reasons["bird"]


def test_a_class_that_is_too_small_only_after_resizing(audit):
    splits = without_birds(dataset()), without_birds(dataset(1, images=60))
    small, large = audit(*splits, scale=0.1), audit(*splits, scale=1)
    assert small.steps[0].code == "class-too-small"
    assert "7 px after resizing" in small.class_reasons["bird"]
    assert large.steps[0].code == "class-not-learned"
    assert large.class_reasons["bird"] == "It was not learned on train either (AP 0.000)."


def test_without_the_resize_a_class_is_small_only_beside_the_others(audit):
    content, results = without_birds(dataset())
    assert audit((content, results)).class_reasons == {"bird": "The model never predicts it."}
    for label in content["annotations"]:
        if label["category_id"] == BIRD:
            label["bbox"][2:] = 25, 25
    assert "may be too small" in audit((content, results)).class_reasons["bird"]


def test_a_class_that_is_taken_for_another(audit):
    content = dataset()
    results = [dict(each, category_id=min(each["category_id"], 2)) for each in detect(content)]
    result = audit((content, results))
    birds = sum(label["category_id"] == BIRD for label in content["annotations"])
    assert result.evaluations[0].confusions == [("bird", "dog", birds, 1)]
    assert result.steps[0].code == "class-confused" and "dog (100%)" in result.class_reasons["bird"]


def test_a_class_that_is_learned_on_train_only(audit):
    result = audit(without_birds(dataset()), found(dataset(1, images=60)))
    assert result.steps[0].code == "class-only-on-train"


def test_train_against_val(audit):
    val, train = dataset(), found(dataset(1))
    assert audit((val, detect(val, jitter=0.08)), train).steps[0].code == "train-val-gap"
    assert "train-val-gap" not in [step.code for step in audit(found(val), train).steps]


def test_a_small_val_set(audit):
    notes = " ".join(audit(found(dataset(images=4))).notes)
    assert "too small to tell much: it has 4 images" in notes and "too few boxes" in notes


def test_a_class_that_only_train_has_and_a_crowded_image(audit):
    val = dataset()
    labels = [label for label in val["annotations"] if label["category_id"] != BIRD]
    val["annotations"] = labels + [dict(labels[0], id=1000 + n) for n in range(100)]
    notes = " ".join(audit(found(val), found(dataset(1))).notes)
    assert "to tell the AP of bird (0)" in notes and "1 image has over 100 boxes" in notes


def test_the_margin_is_about_twice_the_spread_between_val_sets(audit):
    contents = [dataset(seed, images=30) for seed in range(12)]
    runs = [audit((each, detect(each, n, 0.1))).evaluations[0] for n, each in enumerate(contents)]
    spread = np.std([each.map for each in runs], ddof=1)
    assert 1.3 < np.mean([each.margin for each in runs]) / spread < 3.2


def test_another_metric_is_named(audit):
    (note,) = audit(found(dataset()), own_metric="VOC").notes
    assert "COCO's, but the run's own metric is VOC" in note and "mAP50" in note


def test_the_best_threshold_and_the_worst_image(audit):
    content = dataset()
    results = [each for each in detect(content, jitter=0) if each["image_id"] != 7]
    junk = dict(image_id=9, category_id=1, bbox=[0, 0, 9, 9])
    wrong = [dict(junk, score=0.95)] + [dict(junk, score=0.3)] * 20
    evaluation = audit((content, results + wrong)).evaluations[0]
    cat, scores = evaluation.classes[0], [r["score"] for r in results if r["category_id"] == 1]
    assert cat.threshold == min(scores)
    assert (cat.precision, cat.recall) == (len(scores) / (len(scores) + 1), len(scores) / cat.boxes)
    lost = len(content["annotations"]) - len(results)
    worst = [(each.row + 1, len(each.missed), len(each.false)) for each in evaluation.worst_images]
    assert worst == [(7, lost, 0), (9, 0, 1)]


def test_splits_without_predictions_or_boxes(tmp_path):
    split = read_files(**write(tmp_path, *found(dataset())), images=None).splits[0]
    silent = replace(split, predictions=split.predictions._make(c[:0] for c in split.predictions))
    assert gather(Predicted([silent], {}), (), no_progress).steps[0].code == "not-learned"
    split.annotations.difficult[:] = True
    assert "has no box to find" in str(gather(Predicted([split], {}), (), no_progress))
