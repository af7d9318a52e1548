"""One run of the demo: ``python -m mmguard.integrations.mmengine.demo DIR``.

It reads ``DIR/job.json`` and writes ``DIR/result.json``.
"""

from __future__ import annotations

import json
import math
import sys
import traceback
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmguard.diagnosis.nonfinite import nonfinite_names
from mmguard.integrations.mmengine.stock_bugs import fix_ssd_heads


def small_ssd(num_classes: int) -> dict[str, Any]:
    """SSD's stock head, box coder and assigner, on a ResNet-18 of an eighth of the width."""
    return dict(
        type="SingleStageDetector",
        data_preprocessor=dict(
            type="DetDataPreprocessor", mean=[124, 116, 104], std=[58, 57, 57], bgr_to_rgb=True
        ),
        backbone=dict(
            type="ResNet",
            depth=18,
            stem_channels=8,
            base_channels=8,
            out_indices=(1, 2, 3),
            norm_eval=False,
        ),
        bbox_head=dict(
            type="SSDHead",
            in_channels=(16, 32, 64),
            num_classes=num_classes,
            anchor_generator=dict(
                type="SSDAnchorGenerator",
                scale_major=False,
                strides=[8, 16, 32],
                min_sizes=[14, 32, 64],
                max_sizes=[32, 64, 112],
                ratios=[[2], [2], [2]],
            ),
            bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
        ),
        train_cfg=dict(
            assigner=dict(
                type="MaxIoUAssigner",
                pos_iou_thr=0.5,
                neg_iou_thr=0.5,
                min_pos_iou=0.0,
                gt_max_assign_all=False,
            ),
            sampler=dict(type="PseudoSampler"),
            smoothl1_beta=1.0,
            allowed_border=-1,
            pos_weight=-1,
            neg_pos_ratio=3,
        ),
        test_cfg=dict(
            nms_pre=500,
            nms=dict(type="nms", iou_threshold=0.45),
            min_bbox_size=0,
            score_thr=0.02,
            max_per_img=100,
        ),
    )


def build_config(job: dict[str, Any], run_dir: Path) -> Config:
    load, label = dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")
    resize = dict(type="Resize", scale=tuple(job["size"]), keep_ratio=False)
    flip, pack = dict(type="RandomFlip", prob=0.5), dict(type="PackDetInputs")

    def loader(split: str, pipeline: list[object]) -> dict[str, object]:
        (run_dir / f"{split}.txt").write_text("\n".join(job[split]), encoding="utf-8")
        dataset = dict(
            type="XMLDataset",
            metainfo=dict(classes=job["classes"]),
            ann_file=str(run_dir / f"{split}.txt"),
            data_prefix=dict(sub_data_root=job["root"]),
            pipeline=pipeline,
            test_mode=split == "val",
        )
        sampler = dict(type="DefaultSampler", shuffle=split == "train")
        return dict(batch_size=job["batch_size"], sampler=sampler, dataset=dataset)

    epochs = job["epochs"]
    return Config(
        dict(
            default_scope="mmdet",
            work_dir=str(run_dir),
            model=small_ssd(len(job["classes"])),
            train_dataloader=loader("train", [load, label, resize, flip, pack]),
            val_dataloader=loader("val", [load, resize, label, pack]),
            val_evaluator=dict(type="VOCMetric", eval_mode="area"),
            train_cfg=dict(by_epoch=True, max_epochs=epochs, val_interval=epochs),
            val_cfg=dict(),
            optim_wrapper=dict(
                optimizer=dict(type="SGD", lr=0.02, momentum=0.9, weight_decay=5e-4)
            ),
            param_scheduler=[
                dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=20),
                dict(
                    type="CosineAnnealingLR", T_max=epochs, end=epochs, convert_to_iter_based=True
                ),
            ],
            default_hooks=dict(checkpoint=dict(type="CheckpointHook", interval=epochs)),
            custom_hooks=[dict(type="NanGuardHook")] if job["guarded"] else [],
            randomness=dict(seed=0),
        )
    )


class _Witness(Hook):
    """Notes what a user would see in the log."""

    def __init__(self) -> None:
        self.result: dict[str, Any] = dict(
            iterations=0, planned=0, first_bad_loss=None, mAP=None, error=None
        )

    def before_train(self, runner: Runner) -> None:
        self.result["planned"] = runner.max_iters

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: Any = None
    ) -> None:
        self.result["iterations"] = runner.iter + 1
        if outputs and not self.result["first_bad_loss"] and not math.isfinite(outputs["loss"]):
            self.result["first_bad_loss"] = runner.iter + 1

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        self.result["mAP"] = float(metrics["pascal_voc/mAP"])


def main(run_dir: Path) -> None:
    runner = Runner.from_cfg(build_config(json.loads((run_dir / "job.json").read_text()), run_dir))
    fix_ssd_heads(runner.model)  # for the stock run too, or it would never have an mAP
    witness = _Witness()
    runner.register_hook(witness, "HIGHEST")
    try:
        runner.train()
    except Exception as error:
        if not witness.result["planned"]:
            raise
        traceback.print_exc()
        witness.result["error"] = traceback.format_exception_only(type(error), error)[-1]
    weights = runner.model.state_dict()
    witness.result.update(tensors=len(weights), bad_tensors=len(nonfinite_names(weights.items())))
    (run_dir / "result.json").write_text(json.dumps(witness.result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
