"""Predictions that do not fit are refused with the cause, and those of a bad model are not."""

import itertools
import json
import pickle
import random

import numpy as np
import pytest

from mmguard import GuardError
from mmguard.audit.files import read_files
from tests.audit.made_up import NAMES, dataset, detect, guess, write

pytestmark = [pytest.mark.audit, pytest.mark.core]


def read(folder, content, results):
    return read_files(**write(folder, content, results), images=None)


def refusal(folder, content, results):
    with pytest.raises(GuardError) as caught:
        read(folder, content, results)
    return str(caught.value).replace(str(folder), "")


def changed(results, key, change):
    return [{**each, key: change(each[key])} for each in results]


def reframed(content, entries, change):
    sizes = {image["id"]: (image["width"], image["height"]) for image in content["images"]}
    return [{**each, "bbox": change(*each["bbox"], *sizes[each["image_id"]])} for each in entries]


def scaled(factors, pads=False):
    def change(x, y, w, h, width, height):
        across, down = factors(width, height)
        if pads:
            x, y = x + max(height - width, 0) / 2, y + max(width - height, 0) / 2
        return [x * across, y * down, w * across, h * down]

    return change


def corners(x, y, w, h, width, height):
    return [x, y, x + w, y + h]


BOXES = {
    "x1, y1, x2, y2 (xyxy)": corners,
    "centre x, y, width, height": lambda x, y, w, h, *_: [x + w / 2, y + h / 2, w, h],
    "y1, x1, y2, x2": lambda x, y, w, h, *_: [y, x, y + h, x + w],
    "normalised: x, y, width": scaled(lambda w, h: (1 / w, 1 / h)),
    "normalised: centre": lambda x, y, w, h, W, H: [(x + w / 2) / W, (y + h / 2) / H, w / W, h / H],
    "0.40 times as wide": scaled(lambda w, h: (0.4, 0.4)),
    "1.25 times as wide": scaled(lambda w, h: (1.25, 1.25)),
    "images of about 300 x 200": scaled(lambda w, h: (300 / w, 200 / h)),
    "long side is about 41": scaled(lambda w, h: (416 / max(w, h),) * 2),
    "short side is about 80": scaled(lambda w, h: (803 / min(w, h),) * 2),
    "resized": scaled(lambda w, h: (min(800 / min(w, h), 1333 / max(w, h)),) * 2),
    "square of about 51": scaled(lambda w, h: (514 / max(w, h),) * 2, pads=True),
}


@pytest.mark.parametrize("cause", BOXES)
def test_boxes_in_another_form(cause, tmp_path):
    content = dataset()
    results = reframed(content, detect(content, jitter=0.005), BOXES[cause])
    assert cause in refusal(tmp_path, content, results)


@pytest.mark.parametrize("cause", BOXES)
def test_a_mediocre_models_boxes_in_another_form(cause, tmp_path):
    content = dataset()
    results = reframed(content, detect(content, jitter=0.1)[::2] + guess(content), BOXES[cause])
    is_frame = "about" in cause or "times" in cause  # its size is then less exact
    assert ("resized" if is_frame else cause) in refusal(tmp_path, content, results)


@pytest.mark.parametrize("form", ["x1, y1, x2, y2 (xyxy)", "normalised: centre"])
def test_what_no_model_could_mean_is_refused_however_bad_it_is(form, tmp_path):
    content = dataset()
    message = refusal(tmp_path, content, reframed(content, guess(content), BOXES[form]))
    assert form.partition(":")[0] in message


def test_the_annotations_may_be_at_fault(tmp_path):
    content = dataset()
    results = detect(content)
    content["annotations"] = reframed(content, content["annotations"], corners)
    assert "the annotations' boxes are x1, y1, x2, y2" in refusal(tmp_path, content, results)


