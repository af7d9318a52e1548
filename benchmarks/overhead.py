"""The cost of a healthy iteration under each guard, as a ratio to no guard in the same run.

One real runner takes each batch under every variant, in a shuffled order, at a learning rate of 0,
so that all do the same work. A timed iteration follows an untimed one of the same variant, as it
would in training, except for full-size models on a CPU. A figure is the median of the paired
ratios, with a 95% bootstrap interval. Data loading is left out, and glibc keeps freed memory, which
both count against the guards.

A full-size iteration varies by more than the hook costs. So on a CPU the hook's own work is timed
too: what it adds outside the preprocessor, forward, backward and the optimizer.
"""

from __future__ import annotations

import argparse
import copy
import random
import statistics
import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
from mmengine.hooks import RuntimeInfoHook

from benchmarks.timing import keep_freed_memory, ratios, seconds, summary
from mmguard import NanGuardHook
from mmguard.demo.drawn import draw_dataset
from mmguard.patches import Patches
from mmguard.rollback.snapshot import Snapshot
from mmguard.rollback.snapshot_store import PROBATION
from mmguard.training.dataloader import _Active
from tests.support.common import GUARD, SGD
from tests.support.mmdet3 import CpuRunner
from tests.support.ranks import launch
from tests.support.records import read_findings
from tests.support.runs import LOAD, PACK, build_runner, voc

SHRUNK = ("ssd", "tood", "faster_rcnn")
FULL_SIZE = {
    "tood_r50": (1333, 800),
    "faster_rcnn_r50": (1333, 800),
    "retinanet_r50": (1333, 800),
    "rtmdet_l": (640, 640),
}
_STOCK, _HOOK = "no hook", "NanGuardHook"
_WARM_UP = 2  # rounds


def model_and_data(name: str, folder: Path, safe_ops: bool) -> dict:
    if name == "plain":  # as many layers and weights as a ResNet-50 detector, without MMDetection
        import_module("tests.support.plain")
        dataset = dict(type="Rectangles", images=list(range(16)), size=(1333, 800))
        model = dict(type="PlainDetector", width=256, depth=50)
        return dict(model=model, dataset=dataset, default_scope="mmengine")
    from tests.support.detectors import made_safe, small_model, stock

    if name in FULL_SIZE:
        model = stock(name.rpartition("_")[0])["model"]
        model["backbone"].pop("init_cfg", None)
        pipeline = [*LOAD, dict(type="Resize", scale=FULL_SIZE[name]), PACK]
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
    guard = dict(GUARD, check_first=False)  # it would warn of 80 outputs for the 3 drawn classes
    runner = build_runner(folder, hooks=[guard], **settings)
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner._init_model_weights()
    runner.model.train()
    runner.hooks[:] = [h for h in runner.hooks if isinstance(h, (RuntimeInfoHook, NanGuardHook))]
    runner.call_hook("before_train")
    return runner


class StockWork:
    """Adds up the CPU time within the framework's parts of a step, beneath the hook's wrappers."""

    def __init__(self, runner: Any, patches: Patches) -> None:
        self.seconds = 0.0
        patches.wrap(runner.model.data_preprocessor, "forward", self._time)
        for name in ("_run_forward", "parse_losses"):
            patches.wrap(runner.model, name, self._time)
        for name in ("backward", "step", "zero_grad"):
            patches.wrap(runner.optim_wrapper, name, self._time)

    def _time(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        result = stock(*args, **kwargs)
        self.seconds += time.process_time() - start
        return result


def peers(runner: Any, name: str) -> dict[str, list[Any]]:
    guard, checking = runner.hooks[-1], NanGuardHook(checked_iterations="all")
    runner.hooks[-1] = checking  # a second one beside the first would stay idle
    checking.before_train(runner)
    checking._step._loaders = _Active.watch = guard._step._loaders  # one watch at a time
    variants = {"checked_iterations=all": [checking], "detect_anomaly": []}
    if name != "plain":
        stock_hook = import_module("mmdet.engine.hooks").CheckInvalidLossHook
        variants["CheckInvalidLossHook"] = [stock_hook(interval=1)]
    return variants


def measure(name: str, rounds: int, safe_ops: bool) -> Iterator[str]:
    several = torch.distributed.is_initialized()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    is_slow = device == "cpu" and name in FULL_SIZE
    with tempfile.TemporaryDirectory() as folder, Patches() as patches:
        runner = build(name, Path(folder), safe_ops)
        *base, guard = runner.hooks
        variants: dict[str, list[Any]] = {_STOCK: [], _HOOK: [guard]}
        if not is_slow:
            variants.update({"no hook again": [], **({} if several else peers(runner, name))})
        inside = StockWork(runner, patches) if device == "cpu" and not several else None
        times: dict[str, list[float]] = {variant: [] for variant in variants}
        outside = copy.deepcopy(times)
        chance, step = random.Random(0), runner.train_loop.run_iter
        for number in range(-_WARM_UP, rounds):
            batch = next(runner.train_loop.dataloader_iterator)
            for variant in chance.sample(list(variants), len(variants)):
                runner.hooks[:] = base + variants[variant]
                work = partial(step, copy.deepcopy(batch))
                torch.set_anomaly_enabled(variant == "detect_anomaly")
                if not is_slow:
                    step(copy.deepcopy(batch))
                before = inside.seconds if inside else 0.0
                spent = seconds(work, 1, device, wall=several)
                if number >= 0:
                    times[variant].append(spent)
                    outside[variant].append(spent - inside.seconds + before if inside else 0.0)
        plain = times.pop(_STOCK)
        yield f"{name}: {1000 * statistics.median(plain):.1f} ms an iteration, {rounds} rounds"
        for variant, values in times.items():
            yield f"  {variant:24}{summary(ratios(values, plain))}"
        if inside:
            own = [hook - stock for hook, stock in zip(outside[_HOOK], outside[_STOCK])]
            shares = summary([1 + share for share in ratios(own, plain)], digits=4)
            yield f"  {'its own work':24}{shares}, {1000 * statistics.median(own):.2f} ms"
        if not several:
            state = guard._run.integration.train_state
            snapshots = [seconds(lambda: Snapshot(state()), 1, device) for _ in range(5)]
            share = statistics.median(snapshots) / statistics.median(plain) / PROBATION
            yield f"  a snapshot every {PROBATION} iterations takes {share:.2%} of the time"
        guard.after_train(runner)
        found = read_findings(Path(folder, "mmguard/findings.jsonl"))
        if found:
            raise SystemExit(f"{name} was not healthy: {found[0]['message']}")


def on_a_rank(rank: int, folder: Path, *job):
    torch.set_num_threads(1)
    return list(measure(*job))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=SHRUNK, help=f"also {', '.join(FULL_SIZE)}")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--ranks", type=int, default=1, help="gloo ranks on this machine")
    parser.add_argument("--safe-ops", action="store_true", help="use them in every variant")
    options = parser.parse_args()
    cuda = torch.cuda.is_available()
    if not cuda:
        torch.set_num_threads(1)
        keep_freed_memory()
    print(
        f"torch {torch.__version__}, {torch.cuda.get_device_name() if cuda else 'one CPU thread'}"
    )
    for name in options.models:
        job = name, options.rounds or (8 if name in FULL_SIZE else 150), options.safe_ops
        if options.ranks == 1:
            lines = list(measure(*job))
        else:
            with tempfile.TemporaryDirectory() as folder:
                first, *_ = launch(options.ranks, Path(folder), on_a_rank, *job, patience=1e5)
            lines = first.value
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
