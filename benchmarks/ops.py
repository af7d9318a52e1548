"""The safe ops beside their stock twins and torchvision: speed and peak memory, as ratios.

Speeds are medians of paired ratios, in alternating order. On a CPU, glibc is told to keep freed
memory, which spares stock code its page faults and gives the conservative figure.
"""

from __future__ import annotations

import argparse
import ctypes
import statistics
import time
from typing import Callable

import torch
import torch.nn.functional as F
from mmdet.models.losses import FocalLoss, GIoULoss, QualityFocalLoss
from mmdet.models.task_modules import BboxOverlaps2D
from torch.profiler import ProfilerActivity, profile

import mmguard

try:
    import torchvision
except ImportError:
    torchvision = None

Case = dict  # name -> a function that does the work


def boxes(count: int, device: str) -> torch.Tensor:
    corner = torch.rand(count, 2, device=device) * 800
    return torch.cat([corner, corner + 8 + torch.rand(count, 2, device=device) * 300], 1)


def overlaps(rows: int, columns: int, device: str) -> Case:
    a, b = boxes(rows, device), boxes(columns, device)
    stock, safe = BboxOverlaps2D(), mmguard.SafeBboxOverlaps2D()
    return {
        "mmdet": lambda: stock(a, b),
        "torchvision": lambda: torchvision.ops.box_iou(a, b),
        "mmguard": lambda: safe(a, b),
    }


def both_ways(loss: Callable, pred: torch.Tensor, *arguments: object) -> Callable:
    return lambda: torch.autograd.grad(loss(pred, *arguments), pred)


def focal(rows: int, classes: int, device: str) -> Case:
    pred = (torch.randn(rows, classes, device=device) - 4).requires_grad_()
    labels, weight = torch.full((rows,), classes, device=device), torch.ones(rows, device=device)
    labels[::100] = 1

    def peer(pred: torch.Tensor) -> torch.Tensor:
        target = F.one_hot(labels, classes + 1)[:, :classes].float()
        return (torchvision.ops.sigmoid_focal_loss(pred, target) * weight[:, None]).sum() / 100

    return {
        "mmdet": both_ways(FocalLoss(), pred, labels, weight, 100),
        "torchvision": both_ways(peer, pred),
        "mmguard": both_ways(mmguard.SafeFocalLoss(), pred, labels, weight, 100),
    }


def quality_focal(rows: int, classes: int, device: str) -> Case:
    pred = (torch.rand(rows, classes, device=device) / 10).requires_grad_()
    labels, scores = torch.full((rows,), classes, device=device), torch.rand(rows, device=device)
    labels[::100] = 1
    twins = {"mmdet": QualityFocalLoss, "mmguard": mmguard.SafeQualityFocalLoss}
    return {k: both_ways(v(activated=True), pred, (labels, scores)) for k, v in twins.items()}


def giou(rows: int, _: int, device: str) -> Case:
    pred, target = boxes(rows, device).requires_grad_(), boxes(rows, device)
    twins = {"mmdet": GIoULoss, "mmguard": mmguard.SafeGIoULoss}
    weight = torch.ones(rows, device=device)
    return {name: both_ways(loss(), pred, target, weight) for name, loss in twins.items()}


CASES = [
    (overlaps, 100, 200_000),
    (overlaps, 5, 1_000),
    (focal, 200_000, 80),
    (focal, 5, 1_000),
    (focal, 1_000, 5),
    (quality_focal, 20_000, 80),
    (giou, 256, 4),
]


def seconds(work: Callable, repeats: int, device: str) -> float:
    clock = time.process_time if device == "cpu" else time.perf_counter
    start = clock()
    for _ in range(repeats):
        work()
    if device != "cpu":
        torch.cuda.synchronize()
    return (clock() - start) / repeats


def peak_bytes(work: Callable, device: str) -> int:
    """Return the most memory that the work holds at once, its result included."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in events:
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def keep_freed_memory() -> None:
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    device = options.device
    if device == "cpu":
        torch.set_num_threads(1)
        keep_freed_memory()
    print(f"torch {torch.__version__} on {device}")
    torch.manual_seed(0)
    for make, rows, columns in CASES:
        case = make(rows, columns, device)
        if torchvision is None:
            case.pop("torchvision", None)
        for work in case.values():
            seconds(work, 2, device)
        repeats = max(1, int(0.05 / seconds(case["mmdet"], 1, device)))
        times: dict[str, list[float]] = {name: [] for name in case}
        for number in range(options.rounds):
            for name in list(case)[:: 1 if number % 2 else -1]:
                times[name].append(seconds(case[name], repeats, device))
        peaks = {name: peak_bytes(work, device) for name, work in case.items()}
        stock = f"{statistics.median(times['mmdet']) * 1e3:.3g} ms, {peaks['mmdet'] / 1e6:.3g} MB"
        print(f"{make.__name__} {rows:,} x {columns:,}: mmdet takes {stock}")
        for name in list(case)[1:]:
            gains = sorted(a / b for a, b in zip(times["mmdet"], times[name]))
            speed = (
                f"{statistics.median(gains):.2f} times as fast ({gains[0]:.2f} to {gains[-1]:.2f})"
            )
            print(
                f"  {name:12}{speed}, {peaks[name] / peaks['mmdet']:.2f} of the memory", flush=True
            )


if __name__ == "__main__":
    main()
