"""An mAP near 0 is a failed run, unless it may yet rise."""

import json

import pytest

from mmguard.errors import entry
from tests.explain.logs import answer, codes, header, losses, notes, said, told, verdicts

TABLE = "Average Precision  (AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ] = {:.3f}\n"


def run(*scores, length=1000, epochs=None, style=2, model="RetinaNet"):
    """Return an epoch for each mAP, with four loss lines."""
    log = header(style, model, more=f"runner = dict(max_epochs={epochs})" if epochs else "")
    for done, score in enumerate(scores):
        log += losses([1.0] * 4, style, done * length, length // 4, length=length)
        fields = f"bbox_mAP: {score:.4f}, bbox_mAP_50: {3 * score:.4f}, bbox_mAP_s: -1.0000"
        log += TABLE.format(score) + said(f"Epoch(val) [{done + 1}][50]\t{fields}", style)
    return log


@pytest.mark.parametrize("style", [2, 3])
@pytest.mark.parametrize(
    ("scores", "settings", "reason"),
    [
        ([0.0], dict(length=7328, epochs=24), "After 7,328 iterations"),
        ([0.001, 0.003, 0.006], dict(length=200, epochs=3), "the end of the run"),
        ([0.001 * n for n in range(1, 8)], dict(epochs=12), "More than half of the run"),
        ([0.0005 * n for n in range(1, 13)], dict(length=100), "It had 12 epochs"),
        ([0.004, 0.005, 0.004], dict(epochs=100), "It does not rise"),
        ([0.2, 0.3, 0.001], dict(length=40, epochs=100), "It had been 0.3."),
    ],
)
def test_failed_runs(scores, settings, reason, style):
    log = run(*scores, style=style, **settings)
    assert codes(log) == ["low-map"] and reason in told(log)
    assert f"The last mAP is {scores[-1]:.3g}," in told(log)


@pytest.mark.parametrize(
    "log",
    [
        run(0.0, length=200, epochs=12),
        run(0.008, length=30_000, epochs=12),
        run(0.002, 0.005, 0.009, length=1876, epochs=24),
        run(0.0, length=7328, epochs=150, model="DETR"),
        run(0.0, 0.0, length=8, epochs=2),
        run(*[0.0] * 10, length=20, epochs=300),
        said("Epoch(val) [1][50]\tbbox_mAP: 0.0000"),
    ],
    ids=["early", "slow", "rising", "DETR", "a trial", "short epochs", "one line"],
)
def test_low_map_that_may_yet_rise_is_a_note(log):
    assert codes(log) == [] and notes(log) == ["low-map"]


def test_no_alarm_in_the_warmup_or_once_the_map_has_risen():
    rising = "".join(losses([1.0], start=1000 * n, every=1000, lr=n / 100) for n in range(1, 4))
    assert codes(rising + said("Epoch(val) [4][50]\tbbox_mAP: 0.0000")) == []
    late = answer(run(0.0, 0.0, 0.0, 0.2, length=7328, epochs=4))
    assert late.findings == []


def test_end_of_a_run_is_known_by_its_eta_or_its_learning_rate():
    score = said("Epoch(val) [1][50]\tbbox_mAP: 0.0060")
    lines = losses([1.0] * 4).replace("2 days, 1:02:03", "{}")
    assert codes(lines.format("0:01:30", "0:01:00", "0:00:30", "0:00:00") + score) == ["low-map"]
    assert codes(lines.format("5:01:30", "5:01:00", "5:00:30", "5:00:00") + score) == []
    assert codes(lines.format("9:00:00", "9:00:00", "8:00:00", "3:00:00") + score) == []
    assert codes(losses([1.0] * 4) + losses([1.0], start=200, lr=0.0002) + score) == ["low-map"]


@pytest.mark.parametrize(
    "fields",
    [
        {"coco/bbox_mAP_l": 0.9, "coco/segm_mAP": 0.5, "coco/bbox_mAP": 0.002},
        {"AP50": 0.5, "pascal_voc/mAP": 0.002},
        {"pts_bbox_NuScenes/car_AP_dist_0.5": 0.5, "pts_bbox_NuScenes/mAP": 0.002},
        {"mAP_0.25": 0.002, "mAR_0.25": 0.5},
        {"bbox_mAP": -1.0, "bbox_mAP_50": 0.002, "bbox_mAP_l": 0.5},
    ],
)
def test_last_map_is_the_overall_one(fields):
    as_text = said("Epoch(test) [50/50]  " + "  ".join(f"{k}: {v}" for k, v in fields.items()), 3)
    for log in (as_text, json.dumps(fields)):
        assert "The last mAP is 0.002." in told(log)


def test_pycocotools_tables_alone():
    log = "Evaluate annotation type *bbox*\n{}Evaluate annotation type *segm*\n{}"
    assert codes(log.format(TABLE.format(0.4), TABLE.format(0.0))) == []
    assert codes(log.format(TABLE.format(0.0), TABLE.format(0.0))) == ["low-map"]


def test_causes_follow_the_log():
    assert verdicts(run(0.2, 0.3, 0.001)) == [("low-map", "bad-weights")]
    nan = losses([2.0, float("nan")], every=4000, length=8000)
    assert codes(nan + said("Epoch(val) [1][50]\tbbox_mAP: 0.0000")) == ["nan"]


def coco_table(*values):
    rows = ("0.50:0.95 | area=   all", "0.50      | area=   all", "0.75      | area=   all")
    rows += tuple(f"0.50:0.95 | area={size:>6}" for size in ("small", "medium", "large"))
    return "".join(
        f" Average Precision  (AP) @[ IoU={row} | maxDets=100 ] = {value:.3f}\n"
        for row, value in zip(rows, values)
    )


def voc_table(boxes, score, iou=0.5):
    return (
        f"-----iou_thr: {iou}-----\n| class | gts | dets | recall | ap    |\n"
        f"| cat   | 0   | 12   | 0.000  | 0.000 |\n| dog   | {boxes} | 9 | 0.500 | {score:.3f} |\n"
        f"| mAP   |     |      |        | {score:.3f} |\n"
    )


def test_evaluation_without_any_box():
    fields = ", ".join(f"bbox_mAP{end}: -1.0" for end in ("", "_50", "_75", "_s", "_m", "_l"))
    for evaluation in (
        coco_table(*[-1] * 6),
        said(f"Epoch(val) [1][50]\t{fields}"),
        voc_table(0, 0) + said("Epoch(val) [1][50]\tmAP: 0.0000"),
    ):
        log = losses([2.0, 1.9]) + evaluation
        assert verdicts(log) == [("low-map", "class-names")]
        assert entry("nothing-to-find").meaning in told(log)


@pytest.mark.parametrize(
    ("tables", "score"),
    [
        (coco_table(0.4, 0.7, 0.4, -1, -1, 0.4), 0.4),
        (coco_table(-1, 0.7, 0.4, 0.3, -1, -1), 0.7),
        (coco_table(-1, -1, -1, 0, -1, 0.6) + coco_table(0.4), 0.4),
        (voc_table(20, 0.8), 0.8),
        (voc_table(20, 0.8) + voc_table(20, 0.001, iou=0.95), 0.8),
    ],
    ids=["a size is missing", "other maxDets", "other thresholds", "VOC", "a strict threshold"],
)
def test_tables_of_a_sound_model(tables, score):
    assert told(tables) == f"Found no error, and no loss line. The last mAP is {score}."


def test_table_of_a_run_whose_epochs_print_no_loss_line():
    def log(epochs):
        return said(f"Saving checkpoint at {epochs} epochs") + voc_table(20, 0)

    assert codes(voc_table(20, 0)) == codes(log(3)) == ["low-map"]
    assert codes(log(1)) == [] and "shorter than the log interval" in told(log(1))
    assert codes(said("workflow: [('train', 1)], max: 300 epochs") + log(3)) == []


@pytest.mark.parametrize(
    "form",
    [
        "Epoch(val) [9][50/50]  coco/bbox_mAP: {}  coco/segm_mAP: {}",
        "bbox_mAP_copypaste: {} 0.9\nsegm_mAP_copypaste: {} 0.0",
    ],
)
def test_masks_that_score_nothing_beside_good_boxes(form):
    assert notes(said(form.format(0.6, 0.001), 3)) == ["low-mask-map"]
    assert notes(said(form.format(0.6, 0.4), 3)) == notes(said(form.format(0.03, 0.001), 3)) == []
