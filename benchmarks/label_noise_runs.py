"""The training runs of benchmarks/label_noise.py: BCCD with planted noise, and three detectors.

Each has a narrow head on three stages of a pretrained ResNet-18, at 256 x 192 pixels. A run
leaves a stock work folder, with its last model's predictions in COCO's results format.
"""

from __future__ import annotations

import copy
import json
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

CLASSES = ("RBC", "WBC", "Platelets")
SPLITS = ("train", "val")
KINDS = ("wrong-class", "wrong-box", "missing-box")
DETECTORS = ("gfl", "faster_rcnn", "retinanet")
EPOCHS = {"short": 5, "long": 24}
EARLY = 5  # a long run also predicts with its checkpoint of this epoch
SHARE = 0.03  # of the boxes, for each kind
WIDTH, HEIGHT = 640, 480


def read_bccd(root: Path, split: str) -> dict:
    """Return a split in COCO's format, without its few boxes that have no area."""
    images: list[dict] = []
    boxes: list[dict] = []
    for number, name in enumerate((root / f"ImageSets/Main/{split}.txt").read_text().split(), 1):
        images.append(dict(id=number, file_name=f"{name}.jpg", width=WIDTH, height=HEIGHT))
        for cell in ElementTree.parse(root / f"Annotations/{name}.xml").iter("object"):
            corners = (cell.findtext(f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax"))
            x1, y1, x2, y2 = map(float, corners)
            box = dict(id=len(boxes) + 1, image_id=number, bbox=[x1, y1, x2 - x1, y2 - y1])
            if x2 > x1 and y2 > y1:
                boxes.append(dict(box, category_id=CLASSES.index(cell.findtext("name")) + 1))
    categories = [dict(id=number, name=name) for number, name in enumerate(CLASSES, 1)]
    return dict(images=images, annotations=boxes, categories=categories)


def _disturbed(box: list[float], chance: random.Random) -> list[float]:
    """Move, grow or shrink a box by 0.2 to 0.4 of its width and of its height."""
    x, y, width, height = box
    across, down = width * chance.uniform(0.2, 0.4), height * chance.uniform(0.2, 0.4)
    if chance.random() < 0.5:
        x, y = x + across * chance.choice((-1, 1)), y + down * chance.choice((-1, 1))
    else:
        sign = chance.choice((-1, 1))
        x, y = x - sign * across / 2, y - sign * down / 2
        width, height = width + sign * across, height + sign * down
    x1, y1, x2, y2 = max(x, 0), max(y, 0), min(x + width, WIDTH), min(y + height, HEIGHT)
    return [round(value, 1) for value in (x1, y1, x2 - x1, y2 - y1)]


def plant(clean: dict, seed: int, share: float = SHARE) -> tuple[dict, list[dict]]:
    """Return the labels with noise, and the changed annotations as they were, with their kind."""
    chance, noisy = random.Random(seed), copy.deepcopy(clean)
    count = round(share * len(clean["annotations"]))
    planted = []
    for place, box in enumerate(chance.sample(noisy["annotations"], count * len(KINDS))):
        kind = KINDS[place // count]
        planted.append(dict(box, kind=kind))
        if kind == "wrong-class":
            others = [c["id"] for c in clean["categories"] if c["id"] != box["category_id"]]
            box["category_id"] = chance.choice(others)
        elif kind == "wrong-box":
            box["bbox"] = _disturbed(box["bbox"], chance)
        else:
            noisy["annotations"].remove(box)
    return noisy, planted


def write_labels(labels: dict, file: Path) -> None:
    boxes = [dict(b, area=b["bbox"][2] * b["bbox"][3], iscrowd=0) for b in labels["annotations"]]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(dict(labels, annotations=boxes)))


def write_data(bccd: Path, folder: Path, seed: int) -> None:
    for split in SPLITS:
        clean = read_bccd(bccd, split)
        noisy, planted = plant(clean, 2 * seed + SPLITS.index(split))
        write_labels(clean, folder / f"clean-{split}.json")
        write_labels(noisy, folder / f"{split}.json")
        (folder / f"planted-{split}.json").write_text(json.dumps(planted))


def _model(detector: str, weights: Path) -> dict:
    from tests.support.detectors import nodes, stock

    model = stock(detector)["model"]
    small = dict(num_classes=3, feat_channels=64, out_channels=64, fc_out_channels=256)
    small.update(in_channels=64, stacked_convs=2, nms_pre=300, octave_base_scale=3, scales=[3, 6])
    for node in nodes(model):
        node.update({key: value for key, value in small.items() if key in node})
        for key in ("strides", "featmap_strides"):
            if key in node:
                node[key] = [8, 16, 32]
    model["backbone"].update(depth=18, num_stages=3, out_indices=(1, 2))
    model["backbone"].update(strides=(1, 2, 2), dilations=(1, 1, 1))
    model["backbone"]["init_cfg"]["checkpoint"] = str(weights)
    model["neck"].update(in_channels=[128, 256], start_level=0, num_outs=3)
    if detector == "faster_rcnn":
        model["train_cfg"]["rpn_proposal"]["max_per_img"] = 100
        model["train_cfg"]["rcnn"]["sampler"].update(num=64, pos_fraction=0.5)
        model["test_cfg"]["rpn"]["max_per_img"] = 150
        model["roi_head"]["bbox_head"]["roi_feat_size"] = 5
        model["roi_head"]["bbox_roi_extractor"].update(finest_scale=24)
        model["roi_head"]["bbox_roi_extractor"]["roi_layer"].update(output_size=5, sampling_ratio=1)
    return model


def _loader(labels: Path, images: Path, training: bool) -> dict:
    load, annotate = dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")
    resize = dict(type="Resize", scale=(256, 192), keep_ratio=True)
    flip, pack = dict(type="RandomFlip", prob=0.5), dict(type="PackDetInputs")
    dataset = dict(
        type="CocoDataset",
        metainfo=dict(classes=CLASSES),
        ann_file=str(labels),
        data_prefix=dict(img=str(images)),
        test_mode=not training,
        pipeline=[load, annotate, resize, flip, pack]
        if training
        else [load, resize, annotate, pack],
    )
    return dict(
        batch_size=2, sampler=dict(type="DefaultSampler", shuffle=training), dataset=dataset
    )


def _weights(file: Path) -> Path:
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    if not file.exists():
        torch.save(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")), file)
    return file


def _predict(runner, loader: dict, file: Path) -> None:
    import torch

    results = []
    runner.model.eval()
    for batch in runner.build_dataloader(loader):
        with torch.no_grad():
            samples = runner.model.test_step(batch)
        for sample in samples:
            found = sample.pred_instances
            columns = found.bboxes.tolist(), found.scores.tolist(), found.labels.tolist()
            for (x1, y1, x2, y2), score, label in zip(*columns):
                box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
                result = dict(image_id=sample.img_id, category_id=label + 1, bbox=box)
                results.append(dict(result, score=round(score, 5)))
    file.write_text(json.dumps(results))


def train(bccd: Path, labels: Path, run: Path, detector: str, epochs: int, seed: int) -> None:
    """Train on ``labels``, unless ``run`` is there already. Val is the file beside ``run``."""
    if (run / "val.results.json").exists():
        return
    import torch
    from mmengine.config import Config
    from mmengine.runner import Runner

    torch.set_num_threads(1)
    shutil.rmtree(run, ignore_errors=True)
    images, val = bccd / "JPEGImages", run.parent / "val.json"
    config = dict(
        default_scope="mmdet",
        work_dir=str(run),
        model=_model(detector, _weights(run.parent.parent / "resnet18.pth")),
        train_dataloader=_loader(labels, images, training=True),
        val_dataloader=_loader(val, images, training=False),
        val_evaluator=dict(type="CocoMetric", ann_file=str(val), classwise=True),
        train_cfg=dict(type="EpochBasedTrainLoop", max_epochs=epochs, val_interval=12),
        val_cfg=dict(type="ValLoop"),
        optim_wrapper=dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.01, foreach=True)),
        param_scheduler=[
            dict(type="LinearLR", start_factor=0.02, by_epoch=False, end=50),
            dict(type="CosineAnnealingLR", T_max=epochs, convert_to_iter_based=True),
        ],
        default_hooks=dict(
            checkpoint=dict(type="CheckpointHook", interval=EARLY, save_optimizer=False),
            logger=dict(type="LoggerHook", interval=25),
        ),
        randomness=dict(seed=seed),
    )
    runner = Runner.from_cfg(Config(config))
    # On a CPU this makes the backbone about twice as fast. The predictions are made in float32.
    backbone = runner.model.backbone.to(memory_format=torch.channels_last)
    half = torch.autocast("cpu", torch.bfloat16)(backbone.forward)
    backbone.forward = lambda batch: tuple(level.float().contiguous() for level in half(batch))
    runner.train()
    del backbone.forward
    backbone.to(memory_format=torch.contiguous_format)  # as MMCV's RoIAlign assumes
    _predict(runner, _loader(labels, images, training=False), run / "train.results.json")
    _predict(runner, config["val_dataloader"], run / "val.results.json")
    if epochs > EARLY:
        runner.load_checkpoint(str(run / f"epoch_{EARLY}.pth"))
        _predict(runner, _loader(labels, images, training=False), run / "early.results.json")
