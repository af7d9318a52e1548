"""Allocations that the device's own allocator refuses, under ``TrainGuard``."""

import weakref

import pytest
import torch

from tests.gpu import faults
from tests.gpu.loops import without
from tests.support.records import differences
from tests.support.torch_detector import batches

HELD = 2**28


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_out_of_memory_is_skipped_and_frees_what_the_step_held(stage, loop, device):
    tensors, freed, reserved = [], [], []

    def grow(loop):
        held = torch.empty(HELD, dtype=torch.uint8, device=device)
        tensors.append(weakref.ref(held))
        faults.exhaust_memory(loop)

    def look(loop, batch):
        freed.append([tensor() is None for tensor in tensors])
        reserved.append(torch.cuda.memory_reserved() if device == "cuda" else 0)

    fault = getattr(faults, f"in_{stage}")(grow)
    torch.cuda.empty_cache()  # or an earlier test's block would serve
    guarded = loop().guarded(batches(), {3: look, 4: fault, 5: look})
    assert (guarded.codes, guarded.skipped) == (["out-of-memory"], [4])
    assert differences(guarded, loop().by_hand(without(batches(), 4))) == []
    assert freed == [[], [True]] and reserved[1] < reserved[0] + HELD / 2

    (finding,) = guarded.findings
    assert f"could not be allocated in {stage}" in finding["message"]
    assert "7.jpg: 128 x 96 pixels, 2 boxes." in finding["message"]
    assert finding["facts"]["memory"]["device"] == ("cuda:0" if device == "cuda" else "the host")
    with pytest.raises(RuntimeError, match=r"out of memory|DefaultCPUAllocator"):
        loop().by_hand(batches(), {4: fault})
