"""Made-up COCO annotations, and the results of made-up detectors on them."""

import json
import random

NAMES = "cat", "dog", "bird"


def dataset(seed=0, images=40, category_ids=(1, 2, 3), most=6):
    """Images of several shapes, each with up to ``most`` boxes that do not touch."""
    rng = random.Random(seed)
    categories = [dict(id=key, name=name) for key, name in zip(category_ids, NAMES)]
    content = dict(info={}, images=[], annotations=[], categories=categories)
    for key in range(1, images + 1):
        width, height = rng.choice([(640, 480), (480, 640), (800, 600), (1000, 500)])
        content["images"].append(
            dict(id=key, file_name=f"img_{key:03}.jpg", width=width, height=height)
        )
        for cell in rng.sample(range(9), rng.randint(2, most)):
            w, h = rng.randint(40, 110), rng.randint(40, 110)
            x = cell % 3 * width // 3 + rng.randint(0, width // 3 - w)
            y = cell // 3 * height // 3 + rng.randint(0, height // 3 - h)
            box = dict(bbox=[x, y, w, h], area=w * h, iscrowd=0, id=len(content["annotations"]) + 1)
            content["annotations"].append(
                dict(box, image_id=key, category_id=rng.choice(category_ids))
            )
    return content


def detect(content, seed=0, jitter=0.03):
    """Find every box once, with its sides off by ``jitter`` of its size."""
    rng, results = random.Random(seed), []
    for label in content["annotations"]:
        size = label["bbox"][2:] * 2
        box = [round(v + rng.gauss(0, jitter) * side, 2) for v, side in zip(label["bbox"], size)]
        keys = {key: label[key] for key in ("image_id", "category_id")}
        results.append(dict(keys, bbox=box, score=round(rng.uniform(0.5, 0.9), 4)))
    return results


def guess(content, seed=0, each=10):
    """A detector that has learned nothing."""
    rng, results = random.Random(seed), []
    for image in content["images"]:
        for _ in range(each):
            w, h = rng.uniform(20, 200), rng.uniform(20, 200)
            box = [rng.uniform(0, image["width"] - w), rng.uniform(0, image["height"] - h), w, h]
            key = rng.choice(content["categories"])["id"]
            results.append(
                dict(image_id=image["id"], category_id=key, bbox=box, score=rng.random())
            )
    return results


def write(folder, content, results, name="val"):
    """Return the two paths, as arguments of ``mmguard.audit``."""
    paths = dict(annotations=folder / f"{name}.json", predictions=folder / f"{name}.results.json")
    paths["annotations"].write_text(json.dumps(content))
    paths["predictions"].write_text(json.dumps(results))
    return {key: str(path) for key, path in paths.items()}
