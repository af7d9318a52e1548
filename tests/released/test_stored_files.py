"""What releases 0.1.0 and 0.2.0 stored. Each archive was made on one generation of MMDetection.

``run/`` is the work folder of ``tiny_ssd`` after 28 iterations on two drawn images, with
``rollback=True``. One box has no size, a pixel is -3.4e38 in iteration 3, and later the head's
weights are ruined. ``pickles/`` has a module with every safe op, a hook and a ``GuardError``.

Those of 0.2.0 also have the run's log, its ``data/`` and a ``config.py``, with the output of
``explain --json``, ``check --json`` and ``check --fix``. Absolute paths were replaced.
"""

import inspect
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mmguard
from mmguard.cli import main
from mmguard.findings import Code, Facts
from mmguard.report.finding_log import read_records
from mmguard.training.state import RunState
from tests.support import faults
from tests.support.common import GUARD, SGD, V2, At
from tests.support.detectors import tiny_ssd
from tests.support.records import load, read_findings

HERE = Path(__file__).parent


@pytest.fixture(params=["0.1.0", "0.2.0"])
def project(request, tmp_path, monkeypatch):
    shutil.unpack_archive(HERE / f"{request.param}-mmdet{2 if V2 else 3}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path


@pytest.fixture
def stored(project):
    return project / "run"


only_0_2_0 = pytest.mark.parametrize("project", ["0.2.0"], indirect=True)


def printed_json(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def lost_keys(old, new, path=""):
    """Name the keys of an old JSON value that the new one lacks."""
    if isinstance(old, list):
        return [key for pair in zip(old, new) for key in lost_keys(*pair, path)]
    if not isinstance(old, dict):
        return []
    inner = (lost_keys(old[key], new[key], f"{path}{key}.") for key in old if key in new)
    return [path + key for key in old if key not in new] + [key for keys in inner for key in keys]


def test_a_checkpoints_state_is_read_whole(stored):
    saved, state = load(stored / "iter_28.pth")["meta"]["mmguard"], RunState()
    state.load(saved)
    assert state.dump() == saved and saved["faults"]


def test_a_run_resumes_from_it_and_adds_to_its_findings(stored, run):
    before = read_findings(stored / "mmguard/findings.jsonl")
    incidents = len(list(stored.glob("mmguard/incident_*")))
    old = load(stored / "iter_28.pth")["meta"]["mmguard"]
    resumed = run(
        [At(30, faults.nan_pixel), dict(GUARD, rollback=True)],
        folder=stored,
        model=tiny_ssd(),
        optimizer={**SGD, "lr": 1e-4},
        iterations=32,
        resume=stored / "iter_28.pth",
        save_every=32,
    ).train()
    # MMCV 1.x saves one iteration too few, and so repeats it.
    counts = dict(
        iterations=32 + V2, skipped=before[-1]["counters"]["skipped"] + 1, dropped=28, rollbacks=1
    )
    assert resumed.counters.items() >= counts.items()
    assert load(stored / "iter_32.pth")["meta"]["mmguard"]["ceiling"] == old["ceiling"]
    assert resumed.lines[: len(before)] == before and len(resumed.incidents) == incidents + 1
    new = resumed.findings[-1]
    assert (new["code"], new["format"]) == ("input-nonfinite", 1) and new.keys() >= before[0].keys()


def test_its_findings_file_opens(stored):
    records = read_records(stored / "mmguard/findings.jsonl")
    assert {record.get("action") for record in records} == {"drop", "skip", "rollback", None}
    for record in records[:-1]:
        assert Code(record["code"]) and Facts.load(record["facts"]).dump() == record["facts"]


@pytest.mark.parametrize("code", ["box-degenerate", "buffer-nonfinite"])
def test_its_incidents_replay(code, stored, capsys):
    (incident,) = stored.glob(f"mmguard/incident_*{code}")
    assert main(["replay", str(incident)]) == 1
    output = capsys.readouterr().out
    assert f"mmguard [{code}]" in output and "The fault is reproduced." in output


def test_its_names_and_options_are_still_there():
    names = "GuardError NanGuardHook checked_ops SafeBboxOverlaps2D SafeAxisAlignedIoULoss "
    names += "SafeCIoULoss SafeDIoULoss SafeGIoULoss SafeIoULoss SafeFocalLoss SafeQualityFocalLoss"
    assert all(callable(getattr(mmguard, name)) for name in names.split())
    options = "on_fault num_classes ignore_labels max_consecutive_skips max_skip_share silence "
    options += "rank_timeout checked_iterations diagnose max_incident_gb rollback max_rollbacks "
    options += "check_first"
    assert set(options.split()) <= set(inspect.signature(mmguard.NanGuardHook).parameters)


def test_its_pickled_model_opens_and_computes(project):
    model = torch.load(project / "pickles/model.pt")
    assert all(type(loss) is getattr(mmguard, name) for name, loss in model.items())
    a, b = torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 2, 1]])
    assert model.iou_calculator(a, b).item() == 0.5
    assert model["SafeGIoULoss"](a, b).item() == 0.5
    labels = torch.tensor([1])
    assert model["SafeFocalLoss"](a, labels) == mmguard.SafeFocalLoss()(a, labels)


