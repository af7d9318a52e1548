"""The cost of a healthy step under ``TrainGuard``, as a ratio to the hand-written step.

Shrunk torchvision detectors take each batch both ways, in a shuffled order, at a learning rate of
0. A figure is the median of the paired ratios of CPU time, with a 95% bootstrap interval.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from itertools import cycle

import torch

from benchmarks.timing import paired_times, ratios, summary
from tests.support.loops import Loop, batches


def measure(name: str, rounds: int, folder: str) -> str:
    loop, data = Loop(folder, name, lr=0.0, checked_iterations=0), batches()
    for_plain, for_guarded = cycle(data), cycle(data)

    def by_hand() -> None:
        loop.optimizer.zero_grad()
        sum(loop.loss_fn(next(for_plain)).values()).backward()
        loop.optimizer.step()

    with loop.new_guard() as guard:
        steps = dict(plain=by_hand, guarded=lambda: guard.step(loop.loss_fn, next(for_guarded)))
        times = paired_times(steps, rounds, "cpu")
    if loop.findings:
        raise SystemExit(f"{name} was not healthy: {loop.findings[0]['message']}")
    figure = summary(ratios(times["guarded"], times["plain"]))
    return f"{1000 * statistics.median(times['plain']):.1f} ms a step, {figure}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["RetinaNet", "FasterRCNN"], metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {measure(name, options.rounds, folder)}", flush=True)


if __name__ == "__main__":
    main()
