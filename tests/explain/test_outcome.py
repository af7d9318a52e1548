"""What a finished run has reached, and the verdicts on it."""

import json
import shutil

import pytest

import mmguard
from mmguard.explain.page import as_page
from tests.explain.logs import answer, header, loss_line, notes, said, told
from tests.explain.test_work_dir import FIRST, SECOND, needs_charts, save

ONE_X = [0.18, 0.24, 0.27, 0.29, 0.3, 0.31, 0.315, 0.32, 0.36, 0.365, 0.37, 0.374]
COCO_2X = """\
| category      | AP    | category | AP    |
+---------------+-------+----------+-------+
| traffic light | {:.3f} | <i>      | 0.500 |
| rare          | nan   | None     | None  |
"""
VOC = """\
| class         | gts | dets | recall | ap    |
| traffic light | 12  | 40   | 0.100  | {:.3f} |
| <i>           | 30  | 44   | 0.700  | 0.500 |
| rare          | 0   | 9    | 0.000  | 0.000 |
| mAP           |     |      |        | 0.300 |
"""


def stepped(step):
    return 0.02 * min(step / 500, 0.01 if step > 11_000 else 0.1 if step > 8000 else 1)


def run(scores, lr=lambda step: 0.02, style=2, table="", data_time=0.01, epochs=None):
    """Return a log with an epoch of 1,000 iterations for each score. None is no validation."""
    key = "train_cfg" if style == 3 else "runner"
    log = header(style, more=f"{key} = dict(max_epochs={epochs or len(scores)})")
    for done, score in enumerate(scores):
        for step in range(1000 * done + 250, 1000 * done + 1001, 250):
            log += loss_line(step, dict(loss_bbox=1), style, lr=lr(step), data_time=data_time)
        log += said(f"Saving checkpoint at {done + 1} epochs", style)
        if score is not None:
            log += table + said(f"Epoch(val) [{done + 1}][50]\tbbox_mAP: {score}", style)
    return log


