"""The cost of a healthy step under ``TrainGuard``, as a ratio to the hand-written step.

Shrunk torchvision detectors take each batch in each way, in a shuffled order, at a learning rate of
0. A figure is the median of the paired ratios of CPU time, with a 95% bootstrap interval. The peer
is the hand-written step with bare checks.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from itertools import cycle

import torch

from benchmarks.bare_checks import BareChecks
from benchmarks.timing import paired_times, ratios, summary
from tests.support.loops import Loop, batches


def measure(name: str, rounds: int, folder: str) -> str:
    loop, data = Loop(folder, name, lr=0.0, checked_iterations=0), batches()
    for_plain, for_bare, for_guarded = cycle(data), cycle(data), cycle(data)
    checks = BareChecks(loop.model)

    def by_hand() -> None:
        loop.optimizer.zero_grad()
        sum(loop.loss_fn(next(for_plain)).values()).backward()
        loop.optimizer.step()

    def with_bare_checks() -> None:
        checks.before_forward()
        loop.optimizer.zero_grad()
        loss = sum(loop.loss_fn(next(for_bare)).values())
        checks.before_backward(loss)
        loss.backward()
        checks.before_update()
        loop.optimizer.step()

    with loop.new_guard() as guard:
        steps = {
            "plain": by_hand,
            "TrainGuard": lambda: guard.step(loop.loss_fn, next(for_guarded)),
            "bare checks": with_bare_checks,
        }
        times = paired_times(steps, rounds, "cpu")
    if loop.findings:
        raise SystemExit(f"{name} was not healthy: {loop.findings[0]['message']}")
    plain = times.pop("plain")
    figures = [f"  {step:24}{summary(ratios(values, plain))}" for step, values in times.items()]
    return "\n".join([f"{1000 * statistics.median(plain):.1f} ms a step", *figures])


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
