"""Odd work folders, and the page. Nothing here needs MMDetection."""

import base64
import gzip
import html
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch

import mmguard
from mmguard.cli import main
from mmguard.explain.checkpoint_file import read_checkpoint
from tests.conftest import ROOT
from tests.explain.logs import OOM, header, losses, said, traceback

NAN = float("nan")
FIRST, SECOND = "20240101_100000", "20240102_100000"
needs_charts = pytest.mark.skipif(not find_spec("matplotlib"), reason="needs matplotlib")


def write_log(folder, name, epochs, first=1, style=3, score=0.3, ranks=1):
    """``epochs`` has the loss of each, of a run of three epochs with 1,000 iterations each."""
    key = "train_cfg" if style == 3 else "runner"
    text = header(style, gpus=ranks, more=f"{key} = dict(max_epochs=3)")
    if first > 1:
        text += said(f"resumed epoch: {first - 1}, iter: {1000 * (first - 1)}", style)
    text += said(f"Checkpoints will be saved to {folder.name}.", style)
    for epoch, loss in enumerate(epochs, first):
        text += losses([loss] * 20, style, start=1000 * (epoch - 1), grad_norm=4.0)
        text += said(f"Saving checkpoint at {epoch} epochs", style)
        text += said(f"Epoch(val) [{epoch}][50/50]  coco/bbox_mAP: {score:.4f}", style)
    path = folder / (f"{name}/{name}.log" if style == 3 else f"{name}.log")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def save(path, weight=1.0, dtype=torch.float32, more=(), **settings):
    weights = {"conv.weight": torch.tensor([0.5, weight], dtype=dtype)}
    weights["mask"] = torch.tensor([float("inf")])
    content = dict(meta=dict(more), state_dict=weights, optimizer=dict(param_groups=[]))
    torch.save(content, path, **settings)
    return path


