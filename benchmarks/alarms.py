"""False alarms: healthy runs of many detectors, under the hook as it comes.

See benchmarks/training.py for the runs. The rule was tuned on seeds 0 to 4.
"""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path

from benchmarks.training import train
from tests.support.common import At
from tests.support.detectors import FILES

VARIANTS = {
    **{model: (model, {}) for model in FILES if model != "mask_rcnn"},  # the data has no masks
    **{f"{m} on two images": (m, dict(images=2)) for m in ("ssd", "tood", "faster_rcnn")},
    **{f"{m} in batches of 1": (m, dict(batch_size=1)) for m in ("ssd", "retinanet")},
    **{f"{m} on BCCD": (m, dict(bccd=True)) for m in ("tood", "faster_rcnn", "yolox")},
}


def add_l1_loss(runner, batch):
    runner.model.bbox_head.use_l1 = True  # as YOLOXModeSwitchHook does


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS), metavar="VARIANT")
    parser.add_argument("--bccd", type=Path, help="BCCD's VOC folder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11])
    options = parser.parse_args()
    names = [name for name in options.variants if options.bccd or "BCCD" not in name]
    runs = alarmed = 0
    for seed, name in itertools.product(options.seeds, names):
        model, settings = VARIANTS[name]
        hooks = [*[At(289, add_l1_loss)] * (model == "yolox"), dict(type="NanGuardHook")]
        data = dict(bccd=options.bccd) if "bccd" in settings else {}
        result = train(model, seed, hooks, **{**settings, **data})
        alarms = [f["message"] for f in result.findings if not f["code"].startswith("box-")]
        runs, alarmed = runs + 1, alarmed + bool(alarms)
        print(f"{name}, seed {seed}: mAP {result.mAP:.2f}", result.error, *alarms, flush=True)
    print(f"Alarms in {alarmed} of {runs} runs")


if __name__ == "__main__":
    main()