def test_its_pickled_hook_guards_a_run(project, run):
    hook = pickle.loads((project / "pickles/hook.pkl").read_bytes())
    assert type(hook) is mmguard.NanGuardHook
    guarded = run([At(2, faults.nan_pixel), hook], model=tiny_ssd(), images=range(4)).train()
    assert guarded.codes[-1] == "input-nonfinite" and "guard-limited" not in guarded.codes


def test_its_pickled_error_opens(project):
    error = pickle.loads((project / "pickles/error.pkl").read_bytes())
    assert type(error) is mmguard.GuardError and (str(error), error.code) == (
        "stopped",
        "skip-limit",
    )


def test_an_old_module_name_is_found_before_mmguard_is_imported():
    code = r"import pickle; pickle.loads(b'cmmguard.hosts.engine.hook\nGuardError\n.')"
    subprocess.run([sys.executable, "-c", code], cwd=HERE.parent.parent, check=True)


def test_new_pickles_name_only_the_package():
    for name in mmguard.__all__:
        public = getattr(mmguard, name)
        if isinstance(public, type):
            assert pickle.dumps(public, 0).startswith(f"cmmguard\n{name}\n".encode())


@only_0_2_0
def test_explain_gives_the_same_account_of_its_work_folder(project, capsys):
    old, new = json.loads(Path("explain.json").read_text()), printed_json(capsys, "explain", "run")
    assert lost_keys(old, new) == []
    for key in ("format", "ending", "starts", "counters", "faults", "checkpoint"):
        assert new[key] == old[key]


@only_0_2_0
def test_the_json_of_check_has_the_same_keys_and_cases(project, capsys):
    old = json.loads(Path("check.json").read_text())
    new = printed_json(capsys, "check", "config.py", "--quick")
    assert lost_keys(old, new) == [] and new["format"] == old["format"]
    for key in ("code", "severity", "count", "files"):
        assert [item[key] for item in new["findings"]] == [item[key] for item in old["findings"]]


@only_0_2_0
def test_its_fixed_config_passes_and_a_new_fix_lists_the_same_change(project, capsys):
    counts = printed_json(capsys, "check", "fixed/config_fixed.py", "--quick")["counts"]
    assert counts["error"] == counts["warning"] == 0
    assert main(["check", "config.py", "--quick", "--fix", "again"]) == 0
    (old,), (new,) = (read_records(Path(name, "changes.jsonl")) for name in ("fixed", "again"))
    assert lost_keys(old, new) == []
    assert all(new[key] == old[key] for key in old if key != "reason")
