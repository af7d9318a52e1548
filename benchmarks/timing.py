"""Paired timing: each round times every variant, so that a drift of the machine hits all alike."""

from __future__ import annotations

import ctypes
import random
import statistics
import time
from typing import Callable, Mapping, Sequence

import numpy as np
import torch

_FEWEST_ROUNDS = 5


def keep_freed_memory() -> None:
    """Spare large tensors their page faults, by telling glibc to keep what is freed."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def seconds(work: Callable[[], object], repeats: int, device: str, wall: bool = False) -> float:
    """Return the mean time of calls in a row: CPU time, or wall time until the GPU has finished."""
    on_cpu = device == "cpu"
    clock = time.process_time if on_cpu and not wall else time.perf_counter
    if not on_cpu:
        torch.cuda.synchronize()
    start = clock()
    for _ in range(repeats):
        work()
    if not on_cpu:
        torch.cuda.synchronize()
    return (clock() - start) / repeats


def paired_times(
    variants: Mapping[str, Callable[[], object]],
    rounds: int,
    device: str,
    repeats: int = 1,
    budget: float = float("inf"),
) -> dict[str, list[float]]:
    """Return each variant's seconds in each round. The order within a round is shuffled.

    Timed calls follow an untimed one of the same variant, and a first round warms up. No round
    but the first five begins after ``budget`` seconds.
    """
    times: dict[str, list[float]] = {name: [] for name in variants}
    chance, deadline = random.Random(0), time.monotonic() + budget
    for number in range(rounds + 1):
        if number > _FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        for name in chance.sample(list(variants), len(variants)):
            variants[name]()
            times[name].append(seconds(variants[name], repeats, device))
    return {name: values[1:] for name, values in times.items()}


def ratios(times: Sequence[float], baseline: Sequence[float]) -> list[float]:
    return [one / other for one, other in zip(times, baseline)]


def summary(values: Sequence[float], digits: int = 3) -> str:
    """Give the median, with a 95% bootstrap interval."""
    samples = np.random.default_rng(0).choice(values, (2000, len(values)))
    low, high = np.percentile(np.median(samples, axis=1), [2.5, 97.5])
    return f"{statistics.median(values):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
