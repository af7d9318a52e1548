"""The semantic masks of HTC and Panoptic FPN, on either generation of MMDetection."""

import copy
import json
import uuid

import numpy as np
import pytest
import torch
from PIL import Image

from mmguard.demo.drawn import CLASSES, SIZE
from tests.support import detectors
from tests.support.common import GUARD, V2, At
from tests.support.generations import make_run
from tests.support.records import differences, harm

IMAGES = 6
HTC = "htc/htc_r50_fpn_1x_coco.py"
PANOPTIC = f"panoptic_fpn/panoptic{'_' if V2 else '-'}fpn_r50_fpn_1x_coco.py"
pytestmark = [
    pytest.mark.mmdet2,
    pytest.mark.skipif(
        not (detectors.STOCK / PANOPTIC).exists(),
        reason="needs a release with Panoptic FPN, and ops",
    ),
    pytest.mark.slow,
]


def write_mask(folder, number, stain=255):
    mask = np.full(SIZE[::-1], 2, np.uint8)
    mask[:32], mask[48:80, 48:80] = 1, stain
    Image.fromarray(mask).save(folder / f"train_{number:03}.png")
    return str(folder / f"train_{number:03}.png")


@pytest.fixture
def htc(tmp_path, clean, coco):
    """Make runs on the first images, whose masks are in ``tmp_path``."""
    content = json.loads((clean / "coco.json").read_text())
    for number in range(IMAGES):
        write_mask(tmp_path, number)
    load = dict(type="LoadAnnotations", with_mask=True, with_seg=True)
    files = dict(type="CocoDataset", ann_file=str(tmp_path / "coco.json"))
    prefix, model = str(clean / "JPEGImages"), detectors.small_model(HTC)

    def make(hooks, images=IMAGES):
        kept = [a for a in content["annotations"] if a["image_id"] < images]
        part = dict(content, images=content["images"][:images], annotations=kept)
        (tmp_path / "coco.json").write_text(json.dumps(part))
        folder = tmp_path / uuid.uuid4().hex
        if not V2:
            from tests.support.runs import LOAD, PACK, Run

            dataset = {**coco, **files, "data_prefix": dict(img=prefix, seg=str(tmp_path))}
            return Run(folder, dict(dataset, pipeline=[LOAD[0], load, PACK]), hooks, model)
        run = make_run(folder, clean, hooks, model=model)
        steps = copy.deepcopy(list(run.config.data.train.pipeline))
        steps[1] = load
        steps[-1]["keys"] += ["gt_masks", "gt_semantic_seg"]
        steps.insert(-2, dict(type="SegRescale", scale_factor=1 / 8))
        roots = dict(img_prefix=prefix, seg_prefix=str(tmp_path))
        run.config.data.train = dict(files, classes=CLASSES, pipeline=steps, **roots)
        return run

    return make


def test_htc(htc, tmp_path):
    healthy, guarded = htc([]).train(), htc([GUARD]).train()
    assert guarded.logged() == [] and differences(guarded, healthy) == []
    file = write_mask(tmp_path, 4, stain=200)
    assert "out of bounds" in harm(htc([]))
    guarded = htc([GUARD]).train()
    assert [(f["code"], f["files"]) for f in guarded.findings] == [("mask-value", [file])]
    assert "value 200, but model.roi_head.semantic_head.num_classes is 3" in guarded.logged()[0]
    assert differences(guarded, htc([], images=4).train()) == []


def test_the_check_reads_htcs_masks(htc, tmp_path, capsys, monkeypatch):
    from mmguard.cli import main

    for name in ("CUDA_VISIBLE_DEVICES", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.setenv(name, "")
    run, file = htc([]), write_mask(tmp_path, 4, stain=200)
    settings = dict(model=detectors.small_model(HTC))
    if V2:
        settings.update(data=dict(samples_per_gpu=2, train=dict(run.config.data.train)))
        settings.update(optimizer=dict(type="SGD", lr=0.001))
    else:
        settings.update(default_scope="mmdet", train_dataloader=run.runner._train_dataloader)
        settings.update(train_cfg=dict(by_epoch=True, max_epochs=1))
        settings.update(optim_wrapper=dict(optimizer=dict(type="SGD", lr=0.001)))
    config = tmp_path / "config.py"
    config.write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    capsys.readouterr()
    main(["check", "-v", str(config)])
    output = capsys.readouterr().out
    assert "warning [mask-value] train: 1 of 6 masks" in output and f"{file} has" in output
    assert "Ran 2 train samples" in output


def test_a_panoptic_head_takes_things_and_stuff(clean, tmp_path):
    model = detectors.small_model(PANOPTIC)
    for head in ("semantic_head", "panoptic_fusion_head"):
        model[head].update(num_things_classes=3, num_stuff_classes=2)
    model["semantic_head"].update(inner_channels=32)
    model["roi_head"].update(mask_head=None, mask_roi_extractor=None)

    def run(value, hooks):
        def add_masks(runner, batch):
            masks = torch.full((2, 1, *SIZE[::-1]), 4, dtype=torch.uint8)
            masks[1, :, :32] = value
            if V2:
                from mmcv.parallel import DataContainer

                batch["gt_semantic_seg"] = DataContainer([masks[..., ::4, ::4]], stack=True)
                return
            from mmengine.structures import PixelData

            for sample, mask in zip(batch["data_samples"], masks):
                sample.gt_sem_seg = PixelData(sem_seg=mask)

        model.get("data_preprocessor", {}).update(pad_mask=False)
        hooks = [At(1, add_masks), *hooks]
        return make_run(tmp_path / uuid.uuid4().hex, clean, hooks, model=model, images=range(2))

    healthy = run(255, [GUARD]).train()
    assert healthy.logged() == [] and "out of bounds" in harm(run(5, []))
    guarded = run(5, [GUARD]).train()
    assert guarded.codes == ["mask-value"] and guarded.counters["skipped"] == 1
    assert "num_things_classes + num_stuff_classes is 5" in guarded.logged()[0]
