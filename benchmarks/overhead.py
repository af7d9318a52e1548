"""The cost of a healthy iteration under each guard, as a ratio to no guard in the same run.

One real runner takes each batch under every variant, in a shuffled order, at a learning rate of 0,
so that all do the same work. A timed iteration follows an untimed one of the same variant, as it
would in training. A figure is the median of the paired ratios, with a 95% bootstrap interval. Data
loading is left out, and glibc keeps freed memory, which both count against the guards. On a CPU the
hook's own work is timed too: what it adds outside the preprocessor, forward, backward and the
optimizer.

Without a GPU, a full-size model is a stand-in for one. It has its config's optimizer and tiny
images, and the optimizer gets one value of each weight. What is timed is then mostly the host's
calls. Those after a wait of the hook's are "exposed": stock makes them while the GPU is still busy.
With --clip, stock waits too, and only the calls that clip are exposed.
The stand-in has no kernel launches and no device time, so a GPU's figures will differ.
"""

from __future__ import annotations

import argparse
import copy
import random
import statistics
import tempfile
import time
from collections import Counter
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
from mmengine.hooks import Hook, RuntimeInfoHook

from benchmarks.bare_checks import BareChecks
from benchmarks.timing import keep_freed_memory, ratios, seconds, summary
from mmguard import NanGuardHook
from mmguard.demo.drawn import draw_dataset
from mmguard.patches import Patches, Wrap
from mmguard.rollback.snapshot import Snapshot
from mmguard.rollback.snapshot_store import PROBATION
from mmguard.training.dataloader import _Active
from mmguard.training.transaction import StepTransaction
from tests.support.common import GUARD, SGD
from tests.support.counting import Count
from tests.support.mmdet3 import CpuRunner
from tests.support.ranks import launch
from tests.support.records import read_findings
from tests.support.runs import LOAD, PACK, build_runner, voc

SHRUNK = ("ssd", "tood", "faster_rcnn")
FULL_SIZE = {
    "tood_r50": ("tood", (1333, 800)),
    "faster_rcnn_r50": ("faster_rcnn", (1333, 800)),
    "retinanet_r50": ("retinanet", (1333, 800)),
    "rtmdet_l": ("rtmdet", (640, 640)),
    "swin_t": ("swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py", (1333, 800)),  # without its masks
}
_TINY = 64, 64
_GPU_ITERATION = 0.15  # seconds
_STOCK, _HOOK = "no hook", "NanGuardHook"
_WARM_UP = 4  # rounds, in which the hook checks operations and looks for weights that move


def model_and_data(name: str, folder: Path, safe_ops: bool, stands_in: bool) -> dict:
    if name == "plain":  # as many layers and weights as a ResNet-50 detector, without MMDetection
        import_module("tests.support.plain")
        dataset = dict(type="Rectangles", images=list(range(16)), size=(1333, 800))
        model = dict(type="PlainDetector", width=256, depth=50)
        return dict(model=model, dataset=dataset, default_scope="mmengine")
    from tests.support.detectors import made_safe, small_model, stock

    settings = {}
    if name in FULL_SIZE:
        file, size = FULL_SIZE[name]
        config = stock(file)
        model, wrapper = config["model"], config["optim_wrapper"]
        model["backbone"].pop("init_cfg", None)
        model.get("roi_head", {}).pop("mask_head", None)
        pipeline = [*LOAD, dict(type="Resize", scale=_TINY if stands_in else size), PACK]
        wrapper["optimizer"].update(lr=0.0)
        if stands_in:
            wrapper["optimizer"].update(foreach=True)  # the default on a GPU
            model["train_cfg"].get("rcnn", {}).get("sampler", {}).update(num=16)
        settings.update(optim_wrapper=wrapper)
    else:
        model, pipeline = small_model(name), None
    draw_dataset(folder / "data", train=16, val=0)
    model = made_safe(model) if safe_ops else model
    return dict(settings, model=model, dataset=voc(folder / "data", pipeline))


