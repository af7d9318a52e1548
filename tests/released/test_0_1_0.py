"""What release 0.1.0 stored and offered.

Each archive is the work folder of a run under that release, on one generation of MMDetection:
``tiny_ssd`` for 28 iterations on two drawn images, with ``rollback=True``. One box has no size, a
pixel is -3.4e38 in iteration 3, and the head's weights grow thirtyfold in iteration 20.
"""

import inspect
import pickle
import shutil
from pathlib import Path

import pytest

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


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(HERE / f"mmdet{2 if V2 else 3}.tar.xz", tmp_path)
    return tmp_path / "run"


def test_a_checkpoints_state_is_read_whole(stored):
    saved, state = load(stored / "iter_28.pth")["meta"]["mmguard"], RunState()
    state.load(saved)
    assert state.dump() == saved and saved["ceiling"] and saved["faults"]


def test_a_run_resumes_from_it_and_adds_to_its_findings(stored, run):
    before = read_findings(stored / "mmguard/findings.jsonl")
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
    counts = dict(iterations=32 + V2, skipped=2, dropped=28, rollbacks=1)
    assert resumed.counters.items() >= counts.items()
    assert load(stored / "iter_32.pth")["meta"]["mmguard"]["ceiling"]["rate"] == 5e-5
    assert resumed.lines[: len(before)] == before and len(resumed.incidents) == 3
    new = resumed.findings[-1]
    assert (new["code"], new["format"], new.keys()) == ("input-nonfinite", 1, before[0].keys())


def test_its_findings_file_opens(stored):
    records = read_records(stored / "mmguard/findings.jsonl")
    assert [record.get("action") for record in records] == ["drop", "skip", "rollback", None]
    for record in records[:-1]:
        assert Code(record["code"]) and Facts.load(record["facts"]).dump() == record["facts"]


@pytest.mark.parametrize("code", ["box-degenerate", "buffer-nonfinite"])
def test_its_incidents_replay(code, stored, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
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
    assert pickle.loads(b"cmmguard.hosts.safe_ops\nSafeGIoULoss\n.") is mmguard.SafeGIoULoss