@pytest.mark.parametrize(
    ("ids", "written", "cause"),
    [
        ((1, 2, 3), (0, 1, 2), "shifted by one: each is 1 lower"),
        ((0, 1, 2), (1, 2, 3), "shifted by one: each is 1 higher"),
        ((1, 5, 9), (0, 1, 2), "count from 0"),
        ((1, 2, 9), (1, 2, 3), "count from 1"),
        ((9, 1, 5), (2, 0, 1), "from 0 in the order of the ids"),
        ((1, 2, 3), (1, 2, 0), "if 0 is bird."),
    ],
)
def test_a_proved_numbering_of_the_classes_is_taken(ids, written, cause, tmp_path):
    content = dataset(category_ids=ids)
    clean = read(tmp_path, content, detect(content)).splits[0].predictions
    results = changed(detect(content), "category_id", dict(zip(ids, written)).get)
    other = read(tmp_path, content, results)
    assert all(map(np.array_equal, clean, other.splits[0].predictions)) and cause in other.notes[0]


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ((3, 1, 2), "in another order"),
        ((1, 3, 2), "if 2 is bird and 3 is dog"),
        ((50, 50, 70), "ids that the annotations lack: 50 and 70"),
    ],
)
def test_other_category_ids(written, cause, tmp_path):
    results = changed(detect(dataset()), "category_id", lambda key: written[key - 1])
    assert cause in refusal(tmp_path, dataset(), results)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_ultralytics_has_stems_and_the_class_order_of_its_own_yaml(first, order, tmp_path):
    """Its older releases count from 0, and the newer ones from 1."""
    content = dataset()
    clean = read(tmp_path, content, detect(content)).splits[0].predictions
    results = changed(detect(content), "category_id", lambda key: first + order[key - 1])
    other = read(tmp_path, content, changed(results, "image_id", "img_{:03}".format))
    assert all(map(np.array_equal, clean, other.splits[0].predictions))


def test_a_numbering_is_not_guessed_for_a_class_that_nothing_proves(tmp_path):
    """The cat is 1 by either of two orders, which disagree on the 2."""
    content = dataset(category_ids=(5, 9, 7))
    content["annotations"] = [each for each in content["annotations"] if each["category_id"] == 5]
    results = changed(detect(content), "category_id", lambda key: 1)
    results.append(dict(results[0], category_id=2, score=0.01))
    assert "count from 1" in refusal(tmp_path, content, results)


def test_a_shift_onto_an_unused_category_as_in_roboflows_exports(tmp_path):
    content = dataset()
    content["categories"].insert(0, dict(id=0, name="animals"))
    results = changed(detect(content), "category_id", lambda key: key - 1)
    assert "shifted by one" in read(tmp_path, content, results).notes[0]


def test_classes_that_the_annotations_lack_are_left_out_if_the_others_fit(tmp_path):
    content = dataset()
    extra = changed(guess(content, each=1), "category_id", lambda key: 17)
    predicted = read(tmp_path, content, detect(content) + extra)
    assert len(predicted.splits[0].predictions.scores) == len(content["annotations"])
    assert "40 predictions with a category id that the annotations lack (17)" in predicted.notes[0]


def test_other_image_ids(tmp_path):
    content = dataset()
    results = changed(detect(content), "image_id", lambda key: key - 1)
    assert "image ids are shifted by one" in refusal(tmp_path, content, results)
    assert "another split" in refusal(tmp_path, content, detect(dataset(1, images=90)))
    assert "another split" in refusal(tmp_path, content, detect(dataset(1, images=20)))


def test_images_that_were_numbered_anew_by_their_names(tmp_path):
    content = dataset()
    for image in content["images"]:
        image["file_name"] = f"img_{41 - image['id']:03}.jpg"
    results = changed(detect(content), "image_id", lambda key: 41 - key)
    assert "order of the names" in refusal(tmp_path, content, results)


def test_another_split_of_the_same_size_cannot_be_told_from_a_bad_model(tmp_path):
    assert "another split" in read(tmp_path, dataset(), detect(dataset(1))).notes[0]


def test_predictions_for_a_part_of_the_images_get_a_note(tmp_path):
    content = dataset()
    results = [each for each in detect(content) if each["image_id"] <= 20]
    assert "20 of the 40 images" in read(tmp_path, content, results).notes[0]


@pytest.mark.parametrize(
    ("file", "key", "change"),
    [
        ("a/img_{:03}.jpg", "image_id", "img_{:03}".format),
        ("a\\img_{:03}.jpg", "image_id", "img_{:03}.jpg".format),
        ("9{:05}.png", "image_id", lambda key: 900_000 + key),
        ("{}.jpg", "image_id", str),
        ("{}.jpg", "image_id", float),
        ("{}.jpg", "category_id", str),
        ("{}.jpg", "category_id", lambda key: NAMES[key - 1]),
        ("{}.jpg", "score", str),
    ],
)
def test_what_is_certain_is_matched(file, key, change, tmp_path):
    content = dataset()
    for image in content["images"]:
        image["file_name"] = file.format(image["id"])
    clean = read(tmp_path, content, detect(content)).splits[0].predictions
    other = read(tmp_path, content, changed(detect(content), key, change)).splits[0].predictions
    assert all(map(np.array_equal, clean, other))


def test_numeric_stems_that_are_also_the_ids_of_other_images(tmp_path):
    content = dataset()
    for image in content["images"]:
        image["file_name"] = f"{41 - image['id']:06}.jpg"
    clean = read(tmp_path, content, detect(content))
    named = read(tmp_path, content, changed(detect(content), "image_id", lambda key: 41 - key))
    assert np.array_equal(clean.splits[0].predictions.image, named.splits[0].predictions.image)
    assert not clean.notes and "by file" in named.notes[0]


