"""A whole run on BCCD: stock, beside the hook with the safe ops and both speed-ups.

A shrunk RTMDet with its stock `paramwise_cfg` and `test_cfg` trains from scratch on the 205
training images at 320 x 240, in batches of 8. After each epoch it saves a checkpoint, and validates
on 87 images. A figure is the CPU time of the process, which also loads the data, from making the
runner to its end. The two runs of a round have the same seed, and their order alternates.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, Callable

import torch

from mmguard.patches import Patches
from tests.support.common import ADAMW
from tests.support.detectors import made_safe, small_model, stock
from tests.support.runs import LOAD, PACK, build_runner, voc

CLASSES = dict(classes=("RBC", "WBC", "Platelets"))
RESIZE = [dict(type="Resize", scale=(320, 240)), dict(type="Pad", size_divisor=32)]
KEYS = "img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances"


def settings(bccd: Path, ours: bool, images: int | None) -> dict[str, Any]:
    recipe, model = stock("rtmdet"), small_model("rtmdet")
    model["test_cfg"] = recipe["model"]["test_cfg"]
    wrapper = dict(paramwise_cfg=recipe["optim_wrapper"]["paramwise_cfg"])
    if ours:
        model = made_safe(model)
        model["train_cfg"]["assigner"]["iou_calculator"] = dict(type="SafeBboxOverlaps2D")
        wrapper.update(constructor="MergedGroupsConstructor")
    pipeline = [*LOAD, *RESIZE, dict(type="RandomFlip", prob=0.5), PACK]
    val = voc(
        bccd, [LOAD[0], *RESIZE, dict(PACK, meta_keys=KEYS)], metainfo=CLASSES, indices=images
    )
    val.update(ann_file=str(bccd / "ImageSets/Main/val.txt"), test_mode=True)
    return dict(
        dataset=voc(bccd, pipeline, metainfo=CLASSES, indices=images),
        hooks=[dict(type="NanGuardHook")] if ours else [],
        model=model,
        optimizer=dict(ADAMW, lr=0.004),
        wrapper=wrapper,
        loader=dict(batch_size=8, sampler=dict(type="DefaultSampler")),
        val_dataloader=dict(batch_size=4, dataset=val, sampler=dict(type="DefaultSampler")),
        val_cfg={},
        val_evaluator=dict(type="FastCocoMetric" if ours else "CocoMetric"),
        default_hooks=dict(logger=dict(type="LoggerHook", interval=50)),
    )


def train(epochs: int, seed: int, given: dict[str, Any]) -> tuple[float, float, float]:
    """Return the seconds of the whole run, those of its metric, and the last mAP."""
    in_metric = []

    def timed(evaluate: Callable[..., Any], *args: Any) -> Any:
        begun = time.process_time()
        result = evaluate(*args)
        in_metric.append(time.process_time() - begun)
        return result

    with tempfile.TemporaryDirectory() as folder, Patches() as patches:
        start = time.process_time()
        runner = build_runner(folder, epochs=epochs, randomness=dict(seed=seed), **given)
        patches.wrap(runner.val_loop.evaluator, "evaluate", timed)
        runner.train()
        seconds = time.process_time() - start
    score = runner.message_hub.log_scalars.get("val/coco/bbox_mAP")
    return seconds, sum(in_metric), score.current() if score else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bccd", type=Path, help="BCCD's VOC folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(io.StringIO()):
        train(1, 0, settings(options.bccd, False, 8))  # imports the frameworks
    ratios = []
    for seed in range(options.rounds):
        seconds = {}
        for ours in (False, True) if seed % 2 else (True, False):
            given = settings(options.bccd, ours, None)
            with contextlib.redirect_stdout(io.StringIO()):
                seconds[ours], metric, score = train(options.epochs, seed, given)
            name = "mmguard" if ours else "stock"
            print(f"{name}: {seconds[ours]:.1f} s, {metric:.1f} s in the metric, mAP {score:.3f}")
        ratios.append(seconds[True] / seconds[False])
    print(
        f"Ratio to stock: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
    )


if __name__ == "__main__":
    main()
