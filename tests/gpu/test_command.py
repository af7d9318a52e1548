"""`make test-gpu` itself: what it needs, how it ends, and its benchmark."""

import re
import sys
from importlib.util import find_spec

import pytest
import torch

from benchmarks import gpu as benchmark
from tests.conftest import ROOT
from tests.gpu import __main__ as command
from tests.gpu.processes import python

COLLECT_WITH_TORCH_ALONE = """
import os, sys, pytest
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
hidden = "torchvision mmengine mmcv mmdet cv2 hypothesis xdist"
sys.modules.update(dict.fromkeys(hidden.split()))
sys.exit(pytest.main(["tests/gpu", "--collect-only", "-q", "-p", "no:cacheprovider"]))
"""


@pytest.fixture
def calls(monkeypatch):
    """The modules that the command runs. Its tests fail."""
    made = []
    monkeypatch.setattr(command, "python", lambda *words: made.append(words[1]) or len(made) == 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("DEVICE", "cpu")
    return made


@pytest.mark.slow
def test_the_suite_and_the_benchmark_load_with_torch_alone():
    process = python("-c", COLLECT_WITH_TORCH_ALONE)
    assert process.returncode == 0, process.stdout
    assert "test_asserts.py::" in process.stdout and "could not import 'mmengine" in process.stdout


def test_a_missing_package_is_named(calls, monkeypatch):
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    required = {re.match(r"\w+", line)[0] for line in lines if not re.search("^#|;|^$", line)}
    assert required <= set(command.NEEDS.values())
    for name in ("pytest", "jinja2"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(
        SystemExit, match=r"^test-gpu: first run `.* -m pip install pytest Jinja2`$"
    ):
        command.main([])
    assert calls == []


def test_without_cuda_it_fails(calls, monkeypatch):
    monkeypatch.delenv("DEVICE")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"finds no CUDA device.*DEVICE=cpu"):
        command.main([])
    assert calls == []


def test_after_a_failed_test_it_runs_the_benchmark_and_fails(calls):
    with pytest.raises(SystemExit, match="test-gpu: the tests failed"):
        command.main([])
    assert calls == ["pytest", "benchmarks.gpu"]


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    benchmark.main(["--small", "--rounds", "1"])
    output = capsys.readouterr().out
    figures = re.findall(r"(?m)^  (\w+) +[\d.]+ \([\d.]+ to [\d.]+\) times", output)
    hook = ["NanGuardHook"] * 2 if find_spec("mmengine") else []
    assert figures == ["TrainGuard"] * 2 + hook + ["mmguard"] * len(benchmark.OPS)
    assert "rehearsal" in output and "AdamW with a group for each parameter" in output
