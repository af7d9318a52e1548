"""Planted label errors come first, and what only looks like one is not listed."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest

from mmguard.audit.files import read_files
from mmguard.audit.gather import gather
from mmguard.audit.result import LIKELY
from mmguard.audit.split import NO_PREDICTIONS, Predicted
from mmguard.audit.suspects import review_labels
from tests.audit.made_up import NAMES, dataset, detect, guess, write

pytestmark = [pytest.mark.audit, pytest.mark.core]


@pytest.fixture
def read(tmp_path):
    def read(content, results):
        return read_files(**write(tmp_path, content, results), images=None).splits[0]

    return read


@pytest.fixture
def review(read):
    return lambda content, results: review_labels(read(content, results))


def clutter(content):
    return [dict(each, score=each["score"] * 0.3) for each in guess(content)]


def moved(box, share):
    return [box[0] + share * box[2], box[1] + share * box[3], *box[2:]]


def plant(content):
    """Spoil three labels, and return them as they were."""
    labels, classes = content["annotations"], len(content["categories"])
    before = copy.deepcopy([labels[10], labels[30], labels[50]])
    labels[10]["category_id"] = labels[10]["category_id"] % classes + 1
    labels[30]["bbox"] = moved(labels[30]["bbox"], 0.3)
    del labels[50]
    return before


SCORES = {
    "as they are": lambda each: each["score"],
    "never above 0.2": lambda each: each["score"] / 5,
    "near 1": lambda each: 1 - (1 - each["score"]) ** 6,
    "in percent": lambda each: each["score"] * 100,
    "logits": lambda each: each["score"] * 10 - 8,
    "another range for each class": lambda each: each["score"] / each["category_id"],
}


@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("cut", [0, 0.25, 0.5])
def test_each_kind_is_found_with_its_proposal_whatever_the_scores(review, scores, cut):
    content = dataset()
    results = [each for each in detect(content) + clutter(content) if each["score"] >= cut]
    planted = plant(content)
    found = review(content, [dict(each, score=SCORES[scores](each)) for each in results])
    assert not found.too_weak and not found.weak_classes
    order = [suspect.score for suspect in found.suspects]
    assert order == sorted(order, reverse=True) and len(order) <= 6
    best = {suspect.kind.value: suspect for suspect in found.suspects[:3]}
    for kind, label in zip(("wrong-class", "wrong-box", "missing-box"), planted):
        suspect = best[kind]
        assert suspect.image_id == label["image_id"]
        assert suspect.annotation_id == (None if kind == "missing-box" else label["id"])
        assert suspect.category == NAMES[label["category_id"] - 1]
        assert suspect.bbox == pytest.approx(label["bbox"], abs=8)


@pytest.mark.parametrize("score_of_planted", [0.6, 0.99])
def test_a_few_images_with_exact_boxes_and_equal_scores_are_enough(review, score_of_planted):
    content = dataset(images=14)
    results = [dict(each, score=0.6) for each in detect(content, jitter=0)]
    for place in (10, 30, 50):
        results[place]["score"] = score_of_planted
    plant(content)
    assert len({suspect.kind for suspect in review(content, results).suspects}) == 3


@pytest.mark.parametrize("jitter", [0, 0.03, 0.08])
def test_clean_labels_give_a_short_list(review, jitter):
    content = dataset(images=100)
    suspects = review(content, detect(content, jitter=jitter) + clutter(content)).suspects
    assert len(suspects) <= 0.04 * len(content["annotations"])
    assert all(suspect.score < LIKELY for suspect in suspects)


@pytest.mark.parametrize("classes", [1, 80, 1200])
def test_any_number_of_classes(review, classes):
    content, rng = dataset(images=150), random.Random(0)
    content["categories"] = [dict(id=key, name=f"c{key}") for key in range(1, classes + 1)]
    for place, label in enumerate(content["annotations"]):
        label["category_id"] = (
            rng.randint(1, classes) if place > 60 else place % min(classes, 3) + 1
        )
    results = detect(content) + clutter(content)
    planted = plant(content)[classes == 1 :]
    best = review(content, results).suspects[: len(planted)]
    assert {suspect.image_id for suspect in best} == {label["image_id"] for label in planted}


def test_missing_boxes_are_listed_when_four_in_ten_are_missing(review):
    content = dataset(images=100)
    results, count = detect(content) + clutter(content), len(content["annotations"])
    content["annotations"] = [label for label in content["annotations"] if label["id"] % 5 > 1]
    missing = [s for s in review(content, results).suspects if s.kind == "missing-box"]
    assert len(missing) == pytest.approx(count - len(content["annotations"]), rel=0.25)


def test_a_memorised_wrong_class_stands_out_from_the_usual_second_guesses(review):
    content = dataset()
    results = detect(content, jitter=0.01)
    results += [dict(r, category_id=r["category_id"] % 3 + 1, score=0.15) for r in results]
    assert not review(content, results).suspects
    label = content["annotations"][10]
    results[len(content["annotations"]) + 10]["score"] = 0.35
    (suspect,) = review(content, results).suspects
    assert (suspect.kind, suspect.annotation_id) == ("wrong-class", label["id"])
    assert suspect.category == NAMES[label["category_id"] % 3]


def test_objects_that_overlap_are_not_taken_for_each_other(review):
    content = dataset()
    for label in content["annotations"][::2]:
        twin = dict(label, id=label["id"] + 1000, bbox=moved(label["bbox"], 0.15))
        content["annotations"].append(dict(twin, category_id=label["id"] % 3 + 1))
    results = detect(content, jitter=0.01) + clutter(content)
    assert not review(content, results).suspects


def test_a_missing_box_beside_a_sound_label_does_not_move_that_label(review):
    content = dataset()
    results = detect(content, jitter=0.01)
    results.append(dict(results[0], bbox=moved(results[0]["bbox"], 0.35), score=0.9))
    assert [suspect.kind for suspect in review(content, results).suspects] == ["missing-box"]


def test_several_predictions_on_one_object_make_one_suspect(review):
    content = dataset()
    results = detect(content, jitter=0.01)
    for place in (10, 30, 50):
        results.append(dict(results[place], bbox=moved(results[place]["bbox"], 0.05)))
    results.append(dict(results[50], category_id=results[50]["category_id"] % 3 + 1))
    results.append(dict(results[70], bbox=moved(results[70]["bbox"], 0.1)))
    plant(content)
    kinds = [suspect.kind for suspect in review(content, results).suspects]
    assert sorted(kinds) == ["missing-box", "wrong-box", "wrong-class"]


@pytest.mark.parametrize("flag", ["crowd", "difficult", "ignored"])
def test_nothing_is_suspected_of_an_ignored_label_or_in_its_region(read, flag):
    content = dataset()
    results = detect(content, jitter=0.01)
    lost = plant(content)[2]
    x, y, width, height = lost["bbox"]
    region = dict(lost, bbox=[x - 10, y - 10, 3 * width, 3 * height])
    content["annotations"].append(dict(region, category_id=lost["category_id"] % 3 + 1))
    split = read(content, results)
    assert len(review_labels(split).suspects) == 3
    getattr(split.annotations, flag)[[10, 30, -1]] = True
    assert not review_labels(split).suspects


def test_a_model_that_guesses_is_too_weak(read):
    content = dataset()
    split = read(content, guess(content, each=100))
    for each in (split, replace(split, predictions=NO_PREDICTIONS)):
        found = review_labels(each)
        assert "too weak" in found.too_weak and not found.suspects


def test_a_class_that_the_model_takes_for_another_is_named_and_not_listed(review):
    content = dataset()
    results = [
        dict(each, category_id=min(each["category_id"], 2)) for each in detect(content, jitter=0.01)
    ]
    results += [each for each in guess(content) if each["category_id"] == 3]
    assert review(content, results) == ([], "", ["bird"])


def test_a_label_of_a_weak_class_is_listed_if_it_shows_a_class_that_the_model_knows(review):
    content = dataset()
    results = [each for each in detect(content, jitter=0.01) if each["category_id"] != 3]
    label = next(each for each in content["annotations"] if each["category_id"] == 1)
    label["category_id"] = 3
    found = review(content, results)
    assert found.weak_classes == ["bird"]
    assert (found.suspects[0].annotation_id, found.suspects[0].category) == (label["id"], "cat")


def test_a_box_without_area_is_never_proposed(read):
    content = dataset()
    split = read(content, detect(content, jitter=0.01))
    split.predictions.boxes[:2, 2] = 0, -5
    with np.errstate(all="raise", under="ignore"):
        assert not review_labels(split).suspects


@pytest.mark.parametrize("jitter_on_train, is_memorised", [(0.01, True), (0.05, False)])
def test_a_note_says_when_train_is_memorised(read, jitter_on_train, is_memorised):
    content = dataset()
    val = read(content, detect(content, jitter=0.06))
    train = replace(read(content, detect(content, jitter=jitter_on_train)), name="train")
    notes = gather(Predicted([val, train], {}), (), lambda *_: None).suspect_notes
    assert ("audit an earlier checkpoint" in " ".join(notes)) == is_memorised
