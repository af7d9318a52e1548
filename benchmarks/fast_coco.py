"""FastCocoMetric beside CocoMetric, in CPU time of all threads, from `process` to the scores.

The data is made up: 80 classes, images of 640 x 480 with 7 objects, and 100 predictions for each.
Masks are filled boxes. Building the metric, which reads the annotation file, is left out for both.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from mmdet.evaluation import CocoMetric
from mmengine.logging import MMLogger

from mmguard import FastCocoMetric
from tests.support.made_up_coco import made_up, masks_of

SIZE = 640, 480


def run(kind: Any, file: Path, names: list[str], samples: list, metrics: list[str]) -> tuple:
    metric, spent = kind(str(file), metrics, classwise=True), 0.0
    metric.dataset_meta = dict(classes=names)
    for sample in samples:
        found = dict(sample["pred_instances"])
        if "segm" in metrics:  # all of them together would not fit in memory
            found["masks"] = masks_of(found["bboxes"], SIZE)
        start = time.process_time()
        metric.process({}, [dict(sample, pred_instances=found)])
        spent += time.process_time() - start
    start = time.process_time()
    scores = metric.evaluate(len(samples))
    return spent + time.process_time() - start, scores


def compare(title: str, images: int, metrics: list[str], first_id: int, rounds: int) -> None:
    content, samples = made_up(0, images, 80, 100, SIZE, masks=False)
    content["annotations"][0]["id"] = first_id
    names = [category["name"] for category in content["categories"]]
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            file = Path(folder, "truth.json")
            file.write_text(json.dumps(content))
            stock, theirs = run(CocoMetric, file, names, samples, metrics)
            fast, ours = run(FastCocoMetric, file, names, samples, metrics)
        if repr(ours) != repr(theirs):
            raise SystemExit(f"{title}: the scores differ")
        print(f"{title}, {images} images: {stock:.2f} s and {fast:.2f} s, {stock / fast:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000, help="masks get a 25th of them")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    MMLogger.get_instance("quiet", log_level="ERROR")
    compare("Boxes", options.images, ["bbox"], 1, options.rounds)
    compare("Boxes, with the annotation id 0", options.images // 5, ["bbox"], 0, options.rounds)
    compare("Boxes and masks", options.images // 25, ["bbox", "segm"], 1, options.rounds)


if __name__ == "__main__":
    main()
