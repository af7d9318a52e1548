"""One stock config of each family in MMDetection's model zoo, guarded beside stock.

Each keeps its full-size model, its pipelines, its optimizer and its hooks, and trains for three
iterations on drawn images in COCO's layout. Then it validates and saves. Images are a sixth as
large, and there are fewer proposals. Nothing is downloaded, so BatchNorm is not frozen. A family
with another dataset gets the stock COCO instance set-up. If stock cannot run its plainest config
here, larger images and two other configs are tried, and then it is listed with the first error.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import multiprocessing
import os
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
from mmdet.datasets import CocoPanopticDataset
from mmengine.config import Config
from mmengine.runner import Runner
from PIL import Image, ImageDraw

from mmguard.findings import quote
from mmguard.integrations.mmdet.adapter import quietly, without_pretraining
from mmguard.integrations.mmdet.classes import head_counts
from mmguard.integrations.mmengine.stock_bugs import fix_ssd_heads
from tests.support.detectors import STOCK, nodes
from tests.support.records import read_findings

IMAGES, SIZE, SHRINK = 8, (192, 160), 6
NAMES = CocoPanopticDataset.METAINFO["classes"]  # 80 things, and then stuff
_SIZES = ("scale", "scales", "img_scale", "crop_size", "size", "pad_size", "random_size_range")
_MODEL = dict(norm_eval=False, frozen_stages=-1, nms_pre=100, max_per_img=16, num=8, num_points=196)
_LOADERS = ("train_dataloader", "val_dataloader", "val_evaluator")


def draw_coco(root: Path) -> None:
    """Write instances, semantic maps and panoptic segments, the same for both splits."""
    images, instances, panoptic = [], [], []
    folders = "{}", "stuffthingmaps/{}", "annotations/panoptic_{}"
    for number in range(1, IMAGES + 1):
        name = f"{number:012}"
        layers = [
            Image.new(mode, SIZE, fill) for mode, fill in zip(("RGB", "L", "RGB"), (60, 99, 9))
        ]
        segments = [dict(id=9, category_id=100, bbox=[0, 0, *SIZE], area=9999, iscrowd=0)]
        for kind, x in enumerate((8 + number, 100), 1):
            y, w, h = 10 * number, 70, 50 + 2 * number
            for layer, fill in zip(layers, ((90 * kind, 200, 0), kind, kind)):
                ImageDraw.Draw(layer).rectangle((x, y, x + w - 1, y + h - 1), fill)
            segments.append(
                dict(id=kind, category_id=kind, bbox=[x, y, w, h], area=w * h, iscrowd=0)
            )
            outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
            own = dict(id=len(instances) + 1, image_id=number, segmentation=outline)
            instances.append({**segments[-1], **own})
        images.append(dict(id=number, file_name=f"{name}.jpg", width=SIZE[0], height=SIZE[1]))
        panoptic.append(dict(image_id=number, file_name=f"{name}.png", segments_info=segments))
        for split in ("train2017", "val2017"):
            for layer, folder, ending in zip(layers, folders, ("jpg", "png", "png")):
                (root / folder.format(split)).mkdir(parents=True, exist_ok=True)
                layer.save(root / folder.format(split) / f"{name}.{ending}")
    categories = [dict(id=n, name=name, isthing=int(n <= 80)) for n, name in enumerate(NAMES, 1)]
    for split in ("train2017", "val2017"):
        for kind, rows, count in (("instances", instances, 80), ("panoptic", panoptic, None)):
            content = dict(info={}, images=images, annotations=rows, categories=categories[:count])
            (root / f"annotations/{kind}_{split}.json").write_text(json.dumps(content))


def choose(family: Path) -> list[tuple[Path, int]]:
    """Return configs to try, each with its least image side. The plainest has the shortest name."""

    def plainness(path: Path) -> tuple:
        is_small = any(word in path.name for word in ("r50", "r18", "tiny", "_s_", "swin-t"))
        return "tta" in path.name, not is_small, "coco" not in path.name, len(path.name), path.name

    first, *others = sorted(family.rglob("*.py"), key=plainness)
    return [
        (first, 128),
        (first, 320),
        *((path, 128) for path in others[:: len(others) // 2 or 1][:2]),
    ]


def shrunk(size, least=128):
    if isinstance(size, (list, tuple)):
        return type(size)(shrunk(side, least) for side in size)
    is_large = isinstance(size, int) and size > 200
    return max(round(size / SHRINK / 32) * 32, least) if is_large else size


def _is_below(value, present) -> bool:
    return isinstance(present, int) and value < present


def prepare(path: Path, least: int) -> Config:
    config = Config.fromfile(str(path))
    config.model = without_pretraining(config.model)
    if "language_model" in config.model:
        raise ValueError("it would download a language model")
    if "teacher_ckpt" in config.model:
        config.model.teacher_ckpt = None
    if "teacher_config" in config.model:
        teacher = Config.fromfile(str(STOCK.parent / config.model.teacher_config))
        config.model.teacher_config = dict(model=without_pretraining(teacher.model))
    files = [node["ann_file"] for node in nodes(config.train_dataloader) if "ann_file" in node]
    if not all(
        file.endswith(("instances_train2017.json", "panoptic_train2017.json")) for file in files
    ):
        coco = Config.fromfile(str(STOCK / "_base_/datasets/coco_instance.py"))
        config.val_cfg = {}
        for key in _LOADERS:
            config[key] = coco[key]
        config.val_evaluator.metric = "bbox"
        count = min(head_counts(config.model).values(), default=80)
        for node in nodes(config.model):
            node.update({"num_classes": 80} if node.get("num_classes") == count > 80 else {})
        for key in _LOADERS[:2]:
            config[key].dataset.metainfo = dict(classes=NAMES[: min(count, 80)])
    for node in nodes([config.model, config.custom_hooks if "custom_hooks" in config else []]):
        node.update({k: v for k, v in _MODEL.items() if k in node and _is_below(v, node[k])})
        if node.get("type") == "ResNet":
            node["norm_eval"] = False
        if node.get("type") == "EfficientNet":
            node["frozen_stages"] = 0  # its word for none
    augments = config.model.get("data_preprocessor", {}).get("batch_augments")
    # An hourglass ends at a 128th, and BatchNorm over single pixels gives gradients of 1e20.
    if "Hourglass" in config.model.get("backbone", {}).get("type", ""):
        least = max(least, 256)
    for node in nodes([config.train_dataloader, config.val_dataloader, augments]):
        if "SSD" not in config.model.get("bbox_head", {}).get("type", ""):  # its levels need it all
            node.update({key: shrunk(node[key], least) for key in _SIZES if key in node})
        if "border" in node and "Affine" in node["type"]:
            node["border"] = tuple(-shrunk(-2 * side) // 2 for side in node["border"])
        node.update({"times": 1} if "times" in node else {})
    for key in _LOADERS[:2]:
        config[key].update(batch_size=2, num_workers=0, persistent_workers=False, pin_memory=False)
    config.val_dataloader.update(batch_size=1, num_batch_per_epoch=None)
    config.val_dataloader.dataset.indices = 2
    config.train_cfg = dict(type="IterBasedTrainLoop", max_iters=3, val_interval=3)
    config.train_dataloader.sampler = dict(type="InfiniteSampler")
    config.train_dataloader.batch_sampler = None
    config.default_hooks.checkpoint = dict(type="CheckpointHook", interval=3, by_epoch=False)
    config.default_hooks.checkpoint.save_optimizer = False
    config.optim_wrapper.update(type="OptimWrapper")  # AMP needs a GPU
    config.optim_wrapper.pop("loss_scale", None)
    config.update(load_from=None, randomness=dict(seed=0), log_level="CRITICAL")
    config.update(test_dataloader=None, test_cfg=None, test_evaluator=None)
    config.env_cfg.mp_cfg = {}
    return config


def train(path: Path, least: int, guarded: bool) -> dict:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, quietly():
        try:
            config = prepare(path, least)
            guard = [dict(type="NanGuardHook", checked_iterations=1)] * guarded
            config.update(
                work_dir=folder, custom_hooks=[*(config.get("custom_hooks") or ()), *guard]
            )
            runner = Runner.from_cfg(config)
            fix_ssd_heads(runner.model)
            state, error = runner.train().state_dict(), ""
        except Exception as raised:
            state, error = {}, quote(raised)[:300]
        findings = read_findings(Path(folder, "mmguard/findings.jsonl"))
    if not all(tensor.isfinite().all() for tensor in state.values()):
        error = "its weights are not finite"
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in state.values()))
    told = [f["message"] for f in findings if f["kind"] == "finding"]
    return dict(error=error, weights=digest.hexdigest(), told=told)


def in_a_process(path: Path, least: int, guarded: bool) -> dict:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(train, path, least, guarded).result()
        except BrokenProcessPool:
            return dict(error="the process crashed", told=[])


def compare(family: Path) -> tuple[Path, str, list[str]]:
    failures = []
    for path, least in choose(family):
        stock = in_a_process(path, least, guarded=False)
        if not stock["error"]:
            return (path, *judge(stock, in_a_process(path, least, guarded=True)))
        failures.append((path, "stock fails here", [stock["error"]]))
    return failures[0]


def judge(stock: dict, guarded: dict) -> tuple[str, list[str]]:
    if guarded["error"]:
        return "STOPPED", [guarded["error"], *guarded["told"]]
    if guarded["weights"] != stock["weights"]:
        return "DIFFERS", guarded["told"]
    return "identical, with findings" if guarded["told"] else "identical", guarded["told"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = sorted({path.name for path in STOCK.iterdir() if path.is_dir()} - {"_base_", "common"})
    parser.add_argument("families", nargs="*", default=known, metavar="FAMILY")
    families, outcomes = parser.parse_args().families, Counter()
    import mmdet.models  # noqa: F401  (once, for all the processes)

    with tempfile.TemporaryDirectory() as folder:
        draw_coco(Path(folder, "data/coco"))
        os.chdir(folder)
        for family in families:
            path, outcome, lines = compare(STOCK / family)
            outcomes[outcome] += 1
            print(f"{path.relative_to(STOCK)}: {outcome}", *lines, sep="\n  ", flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main()
