"""The answer for programs, and collapses that healed."""

import csv
import json
import subprocess
import sys

import pytest

from mmguard.explain.as_json import as_json
from tests.conftest import ROOT
from tests.explain import founding
from tests.explain.logs import answer, losses, said, told, traceback
from tests.explain.test_losses import FALLING

HEALED = losses(FALLING + [2.5] * 8 + [1.5] * 5)
REAL = ROOT.parent / "shared/data/logs"


def findings(log):
    return [(f["severity"], f["code"], f["line"]) for f in as_json(answer(log))["findings"]]


@pytest.mark.parametrize(("log", "status"), [(HEALED, 0), (founding.TOOD_CLAMPED, 1)])
def test_the_command(log, status):
    command = [sys.executable, "-m", "mmguard", "explain", "--json", "-"]
    done = subprocess.run(command, input=log.encode(), capture_output=True, cwd=ROOT)
    result = json.loads(done.stdout)
    assert (done.returncode, result["format"], result["passed"]) == (status, 1, not status)
    (finding,) = result["findings"]
    assert finding["code"] == "collapse" and finding["levels"]["loss"] == pytest.approx(
        [1.5, 2.5], 0.01
    )
    assert (finding["healed_line"] is None) == bool(status) == bool(finding["causes"])


def test_a_collapse_that_healed_is_a_note():
    assert findings(HEALED) == [("note", "collapse", 11)]
    assert told(HEALED).startswith("Found nothing wrong")
    assert "Note: By epoch 1, iteration 550 (line 11), the loss left its level" in told(HEALED)
    assert "It came back by" in told(HEALED)


def test_each_alarm_is_a_finding_also_where_the_text_joins_it_or_leaves_it_out():
    log = losses(FALLING + ([300.0] * 3 + [1.5] * 10) * 5)
    assert len(findings(log)) == 5 and "-v shows 2 more notes" in told(log)
    log = losses([*FALLING, 4.0, 5.0, 6.0]) + traceback("ValueError: cost matrix is infeasible")
    assert [code for _, code, _ in findings(log * 2)].count("collapse") == 2


def test_a_bump_before_an_unrelated_crash_is_no_collapse():
    log = losses([*FALLING, 2.5, 2.5]) + traceback("KeyError: 'mask'")
    assert "collapse" not in [code for _, code, _ in findings(log)]


@pytest.mark.parametrize(("after", "severity"), [(0.42, "note"), (0.12, "error")])
def test_a_good_evaluation_outweighs_a_higher_loss(after, severity):
    log = losses(FALLING) + said("Epoch(val) [1][9]\tbbox_mAP: 0.4")
    log += losses([2.5] * 9, start=500) + said(f"Epoch(val) [2][9]\tbbox_mAP: {after}")
    assert findings(log) == [(severity, "collapse", 12)]


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.skipif(not REAL.is_dir(), reason="needs real logs in ../shared/data/logs")
def test_real_logs():
    with (REAL / "index.tsv").open(encoding="utf-8") as file:
        states = {row["file"]: row["state"] for row in csv.DictReader(file, delimiter="\t")}
    found = {name: findings((REAL / name).read_bytes()) for name in states}
    alarmed = [states[name] for name in states if "collapse" in (f[1] for f in found[name])]
    assert "healthy" not in alarmed and "failed: diverged, finite" in alarmed
    for name, state in states.items():
        assert ("error" in (f[0] for f in found[name])) == (state != "healthy"), name
