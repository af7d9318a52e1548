"""The time and the peak memory of `mmguard audit` on predictions of COCO val's size.

The files are made up: 5,000 images, about 37,000 boxes of 80 classes, and 100 predictions an image.
The peer is pycocotools, which loads the same two files, evaluates, accumulates and summarises. Each
runs as a process of its own. Times are its CPU seconds, and memory is its peak resident size.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.explain import cost

PEER = """
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1] + "/val.json")
metric = COCOeval(truth, truth.loadRes(sys.argv[1] + "/results.json"), "bbox")
metric.evaluate(), metric.accumulate(), metric.summarize()
"""
OURS = """
from mmguard.cli import main
files = ["--annotations", sys.argv[1] + "/val.json", "--predictions", sys.argv[1] + "/results.json"]
sys.exit(main(["audit", "--json", *files]))
"""
CLASSES, PER_IMAGE, SIZE = 80, 100, np.array([640, 480])


def write(folder: Path, images: int) -> str:
    """As in COCO, a few classes and a few crowded images have most of the boxes."""
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, CLASSES + 1)

    def draw(count: int) -> tuple[np.ndarray, np.ndarray]:
        sides = np.minimum(
            rng.lognormal(4, 0.9, (count, 1)) * rng.uniform(0.6, 1.4, (count, 2)), 470
        )
        boxes = np.hstack([rng.random((count, 2)) * (SIZE - sides), sides])
        return boxes, 1 + rng.choice(CLASSES, count, p=shares / shares.sum())

    labels, results = [], []
    for image in range(1, images + 1):
        boxes, classes = draw(min(rng.geometric(1 / 7.4), 90))
        for box, key in zip(boxes.round(2).tolist(), classes.tolist()):
            place = dict(id=len(labels) + 1, image_id=image, category_id=key, bbox=box)
            labels.append(dict(place, area=box[2] * box[3], iscrowd=int(rng.random() < 0.01)))
        # Most predictions are near an object. The closer they are, the higher is their score.
        near, error = rng.integers(len(boxes), size=PER_IMAGE), rng.uniform(0.02, 0.8, PER_IMAGE)
        moves = rng.normal(size=(PER_IMAGE, 4)) * error[:, None] * np.tile(boxes[near, 2:], 2)
        found, keys = np.abs(boxes[near] + moves), classes[near]
        found[70:], keys[50:] = draw(PER_IMAGE)[0][70:], draw(PER_IMAGE)[1][50:]
        scores = np.exp(-5 * error) * rng.uniform(0.5, 1, PER_IMAGE)
        scores[50:] *= 0.3
        for box, key, score in zip(found.tolist(), keys.tolist(), scores.tolist()):
            results.append(dict(image_id=image, category_id=key, bbox=box, score=score))
    content = dict(
        info={},
        images=[
            dict(id=n + 1, file_name=f"{n + 1:012}.jpg", width=640, height=480)
            for n in range(images)
        ],
        categories=[dict(id=key, name=f"class {key}") for key in range(1, CLASSES + 1)],
        annotations=labels,
    )
    (folder / "val.json").write_text(json.dumps(content))
    (folder / "results.json").write_text(json.dumps(results))
    return f"{images:,} images, {len(labels):,} boxes, {len(results):,} predictions"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    with tempfile.TemporaryDirectory() as name:
        print(write(Path(name), parser.parse_args().images), flush=True)
        ours, peer = cost(OURS, Path(name), status=0), cost(PEER, Path(name), status=0)
    print(f"pycocotools: {peer.seconds:.1f} s, {peer.megabytes:.0f} MB")
    print(
        f"mmguard audit: {ours.seconds:.1f} s, {ours.seconds / peer.seconds:.2f} times the peer's; "
        f"{ours.megabytes:.0f} MB, {ours.megabytes / peer.megabytes:.2f} times the peer's."
    )


if __name__ == "__main__":
    main()