def build(name: str, folder: Path, safe_ops: bool = False, stands_in: bool = False, **wrapper):
    """``wrapper`` has further settings for the ``optim_wrapper`` of a full-size model."""
    settings = model_and_data(name, folder, safe_ops, stands_in)
    settings.get("optim_wrapper", {}).update(wrapper)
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
        self.seconds: Counter[str] = Counter()
        parts = {
            runner.model.data_preprocessor: ["forward"],
            runner.model: ["_run_forward", "parse_losses"],
            runner.optim_wrapper: ["backward", "step", "zero_grad"],
        }
        for owner, names in parts.items():
            for name in names:
                patches.wrap(owner, name, partial(timed, self.seconds, name))


class BareChecksHook(Hook):
    def __init__(self, runner: Any) -> None:
        self._checks = BareChecks(runner.model)
        self._patches = Patches()
        self._wraps = (
            Wrap(runner.optim_wrapper, "backward", self._backward),
            Wrap(runner.optim_wrapper, "step", self._step),
        )

    def before_train_iter(self, *args: Any, **kwargs: Any) -> None:
        self._checks.before_forward()
        self._patches.add(*self._wraps)

    def after_train_iter(self, *args: Any, **kwargs: Any) -> None:
        self._patches.close()

    def _backward(self, stock: Callable[..., None], loss: torch.Tensor) -> None:
        self._checks.before_backward(loss)
        stock(loss)

    def _step(self, stock: Callable[..., None], **kwargs: Any) -> None:
        self._checks.before_update()
        stock(**kwargs)


def timed(total: Counter[str], name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any):
    start = time.process_time()
    result = stock(*args, **kwargs)
    total[name] += time.process_time() - start
    return result


def give_the_optimizer_one_value_each(runner: Any, patches: Patches) -> None:
    """The optimizer and the hook's check of gradients then make their calls, but compute little."""
    pairs = []
    for group in runner.optim_wrapper.optimizer.param_groups:
        small = [torch.zeros(1, requires_grad=True) for _ in group["params"]]
        pairs += zip(group["params"], small)
        group["params"] = small

    def backward(stock: Callable[..., None], loss: torch.Tensor) -> None:
        stock(loss)
        for weight, small in pairs:
            if weight.grad is not None:
                small.grad, weight.grad = weight.grad.flatten()[:1].clone(), None

    patches.wrap(runner.optim_wrapper, "backward", backward)


def operations_before_backward(runner: Any, batch: Any) -> int:
    """Count those since stock's last wait for the device. The read of the loss waits for them."""
    queued = []

    def backward(stock: Callable[..., None], loss: torch.Tensor) -> None:
        queued.append(count.queued)
        stock(loss)

    with Count() as count, Patches().wrap(runner.optim_wrapper, "backward", backward):
        runner.train_loop.run_iter(batch)
    return queued[0]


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


def run_once(runner: Any, batches: list[Any]) -> None:
    """The batch is freed within the call. The hook keeps it, and frees the one before."""
    runner.train_loop.run_iter(batches.pop())


