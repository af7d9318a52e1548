"""A whole iteration with the hook and the safe ops together, as a ratio to unguarded stock.

Two runners with the same weights take each batch in alternating order, at a learning rate of 0.
A full-size iteration varies by more than the safe ops save. So the part in which the two models
differ is also timed alone: the head's targets and losses, with backward to its predictions.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.overhead import build
from benchmarks.timing import keep_freed_memory, paired_times, ratios, seconds, summary

ROUNDS = {"retinanet": 200, "tood": 200, "retinanet_r50": 8}


def head_losses(head: Any, predictions: Any, targets: Any) -> None:
    leaves = [[level.detach().requires_grad_() for level in levels] for levels in predictions]
    losses = head.loss_by_feat(*leaves, *targets)
    sum(level for levels in losses.values() for level in levels).backward()


def saved_in_the_head(stock: Any, ours: Any, batch: Any, device: str) -> list[float]:
    """Return the seconds that the safe ops save, in each of some rounds."""
    heads = {"stock": stock.model.bbox_head, "ours": ours.model.bbox_head}
    with mock.patch.object(heads["stock"], "loss_by_feat") as spy, torch.no_grad():
        stock.model(**stock.model.data_preprocessor(batch, True), mode="loss")
    arguments = spy.call_args[0]
    works = {
        name: partial(head_losses, head, arguments[:2], arguments[2:])
        for name, head in heads.items()
    }
    times = paired_times(works, 15, device)
    return [theirs - own for theirs, own in zip(times["stock"], times["ours"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ROUNDS), metavar="MODEL")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        torch.set_num_threads(1)
        keep_freed_memory()
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            stock = build(name, Path(folder, "a"))
            stock.hooks.pop().after_train(stock)  # takes the guard's patches off
            ours = build(name, Path(folder, "b"), True)
            times: dict[object, list[float]] = {stock: [], ours: []}
            for number in range((options.rounds or ROUNDS[name]) + 1):
                batch = next(ours.train_loop.dataloader_iterator)
                for runner in list(times)[:: 1 if number % 2 else -1]:
                    work = partial(runner.train_loop.run_iter, copy.deepcopy(batch))
                    times[runner].append(seconds(work, 1, device))
            if Path(folder, "b/mmguard").exists():
                raise SystemExit(f"{name} had faults, so its iterations were not healthy ones")
            saved = saved_in_the_head(stock, ours, batch, device)
        figure = summary(ratios(times[ours][1:], times[stock][1:]))
        plain = 1000 * statistics.median(times[stock])
        print(f"{name}: stock takes {plain:.1f} ms; guarded and safe, {figure}")
        print(f"  the safe ops save {summary([1000 * each for each in saved], 1)} ms", flush=True)


if __name__ == "__main__":
    main()
