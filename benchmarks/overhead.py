"""The cost of a healthy iteration under each guard, as a ratio to no guard in the same run.

One real runner takes each batch under every variant, in a shuffled order, at a learning rate of 0,
so that all do the same work. A timed iteration follows an untimed one of the same variant, as it
would in training, except for full-size models on a CPU. A figure is the median of the paired
ratios, with a 95% bootstrap interval. Data loading is left out, which counts against the guards.
"""

from __future__ import annotations

import argparse
import copy
import random
import statistics
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from mmengine.hooks import RuntimeInfoHook

from mmguard import NanGuardHook
from mmguard.demo.drawn import draw_dataset
from mmguard.rollback.snapshot import Snapshot
from mmguard.rollback.snapshot_store import PROBATION
from mmguard.training.dataloader import _Active
from tests.support.common import GUARD, SGD
from tests.support.mmdet3 import CpuRunner
from tests.support.ranks import launch
from tests.support.records import read_findings
from tests.support.runs import LOAD, PACK, build_runner, voc

ROUNDS = {"tood": 200, "ssd": 200, "faster_rcnn": 200, "tood_r50": 12}


def model_and_data(name: str, folder: Path, safe_ops: bool) -> dict:
    if name == "plain":  # as many layers and weights as a ResNet-50 detector, without MMDetection
        import_module("tests.support.plain")
        dataset = dict(type="Rectangles", images=list(range(16)), size=(1333, 800))
        model = dict(type="PlainDetector", width=256, depth=50)
        return dict(model=model, dataset=dataset, default_scope="mmengine")
    from tests.support.detectors import made_safe, small_model, stock

    if name.endswith("_r50"):
        model = stock(name[: -len("_r50")])["model"]
        model["backbone"]["init_cfg"] = None
        pipeline = [*LOAD, dict(type="Resize", scale=(1333, 800)), PACK]
    else:
        model, pipeline = small_model(name), None
    draw_dataset(folder / "data", train=16, val=0)
    model = made_safe(model) if safe_ops else model
    return dict(model=model, dataset=voc(folder / "data", pipeline))


def build(name: str, folder: Path, safe_ops: bool = False):
    settings = model_and_data(name, folder, safe_ops)
    if torch.distributed.is_initialized():
        settings.update(launcher="pytorch")
        if not torch.cuda.is_available():
            settings.update(runner_type=CpuRunner)
    settings.update(optimizer={**SGD, "lr": 0.0}, iterations=10**9, log_level="ERROR")
    runner = build_runner(folder, hooks=[GUARD], **settings)
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner._init_model_weights()
    runner.model.train()
    runner.hooks[:] = [h for h in runner.hooks if isinstance(h, (RuntimeInfoHook, NanGuardHook))]
    runner.call_hook("before_train")
    return runner


def measure(name: str, rounds: int, safe_ops: bool) -> tuple[float, dict[str, list[float]]]:
    """Return the seconds of an unguarded iteration, and each variant's ratios to it."""
    with tempfile.TemporaryDirectory() as folder:
        runner = build(name, Path(folder), safe_ops)
        *base, guard = runner.hooks
        checking = NanGuardHook(checked_iterations="all")
        if not torch.distributed.is_initialized():
            runner.hooks[-1] = checking  # a second one beside the first would stay idle
            checking.before_train(runner)
            checking._step._loaders = guard._step._loaders  # the loader has one watch at a time
            _Active.watch = guard._step._loaders
        variants = {"no hook": [], "no hook again": [], "NanGuardHook": [guard]}
        several = torch.distributed.is_initialized()
        if not several:
            variants["checked_iterations=all"] = [checking]
        if not several:
            variants["detect_anomaly"] = []
        if not several and name != "plain":
            stock_hook = import_module("mmdet.engine.hooks").CheckInvalidLossHook
            variants["CheckInvalidLossHook"] = [stock_hook(interval=1)]
        cuda = torch.cuda.is_available()
        clock = time.perf_counter if cuda or several else time.process_time
        times: dict[str, list[float]] = {variant: [] for variant in variants}
        chance = random.Random(0)
        for _ in range(rounds + 2):
            batch = next(runner.train_loop.dataloader_iterator)
            for variant in chance.sample(list(variants), len(variants)):
                runner.hooks[:] = base + variants[variant]
                fresh = copy.deepcopy(batch)
                torch.set_anomaly_enabled(variant == "detect_anomaly")
                if cuda or not name.endswith("_r50"):
                    runner.train_loop.run_iter(copy.deepcopy(batch))
                if cuda:
                    torch.cuda.synchronize()
                start = clock()
                runner.train_loop.run_iter(fresh)
                if cuda:
                    torch.cuda.synchronize()
                times[variant].append(clock() - start)
        if not several:
            snapshots = []
            for _ in range(5):
                start = clock()
                Snapshot(guard._run.integration.train_state())
                snapshots.append(clock() - start)
            share = statistics.median(snapshots) / statistics.median(times["no hook"]) / PROBATION
            print(f"{name}: a snapshot every {PROBATION} iterations takes {share:.2%} of the time")
        guard.after_train(runner)
        found = read_findings(Path(folder, "mmguard/findings.jsonl"))
        if found:
            raise SystemExit(f"{name} was not healthy: {found[0]['message']}")
    plain = times.pop("no hook")[2:]
    ratios = {key: [a / b for a, b in zip(values[2:], plain)] for key, values in times.items()}
    return statistics.median(plain), ratios


def on_a_rank(rank: int, folder: Path, *job):
    torch.set_num_threads(1)
    return measure(*job)


def summary(ratios: list[float]) -> str:
    samples = np.random.default_rng(0).choice(ratios, (2000, len(ratios)))
    low, high = np.percentile(np.median(samples, axis=1), [2.5, 97.5])
    return f"{statistics.median(ratios):.3f} ({low:.3f} to {high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ROUNDS), metavar="MODEL")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--ranks", type=int, default=1, help="gloo ranks on this machine")
    parser.add_argument("--safe-ops", action="store_true", help="use them in every variant")
    options = parser.parse_args()
    cuda = torch.cuda.is_available()
    if not cuda:
        torch.set_num_threads(1)
    print(
        f"torch {torch.__version__}, {torch.cuda.get_device_name() if cuda else 'one CPU thread'}"
    )
    for name in options.models:
        rounds = options.rounds or ROUNDS.get(name, 50)
        job = name, rounds, options.safe_ops
        if options.ranks == 1:
            seconds, ratios = measure(*job)
        else:
            with tempfile.TemporaryDirectory() as folder:
                first, *_ = launch(options.ranks, Path(folder), on_a_rank, *job, patience=1e5)
            seconds, ratios = first.value
        print(f"{name}: {1000 * seconds:.1f} ms an iteration, {rounds} rounds")
        for variant, values in ratios.items():
            print(f"  {variant:24}{summary(values)}", flush=True)


if __name__ == "__main__":
    main()
