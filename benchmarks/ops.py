"""The safe ops beside their stock twins and torchvision: speed and peak memory, as ratios.

Speeds are medians of paired ratios, in alternating order. On a CPU, glibc is told to keep freed
memory, which spares stock code its page faults and gives the conservative figure.
"""

from __future__ import annotations

import argparse
import re
import statistics
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Callable, Iterator

import torch
import torch.nn.functional as F
from mmdet.models import losses
from mmdet.models.task_modules import BboxOverlaps2D
from torch.profiler import ProfilerActivity, profile

import mmguard
from benchmarks.timing import keep_freed_memory, ratios, seconds

try:
    import torchvision
except ImportError:
    torchvision = None

Case = dict  # name -> a function that does the work
Line = tuple  # a title, a function that makes a case of some size, and the sizes

_ROUND = 0.005  # seconds; work that takes longer gets fewer rounds
BOX_ROWS = [16, 256, 2_000, 20_000]
SCORE_ROWS = [300, 2_000, 20_000, 200_000]
BOX_LOSSES = ["IoULoss", "GIoULoss", "DIoULoss", "CIoULoss", "AxisAlignedIoULoss"]


def boxes(count: int, dimensions: int = 2) -> torch.Tensor:
    corner = torch.rand(count, dimensions) * 800
    return torch.cat([corner, corner + 8 + torch.rand(count, dimensions) * 300], 1)


def both_ways(loss: Callable, pred: torch.Tensor, *arguments: object) -> Callable:
    return lambda: torch.autograd.grad(loss(pred, *arguments), pred)


def twins(name: str, **settings: object) -> dict:
    if name == "AxisAlignedIoULoss":
        from mmdet3d.models.losses import AxisAlignedIoULoss as stock
    else:
        stock = getattr(losses, name)
    return {"stock": stock(**settings), "mmguard": getattr(mmguard, f"Safe{name}")(**settings)}


def pairwise(mode: str, size: tuple[int, int], device: str) -> Case:
    a, b = (boxes(count).to(device) for count in size)
    case = {"stock": partial(BboxOverlaps2D(), a, b, mode)}
    if torchvision and mode == "iou":
        case["torchvision"] = partial(torchvision.ops.box_iou, a, b)
    return {**case, "mmguard": partial(mmguard.SafeBboxOverlaps2D(), a, b, mode)}


def aligned(mode: str, rows: int, device: str) -> Case:
    a, b = boxes(rows).to(device), boxes(rows).to(device)
    both = {"stock": BboxOverlaps2D(), "mmguard": mmguard.SafeBboxOverlaps2D()}
    return {name: partial(overlaps, a, b, mode, True) for name, overlaps in both.items()}


def detached(mode: str, size: tuple[int, int], device: str) -> Case:
    """As TOOD's assigner does: predictions that want a gradient, and no backward."""
    a, b = (boxes(count).to(device) for count in size)
    both = {"stock": BboxOverlaps2D(), "mmguard": mmguard.SafeBboxOverlaps2D()}
    return {name: partial(overlaps, b.requires_grad_(), a, mode) for name, overlaps in both.items()}


def with_gradient(mode: str, is_aligned: bool, size: tuple[int, int], device: str) -> Case:
    a, b = (boxes(count).to(device) for count in size)
    both = {"stock": BboxOverlaps2D(), "mmguard": mmguard.SafeBboxOverlaps2D()}
    return {
        name: both_ways(lambda a, f=overlaps: f(a, b, mode, is_aligned).sum(), a.requires_grad_())
        for name, overlaps in both.items()
    }


def box_loss(name: str, weights: str, rows: int, device: str) -> Case:
    """The predictions are near their targets. The target of a row of weight 0 is all zeros."""
    target = boxes(rows, 3 if name == "AxisAlignedIoULoss" else 2).to(device)
    pred = (target + torch.rand_like(target) * 6 - 3).requires_grad_()
    if "inverted" in weights:
        pred.data[::100] = pred.data[::100].flip(1)
    weight = torch.ones(pred.shape if "(N, 4)" in weights else rows, device=device)
    if weights.endswith(" 0"):
        weight.zero_()[::100] = "99%" in weights
        target = target * (weight if weight.dim() == 2 else weight[:, None])
    if name == "AxisAlignedIoULoss" and not weight.any():
        weight = torch.zeros_like(target)  # stock fails on any other shape
    weight = None if weights == "none" else weight
    if weight is None and not rows:  # stock's result is detached then, and backward fails
        return {key: partial(loss, pred, target) for key, loss in twins(name).items()}
    return {key: both_ways(loss, pred, target, weight, 100) for key, loss in twins(name).items()}


