"""False alarms: healthy runs of many detectors, and runs whose objective or data change on purpose.

See benchmarks/training.py for the runs. They have `rollback=True`, under which the guard runs the
most trials. A run without a finding is the same as stock's, bit for bit. The rule was tuned on
seeds 0 to 4.
"""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path

from benchmarks.training import FINE_TUNED, train
from tests.support import changes
from tests.support.common import At
from tests.support.detectors import FILES

BCCD = dict(bccd=True)
VARIANTS = {
    **{model: (model, {}) for model in FILES if model != "mask_rcnn"},  # the data has no masks
    **{f"{m} on two images": (m, dict(images=2)) for m in ("ssd", "tood", "faster_rcnn")},
    **{f"{m} in batches of 1": (m, dict(batch_size=1)) for m in ("ssd", "retinanet")},
    **{f"{m} on BCCD": (m, BCCD) for m in ("tood", "faster_rcnn", "yolox", FINE_TUNED)},
}
CHANGES = {
    "box weight ramps to 5 on BCCD": ("ssd", BCCD, changes.ramp_box_weight(100, 250, 5)),
    "box weight ramps to 5": ("atss", {}, changes.ramp_box_weight(100, 250, 5)),
    "box weight steps to 5": ("ssd", {}, changes.ramp_box_weight(160, 161, 5)),
    "box weight steps to 0": ("atss", {}, changes.ramp_box_weight(300, 301, 0)),
    "stronger augmentation": ("ssd", {}, changes.degrade_images(range(160, 999))),
    "a curriculum": ("ssd", {}, changes.keep_one_class(range(160))),
    "unfreezing on BCCD": (FINE_TUNED, dict(BCCD, frozen_stages=4), changes.unfreeze(160)),
}


def add_l1_loss(runner, batch):
    runner.model.bbox_head.use_l1 = True  # as YOLOXModeSwitchHook does


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=[*VARIANTS, *CHANGES], metavar="VARIANT")
    parser.add_argument("--bccd", type=Path, help="BCCD's VOC folder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10])
    options = parser.parse_args()
    names = [name for name in options.variants if options.bccd or "BCCD" not in name]
    runs = alarmed = 0
    for seed, name in itertools.product(options.seeds, names):
        model, settings, *hooks = {**VARIANTS, **CHANGES}[name]
        hooks += [At(289, add_l1_loss)] * (model == "yolox")
        data = dict(bccd=options.bccd) if "bccd" in settings else {}
        guard = dict(type="NanGuardHook", rollback=True)
        result = train(model, seed, [*hooks, guard], **{**settings, **data})
        alarms = [f["message"] for f in result.findings if not f["code"].startswith("box-")]
        runs, alarmed = runs + 1, alarmed + bool(alarms)
        print(f"{name}, seed {seed}: mAP {result.mAP:.2f}", result.error, *alarms, flush=True)
    print(f"Alarms in {alarmed} of {runs} runs")


if __name__ == "__main__":
    main()
