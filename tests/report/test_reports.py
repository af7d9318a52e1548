"""Nothing is hidden, and trouble in reporting never costs the run."""

import json
import logging
import re

import pytest
from mmengine.hooks import Hook

from mmguard import GuardError, NanGuardHook
from mmguard.demo.drawn import add_box
from mmguard.findings import Action, Code, Finding, Location, Position
from mmguard.report.finding_log import FindingLog
from tests.support import faults
from tests.support.common import GUARD, At, image
from tests.support.records import read_findings
from tests.support.runs import voc


def test_counters_reach_the_log_and_the_visualizer(engine_run, data):
    add_box(data, "train_002", "disc", (9, 9, 9, 9))
    guarded = engine_run(voc(data), [At([3, 5], faults.nan_gradient), GUARD]).train()
    (path,) = guarded.folder.glob("*/vis_data/scalars.json")
    scalars = [json.loads(line) for line in path.read_text().splitlines()]
    assert [row.get("guard/dropped") for row in scalars] == [None, 1, 1, 1, 1, 1]
    assert [row.get("guard/skipped") for row in scalars] == [None, None, 1, 1, 2, 2]
    (log,) = guarded.folder.glob("*/*.log")
    assert re.search(r"guard/dropped: 1  guard/skipped: 2", log.read_text())
    assert "WARNING - mmguard summary: in 6 iterations, skipped 2 batches" in log.read_text()


def test_a_finding_is_on_disk_before_its_iteration_ends(engine_run, data):
    class Peek(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            seen.append(len(guarded.lines))

    add_box(data, "train_002", "disc", (9, 9, 9, 9))
    seen, guarded = [], engine_run(voc(data), [Peek(), GUARD])
    record = guarded.train().findings[0]
    assert seen == [0, 1, 1, 1, 1, 1]
    assert record.pop("message") == guarded.logged()[0]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d\d:\d\d", record.pop("time"))
    (incident,) = guarded.folder.glob("mmguard/incident_*")
    assert all(record.pop(key) for key in ("subject", "details", "fixes"))
    assert record == {
        "format": 1,
        "kind": "finding",
        "rank": 0,
        "epoch": 1,
        "run": guarded.runner.timestamp,
        "iteration": 2,
        "step": 2,
        "loop": "train",
        "ranks": [],
        "code": "box-degenerate",
        "action": "drop",
        "files": [image(data, 2)],
        "batch": [],
        "facts": {"count": 1, "rows": [2], "samples": [0], "incident": str(incident)},
    }


def test_a_silenced_code_is_still_acted_on_and_recorded(engine_run, data):
    add_box(data, "train_002", "disc", (9, 9, 9, 9))
    guarded = engine_run(voc(data), [dict(GUARD, silence=["box-degenerate"])]).train()
    assert guarded.logged() == []
    assert guarded.codes == ["box-degenerate"] and not guarded.poisoned


def test_a_full_disk_costs_one_warning(engine_run, clean):
    guarded = engine_run(voc(clean), [At([2, 4], faults.nan_pixel), GUARD])
    (guarded.folder / "mmguard").mkdir()
    (guarded.folder / "mmguard/findings.jsonl").symlink_to("/dev/full")
    logged = guarded.train().logged()
    assert sum("No space left on device" in line for line in logged) == 1
    assert sum("[input-nonfinite]" in line for line in logged) == 2


def test_a_hook_given_twice_guards_once(engine_run, clean):
    guarded = engine_run(voc(clean), [At(2, faults.nan_gradient), GUARD, GUARD]).train()
    assert "given twice" in guarded.logged()[0]
    assert guarded.codes == ["grad-nonfinite"]


@pytest.mark.parametrize("name", ["画像 1.jpg", "caf\udce9.jpg", 'a"\n.jpg'])
def test_any_file_name_reads_back(name, tmp_path):
    journal = FindingLog(tmp_path, logging.Logger("quiet", logging.CRITICAL), "run")
    journal.report(
        Finding(Code.INPUT_EMPTY, Action.SKIP, name, location=Location((name,))),
        Position(None, 1, 1),
    )
    assert read_findings(journal.path)[0]["files"] == [name]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(on_fault="ignore"), "on_fault is 'ignore'; expected 'skip' or 'raise'"),
        (dict(check_first="no"), "check_first is 'no'"),
        (dict(num_classes=0), "num_classes is 0"),
        (dict(num_classes="3"), "num_classes is '3'"),
        (dict(ignore_labels=-1), "a list such as"),
        (dict(max_consecutive_skips=-1), "max_consecutive_skips is -1"),
        (dict(max_skip_share=25), "from 0 to 1"),
        (dict(checked_iterations="every"), "a count, or 'all'"),
        (dict(diagnose="no"), "True or False"),
        (dict(rollback=3), "True or False"),
        (dict(max_rollbacks=0), "at least 1"),
        (dict(max_incident_gb=-1), "0 or more"),
        (dict(silence="box-outside"), "a list such as"),
        (dict(silence=["box_outside"]), "Did you mean 'box-outside'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(GuardError, match=message):
        NanGuardHook(**options)


def test_a_class_list_that_cannot_be_read_costs_one_warning(engine_run, clean):
    guarded = engine_run(voc(clean), [At(2, faults.set_label(9)), dict(GUARD, num_classes=3)])
    guarded.runner.train_dataloader.dataset._metainfo["classes"] = 3
    assert guarded.train().codes == ["guard-limited", "label-range"]