def measure(
    name: str, rounds: int, safe_ops: bool, with_peers: bool, wrapper: dict[str, Any]
) -> Iterator[str]:
    several = torch.distributed.is_initialized()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    times_parts = device == "cpu" and not several
    stands_in = times_parts and name in FULL_SIZE
    with tempfile.TemporaryDirectory() as folder, Patches() as patches:
        runner = build(name, Path(folder), safe_ops, stands_in, **wrapper)
        *base, guard = runner.hooks
        variants: dict[str, list[Any]] = {_STOCK: [], _HOOK: [guard]}
        if times_parts and not stands_in:
            variants["bare checks"] = [BareChecksHook(runner)]
        if with_peers and not stands_in:
            variants.update({"no hook again": [], **({} if several else peers(runner, name))})
        checks: Counter[str] = Counter()
        if stands_in:
            patches.wrap(StepTransaction, "before_update", partial(timed, checks, "gradients"))
            patches.wrap(runner.optim_wrapper, "_clip_grad", partial(timed, checks, "clipping"))
            give_the_optimizer_one_value_each(runner, patches)
        parts = StockWork(runner, patches).seconds if times_parts else Counter()
        times: dict[str, list[float]] = {variant: [] for variant in variants}
        outside, updates, checking = copy.deepcopy(times), [], []
        chance = random.Random(0)
        for number in range(-_WARM_UP, rounds):
            batch = next(runner.train_loop.dataloader_iterator)
            for variant in chance.sample(list(variants), len(variants)):
                runner.hooks[:] = base + variants[variant]
                work = partial(run_once, runner, [copy.deepcopy(batch) for _ in range(2)])
                torch.set_anomaly_enabled(variant == "detect_anomaly")
                if not stands_in:  # whose forward pass leaves nothing in the caches
                    work()
                parts.clear()
                checks.clear()
                spent = seconds(work, 1, device, wall=several)
                if number >= 0:
                    times[variant].append(spent)
                    outside[variant].append(spent - sum(parts.values()))
                if number >= 0 and variant == _HOOK:
                    updates.append(checks["clipping"] or parts["step"] + parts["zero_grad"])
                    checking.append(checks["gradients"])
        plain = times.pop(_STOCK)
        own = [hook - stock for hook, stock in zip(outside[_HOOK], outside[_STOCK])]
        if stands_in:
            runner.hooks[:] = base
            yield f"{name}: a stand-in for a GPU, {rounds} rounds"
            yield from stand_in_lines(own, checking, updates)
            queued = operations_before_backward(runner, batch)
            yield f"  the read of the loss waits for {queued} operations"
        else:
            yield f"{name}: {1000 * statistics.median(plain):.1f} ms an iteration, {rounds} rounds"
            for variant, values in times.items():
                yield f"  {variant:24}{summary(ratios(values, plain))}"
        if times_parts and not stands_in:
            shares = summary([1 + share for share in ratios(own, plain)])
            yield f"  {f'{_HOOK}, own work':24}{shares}, {1000 * statistics.median(own):.2f} ms"
        if with_peers and not (several or stands_in):
            state = guard._run.integration.train_state
            snapshots = [seconds(lambda: Snapshot(state()), 1, device) for _ in range(5)]
            share = statistics.median(snapshots) / statistics.median(plain) / PROBATION
            yield f"  a snapshot every {PROBATION} iterations takes {share:.2%} of the time"
        guard.after_train(runner)
        found = read_findings(Path(folder, "mmguard/findings.jsonl"))
        if found:
            raise SystemExit(f"{name} was not healthy: {found[0]['message']}")


def stand_in_lines(own: list[float], checking: list[float], updates: list[float]) -> Iterator[str]:
    """The gradients' check is launched while a GPU still runs backward, so it does not count."""
    rows = {"the hook's own work": own, "of it, behind backward": checking, "exposed": updates}
    for label, values in rows.items():
        yield f"  {label:24}{summary([1000 * value for value in values], 2)} ms"
    added = [(a - b + c) / _GPU_ITERATION for a, b, c in zip(own, checking, updates)]
    yield f"  {f'added to {1000 * _GPU_ITERATION:.0f} ms':24}{statistics.median(added):.1%}"


def on_a_rank(rank: int, folder: Path, *job):
    torch.set_num_threads(1)
    return list(measure(*job))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=SHRUNK, help=f"also {', '.join(FULL_SIZE)}")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--ranks", type=int, default=1, help="gloo ranks on this machine")
    parser.add_argument("--safe-ops", action="store_true", help="use them in every variant")
    parser.add_argument("--no-peers", action="store_true", help="leave out the other guards")
    parser.add_argument("--merged", action="store_true", help="merge a full-size model's groups")
    parser.add_argument("--clip", action="store_true", help="clip a full-size model's gradients")
    options = parser.parse_args()
    wrapper: dict[str, Any] = {}
    if options.merged:
        wrapper.update(constructor="MergedGroupsConstructor")
    if options.clip:
        wrapper.update(clip_grad=dict(max_norm=35))
    cuda = torch.cuda.is_available()
    if not cuda:
        torch.set_num_threads(1)
        keep_freed_memory()
    print(
        f"torch {torch.__version__}, {torch.cuda.get_device_name() if cuda else 'one CPU thread'}"
    )
    for name in options.models:
        rounds = options.rounds or (12 if name in FULL_SIZE else 150)
        job = name, rounds, options.safe_ops, not options.no_peers, wrapper
        if options.ranks == 1:
            lines = list(measure(*job))
        else:
            with tempfile.TemporaryDirectory() as folder:
                first, *_ = launch(options.ranks, Path(folder), on_a_rank, *job, patience=1e5)
            lines = first.value
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