def write_findings(folder, count, name="a.jpg", run=FIRST):
    lines = []
    for step in range(1, count + 1):
        record = dict(format=1, kind="finding", run=run, rank=0, code="input-nonfinite", facts={})
        record.update(epoch=(step - 1) // 1000 + 1, iteration=(step - 1) % 1000 + 1, step=step)
        message = f"mmguard [input-nonfinite] step {step}: skipped {name}"
        record.update(loop="train", action="skip", files=[f"{step}{name}"], message=message)
        lines.append(json.dumps(record) + "\n")
    (folder / "mmguard").mkdir(exist_ok=True)
    (folder / "mmguard/findings.jsonl").write_text("".join(lines))
    return folder / "mmguard/findings.jsonl"


@pytest.fixture
def explain(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["explain", *map(str, arguments)])
        output = capsys.readouterr()
        return status, output.out + output.err

    return run


@pytest.fixture
def report(explain):
    return lambda folder: json.loads(explain(folder, "--json")[1])


def test_folders_without_a_run(tmp_path, explain):
    status, text = explain(tmp_path)
    assert status == 2 and "found no training log" in text
    save(tmp_path / "epoch_1.pth")
    (tmp_path / "notes.log").write_text("")
    assert explain(tmp_path)[0] == 2
    write_log(tmp_path / "my run", FIRST, [1, 1, 1])
    status, text = explain(tmp_path)
    assert status == 2 and text.endswith(f"mmguard explain '{tmp_path}/my run'\n")


@pytest.mark.parametrize("style", [2, 3])
def test_a_resume_replaces_what_it_went_back_over(tmp_path, explain, report, style):
    write_log(tmp_path, FIRST, [1, NAN], style=style)
    save(tmp_path / "epoch_1.pth")
    save(tmp_path / "epoch_2.pth")
    status, text = explain(tmp_path)
    assert status == 1 and "NaN or infinite from epoch 2, iteration 50" in " ".join(text.split())
    assert report(tmp_path)["checkpoint"]["step"] == 1000

    write_log(tmp_path, SECOND, [0.9, 0.8], first=2, style=style)
    found = report(tmp_path)
    assert found["passed"] and found["loss_lines"] == 60 and not found["findings"]


def test_a_collapse_across_a_resume_is_found_in_its_own_log(tmp_path, report):
    write_log(tmp_path, FIRST, [2, 1])
    log = write_log(tmp_path, SECOND, [30], first=3, score=0)
    for epoch in (2, 3):
        save(tmp_path / f"epoch_{epoch}.pth")
    found = report(tmp_path)
    (collapse,) = (finding for finding in found["findings"] if finding["code"] == "collapse")
    assert collapse["file"] == str(log) and not found["passed"]
    assert "[3][  50/1000]" in log.read_text().splitlines()[collapse["line"] - 1]
    assert found["checkpoint"]["step"] == 2000


@pytest.mark.parametrize("name", [f"{SECOND}_longer", f"try 2, {SECOND}", "longer"])
def test_a_start_whose_folder_was_renamed_still_counts(tmp_path, report, name):
    write_log(tmp_path, FIRST, [1, 1, 1])
    log = write_log(tmp_path, SECOND, [1, NAN])
    (log.parent / "vis_data").mkdir()
    log.parent.rename(tmp_path / name)
    for given in (tmp_path, tmp_path / name):
        found = report(given)
        assert [(s["name"], s["in_run"]) for s in found["starts"]] == [
            (FIRST, False),
            (SECOND, True),
        ]
        assert not found["passed"]


def test_a_work_folder_within_another_is_no_start_of_it(tmp_path, report):
    write_log(tmp_path, FIRST, [1, 1, 1])
    write_log(tmp_path / "other", SECOND, [NAN], style=2)
    write_log(tmp_path / f"other_{FIRST}", SECOND, [NAN], style=2)
    assert [start["name"] for start in report(tmp_path)["starts"]] == [FIRST]


def test_nothing_in_a_folder_is_left_out_in_silence(tmp_path, explain, report):
    log = write_log(tmp_path, SECOND, [1, 1, 1])
    shutil.copy(log, tmp_path / "its console.out")
    (tmp_path / "empty.err").touch()
    (tmp_path / "events.out.tfevents.1.box").write_bytes(b"\x18\0")  # TensorBoard's
    (tmp_path / "pictures").mkdir()
    assert report(tmp_path)["unused"] == [] and "Also in" not in explain(tmp_path)[1]

    write_log(tmp_path / "inner", FIRST, [NAN])
    write_log(tmp_path, FIRST, [NAN]).parent.rename(tmp_path / "renamed")
    write_log(tmp_path, "20240103_100000", []).write_text("")
    (tmp_path / "another run.log").write_text(losses([2, NAN], 3))
    (tmp_path / "job.err").write_text(traceback(OOM))
    (tmp_path / "console.txt").write_text(traceback(OOM))
    write_log(tmp_path / "old" / "2023" / "ssd", FIRST, [NAN])
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm" / "17.out").write_text(traceback(OOM))
    tests = [f"2024010{day}_120000" for day in (1, 4, 5, 6, 7)]
    for name in tests:
        test = said("Epoch(test) [50/50]  coco/bbox_mAP: 0.3000", 3)
        write_log(tmp_path, name, []).write_text(header(3) + test)
    unused = ["20240103_100000", "another run.log", "console.txt", "inner", "job.err"]
    unused += ["old", "renamed", "slurm"]
    assert report(tmp_path)["unused"] == [str(tmp_path / name) for name in unused]
    assert "console.txt and 5 more" in " ".join(explain(tmp_path)[1].split())
    text = " ".join(explain(tmp_path, "-v")[1].split())
    assert [name for name in (*unused, *tests) if name not in text] == []


def test_starts_that_never_get_to_a_loss_line_are_sent_to_the_check(tmp_path, report):
    write_log(tmp_path, FIRST, [])
    assert "train.py" in report(tmp_path)["next"]["command"]
    write_log(tmp_path, SECOND, [])
    assert report(tmp_path)["next"]["command"].startswith("mmguard check")
    write_log(tmp_path, SECOND, [1])
    assert "train.py" in report(tmp_path)["next"]["command"]


def test_a_resume_with_another_model_may_move_the_loss(tmp_path, report):
    write_log(tmp_path, FIRST, [1, 1])
    log = write_log(tmp_path, SECOND, [3], first=3, score=0.05)
    assert [finding["code"] for finding in report(tmp_path)["findings"]] == ["collapse"]
    log.write_text(log.read_text().replace("type='Head'", "type='HeavierHead'"))
    assert report(tmp_path)["passed"]


@pytest.mark.parametrize(
    "advice",
    [
        dict(fixes=[dict(advice="In any words.", changes={"optim_wrapper.optimizer.lr": 1e-05})]),
        dict(message="stopped\n  Lower optim_wrapper.optimizer.lr from 0.002 to 1e-05."),
    ],
    ids=["as data", "as 0.2.0 stored it"],
)
def test_the_learning_rate_that_the_hook_advised_is_used(tmp_path, report, advice):
    write_log(tmp_path, FIRST, [1])
    path = write_findings(tmp_path, 1)
    stop = dict(json.loads(path.read_text()), code="skip-limit", action="stop", **advice)
    path.write_text(json.dumps(dict(stop, epoch=2, step=1001, facts=dict(diverged=True))))
    lines = report(tmp_path)["next"]["config_lines"]
    assert "optim_wrapper = dict(optimizer=dict(lr=1e-05))" in lines
    assert [finding.code for finding in mmguard.explain(tmp_path).findings] == ["skip-limit"]


def test_a_finished_run_that_learned_nothing_fails(tmp_path, explain):
    write_log(tmp_path, FIRST, [2, 1.5, 1], score=0)
    status, text = explain(tmp_path)
    assert status == 1 and "but it is not healthy" in text and "mmguard check" in text


@pytest.mark.parametrize("last, passed", [(1, True), (5e5, False)])
def test_a_rollback_counts_only_if_the_loss_comes_back(tmp_path, report, last, passed):
    write_log(tmp_path, FIRST, [1, 1e9, last], score=0.01 if not passed else 0.3)
    path = write_findings(tmp_path, 1)
    record = json.loads(path.read_text())
    record.update(action="rollback", epoch=2, iteration=1000, step=2000)
    path.write_text(json.dumps(dict(record, facts=dict(rollback=dict(to=1000)))))
    for epoch in (1, 3):
        save(tmp_path / f"epoch_{epoch}.pth")
    found = report(tmp_path)
    assert found["passed"] == passed and found["checkpoint"]["step"] == (3000 if passed else 1000)


@pytest.mark.parametrize("style", ["json2", "json3"])
def test_scalars_alone_are_read_also_when_gzipped(tmp_path, report, style):
    name = f"{FIRST}.log.json" if style == "json2" else f"{FIRST}/vis_data/scalars.json"
    path = tmp_path / f"{name}.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(losses([1] * 30 + [NAN] * 5, style).encode()))
    found = report(tmp_path)
    assert found["loss_lines"] == 35 and "epoch 2, iteration 550" in found["summary"]


@pytest.mark.parametrize("left, how", [("0:00:10", "finished"), ("0:20:00", "unfinished")])
def test_a_log_without_its_header_ends_where_its_eta_does(tmp_path, report, left, how):
    text = losses([1] * 4, 3).replace("2 days, 1:02:03", "0:20:30", 3)
    (tmp_path / "train.log").write_text(text.replace("2 days, 1:02:03", left))
    assert report(tmp_path)["ending"]["how"] == how


def test_a_jobs_error_output_counts_if_it_follows_the_log(tmp_path, report):
    log, errors = write_log(tmp_path, FIRST, [1], ranks=4), tmp_path / "job.err"
    save(tmp_path / "epoch_1.pth")
    errors.write_text(traceback(OOM))
    found = report(tmp_path)
    assert found["ending"]["how"] == "crashed" and found["findings"][0]["file"] == str(errors)
    assert "--nproc_per_node=4" in found["next"]["command"]
    os.utime(errors, (0, log.stat().st_mtime - 3600))
    assert report(tmp_path)["ending"]["how"] == "unfinished"


def test_a_log_that_is_cut_anywhere_is_never_a_finished_run(tmp_path, explain):
    log = write_log(tmp_path, FIRST, [1, 1])
    whole = log.read_bytes()
    for end in range(1, len(whole), 197):
        log.write_bytes(whole[:end])
        assert explain(tmp_path)[0] in (1, 2), end


def test_damaged_findings_are_left_out_and_a_later_format_is_refused(tmp_path, explain, report):
    write_log(tmp_path, FIRST, [1, 1, 1])
    path = write_findings(tmp_path, 3)
    one, two, three = path.read_text().splitlines()
    odd = ["[]", "null", '{"kind": "summary"}', two.replace('"step": 2', '"step": 1e999')]
    odd += [two.replace('"facts": {}', '"facts": 3'), "[" * 100_000]
    path.write_text("\n".join([one, two[:40], *odd, three]))
    assert report(tmp_path)["faults"][0]["files"] == ["1a.jpg", "3a.jpg"]
    assert "Left out: 7 damaged lines of findings.jsonl." in explain(tmp_path)[1]
    path.write_text(one.replace('"format": 1', '"format": 2'))
    status, text = explain(tmp_path)
    assert status == 2 and "Upgrade mmguard" in text


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_checkpoint_is_judged_by_its_bytes(tmp_path, dtype, is_zip):
    def saved(weight):
        settings = dict(more=dict(iter=7), _use_new_zipfile_serialization=is_zip)
        return save(tmp_path / "a.pth", weight, dtype, **settings)

    for weight in (NAN, float("inf"), -float("inf")):
        assert read_checkpoint(saved(weight)).flaw == "has NaN or infinity in conv.weight"
    path = saved(-torch.finfo(dtype).max)
    contents, whole = read_checkpoint(path), path.read_bytes()
    assert (contents.flaw, contents.step, contents.has_optimizer) == ("", 7, True)
    for end in range(0, len(whole), 13):
        path.write_bytes(whole[:end])
        assert read_checkpoint(path).flaw == "is cut off or damaged", end


@pytest.mark.torch_new
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize("kind", [torch.clone, torch.nn.Parameter])
def test_a_checkpoint_is_read_however_torch_saved_it(tmp_path, kind, protocol, is_zip):
    path = tmp_path / "a.pth"
    for value, flaw in [(1.0, ""), (NAN, "has NaN or infinity in b.weight")]:
        weights = {"a.weight": kind(torch.ones(2)), "b.weight": kind(torch.tensor([value]))}
        content = dict(state_dict=weights, meta=dict(iter=7))
        torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
        assert read_checkpoint(path)[:2] == (flaw, 7)


@pytest.mark.torch_new
@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="needs torch 2.6")
def test_a_checkpoint_without_crcs_is_not_damaged(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        good, bad = save(tmp_path / "a.pth"), save(tmp_path / "b.pth", NAN)
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_checkpoint(good).flaw == "" and "NaN" in read_checkpoint(bad).flaw


def test_a_file_of_another_format_is_not_called_damaged(tmp_path):
    (tmp_path / "a.pth").write_bytes(pickle.dumps(list(range(99))))
    assert read_checkpoint(tmp_path / "a.pth").flaw == "is not in the format of torch.save"


def test_nothing_in_a_folder_is_run(tmp_path, report):
    mark = tmp_path / "ran"

    class Touch:
        def __reduce__(self):
            return Path.touch, (mark,)

    write_log(tmp_path, FIRST, [1, 1])
    save(tmp_path / "epoch_1.pth", more=dict(note=Touch()))
    (tmp_path / "epoch_2.pth").write_bytes(pickle.dumps(Touch()))
    (tmp_path / "config.py").write_text(f"model = open({str(mark)!r}, 'w')")
    assert report(tmp_path)["checkpoint"]["step"] == 1000 and not mark.exists()


def test_it_loads_no_torch(tmp_path):
    write_log(tmp_path, FIRST, [1, 1, 1])
    save(tmp_path / "epoch_3.pth")
    code = "import sys; from mmguard.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, "explain", tmp_path], cwd=ROOT)
    assert b"epoch_3.pth (epoch 3, iteration 1000)" in output


@pytest.mark.parametrize("generation", [2, 3])
def test_a_folder_of_release_0_1_0(tmp_path, report, generation):
    shutil.unpack_archive(ROOT / f"tests/released/0.1.0-mmdet{generation}.tar.xz", tmp_path)
    found = report(tmp_path / "run")
    assert found["passed"] and found["checkpoint"]["path"].endswith("iter_28.pth")
    assert found["counters"] == dict(skipped=1, replaced=0, dropped=28, rollbacks=1, exact=True)
    incidents = {path for fault in found["faults"] for path in fault["incidents"]}
    assert incidents == set(map(str, tmp_path.glob("run/mmguard/incident_*")))


def charts_of(page):
    """Return each chart's title with its SVG and the names in its key."""
    found = {}
    for figure in re.findall(r'(?s)<figure class="chart">.*?</figure>', page):
        svg = base64.b64decode(re.search(r'base64,([^"]+)', figure)[1]).decode()
        found[re.search("<b>(.*?)</b>", figure)[1]] = svg, re.findall("</i>(.*?)</span>", figure)
    return found


@needs_charts
def test_the_page_marks_events_and_links_to_incidents_from_where_it_is(tmp_path, explain):
    shutil.unpack_archive(ROOT / "tests/released/0.1.0-mmdet3.tar.xz", tmp_path)
    folder, page = tmp_path / "a #1 100%", tmp_path / "page.html"
    (tmp_path / "run").rename(folder)
    assert explain(folder, "--html", page)[0] == 0
    links = set(re.findall(r'<a href="([^"#][^"]*)"', page.read_text()))
    assert {tmp_path / unquote(link) for link in links} == set(folder.glob("*/*/report.html"))
    _, key = charts_of(page.read_text())["Loss"]
    assert key == ["loss", "skipped", "collapse", "rollback", "last good checkpoint"]


@needs_charts
def test_3000_findings_fit_a_screen_and_names_stay_text(tmp_path, explain):
    folder, page = tmp_path / "<i>run", tmp_path / "page.html"
    write_log(folder, FIRST, [2, 1.5])
    write_log(folder, SECOND, [1], first=3)
    write_findings(folder, 3000, "<img src=x>\x1b[2J.jpg", run=SECOND)
    status, text = explain(folder, "--html", page)
    assert status == 0 and len(text.splitlines()) <= 24 and "\x1b" not in text
    assert "skipped 3,000 batches" in text
    content = page.read_text()
    assert "<img src=x" not in content and "<i>run" not in content and len(content) < 1 << 20
    assert html.escape("<img src=x>") in content and "2,950 more" in content
    charts = charts_of(content)
    assert list(charts) == ["mAP", "Loss", "Loss terms", "Gradient norm", "Learning rate"]
    assert all(
        ">3,000<" in svg and {"skipped", "resume"} <= set(key) for svg, key in charts.values()
    )


@needs_charts
def test_one_log_has_a_page_too_which_overwrites_nothing_else(tmp_path, explain):
    log, page = write_log(tmp_path, FIRST, [1, NAN]), tmp_path / "page.html"
    for _ in range(2):
        assert explain(log, "--html", page)[0] == 1
    assert "loss not finite" in charts_of(page.read_text())["Loss"][1]
    before = log.read_bytes()
    for target in (log, tmp_path, tmp_path / "absent/page.html"):
        assert explain(tmp_path, "--html", target)[0] == 2
    assert log.read_bytes() == before