def work_dir(folder, log, *epochs):
    (folder / f"{FIRST}.log").write_text(log)
    (folder / "config.py").write_text(log.split("Config:\n")[1].split("\n2021-")[0])
    for epoch in epochs:
        save(folder / f"epoch_{epoch}.pth")
    return folder / f"{FIRST}.log"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (run(ONE_X, stepped), []),
        (run([s if n % 4 == 3 else None for n, s in enumerate(ONE_X)], stepped), []),
        (run([s if n % 3 == 2 else None for n, s in enumerate(ONE_X)], stepped), []),
        (run([0.3, 0.4, 0.36, 0.42, 0.35, 0.41, 0.38, 0.36]), []),
        (run([0.2, 0.3, 0.36, 0.39, 0.4, 0.401, 0.4, 0.402]), []),
        (run([0.1, 0.2, 0.27, 0.33]), ["still-improving"]),
        (run([0.1, 0.2, 0.27, 0.33], epochs=12), []),
        (run([0.1, 0.2, 0.27, 0.33], lambda step: 1 / step), ["still-improving"]),
        (run([0.2, 0.35, 0.4, 0.39, 0.37, 0.35, 0.33]), ["past-peak"]),
        (run([0.1, 0.2], lambda step: step / 1e6), ["ended-in-warmup"]),
        (run([0.1, 0.2, 0.3], lambda step: -(-step // 1000) / 100), ["ended-in-warmup"]),
        (run([0.1, 0.2], lambda step: step / 1e6, epochs=12), []),
        (run([0.1, 0.2], lambda step: min(step, 1500) / 1e6), []),
        (run([0.1, 0.2], lambda step: min(step, 1755) / 1e6), []),
        (run([0.3], data_time=0.2), ["data-wait"]),
        (run([0.3], data_time=0.1), []),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
def test_verdicts(log, expected):
    assert notes(log) == expected and answer(log).passed


@pytest.mark.parametrize(
    ("style", "key"), [(2, "data.workers_per_gpu"), (3, "train_dataloader.num_workers")]
)
def test_advice_names_the_setting_of_the_runs_generation(style, key):
    assert f"80% of its time waiting for data. Raise {key}," in told(
        run([0.3], style=style, data_time=0.25)
    )


def test_a_warmup_is_told_beside_the_failure_that_it_caused():
    found = answer(run([0.0, 0.001], lambda step: step / 1e8, table=VOC.format(0)))
    assert [one.code for one in found.findings] == ["low-map", "ended-in-warmup"]


@pytest.mark.parametrize("table", [COCO_2X, VOC], ids=["COCO", "VOC"])
def test_a_class_at_0_is_named_but_not_one_without_boxes(table):
    result = answer(run([0.3], table=table.format(0)))
    assert result.summary == "Found no error, but the AP of 'traffic light' is 0 or nearly 0."
    assert result.dump()["result"]["classes"] == {"traffic light": 0, "<i>": 0.5, "rare": None}
    assert notes(run([0.3], table=table.format(0.2))) == []
    assert notes(run([0.3], table=table.format(0), epochs=12)) == []


def test_the_classes_of_the_masks_do_not_replace_those_of_the_boxes():
    tables = [said(f"Evaluating {kind}...") + COCO_2X for kind in ("bbox", "segm")]
    assert notes(run([0.3], table=tables[0].format(0.2) + tables[1].format(0))) == []


def test_classes_in_a_json_log(tmp_path):
    scores = {"coco/a b_precision": 0.0, "coco/c_precision": float("nan"), "coco/bbox_mAP": 0.3}
    log = tmp_path / "scalars.json"
    log.write_text(loss_line(50, dict(loss_bbox=1), "json3") + json.dumps(scores))
    assert "the AP of 'a b' is 0" in mmguard.explain(log).summary


@pytest.mark.parametrize("is_file", [False, True])
def test_the_best_checkpoint_and_whether_it_is_still_there(tmp_path, is_file):
    log = work_dir(tmp_path, run([0.2, 0.4, 0.39, 0.38]), 1, 2, 3, 4)
    path = log if is_file else tmp_path
    text = " ".join(str(mmguard.explain(path)).split())
    assert f"0.4, after epoch 2. The last is 0.38. Its checkpoint is: {tmp_path}/epoch_2" in text
    assert f"run: mmguard audit {tmp_path}" in text

    (tmp_path / "epoch_2.pth").unlink()
    text = " ".join(str(mmguard.explain(path)).split())
    assert "no usable checkpoint of the best" in text and "save_best='auto' in evaluation" in text
    assert f"The best that is left has 0.39: {tmp_path}/epoch_3.pth" in text

    best = save(tmp_path / "best_bbox_mAP_epoch_2.pth")
    found = mmguard.explain(path).dump()["result"]
    assert found["best"]["exists"] and found["best_checkpoint"] == dict(path=str(best), map=0.4)


def test_a_log_alone_names_the_checkpoint_and_gives_no_command():
    log = run([0.2, 0.4, 0.39]) + said("Now best checkpoint is saved as best_mAP_epoch_2.pth.")
    assert "It was saved as best_mAP_epoch_2.pth" in told(log)
    found = answer(log).dump()["result"]
    assert found["best"]["exists"] is None and found["audit"] is None


def test_a_checkpoint_that_a_later_run_overwrote_is_not_this_logs(tmp_path):
    log = work_dir(tmp_path, run([0.2, 0.4, 0.39]))
    shutil.copy(log, tmp_path / f"{SECOND}.log")
    save(tmp_path / "epoch_2.pth", more=dict(time="Tue Jan  2 11:00:00 2024"))
    assert mmguard.explain(log).dump()["result"]["best"]["exists"] is False
    assert mmguard.explain(tmp_path).dump()["result"]["best"]["exists"] is True


@needs_charts
@pytest.mark.parametrize(
    ("ap", "tag"), [(0, 'warning">finished, with a'), (0.2, 'good">finished<')]
)
def test_the_page_begins_with_the_map_and_the_classes(tmp_path, ap, tag):
    work_dir(tmp_path, run([0.3], table=VOC.format(ap)), 1)
    page = as_page(mmguard.explain(tmp_path), tmp_path / "page.html")
    parts = f'class="tag {tag}', "<b>mAP</b>", "<td>&lt;i&gt;</td>", "<b>Result</b>", "<b>Loss</b>"
    places = [page.index(part) for part in parts]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("tasks", "score"), [(["bbox", "segm", "sem_seg"], 0.1), (["sem_seg"], None)]
)
def test_detectron2s_summary_counts_only_for_the_boxes(tasks, score):
    log = loss_line(20, dict(loss_box_reg=1), "d2")
    for number, task in enumerate(tasks, 1):
        names = "mIoU,fwIoU" if task == "sem_seg" else "AP,AP50"
        for line in f"Task: {task}", names, f"{10 * number}.0000,50.0000":
            log += said(f"copypaste: {line}", "d2")
    assert answer(log).run.score == score


def test_epochs_that_are_too_short_for_a_loss_line(tmp_path):
    log = run([0.2, 0.4, 0.39])
    work_dir(tmp_path, "".join(line for line in log.splitlines(True) if "loss: " not in line))
    for epoch in 1, 2, 3:
        save(tmp_path / f"epoch_{epoch}.pth", more=dict(iter=6 * epoch))
    found = mmguard.explain(tmp_path).dump()
    assert found["checkpoint"] == dict(path=str(tmp_path / "epoch_3.pth"), step=18)
    assert found["result"]["best_checkpoint"]["path"] == str(tmp_path / "epoch_2.pth")
