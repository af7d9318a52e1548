"""The whole of ``mmguard check`` on stock configs: its time, and its false alarms.

``bccd`` times it on BCCD with RetinaNet-R50, beside the same command with ``--quick``. ``zoo`` runs
it on the plainest config of each family that trains on COCO's instances, unchanged. The images are
drawn, with as many boxes as COCO's have and of the same sizes: about 41% small and 24% large. The
schedule is left to ``stock_configs``, which steps it at COCO's length. A config file can stand in
place of a family. ``--shrink`` halves the images, and narrows a ResNet-50, an FPN and its heads.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module
from pathlib import Path

import numpy as np
from mmdet.datasets import CocoDataset
from PIL import Image, ImageDraw

from mmguard import GuardError
from mmguard.check.api import check
from mmguard.config.tree import entries, plain
from mmguard.findings import Severity
from tests.support.common import V2
from tests.support.detectors import STOCK
from tests.support.projects import SETUP, voc_set

IMAGES, WIDTH, HEIGHT = 48, 640, 480
NAMES = CocoDataset.CLASSES if V2 else CocoDataset.METAINFO["classes"]
SIZES = {
    "scale",
    "scales",
    "img_scale",
    "crop_size",
    "size",
    "border",
    "random_size_range",
    "input_size",
}
RESNET_50 = [256, 512, 1024, 2048]


def draw_like_coco(root: Path, split: str, seed: int) -> None:
    chance, images, boxes = np.random.default_rng(seed), [], []
    for folder in (split, f"stuffthingmaps/{split}", "annotations"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for number in range(1, IMAGES + 1):
        size = (WIDTH, HEIGHT) if number % 4 else (HEIGHT, WIDTH)
        image = Image.fromarray(chance.integers(0, 255, (6, 8, 3), np.uint8)).resize(size)
        count = chance.geometric(1 / 7.3)
        usual = np.log(43) - 0.55 * np.log(count / 10.5) + chance.normal(0, 0.5)  # crowds are small
        for _ in range(count):
            shape = np.exp(chance.normal(0, 0.35) * np.array([1, -1]))
            w, h = (
                (np.exp(chance.normal(usual, 0.85)) * shape)
                .clip(3, min(size) - 2)
                .round(1)
                .tolist()
            )
            x, y = (chance.random(2) * (size[0] - w, size[1] - h)).round(1).tolist()
            ImageDraw.Draw(image).rectangle((x, y, x + w, y + h), tuple(chance.integers(0, 255, 3)))
            box = dict(id=len(boxes) + 1, image_id=number, bbox=[x, y, w, h], area=w * h, iscrowd=0)
            kind = 1 if chance.random() < 0.3 else int(chance.integers(2, 81))
            outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
            boxes.append(dict(box, category_id=kind, segmentation=outline))
        image.save(root / split / f"{number:012}.jpg")
        Image.new("L", size, 99).save(root / f"stuffthingmaps/{split}/{number:012}.png")
        images.append(dict(id=number, file_name=f"{number:012}.jpg", width=size[0], height=size[1]))
    categories = [dict(id=number, name=name) for number, name in enumerate(NAMES, 1)]
    content = dict(info={}, images=images, annotations=boxes, categories=categories)
    (root / f"annotations/instances_{split}.json").write_text(json.dumps(content))


def plainest(family: Path) -> Path | None:
    def plainness(path: Path) -> tuple:
        is_small = any(word in path.name for word in ("r50", "r18", "tiny", "_s_", "swin-t"))
        return "tta" in path.name, not is_small, len(path.name), path.name

    for path in sorted(family.glob("*coco*.py"), key=plainness)[:1]:
        try:
            splits = str(SETUP.dialect.datasets(SETUP.read_config(str(path))))
        except ImportError:
            return None
        if "instances_train2017" in splits and not any(
            w in splits for w in ("panoptic", "proposal")
        ):
            return path
    return None


def halved(size):
    if isinstance(size, (list, tuple)):
        return type(size)(map(halved, size))
    return size // 2 if isinstance(size, int) and abs(size) >= 300 else size


def shrunk(path: Path) -> dict:
    """Return the overrides of ``--shrink``."""
    changes, config = {}, plain(dict(SETUP.read_config(str(path)).items()))
    has_fpn = "'FPN'" in str(config) and "num_heads" not in str(config)  # attention is 256 wide
    for setting, key, value in entries(config):
        if key in SIZES and halved(value) != value:
            changes[setting] = halved(value)
        elif key == "backbone" and (value.get("type"), value.get("depth")) == ("ResNet", 50):
            changes[f"{setting}.base_channels"] = 8
        elif has_fpn and key.endswith("_channels") and value == 256:
            changes[setting] = 64
        elif key == "in_channels" and any(name.endswith("base_channels") for name in changes):
            if value == RESNET_50[-1]:
                changes[setting] = value // 8
            elif isinstance(value, list) and value == RESNET_50[-len(value) :]:
                changes[setting] = [width // 8 for width in value]
    return changes


def check_one(path: Path, shrinks: bool) -> tuple[bool, list[str]]:
    began = time.process_time()
    try:
        changes = shrunk(path) if shrinks else {}
        review = check(path, cfg_options=changes, ignore=["lr-schedule", "class-empty"])
    except GuardError as error:
        return False, [str(error)]
    lines = [f"{time.process_time() - began:.0f} s"]
    lines += [
        f"{item.severity.value} [{item.code.value}] {item.subject} {item.details[:1]}"
        for item in review.findings
    ]
    lines += [
        s
        for s in review.steps
        if "download" not in s and s.startswith(("Not", "The typical", "A p", "Took"))
    ]
    return all(item.severity is Severity.NOTE for item in review.findings), lines


def zoo(package: str, families: list[str], shrinks: bool) -> None:
    import mmdet.models  # noqa: F401  (once, for all the processes)

    for part in ("models", "datasets", "engine") if package != "mmdet" else ():
        import_module("tests.support.relatives").relative(f"{package}.{part}")
    root, passed = Path(import_module(package).__file__).parent / ".mim/configs", []
    families = families or sorted({path.name for path in root.iterdir()} - {"_base_", "common"})
    for seed, split in enumerate(("train2017", "val2017")):
        draw_like_coco(Path("data/coco"), split, seed)
    paths = (root / name if name.endswith(".py") else plainest(root / name) for name in families)
    for path in filter(None, paths):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                is_clean, lines = pool.submit(check_one, path, shrinks).result()
            except BrokenProcessPool:
                is_clean, lines = False, ["the process crashed"]
        passed.append(is_clean)
        print(f"{path.name}:", "\n  ".join(lines), flush=True)
    print(f"{passed.count(False)} of {len(passed)} configs have an error or a warning")


def bccd(root: str) -> None:
    base = STOCK / "retinanet/retinanet_r50_fpn_1x_coco.py"
    stock, names = SETUP.read_config(str(base)), ("RBC", "WBC", "Platelets")
    sets = {
        split: dict(voc_set(root, name, names), _delete_=True, pipeline=stock[f"{kind}_pipeline"])
        for split, name, kind in (("train",) * 3, ("val", "val", "test"), ("test", "val", "test"))
    }
    settings = dict(_base_=str(base), model=dict(bbox_head=dict(num_classes=3)))
    if V2:
        settings.update(data=sets, evaluation=dict(metric="mAP"))
    else:
        settings.update({f"{split}_dataloader": dict(dataset=part) for split, part in sets.items()})
        metric = dict(_delete_=True, type="VOCMetric")
        settings.update(val_evaluator=metric, test_evaluator=metric)
    Path("bccd.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    seconds = []
    for options in (["--quick"], []):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [sys.executable, "-m", "mmguard", "check", "bccd.py", *options]
        output = subprocess.run(command, capture_output=True, text=True).stdout
        seconds.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    print(f"{output}{seconds[1]:.0f} s of CPU, {seconds[1] / seconds[0]:.1f} times that of --quick")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["bccd", "zoo"])
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--package", default="mmdet", choices=["mmdet", "mmyolo"])
    parser.add_argument("--shrink", action="store_true")
    options, data = parser.parse_args(), os.environ.get("MMGUARD_BCCD")
    if options.part == "bccd" and not data:
        parser.error("set MMGUARD_BCCD to BCCD's VOC folder")
    os.environ.update(OMP_NUM_THREADS="1", PYTHONPATH=os.getcwd())
    data = data and os.path.abspath(data)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if options.part == "zoo":
            zoo(options.package, options.families, options.shrink)
        else:
            bccd(data)


if __name__ == "__main__":
    main()