def test_a_stem_that_two_files_have_is_not_guessed(tmp_path):
    content = dataset()
    content["images"][1]["file_name"] = "other/img_001.jpg"
    results = changed(detect(content), "image_id", lambda key: f"img_{key - (key == 2):03}")
    assert "'img_001', and several files" in refusal(tmp_path, content, results)


def leaning(x, y, w, h, *_):
    return [x + 0.35 * w, y + 0.35 * h, w, h]


@pytest.mark.parametrize("seed", range(8))
def test_a_bad_model_is_not_refused(seed, tmp_path):
    content, rng = dataset(seed, images=[2, 5, 12, 40][seed % 4]), random.Random(seed)
    good = detect(content)
    for results in (
        guess(content, seed),
        guess(content, seed)[:1] if seed % 4 == 0 else rng.sample(good, 3),
        detect(content, seed, jitter=0.4),
        reframed(content, good, leaning),
        reframed(content, good, lambda x, y, w, h, *_: [x - w / 2, y - h / 2, 2 * w, 2 * h]),
        changed(good, "category_id", lambda key: rng.randint(1, 3)),
        changed(good, "category_id", lambda key: 2),
        changed(good, "category_id", lambda key: min(key, 2)),
        changed(good, "score", lambda score: 100 * score),
    ):
        assert len(read(tmp_path, content, results).splits[0].predictions.scores) == len(results)


PLACE = dict(image_id=1, category_id=1)


@pytest.mark.parametrize(
    ("results", "cause"),
    [
        ([], "is an empty list"),
        ([dict(PLACE, bbox=[1, 2, 3, 4], score=float("nan"))], "score is not a finite number"),
        ([dict(PLACE, bbox=[1, 2, float("nan"), 4], score=1)], "diverged"),
        ([dict(PLACE, bbox=[1, 2, 3, 4, 0.3], score=1)], "not four finite numbers"),
        ([dict(PLACE, segmentation=dict(counts="a"), score=1)], "only masks"),
        ([dict(PLACE, bbox=[1, 2, 3, 4])], "no 'score' at index 0"),
        ([dict(labels=[], bboxes=[])], "which has 'labels' and 'bboxes'"),
        ([[1, 2, 3, 4]], "has a list as predictions[0]"),
        (dict(results=[]), "holds an object, not a list"),
        (dataset(images=1), "holds annotations"),
    ],
)
def test_a_file_that_holds_no_results(results, cause, tmp_path):
    assert cause in refusal(tmp_path, dataset(), results)


def test_swapped_files_and_pickles(tmp_path):
    content = dataset()
    assert "swapped" in refusal(tmp_path, detect(content), content)
    (tmp_path / "out.pkl").write_bytes(pickle.dumps([]))
    with pytest.raises(GuardError, match=r"(?s)is a pickle.*outfile_prefix"):
        read_files(write(tmp_path, content, [])["annotations"], str(tmp_path / "out.pkl"), None)


def test_annotations_as_people_save_them(tmp_path):
    content = dataset()
    clean = read(tmp_path, content, detect(content)).splits[0]
    for label in content["annotations"]:
        del label["area"]
        label["iscrowd"] = "0"
    paths = write(tmp_path, content, detect(content))
    (tmp_path / "val.json").write_text(json.dumps(content), "utf-8-sig")
    (tmp_path / "val.results.json").write_text(json.dumps(detect(content)), "utf-16")
    split = read_files(**paths, images=None).splits[0]
    assert split.annotations.counted.all()
    assert np.array_equal(split.annotations.areas, clean.annotations.areas)


def test_faulty_annotations(tmp_path):
    content = dataset()
    results = detect(content)
    content["annotations"][0]["bbox"] = None
    assert "Left out: 1 annotation" in read(tmp_path, content, results).notes[0]
    content["annotations"][1]["id"] = 1
    message = refusal(tmp_path, content, results)
    assert "1 annotation id used more than once" in message and "--fix" in message


def test_two_categories_of_one_name_stay_apart(tmp_path):
    content = dataset()
    content["categories"][1]["name"] = "cat"
    split = read(tmp_path, content, detect(content)).splits[0]
    assert split.categories == ["cat", "cat (id 2)", "bird"]


def test_a_folder_without_the_images(tmp_path):
    content = dataset()
    with pytest.raises(GuardError, match="has none of the images"):
        read_files(**write(tmp_path, content, detect(content)), images=str(tmp_path))
