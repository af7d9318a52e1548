"""How often the diagnosis is right, on faults whose cause is known, and how long it takes.

Shrunk detectors train on valid drawn images until their first fault. Under an lr that is far too
high the weights are the cause, so any accused image is innocent. At a normal lr, one image gets a
pixel of -3.4e38, the mark for missing values in depth maps, and is the cause.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch

from mmguard import GuardError
from mmguard.demo.drawn import draw_dataset
from mmguard.diagnosis.diagnoser import Diagnoser
from mmguard.patches import Patches
from tests.support import faults
from tests.support.common import SGD, At, image
from tests.support.runs import Run, voc

MODELS = ("tood", "ssd", "atss", "fcos", "retinanet", "faster_rcnn", "yolox")
RATES = (1.0, 10.0, 100.0)
GUARD = dict(type="NanGuardHook", on_fault="raise", checked_iterations=0, max_incident_gb=0)


def first_fault(folder: Path, root: Path, model: str, seed: int, rate: float, hooks: list):
    """Return the first finding, if any, and its diagnosis's time in healthy iterations."""
    ticks, spent = [], []

    def timed(stock, *arguments):
        start = time.process_time()
        result = stock(*arguments)
        spent.append(time.process_time() - start)
        return result

    clock = At(range(1000), lambda *_: ticks.append(time.process_time()))
    settings = dict(optimizer={**SGD, "lr": rate}, randomness=dict(seed=seed), log_level="CRITICAL")
    run = Run(folder, voc(root), [clock, *hooks, GUARD], model, epochs=4, **settings)
    with Patches().wrap(Diagnoser, "_diagnose", timed), suppress(GuardError):
        run.train()
    if not spent:
        return None, None
    return run.findings[0], spent[0] / (ticks[1] - ticks[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11])
    seeds = parser.parse_args().seeds
    torch.set_num_threads(1)
    results: dict[str, Counter] = {"rate": Counter(), "pixel": Counter()}
    times = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        root = folder / "data"
        draw_dataset(root, train=12, val=0)
        for number, (model, seed, rate) in enumerate(itertools.product(MODELS, seeds, (0, *RATES))):
            hooks = [] if rate else [At(4, faults.huge_pixel)]
            job = model, seed, rate or SGD["lr"], hooks
            finding, ratio = first_fault(folder / str(number), root, *job)
            outcome = "no fault to diagnose"
            if finding:
                times.append(ratio)
                outcome = finding["facts"]["blame"]
                if finding["files"]:
                    blamed = not rate and finding["files"] == [image(root, 7)]
                    outcome += ", the guilty image" if blamed else ", an innocent image"
            results["rate" if rate else "pixel"][outcome] += 1
            print(f"{model}, seed {seed}, {f'rate {rate:g}' if rate else 'pixel'}: {outcome}")
    for cause, counts in results.items():
        print(f"{cause}: {dict(counts.most_common())}")
    median, most = statistics.median(times), max(times)
    print(f"A diagnosis takes {median:.0f} iterations' time in the median, and at most {most:.0f}")


if __name__ == "__main__":
    main()
