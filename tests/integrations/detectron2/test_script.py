"""A training script in a process of its own: the switch, and ``mmguard explain`` on its folder."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import default_argument_parser

import mmguard
from mmguard.cli import main
from tests.conftest import ROOT
from tests.support.records import load

NEVER = 999
# As mmguard.pth starts it in an environment where the package is installed.
START = (
    "import _mmguard_boot, runpy; _mmguard_boot.at_startup(); "
    "runpy.run_module('tests.integrations.detectron2.train_net', run_name='__main__')"
)


@pytest.fixture
def train(clean):
    def train(folder, fault, *flags, **variables):
        command = [sys.executable, "-c", START, str(folder), str(clean), str(fault), *flags]
        inherited = {key: value for key, value in os.environ.items() if key != "MMGUARD"}
        done = subprocess.run(
            command, cwd=ROOT, env={**inherited, **variables}, capture_output=True
        )
        return done.returncode, (folder / "log.txt").read_text()

    return train


@pytest.fixture
def explain(capsys):
    def explain(folder):
        return main(["explain", str(folder), "-v"]), " ".join(capsys.readouterr().out.split())

    return explain


def test_the_switch_leaves_a_healthy_run_untouched(train, explain, tmp_path):
    folders = tmp_path / "on", tmp_path / "off"
    (code, log), (_, stock_log) = train(folders[0], NEVER, MMGUARD="1"), train(folders[1], NEVER)
    assert code == 0 and log.count("mmguard is on") == 1 and "d2.mmguard" not in stock_log
    on, off = (load(folder / "model_final.pth")["model"] for folder in folders)
    assert all(torch.equal(on[key], off[key]) for key in off)
    for folder in folders:
        status, told = explain(folder)
        assert status == 0 and "finished" in told and "model_final.pth" in told


def test_the_switch_keeps_the_users_hook_and_a_resume_is_one_run(train, explain, tmp_path):
    code, log = train(tmp_path, 22, MMGUARD="1", OPTIONS='{"on_fault": "raise", "diagnose": false}')
    assert code == 1 and log.count("mmguard is on") == 1 and "given twice" not in log
    status, told = explain(tmp_path)
    assert status == 1 and "stopped by mmguard at iteration 23" in told
    assert "with --resume, to go on from model_0000019.pth" in told

    assert train(tmp_path, 40, "--resume", MMGUARD="1")[0] == 0
    status, told = explain(tmp_path)
    assert "finished" in told and "Resumed 1 time, at step 20" in told
    assert "skipped 2 batches" in told and "other start" not in told


def test_after_a_stop_the_folder_names_the_last_good_checkpoint(train, explain, tmp_path):
    assert train(tmp_path / "stock", 25)[0] == 1
    status, told = explain(tmp_path / "stock")
    assert status == 1 and "had no detectron2_hook" in told
    assert "Loss became infinite or NaN" in told

    assert train(tmp_path / "on", 25, MMGUARD="1")[0] == 1
    status, told = explain(tmp_path / "on")
    assert status == 1 and "[skip-limit] iteration 36" in told
    assert f"MODEL.WEIGHTS {tmp_path}/on/model_0000019.pth and another OUTPUT_DIR" in told
    assert "model_0000029.pth is from after" in told


def test_a_stop_before_any_loss_line(train, explain, tmp_path):
    assert train(tmp_path, 0, OPTIONS='{"on_fault": "raise"}')[0] == 1
    status, told = explain(tmp_path)
    assert status == 1 and "stopped by mmguard at iteration 1" in told
    assert "start your script again" in told


@pytest.mark.usefixtures("coco")
def test_a_finished_run_is_judged_from_its_log(train, tmp_path):
    assert train(tmp_path, NEVER, VALIDATE="1")[0] == 0
    for path in tmp_path / "metrics.json", tmp_path / "log.txt", tmp_path:
        result = mmguard.explain(path)
        found = result.dump()["result"]
        assert found["classes"] == dict(disc=1, square=0, triangle=0)
        assert found["best"] == dict(map=pytest.approx(2 / 3), epoch=None, step=40, exists=True)
        assert found["best_checkpoint"]["path"].endswith("model_0000039.pth")
        assert "the AP of 'square' and 'triangle' is 0" in result.summary
    assert main(shlex.split(found["audit"])[1:]) == 0
    log = tmp_path / "log.txt"  # a longer validation also logs its progress
    log.write_text(log.read_text().replace("on 12 batches", "on 12 batches\nInference done 11/12."))
    assert mmguard.explain(tmp_path).passed


@pytest.mark.usefixtures("coco")
def test_a_crash_in_the_last_validation_is_no_finished_run(train, explain, tmp_path):
    assert train(tmp_path, NEVER, VALIDATE="fails")[0] == 1
    status, told = explain(tmp_path)
    assert status == 1 and "did not finish its last validation" in told
    words = shlex.split(re.search(r"--eval-only \S+ \S+\.pth", told)[0])
    options, config = default_argument_parser().parse_args(words), get_cfg()
    config.merge_from_list(options.opts)
    assert options.eval_only and str(tmp_path / "model_final.pth") == config.MODEL.WEIGHTS
    # Nor is it if the dataset cannot be loaded, so that no inference starts.
    log = tmp_path / "log.txt"
    log.write_text(log.read_text().rpartition("Start inference")[0])
    assert "did not finish its last validation" in explain(tmp_path)[1]
