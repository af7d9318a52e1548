"""The audit names the fault that was planted, and its figures are those of a count by hand."""

import random
from dataclasses import replace

import numpy as np
import pytest

from mmguard.audit.files import read_files
from mmguard.audit.gather import gather
from mmguard.audit.split import Predicted, Trend
from mmguard.data.probes import no_progress
from tests.audit.made_up import dataset, detect, guess, write

pytestmark = [pytest.mark.audit, pytest.mark.core]
BIRD = 3


@pytest.fixture
def audit(tmp_path):
    def audit(val, train=None, scale=np.nan, trend=Trend.UNKNOWN, inputs=()):
        """Each split is its annotations and its results."""
        splits = []
        for name, files in dict(val=val, train=train).items():
            if files:
                split = read_files(**write(tmp_path, *files, name), images=None).splits[0]
                split.images = replace(split.images, scales=np.full(len(split.images), scale))
                splits.append(split)
        return gather(Predicted(splits, dict(inputs), (), trend), (), no_progress)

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
    assert large.class_reasons["bird"] == "It was not learned on train (AP 0.000)."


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
    assert result.evaluations[0].confusions == [("bird", "dog", birds, 1, 0)]
    assert result.steps[0].code == "class-confused" and "dog (100%)" in result.class_reasons["bird"]


def test_a_class_that_is_learned_on_train_only(audit):
    result = audit(without_birds(dataset()), found(dataset(1, images=60)))
    assert result.steps[0].code == "class-only-on-train"


def test_train_against_val(audit):
    val, train = dataset(), found(dataset(1))
    assert audit((val, detect(val, jitter=0.08)), train).steps[0].code == "train-val-gap"
    assert "train-val-gap" not in [step.code for step in audit(found(val), train).steps]


def codes(result):
    return [step.code for step in result.steps]


def test_a_large_measured_gain_outranks_a_guess(audit):
    val = dataset()
    results = detect(val, jitter=0.05)
    for label in val["annotations"][::10]:
        label["category_id"] = label["category_id"] % 3 + 1
    result = audit((val, results), found(dataset(1)))
    by_code = {step.code: step for step in result.steps}
    assert codes(result).index("suspect-labels") < codes(result).index("train-val-gap")
    assert by_code["train-val-gap"].gain is None and "too high" in by_code["suspect-labels"].action
    assert "may have a wrong label" in str(result.evaluations[0].confusions[0])


def test_only_unusually_loose_boxes_are_a_step(audit):
    content = dataset()
    assert "poor-box" not in codes(audit((content, detect(content, jitter=0.05))))
    assert codes(audit((content, detect(content, jitter=0.1))))[0] == "poor-box"


def test_swapped_classes_come_before_their_size(tmp_path):
    split = read_files(**write(tmp_path, *found(dataset())), images=None).splits[0]
    split.images.scales[:] = 0.1
    split.annotations.category = np.array([0, 2, 1])[split.annotations.category]
    result = gather(Predicted([split], {}), (), no_progress)
    assert codes(result) == ["classes-swapped"] and "small" not in result.class_reasons["bird"]


@pytest.mark.parametrize("trend", Trend)
def test_the_log_decides_whether_to_train_for_longer(audit, trend):
    def weak(content):
        return content, without_birds(content)[1][::2]

    result = audit(weak(dataset()), weak(dataset(1, images=60)), scale=0.1, trend=trend)
    assert (codes(result)[0] == "undertrained") == (trend is not Trend.FLAT)
    assert ("for longer" in str(result)) == (trend is not Trend.FLAT)
    decent = audit(found(dataset()), found(dataset(1)), trend=trend)
    assert codes(decent) == (["still-improving"] if trend is Trend.RISING else [])


@pytest.mark.parametrize(
    ("key", "values", "code"),
    [("image_id", range(10), "unlabelled-images"), ("category_id", [BIRD], "unlabelled-classes")],
)
def test_what_has_no_labels_is_named_unless_it_is_really_empty(audit, key, values, code):
    content = dataset()
    results = detect(content)
    content["annotations"] = [each for each in content["annotations"] if each[key] not in values]
    assert codes(audit((content, results)))[0] == code
    assert code not in codes(audit((content, detect(content) + guess(content, each=1)[::4])))


def test_a_score_threshold_and_the_annotation_id_0_are_named(audit):
    content = dataset()
    content["annotations"][0]["id"] = 0
    result = audit((content, [each for each in detect(content) if each["score"] > 0.6]))
    assert "score threshold" in result.steps[0].action and "the id 0" in " ".join(result.notes)


def test_a_memorised_train_set_gets_the_command_for_an_earlier_checkpoint(audit, tmp_path):
    val, inputs = dataset(), dict(config="my net.py", checkpoint=f"{tmp_path}/best_epoch_24.pth")
    splits = (val, detect(val, jitter=0.08)), found(dataset(1))
    (tmp_path / "epoch_23.pth").touch()
    assert "train again for a quarter" in audit(*splits, inputs=inputs).suspect_notes[0]
    for epoch in (1, 5, 12):
        (tmp_path / f"epoch_{epoch}.pth").touch()
    lines = str(audit(*splits, inputs=inputs)).splitlines()
    assert f"    mmguard audit 'my net.py' {tmp_path}/epoch_5.pth" in lines
    assert "memorised" in audit(None, found(dataset())).suspect_notes[0]


def test_a_small_val_set(audit):
    notes = " ".join(audit(found(dataset(images=4))).notes)
    assert "val set is too small" in notes and "in 4 images" in notes and "too few boxes" in notes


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
