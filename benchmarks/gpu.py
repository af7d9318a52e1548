"""The guard's cost and the safe ops' speed on a GPU, as paired ratios. It needs only torch.

A ResNet-50 detector takes one batch of two images, with and without the guard, at a learning rate
of 0. Steps are timed several in a row, so that an unguarded host runs ahead of the GPU as it does
in training. Data loading, the first iterations' operation checker and the occasional snapshot are
left out. A figure is the median of the paired ratios, with a 95% bootstrap interval.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence

import torch
from torch.utils.data import DataLoader

from benchmarks.timing import paired_times, ratios, seconds, summary
from mmguard import TrainGuard
from tests.support import op_pairs
from tests.support.records import read_findings
from tests.support.resnet import ResNet50
from tests.support.torch_detector import Detector, batches, detect


class Size(NamedTuple):
    """``steps`` are timed in a row. The ops' larger side is divided by ``shrink``."""

    image: tuple[int, int]
    width: int
    rounds: int
    steps: int
    shrink: int

    @property
    def model(self) -> dict:
        """RetinaNet has eight such convolutions in its head. This loss needs the most guarding."""
        return dict(style="one-hot", width=self.width, depth=8, backbone=ResNet50)


FULL = Size(image=(1333, 800), width=256, rounds=20, steps=4, shrink=1)
REHEARSAL = Size(image=(128, 96), width=8, rounds=5, steps=1, shrink=100)
BUDGET = 20  # seconds for each comparison of steps, after which a slow GPU gets fewer rounds
OPTIMIZERS = {"SGD": "SGD", "AdamW": "AdamW with a group for each parameter"}
OPS = [
    (op_pairs.pairwise_iou, 100, 200_000),
    (op_pairs.pairwise_iou, 5, 1_000),
    (op_pairs.focal, 200_000, 80),
    (op_pairs.focal, 1_000, 5),
    (op_pairs.quality_focal, 20_000, 80),
    (op_pairs.giou, 256, 4),
]
Steps = Iterator["tuple[Callable[[], object], Callable[[], object]]"]  # unguarded and guarded


@contextmanager
def train_guard(kind: str, size: Size, device: str, folder: Path) -> Steps:
    model = Detector(**size.model).to(device)
    (batch,) = DataLoader(batches(1, size=size.image), None, pin_memory=device == "cuda")
    if kind == "SGD":
        optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum=0.9, weight_decay=1e-4)
    else:
        optimizer = torch.optim.AdamW([dict(params=[p]) for p in model.parameters()], 0.0)
    loss_fn = partial(detect, model)

    def by_hand() -> None:
        optimizer.zero_grad()
        sum(loss_fn(batch).values()).backward()
        optimizer.step()

    with TrainGuard(model, optimizer, folder, checked_iterations=0) as guard:
        yield by_hand, partial(guard.step, loss_fn, batch)


@contextmanager
def nan_guard_hook(kind: str, size: Size, device: str, folder: Path) -> Steps:
    from mmengine.hooks import RuntimeInfoHook

    from tests.support.common import ADAMW, GUARD, SGD
    from tests.support.plain import PlainDetector
    from tests.support.runs import build_runner

    runner = build_runner(
        folder,
        dict(type="Rectangles", images=[0, 1], size=size.image),
        [dict(GUARD, checked_iterations=0)],
        PlainDetector(**size.model),
        iterations=10**9,
        optimizer=dict(SGD if kind == "SGD" else ADAMW, lr=0.0),
        wrapper={} if kind == "SGD" else dict(paramwise_cfg=dict(norm_decay_mult=0)),
        loader=dict(pin_memory=device == "cuda"),
        default_scope="mmengine",
        log_level="ERROR",
    )
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.model.train()
    (base,) = (hook for hook in runner.hooks if isinstance(hook, RuntimeInfoHook))
    (guard,) = (hook for hook in runner.hooks if type(hook).__name__ == GUARD["type"])
    runner.hooks[:] = base, guard
    runner.call_hook("before_train")
    batch = next(runner.train_loop.dataloader_iterator)

    def step(*hooks: object) -> None:
        runner.hooks[:] = hooks
        runner.train_loop.run_iter(batch)

    try:
        yield partial(step, base), partial(step, base, guard)
    finally:
        guard.after_train(runner)


def print_cost(name: str, set_up: Callable, size: Size, device: str) -> None:
    for kind, description in OPTIMIZERS.items():
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            with set_up(kind, size, device, Path(folder)) as (unguarded, guarded):
                variants = {"unguarded": unguarded, "unguarded again": unguarded, name: guarded}
                times = paired_times(variants, size.rounds, device, size.steps, BUDGET)
            for finding in read_findings(Path(folder, "mmguard/findings.jsonl")):
                raise SystemExit(f"{name}, {kind} was not healthy: {finding['message']}")
        plain = times.pop("unguarded")
        print(f"{name}, {description}: {_milliseconds(plain)} unguarded, {len(plain)} rounds")
        for variant, values in times.items():
            print(f"  {variant:18}{summary(ratios(values, plain))} times as long", flush=True)


def print_op_speeds(size: Size, device: str) -> None:
    fused = _fused_focal_loss(device)
    for make, *shape in OPS:
        torch.manual_seed(0)
        rows, columns = (side // size.shrink if side > 1_000 else side for side in shape)
        pair = make(rows, columns, device)
        ops = {"stock": pair.stock, "mmguard": pair.safe}
        if fused and make is op_pairs.focal:
            ops["mmcv, fused"] = fused
        variants = {name: partial(pair.run, op) for name, op in ops.items()}
        variants["stock"]()
        repeats = max(1, int(0.02 / size.shrink / (seconds(variants["stock"], 3, device) + 1e-6)))
        times = paired_times(variants, size.rounds, device, repeats)
        stock = times.pop("stock")
        print(f"{make.__name__} {rows:,} x {columns:,}: {_milliseconds(stock)} in plain torch")
        for name, values in times.items():
            print(f"  {name:18}{summary(ratios(stock, values))} times as fast", flush=True)


def _fused_focal_loss(device: str) -> Callable | None:
    fused = _optional("mmcv.ops", "mmcv's fused focal loss") if device == "cuda" else None
    if fused is None or not fused.get_compiling_cuda_version()[:1].isdigit():
        return None  # it has only a CUDA kernel
    settings = op_pairs.GAMMA, op_pairs.ALPHA, None, "sum"
    return lambda logits, labels: fused.sigmoid_focal_loss(logits, labels, *settings)


def _optional(module: str, purpose: str):
    try:
        return import_module(module)
    except ImportError as error:
        print(f"{purpose} is left out: {error}")
        return None


def _milliseconds(times: Sequence[float]) -> str:
    return f"{1000 * statistics.median(times):.3g} ms"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--small", action="store_true", help="shrink it as on a CPU")
    options = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = REHEARSAL if device == "cpu" or options.small else FULL
    print(
        f"torch {torch.__version__}, {torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}"
    )
    if size is REHEARSAL:
        print("These are the figures of a shrunk rehearsal. They say nothing of a GPU's.")
    size = size._replace(rounds=options.rounds or size.rounds)

    print("\nA healthy step in float32, on two images of {} x {}".format(*size.image))
    print_cost("TrainGuard", train_guard, size, device)
    if _optional("mmengine.runner", "NanGuardHook"):
        print_cost("NanGuardHook", nan_guard_hook, size, device)
    print("\nThe safe ops beside MMDetection's formulas; the losses with their backward")
    print_op_speeds(size, device)


if __name__ == "__main__":
    main()
