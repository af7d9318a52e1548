"""The short training runs that the collapse and rescue benchmarks share.

A shrunk detector trains from scratch for 384 iterations in batches of 2, on 96 images of 128 x 96
pixels: drawn ones, or the first of BCCD. The lr warms up over 20 iterations, and falls to a tenth
for the last epoch. TOOD switches its assigner halfway. mAP is VOC's, on 24 other images.

``FINE_TUNED`` is a Faster R-CNN with a narrow head on a whole, pretrained ResNet-18, whose first
stage and BatchNorm are frozen as in the stock configs. Its weights come from Hugging Face.
"""

from __future__ import annotations

import functools
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from mmengine.hooks import Hook

from mmguard.demo.drawn import CLASSES, SIZE, draw_dataset
from mmguard.integrations.mmengine.demo import small_ssd
from mmguard.integrations.mmengine.stock_bugs import fix_ssd_heads
from tests.support.common import ADAMW, SGD
from tests.support.detectors import small_model
from tests.support.records import read_findings
from tests.support.runs import LOAD, PACK, build_runner, voc

IMAGES, EPOCHS, WARMUP = 96, 8, 20
RESIZE = dict(type="Resize", scale=SIZE, keep_ratio=False)
FINE_TUNED = "fine_tuned"
_WITH_ADAM = ("detr", "dino", "rtmdet")


class Result(NamedTuple):
    """``mAP`` is 0 for a run that raised ``error``."""

    mAP: float
    error: str
    findings: list


@functools.lru_cache(maxsize=None)
def _drawn() -> tempfile.TemporaryDirectory:
    folder = tempfile.TemporaryDirectory()
    draw_dataset(Path(folder.name), train=IMAGES, val=24)
    return folder


@functools.lru_cache(maxsize=None)
def _pretrained() -> tempfile._TemporaryFileWrapper:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    file = tempfile.NamedTemporaryFile(suffix=".pth")  # noqa: SIM115
    torch.save(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")), file.name)
    return file


def _model(name: str) -> dict:
    if name != FINE_TUNED:
        return small_ssd(3) if name == "ssd" else small_model(name)
    model = small_model("faster_rcnn")
    start = dict(type="Pretrained", checkpoint=_pretrained().name)
    model["backbone"].update(stem_channels=64, base_channels=64, init_cfg=start)
    model["backbone"].update(frozen_stages=1, norm_eval=True)
    model["neck"]["in_channels"] = [64, 128, 256, 512]
    model["rpn_head"]["anchor_generator"]["scales"] = [4]
    model["train_cfg"]["rpn_proposal"]["nms_pre"] = 200
    return model


class _UntilRuined(Hook):
    """Saves the time that an unguarded run would spend on NaN."""

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if outputs and not outputs["loss"].isfinite():
            raise ValueError("the loss is not finite")


def train(
    model: str,
    seed: int,
    hooks: list[Hook | dict],
    bccd: Path | None = None,
    rate: float = 1.0,
    schedule: tuple[dict, ...] = (),
    clip: float | None = None,
    images: int = IMAGES,
    batch_size: int = 2,
    frozen_stages: int | None = None,
) -> Result:
    """``rate`` multiplies the sound rate. Fewer ``images`` are repeated, to fill an epoch."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    root = bccd or Path(_drawn().name)
    classes = dict(classes=("RBC", "WBC", "Platelets") if bccd else CLASSES)
    pipeline = [*LOAD, RESIZE, dict(type="RandomFlip", prob=0.5), PACK]
    order = [place % images for place in range(IMAGES // 2 * batch_size)]
    val = voc(root, [LOAD[0], RESIZE, LOAD[1], PACK], metainfo=classes, test_mode=True, indices=24)
    val.update(ann_file=str(root / "ImageSets/Main/val.txt"))
    optimizer = ADAMW if model in _WITH_ADAM else {**SGD, "lr": 0.01}
    rate *= 0.3 if model == FINE_TUNED else 1
    settings = _model(model)
    if frozen_stages is not None:
        settings["backbone"]["frozen_stages"] = frozen_stages
    with tempfile.TemporaryDirectory() as folder:
        runner = build_runner(
            folder,
            voc(root, pipeline, metainfo=classes, indices=order),
            [*hooks, _UntilRuined()],
            settings,
            optimizer={**optimizer, "lr": rate * optimizer["lr"]},
            wrapper=dict(clip_grad=clip and dict(max_norm=clip)),
            loader=dict(batch_size=batch_size, sampler=dict(type="DefaultSampler")),
            train_cfg=dict(by_epoch=True, max_epochs=EPOCHS, val_interval=EPOCHS),
            param_scheduler=[
                dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=WARMUP),
                dict(type="MultiStepLR", milestones=[EPOCHS - 1]),
                *schedule,
            ],
            val_dataloader=dict(batch_size=4, dataset=val, sampler=dict(type="DefaultSampler")),
            val_cfg={},
            val_evaluator=dict(type="VOCMetric", eval_mode="area"),
            default_hooks=dict(checkpoint=None, logger=dict(type="LoggerHook", interval=1000)),
            randomness=dict(seed=seed),
            log_level="CRITICAL",
        )
        fix_ssd_heads(runner.model)
        try:
            runner.train()
            score, error = runner.message_hub.get_scalar("val/pascal_voc/mAP").current(), ""
        except (RuntimeError, ValueError, AssertionError) as raised:
            score, error = 0.0, str(raised).splitlines()[0]
        journal = read_findings(Path(folder, "mmguard/findings.jsonl"))
    return Result(score, error, [record for record in journal if record["kind"] == "finding"])