def focal(name: str, activated: bool, classes: int, rows: int, device: str) -> Case:
    logits = torch.randn(rows, classes, device=device) - 4
    pred = (logits.sigmoid() if activated else logits).requires_grad_()
    labels, weight = torch.full((rows,), classes, device=device), torch.ones(rows, device=device)
    labels[::100] = 0
    target = labels if name == "FocalLoss" else (labels, torch.rand(rows, device=device))

    def peer(pred: torch.Tensor) -> torch.Tensor:
        target = F.one_hot(labels, classes + 1)[:, :classes].float()
        return (torchvision.ops.sigmoid_focal_loss(pred, target) * weight[:, None]).sum() / 100

    both = twins(name, activated=activated)
    case = {key: both_ways(loss, pred, target, weight, 100) for key, loss in both.items()}
    if torchvision and name == "FocalLoss" and not activated and classes == 80:
        case["torchvision"] = both_ways(peer, pred)
    return case


def lines() -> Iterator[Line]:
    for mode in ("iou", "iof", "giou"):
        sizes = [(1, 300), (5, 1_000), (20, 8_400), (8_400, 20), (100, 200_000)]
        yield f"BboxOverlaps2D {mode}, pairwise", partial(pairwise, mode), sizes
        yield f"BboxOverlaps2D {mode}, aligned", partial(aligned, mode), [*BOX_ROWS, 200_000]
        make, sizes = partial(with_gradient, mode), [(rows, rows) for rows in BOX_ROWS]
        yield f"BboxOverlaps2D {mode}, aligned, backward", partial(make, True), sizes
        sizes = [(5, 1_000), (20, 8_400)]
        yield f"BboxOverlaps2D {mode}, pairwise, detached", partial(detached, mode), sizes
        yield f"BboxOverlaps2D {mode}, pairwise, backward", partial(make, False), sizes
    for name in BOX_LOSSES if find_spec("mmdet3d") else BOX_LOSSES[:-1]:
        for weights, sizes in [
            ("none", [0, *BOX_ROWS]),
            ("(N,)", [0, *BOX_ROWS]),
            ("(N, 4)", BOX_ROWS),
            ("(N,), 1% inverted", BOX_ROWS),
            ("(N,), 99% 0", [2_000, 200_000]),
            ("(N, 4), 99% 0", [2_000, 200_000]),
            ("(N,), all 0", [16, 2_000, 200_000]),
            ("(N, 4), all 0", [16, 2_000, 200_000]),
        ]:
            if name != "AxisAlignedIoULoss" or "(N, 4)" not in weights:  # stock takes none
                yield f"{name}, weights {weights}", partial(box_loss, name, weights), sizes
    names = ["FocalLoss", "QualityFocalLoss"]
    for name, activated, classes in product(names, [False, True], [1, 3, 80]):
        title = f"{name}, {'activated' if activated else 'logits'}, {classes} classes"
        yield title, partial(focal, name, activated, classes), SCORE_ROWS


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


def compare(case: Case, rounds: int, device: str, memory: bool) -> str:
    """Return how many times as fast as stock the others are, and their share of its memory."""
    for work in case.values():
        seconds(work, 2, device)
    once = min(seconds(case["stock"], 1, device) for _ in range(2))
    repeats = max(1, int(_ROUND / once))
    times: dict[str, list[float]] = {name: [] for name in case}
    for number in range(max(5, int(rounds * min(1, _ROUND / once)))):
        for name in list(case)[:: 1 if number % 2 else -1]:
            times[name].append(seconds(case[name], repeats, device))
    peaks = {name: peak_bytes(work, device) for name, work in case.items() if memory}
    figures = []
    for name in sorted(set(case) - {"stock"}):
        speed = statistics.median(ratios(times["stock"], times[name]))
        share = f" ({peaks[name] / max(peaks['stock'], 1):.2f} of the memory)" if memory else ""
        figures.append(f"{speed:.2f}{share}" if name == "mmguard" else f"[{name} {speed:.2f}]")
    return " ".join(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the lines that match it")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--memory", action="store_true", help="at each line's last size")
    options = parser.parse_args()
    device = options.device
    if device == "cpu":
        torch.set_num_threads(1)
        keep_freed_memory()
    print(f"torch {torch.__version__} on {device}; size: times as fast as stock")
    torch.manual_seed(0)
    for title, make, sizes in lines():
        if re.search(options.pattern, title):
            cells = []
            for size in sizes:
                memory = options.memory and size == sizes[-1]
                figures = compare(make(size, device), options.rounds, device, memory)
                cells.append(f"{size}: {figures}")
            print(f"{title:46}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
