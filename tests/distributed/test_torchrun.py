"""MMDetection's own launcher, whose agent holds the store and kills the ranks once one exits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.conftest import ROOT
from tests.support import faults
from tests.support.common import GUARD, At
from tests.support.generations import make_run
from tests.support.ranks import CHECKED_HEAP, free_port

pytestmark = pytest.mark.torch_new


@pytest.mark.slow
@pytest.mark.parametrize(
    "store",
    [
        "--master_addr=127.0.0.1 --master_port={}",
        "--rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:{} --local_addr=127.0.0.1",
    ],
    ids=["static", "elastic"],
)
def test_ranks_skip_together_and_then_end_with_the_cause(store, clean, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    command += store.format(free_port()).split()
    # Only for the ranks, as the elastic agent itself calls compare_set.
    command += ["--no_python", "env", *map("=".join, CHECKED_HEAP.items()), sys.executable]
    command += ["-m", "tests.distributed.test_torchrun", tmp_path, clean]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=200)
    assert result.returncode != 0
    (log,) = (path for path in tmp_path.glob("*/*.log") if "rank" not in path.name)
    assert "[forward-numeric] epoch 1, iteration 1, rank 1: skipped" in log.read_text()
    assert "stopped at an error on rank 1\n  ValueError: a bug" in log.read_text()


if __name__ == "__main__":
    assert os.environ["PYTHONMALLOC"] == "debug"
    torch.distributed.init_process_group("gloo")
    hooks = [At(1, faults.nan_activations), At(3, faults.in_backward(faults.raise_bug))]
    hooks = [*hooks * torch.distributed.get_rank(), GUARD]
    make_run(Path(sys.argv[1]), Path(sys.argv[2]), hooks, model="tood").train()
