"""On several ranks, what one rank can mend alone is mended, and the rest stops without a hang."""

import os
import socket
import subprocess
import sys

import torch

from mmguard.demo.drawn import add_box
from tests.conftest import ROOT
from tests.support.common import image, nonfinite, read_journal


def launch(folder, data, fault):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    command += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    command += ["-m", "tests.support.rank", folder, data, fault]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)


def test_drops_and_replacements_on_one_rank(data, tmp_path):
    add_box(data, "train_003", "disc", (9, 9, 9, 9))
    os.remove(image(data, 7))
    result = launch(tmp_path, data, "none")
    assert result.returncode == 0, result.stderr
    assert "rank 1: mmguard [box-degenerate]" in result.stdout
    records = read_journal(tmp_path / "mmguard/findings.rank1.jsonl")
    assert [record.get("code") for record in records] == ["box-degenerate", "pipeline-error", None]
    weights = [torch.load(tmp_path / f"weights{rank}.pth") for rank in (0, 1)]
    assert not nonfinite(weights[0])
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_skip_on_one_rank_stops_all_with_its_cause(clean, tmp_path):
    result = launch(tmp_path, clean, "nan_activations")
    assert result.returncode != 0
    assert "rank 1: mmguard [forward-numeric] epoch 1, iteration 2" in result.stdout
    assert "a batch cannot be skipped on several ranks" in result.stderr
    assert not list(tmp_path.glob("*.pth"))
