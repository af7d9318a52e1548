"""The hook on two ranks with the real SyncBatchNorm. They share a GPU if there is only one."""

import pytest
import torch

pytest.importorskip("mmengine.runner")

from tests.support import faults
from tests.support.common import GUARD, At
from tests.support.plain import plain_run
from tests.support.ranks import launch
from tests.support.records import differences

pytestmark = pytest.mark.usefixtures("cuda")
BACKENDS = pytest.mark.parametrize("backend", ["gloo", "nccl"])
SETTINGS = dict(launcher="pytorch", cfg=dict(sync_bn="torch"))


def skip(rank, folder):
    torch.backends.cudnn.deterministic = True
    hooks = [At(1, faults.in_forward("backbone.0", faults.exhaust_memory)), At(3, faults.nan_pixel)]
    hooks += [At(5, faults.nan_activations)]
    guarded = plain_run(folder, [*hooks * rank, GUARD], list(range(28)), **SETTINGS).train()
    fewer = [number for number in range(28) if number // 4 + 1 not in (1, 3, 5)]
    reference = plain_run(folder / "reference", [], fewer, **SETTINGS).train()
    kinds = {type(module).__name__ for module in guarded.runner.model.modules()}
    return differences(guarded, reference), guarded.findings, "SyncBatchNorm" in kinds


@BACKENDS
def test_ranks_skip_together(backend, tmp_path):
    first, second = launch(2, tmp_path, skip, backend=backend, patience=90)
    assert (first.exit_code, second.exit_code) == (0, 0)
    unequal, findings, synchronised = first.value
    assert synchronised and unequal == second.value[0] == []
    assert [(finding["code"], finding["ranks"]) for finding in findings] == [
        ("out-of-memory", [1]),
        ("input-nonfinite", [1]),
        ("forward-numeric", [0, 1]),  # SyncBatchNorm has spread it
    ]


def fail(rank, folder):
    hooks = [At(2, faults.in_backward(faults.raise_bug))] * rank
    plain_run(folder, [*hooks, GUARD], **SETTINGS).train()


@BACKENDS
def test_an_error_in_backward_ends_both(backend, tmp_path):
    first, second = launch(2, tmp_path, fail, backend=backend, patience=90)
    assert first.exit_code and second.exit_code
    assert "an error on rank 1" in first.output and "a bug of the user's" in first.output


def sharded(rank, folder):
    wrapper = dict(type="MMFullyShardedDataParallel", use_orig_params=True)
    hooks = [At(3, faults.nan_pixel)] * rank
    plain_run(
        folder, [*hooks, GUARD], launcher="pytorch", cfg=dict(model_wrapper_cfg=wrapper)
    ).train()


def test_under_fsdp_it_says_so_and_stops(tmp_path):
    first, second = launch(2, tmp_path, sharded, backend="nccl", patience=90)
    assert first.exit_code and second.exit_code
    assert "cannot skip a batch in this run, as a step under MMFullySharded" in first.output
    assert "[input-nonfinite] epoch 1, iteration 3: stopped" in first.output
