"""``TrainGuard`` on two DDP ranks. They share a GPU if there is only one."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from tests.gpu import faults
from tests.gpu.loops import Loop, without
from tests.support.ranks import launch
from tests.support.records import differences
from tests.support.torch_detector import batches


def skip_together(rank, folder, device):
    def loop():
        made = Loop(folder, device)
        ids = [torch.cuda.current_device()] if device == "cuda" else None
        made.model = DistributedDataParallel(made.detector, device_ids=ids)
        return made

    torch.backends.cudnn.deterministic = True
    data, nan = batches(7, first=10 * rank), [{}, {4: faults.nan_pixel}][rank]
    # This rank leaves before the head's all-reduce, in which the other waits.
    memory = [{6: faults.in_forward(faults.exhaust_memory)}, {}][rank]
    guarded = loop().guarded(data, {**nan, **memory})
    return dict(
        harmed=bool(loop().by_hand(data, nan).poisoned),
        skipped=guarded.skipped,
        differences=differences(guarded, loop().by_hand(without(data, 4, 6))),
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_ranks_skip_together(backend, device, tmp_path):
    if backend == "nccl" and device != "cuda":
        pytest.skip("needs CUDA")
    outcomes = launch(2, tmp_path, skip_together, device, backend=backend, patience=60)
    expected = dict(harmed=True, skipped=[4, 6], differences=[])
    assert [outcome.value for outcome in outcomes] == [expected] * 2
