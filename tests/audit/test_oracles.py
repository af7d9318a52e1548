"""AP equals pycocotools', and the losses equal TIDE's, on seeded cases with all their corners."""

import random

import numpy as np
import pytest

from mmguard.audit.evaluation import evaluate
from mmguard.audit.files import _read_annotations
from mmguard.audit.result import Loss
from mmguard.audit.split import Predictions, split_of
from tests.audit.made_up import write

pytestmark = pytest.mark.audit
SEEDS = range(24)
TIDE_NAMES = dict(zip(Loss, ["Cls", "Loc", "Both", "Dupe", "Bkg", "Miss"]))


def hard_case(seed):
    """Boxes on a coarse grid, so that IoUs tie, and lie exactly on thresholds and size limits."""
    rng = random.Random(seed)
    step, category_ids = rng.choice([16, 16, 32, 5.3]), [7, 2, 11, 5]
    image_ids = rng.sample(range(1, 30), rng.randint(1, 6))
    if seed % 6 == 5:
        image_ids = [str(key) for key in image_ids]

    def box():
        return [step * rng.randint(low, high) for low, high in [(0, 5), (0, 5), (1, 7), (1, 7)]]

    def score():
        return rng.choice([0.2, 0.5, 0.7]) if seed % 2 else rng.random()

    labels, results = [], []
    for image in image_ids:
        for _ in range(rng.choice([0, 2, 8, 14]) if labels else 5):
            bbox, key = box(), rng.choice(category_ids[:3])
            area = bbox[2] * bbox[3] * rng.choice([1, 1, 0.4])
            flags = dict(iscrowd=int(rng.random() < 0.15), ignore=int(rng.random() < 0.1))
            place = dict(id=len(labels) + seed % 3, image_id=image, category_id=key)
            labels.append(dict(place, bbox=bbox, area=area, **flags))
            for _ in range(rng.choice([0, 1, 1, 3])):
                near = [max(v + step * rng.choice([0, 0, 0, 1, -1]), 0) for v in bbox]
                guess = key if rng.random() < 0.7 else rng.choice(category_ids)
                results.append(dict(image_id=image, category_id=guess, bbox=near, score=score()))
        for _ in range(rng.choice([0, 5, 5, 170])):
            guess = rng.choice([7] * 8 + category_ids)
            results.append(dict(image_id=image, category_id=guess, bbox=box(), score=score()))
    rng.shuffle(results)
    images = [dict(id=key, file_name=f"{key}.jpg", width=400, height=400) for key in image_ids]
    categories = [dict(id=key, name=f"c{key}") for key in category_ids]
    return dict(info={}, images=images, annotations=labels, categories=categories), results


def evaluated(path, results):
    table, category_ids = _read_annotations(path, "")
    split = split_of("val", table, table.categories)
    split.predictions = Predictions(
        np.array([table.image_ids.index(each["image_id"]) for each in results]),
        np.array([category_ids.index(each["category_id"]) for each in results]),
        np.array([each["bbox"] for each in results], float),
        np.array([each["score"] for each in results]),
    )
    return evaluate(split)


@pytest.mark.parametrize("seed", SEEDS)
def test_ap_equals_pycocotools(seed, tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    content, results = hard_case(seed)
    paths = write(tmp_path, content, results)
    truth = COCO(paths["annotations"])
    oracle = COCOeval(truth, truth.loadRes(paths["predictions"]), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    ours = evaluated(paths["annotations"], results)

    def known(values):
        return [-1 if value is None else value for value in values]

    summary = known([ours.map, ours.map50, ours.map75, *ours.by_size.values()])
    assert summary == pytest.approx(oracle.stats[:6], abs=1e-9)
    by_class = oracle.eval["precision"][:, :, :, 0, -1]
    by_id = sorted(ours.classes, key=lambda each: int(each.name[1:]))
    assert known(each.ap for each in by_id) == pytest.approx(by_class.mean((0, 1)), abs=1e-9)
    assert known(each.ap50 for each in by_id) == pytest.approx(by_class[0].mean(0), abs=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_losses_equal_tide(seed, tmp_path):
    tidecv = pytest.importorskip("tidecv")
    content, results = hard_case(seed)
    truth, found = tidecv.Data("truth"), tidecv.Data("found")
    for image in content["images"]:
        truth.add_image(image["id"], image["file_name"])
    for label in content["annotations"]:
        add = truth.add_ignore_region if label["iscrowd"] else truth.add_ground_truth
        add(label["image_id"], label["category_id"], label["bbox"])
    for each in results:
        found.add_detection(each["image_id"], each["category_id"], each["score"], each["bbox"])
    oracle = tidecv.TIDE()
    oracle.evaluate(truth, found)
    ours = evaluated(write(tmp_path, content, results)["annotations"], results)
    in_points = {TIDE_NAMES[loss]: 100 * gain for loss, gain in ours.losses.items()}
    assert in_points == pytest.approx(oracle.get_main_errors()["found"], abs=1e-7)
