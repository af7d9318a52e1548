"""What the hook's findings add to the answer for a work folder."""

import json

import pytest

import mmguard
from mmguard.cli import main
from tests.explain.logs import OOM, header, losses, said, traceback, verdicts
from tests.explain.test_work_dir import FIRST, NAN, SECOND, save, write_log

SET_CLASSES = "Set num_classes=2 in each head."


def finding(code, action, step=None, lines=("it happened",), advice="", run=FIRST, **facts):
    record = dict(format=1, kind="finding", run=run, rank=0, code=code, action=action, facts=facts)
    record.update(step=step, epoch=step and (step - 1) // 1000 + 1, files=[])
    record.update(iteration=step and (step - 1) % 1000 + 1, subject=lines[0])
    message = "\n  ".join([f"mmguard [{code}] {lines[0]}", *lines[1:], advice])
    return dict(record, message=message, fixes=[dict(advice=advice, changes={})])


def summary(iterations, skipped, run=FIRST, times=()):
    faults = [dict(code=code, times=number) for code, number in dict(times).items()]
    counters = dict(iterations=iterations, skipped=skipped)
    return dict(format=1, kind="summary", run=run, rank=0, counters=counters, faults=faults)


def record(folder, *records):
    (folder / "mmguard").mkdir(exist_ok=True)
    (folder / "mmguard/findings.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))


def write_skipping_log(folder, name, epoch):
    """An epoch in which every batch is skipped has no loss line, but it has a checkpoint."""
    log = write_log(folder, name, [], first=epoch)
    line = said(f"Epoch(train)  [{epoch}][1000/1000]  lr: 1.0e-03  guard/skipped: 1000", 3)
    log.write_text(log.read_text() + line + said(f"Saving checkpoint at {epoch} epochs", 3))
    save(folder / f"epoch_{epoch}.pth", more=dict(iter=1000 * epoch))


def sections(folder):
    found = mmguard.explain(folder).sections(verbose=False)
    return {title: " ".join(one.text for one in parts) for title, parts in found}


def wrong_classes():
    return finding("num-classes", "none", None, ["80 for 2"], SET_CLASSES, severity="error")


@pytest.mark.parametrize("skipped, has_stepped", [(1001, False), (1000, True)])
def test_a_run_that_never_took_a_step_is_sent_to_the_check(tmp_path, skipped, has_stepped):
    write_skipping_log(tmp_path, FIRST, 1)
    record(tmp_path, summary(1001, skipped), finding("skip-limit", "stop", 1001))
    found = mmguard.explain(tmp_path).dump()
    assert bool(found["checkpoint"]) == has_stepped
    assert found["next"]["command"].startswith("mmguard check") != has_stepped


@pytest.mark.parametrize("iterations", [1001, 2001], ids=["hook is new", "counters go on"])
def test_a_resume_that_never_took_a_step_leaves_the_earlier_checkpoint(tmp_path, iterations):
    write_log(tmp_path, FIRST, [1])
    save(tmp_path / "epoch_1.pth")
    write_skipping_log(tmp_path, SECOND, 2)
    skips = [finding("pipeline-error", "skip", step, run=SECOND) for step in range(1001, 2002)]
    stop = finding("skip-limit", "stop", 2001, run=SECOND)
    record(tmp_path, *skips, summary(iterations, 1001, SECOND), stop)
    assert mmguard.explain(tmp_path).dump()["next"]["command"].endswith("epoch_1.pth")


def test_an_error_at_the_start_is_the_cause_and_replaces_the_guess(tmp_path):
    write_log(tmp_path, FIRST, [2, 1.5, 1], score=0)
    assert "Most likely cause" in sections(tmp_path)["Why"]
    record(tmp_path, wrong_classes())
    told = sections(tmp_path)
    assert told["Why"].startswith("[num-classes]") and SET_CLASSES in told["Why"]
    assert "Most likely cause" not in told["Why"] and "Other findings" not in told
    result = mmguard.explain(tmp_path)
    assert result.dump()["findings"][0]["causes"][0]["next"] == SET_CLASSES
    assert result.findings[-1].severity == "error"


def test_an_error_at_the_start_does_not_hide_the_cause_of_a_crash(tmp_path):
    log = write_log(tmp_path, FIRST, [1])
    log.write_text(log.read_text() + traceback(OOM))
    alone = sections(tmp_path)["Why"]
    record(tmp_path, wrong_classes())
    why = sections(tmp_path)["Why"]
    assert why.startswith("[num-classes]") and why.endswith(alone)


@pytest.mark.parametrize("every, cause", [(5, "untrained"), (500, "class-names")])
def test_no_detections_after_a_few_iterations_is_not_blamed_on_the_names(every, cause):
    empty = said("The testing results of the whole dataset is empty.", 3, "ERROR")
    log = header(3) + losses([1.8, 1.7], 3, every=every) + empty
    assert verdicts(log) == [("no-detections", cause)]


def test_findings_that_dropped_nothing_are_listed_apart(tmp_path):
    write_log(tmp_path, FIRST, [2, 1.5, 1])
    warning = finding("learning-rate", "none", severity="warning")
    record(tmp_path, warning, wrong_classes())
    assert list(sections(tmp_path)) == ["Result", "Other findings"]
    assert mmguard.explain(tmp_path).passed
    record(tmp_path, warning, finding("input-nonfinite", "skip", 5))
    told = sections(tmp_path)
    assert "input-nonfinite" in told["Dropped and skipped"]
    assert "learning-rate" not in told["Dropped and skipped"]
    assert "learning-rate" in told["Other findings"]


def test_a_long_stop_keeps_its_advice(tmp_path):
    write_log(tmp_path, FIRST, [1])
    lines = [f"Detail {number}." for number in range(12)]
    record(tmp_path, finding("skip-limit", "stop", 1001, lines, "Check data_prefix."))
    why = sections(tmp_path)["Why"]
    assert why.endswith("Check data_prefix.") and lines[-1] not in why


def test_python_gets_one_finding_of_each_kind(tmp_path):
    write_log(tmp_path, FIRST, [1])
    skips = [dict(finding("pipeline-error", "skip", n), files=[f"{n}.jpg"]) for n in (1, 2)]
    end = summary(1001, 40, times={"pipeline-error": 40}), finding("skip-limit", "stop", 1001)
    record(tmp_path, *skips, *end)
    found = [
        (one.code, one.count, one.location.files) for one in mmguard.explain(tmp_path).findings
    ]
    assert found == [("pipeline-error", 40, ("1.jpg", "2.jpg")), ("skip-limit", 1, ())]


def test_python_has_the_commands_options(tmp_path, capsys):
    log = write_log(tmp_path, FIRST, [2, 1, 30], score=0)
    for path in (tmp_path, log):
        main(["explain", str(path), "--json"])
        assert mmguard.explain(path).dump() == json.loads(capsys.readouterr().out)
        main(["explain", str(path), "-v"])
        verbose = capsys.readouterr().out.strip()
        assert str(mmguard.explain(path, verbose=True)) == verbose != str(mmguard.explain(path))


def test_checkpoints_with_the_same_flaw_are_named(tmp_path):
    write_log(tmp_path, FIRST, [1, NAN, NAN])
    for epoch in (1, 2, 3):
        save(tmp_path / f"epoch_{epoch}.pth")
    assert "The same is true of epoch_3.pth." in sections(tmp_path)["Last good checkpoint"]
