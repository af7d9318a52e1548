"""An incident comes back in `mmguard replay`, without the dataset."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mmguard import GuardError
from mmguard.cli import main
from mmguard.demo.drawn import CLASSES, add_box
from tests.conftest import ROOT
from tests.support import faults
from tests.support.common import GUARD, SGD, V2, At
from tests.support.detectors import small_model
from tests.support.forks import with_backbone, zero_shot
from tests.support.records import harm

pytestmark = [pytest.mark.mmdet2, pytest.mark.onedl]


@pytest.fixture
def replay(capsys, tmp_path, monkeypatch):
    def call(folder, *arguments, model=None, **config):
        if model:
            config.update(model=model, default_scope="mmdet")
            text = "".join(f"{key} = {value!r}\n" for key, value in config.items())
            (tmp_path / "changed.py").write_text(text)
            arguments += "--config", tmp_path / "changed.py"
        capsys.readouterr()
        status = main(["replay", *map(str, (folder, *arguments))])
        return status, "".join(capsys.readouterr())

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that what the command sets is taken back
    return call


def diagnosis(finding):
    """Return the message as a replay prints it: without the paths of the incident."""
    return finding["message"].split("\n  Report: ")[0]


@pytest.mark.slow
def test_in_a_new_process_it_prints_the_same_diagnosis(run, data, tmp_path, replay):
    model = with_backbone("StretchingResNet")
    guarded = run([At(3, faults.blank_image), GUARD], data, model=model, with_config=True).train()
    (finding,) = guarded.findings
    moved = shutil.move(finding["facts"]["incident"], tmp_path / "sent to a colleague")
    shutil.rmtree(data)
    shutil.rmtree(guarded.folder)
    start = "import sys, tests.conftest, mmguard.cli; sys.exit(mmguard.cli.main())"
    command = [sys.executable, "-c", start, "replay", moved, "--trust"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert diagnosis(finding) in result.stdout and "The fault is reproduced." in result.stdout

    status, output = replay(moved, "--trust", model=with_backbone("StretchingResNet", eps=1e-6))
    assert status == 0 and "With this config the fault is gone." in output
    status, output = replay(moved, "--trust", model=model)
    assert status == 1 and "With this config it still fails." in output


@pytest.mark.slow
def test_diverged_weights_come_back_with_the_epoch_that_chooses_the_assigner(run, replay):
    def jump(runner, batch):
        (runner.optimizer if V2 else runner.optim_wrapper).param_groups[0].update(lr=3)

    model = small_model("tood")
    model["train_cfg"]["initial_epoch"] = 1
    hooks = [*[dict(type="SetEpochInfoHook")] * V2, At(range(7, 99), jump)]
    hooks.append(dict(GUARD, on_fault="raise"))
    guarded = run(hooks, model=model, optimizer=SGD, epochs=9, with_config=True)
    with pytest.raises(GuardError, match="The weights diverged"):
        guarded.train()
    status, output = replay(*guarded.incidents)
    lines = diagnosis(guarded.findings[-1]).splitlines()[1:]
    assert status == 1 and [line for line in lines if line not in output] == [
        "  Stopped, as on_fault is 'raise'."
    ]


def test_a_bad_box_comes_back_as_it_was_before_the_drop(run, data, replay):
    add_box(data, "train_002", "disc", (9, 9, 9, 9))
    guarded = run(root=data, with_config=True).train()
    (incident,) = guarded.incidents
    assert not (incident / "weights.pt").exists()
    status, output = replay(incident)
    assert status == 1 and diagnosis(guarded.findings[0]) in output


@pytest.mark.oldest
def test_a_head_that_is_too_small_and_the_config_that_mends_it(run, replay):
    model = small_model("ssd")
    model["bbox_head"]["num_classes"] = 2
    guarded = run(model=model, with_config=True)
    assert "[num-classes]" in harm(guarded)
    status, output = replay(guarded.incidents[0])
    assert status == 1 and diagnosis(guarded.findings[0]) in output
    status, output = replay(guarded.incidents[0], model=small_model("ssd"))
    assert status == 0, output


def test_a_bad_index_in_validation(run, replay):
    guarded = run(model=zero_shot([0, 47]), images=range(2), validate=CLASSES, with_config=True)
    assert "index 47 went into dimension 1" in harm(guarded)
    status, output = replay(*guarded.incidents, "--trust")
    assert status == 1 and diagnosis(guarded.findings[0]) in output
    assert replay(*guarded.incidents, "--trust", model=zero_shot([0, 2]))[0] == 0


def test_after_a_ruined_gpu_it_takes_the_last_checkpoint(run, replay):
    """The error is a stand-in: a GPU would raise it in place of the CPU's IndexError."""

    def ruin():
        raise RuntimeError("CUDA error: device-side assert triggered")

    def bad_id(runner, batch):
        faults.set_pixels(1e4)(runner, batch)
        return faults.detector(runner).backbone.register_forward_pre_hook(lambda *_: ruin())

    model = with_backbone("StyledResNet", rows=10)
    guarded = run([At(9, bad_id), GUARD], model=model, epochs=2, save_every=1, with_config=True)
    assert harm(guarded) == "CUDA error: device-side assert triggered"
    (incident,) = guarded.incidents
    assert f"Replay: mmguard replay {incident}" in guarded.logged()[0]
    assert not (incident / "weights.pt").exists()
    status, output = replay(incident, "--trust")
    assert f"The weights are from {guarded.folder / 'epoch_1.pth'}." in output
    assert status == 1 and "went into backbone.styles, which has 10 rows" in output

    for path in guarded.folder.glob("*.pth"):
        path.unlink()
    status, output = replay(incident, "--trust")
    assert status == 1 and "weights are random" in output


def test_a_fault_that_a_hook_planted_is_not_claimed(run, replay):
    guarded = run([At(2, faults.nan_activations), GUARD], with_config=True).train()
    status, output = replay(*guarded.incidents)
    assert status == 0 and "Here the batch passes." in output and "loss-nonfinite" in output


def test_what_cannot_be_replayed_says_why(run, replay, tmp_path):
    def refusal(*arguments, **config):
        status, output = replay(*arguments, **config)
        assert status == 2 and "Traceback" not in output
        return output

    guarded = run([At(2, faults.huge_pixel), GUARD]).train()
    (incident,) = guarded.incidents
    model, facts = small_model("ssd"), Path(incident, "incident.json")
    assert "does not exist" in refusal(tmp_path / "nowhere")
    assert f"mmguard replay {incident}" in refusal(guarded.folder)
    assert "Give its config with --config" in refusal(incident)
    assert "NoSuchDetector" in refusal(incident, model=dict(model, type="NoSuchDetector"))
    torch.save({"other": torch.ones(1)}, tmp_path / "other.pth")
    assert "none of the weights" in refusal(
        incident, "--checkpoint", tmp_path / "other.pth", model=model
    )
    Path(incident, "batch.pt").write_bytes(b"")
    assert "cannot read" in refusal(incident, model=model)
    stored = json.loads(facts.read_text())
    for change, reason in [
        (dict(host="engine" if V2 else "mmcv1"), "is from MMDetection"),
        (dict(format=2), "Upgrade mmguard"),
    ]:
        facts.write_text(json.dumps({**stored, **change}))
        assert reason in refusal(incident)
    for text in ("{", "[]", '{"format": 1}'):
        facts.write_text(text)
        assert "is damaged" in refusal(incident)
