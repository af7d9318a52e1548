"""Pictures in both train and val: planted copies that are found, false pairs, and the growth.

BCCD is the dataset's VOC folder.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from mmguard.data.probes import THUMBNAIL
from mmguard.data.same_pictures import candidates, find_same
from mmguard.demo.drawn import draw_dataset
from tests.support.pictures import EDITS, LOOK_ALIKES, edited, voc_photos


def planted(train: list, folder: Path, count: int) -> None:
    originals = train[:: len(train) // count][:count]
    for name in EDITS:
        copies = [edited(one, name, folder / f"{n}.jpg") for n, one in enumerate(originals)]
        found = find_same(copies, train)
        right = sum(train[other] is originals[index] for index, other in found.items())
        print(f"{name}: {right} of {count} found, {len(found) - right} other pairs", flush=True)


def unplanted(name: str, val: list, train: list) -> None:
    began, found = time.process_time(), find_same(val, train)
    seconds = time.process_time() - began
    print(f"{name}: {len(found)} pairs in {len(val)} against {len(train)}, {seconds:.1f} s")
    for index, other in found.items():
        print(" ", Path(val[index].path).name, Path(train[other].path).name, flush=True)


def growth() -> None:
    """Only the search could grow faster than the files. Each val image is a shifted train image."""
    chance = np.random.default_rng(0)
    for count in 7_375, 29_500, 118_000:
        train, val = [], []
        for number in range(count):
            noise = chance.random((THUMBNAIL + 1, THUMBNAIL), np.float32)
            pixels = cv2.normalize(
                cv2.GaussianBlur(noise, (0, 0), 1.5), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U
            )
            train.append(pixels[1:].tobytes())
            if number < count * 5 // 118:
                val.append(pixels[:-1].tobytes())
        began = time.process_time()
        proposed = [others for chunk in candidates(val, train) for others in chunk]
        seconds, right = time.process_time() - began, sum(n in o for n, o in enumerate(proposed))
        print(f"{len(val):,} against {count:,}: {seconds:.1f} s, {right:,} proposed", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bccd", type=Path, metavar="BCCD")
    parser.add_argument("--copies", type=int, default=40, help="for each kind of edit")
    options = parser.parse_args()
    began = time.process_time()
    train, val = (voc_photos(options.bccd, split) for split in ("train", "val"))
    print(f"Opening: {(time.process_time() - began) / len(train + val) * 1000:.1f} ms a file")
    unplanted("BCCD", val, train)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        planted(train, folder, options.copies)
        draw_dataset(folder / "drawn", 1000, 200)
        unplanted("drawn", *(voc_photos(folder / "drawn", split) for split in ("val", "train")))
        for kind, draw in LOOK_ALIKES.items():
            photos = [draw(folder / f"{kind}{n}.jpg", n) for n in range(200)]
            unplanted(kind, photos[:40], photos[40:])
    growth()


if __name__ == "__main__":
    main()
