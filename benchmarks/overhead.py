"""The cost of a healthy iteration under each guard, as a ratio to no guard in the same run.

One real runner takes each batch under every variant, in a shuffled order, at a learning rate of 0,
so that all do the same work. A timed iteration follows an untimed one of the same variant, as it
would in training, unless iterations take over a second. A figure is the median of the paired
ratios, with a 95% bootstrap interval. Data loading is left out, which counts against the guards.
"""

from __future__ import annotations

import argparse
import copy
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from mmdet.engine.hooks import CheckInvalidLossHook
from mmengine.hooks import RuntimeInfoHook

from mmguard import NanGuardHook
from mmguard.demo.drawn import draw_data_set
from tests.support.common import GUARD, SGD
from tests.support.detectors import made_safe, small_model, stock
from tests.support.runs import LOAD, PACK, build_runner, voc

ROUNDS = {"tood": 200, "ssd": 200, "faster_rcnn": 200, "tood_r50": 12}


def build(name: str, folder: Path, safe_ops: bool = False):
    if name.endswith("_r50"):
        model = stock(name[: -len("_r50")])["model"]
        model["backbone"]["init_cfg"] = None
        pipeline = [*LOAD, dict(type="Resize", scale=(1333, 800)), PACK]
    else:
        model, pipeline = small_model(name), None
    model = made_safe(model) if safe_ops else model
    draw_data_set(folder / "data", train=16, val=0)
    runner = build_runner(
        folder, voc(folder / "data", pipeline), [GUARD], model, optimizer={**SGD, "lr": 0.0},
        iterations=10**9, log_level="ERROR",
    )  # fmt: skip
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.model.init_weights()
    runner.model.train()
    runner.hooks[:] = [h for h in runner.hooks if isinstance(h, (RuntimeInfoHook, NanGuardHook))]
    runner.call_hook("before_train")
    return runner


def measure(name: str, rounds: int) -> tuple[float, dict[str, list[float]]]:
    """Give the seconds of an unguarded iteration, and each variant's ratios to it."""
    with tempfile.TemporaryDirectory() as folder:
        runner = build(name, Path(folder))
        *base, guard = runner.hooks
        variants = {
            "no hook": [],
            "no hook again": [],
            "NanGuardHook": [guard],
            "CheckInvalidLossHook": [CheckInvalidLossHook(interval=1)],
            "detect_anomaly": [],
        }
        cuda = torch.cuda.is_available()
        clock = time.perf_counter if cuda else time.process_time
        times: dict[str, list[float]] = {variant: [] for variant in variants}
        chance = random.Random(0)
        for _ in range(rounds + 2):
            batch = next(runner.train_loop.dataloader_iterator)
            for variant in chance.sample(list(variants), len(variants)):
                runner.hooks[:] = base + variants[variant]
                fresh = copy.deepcopy(batch)
                torch.set_anomaly_enabled(variant == "detect_anomaly")
                if not times[variant] or times[variant][-1] < 1:
                    runner.train_loop.run_iter(copy.deepcopy(batch))
                if cuda:
                    torch.cuda.synchronize()
                start = clock()
                runner.train_loop.run_iter(fresh)
                if cuda:
                    torch.cuda.synchronize()
                times[variant].append(clock() - start)
        if Path(folder, "mmguard").exists():
            raise SystemExit(f"{name} had faults, so its iterations were not healthy ones")
    plain = times.pop("no hook")[2:]
    ratios = {key: [a / b for a, b in zip(values[2:], plain)] for key, values in times.items()}
    return statistics.median(plain), ratios


def summary(ratios: list[float]) -> str:
    samples = np.random.default_rng(0).choice(ratios, (2000, len(ratios)))
    low, high = np.percentile(np.median(samples, axis=1), [2.5, 97.5])
    return f"{statistics.median(ratios):.3f} ({low:.3f} to {high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ROUNDS), metavar="MODEL")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    cuda = torch.cuda.is_available()
    if not cuda:
        torch.set_num_threads(1)
    print(
        f"torch {torch.__version__}, {torch.cuda.get_device_name() if cuda else 'one CPU thread'}"
    )
    for name in options.models:
        rounds = options.rounds or ROUNDS[name]
        seconds, ratios = measure(name, rounds)
        print(f"{name}: {1000 * seconds:.1f} ms an iteration, {rounds} rounds")
        for variant, values in ratios.items():
            print(f"  {variant:22}{summary(values)}", flush=True)


if __name__ == "__main__":
    main()
