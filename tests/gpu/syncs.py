"""Count how often the host waits for the device."""

import warnings
from contextlib import contextmanager

import pytest
import torch


@contextmanager
def sync_warnings():
    """Give a list that afterwards has a warning for each wait that torch's debug mode saw."""
    if not hasattr(torch.cuda, "set_sync_debug_mode"):
        pytest.skip("counting syncs needs torch 1.10")
    syncs = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # Not the notice that the mode is a prototype, which also speaks of synchronizing operations.
    syncs += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


def count_syncs(work, device):
    """A CPU never waits, so there this counts the reads that a GPU would wait for."""
    if device == "cpu":
        pytest.importorskip("torch.utils._python_dispatch", reason="on a CPU, needs torch 1.13")
        from tests.support.counting import Count

        with Count() as count:
            work()
        return sum(count.reads.values())
    with sync_warnings() as syncs:
        torch.cuda.set_sync_debug_mode("warn")
        work()
    return len(syncs)
