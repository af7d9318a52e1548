"""Loss lines, in each framework's text and JSON."""

import json
from math import inf, nan

import pytest

from mmguard.errors import entry
from tests.explain.logs import (
    answer,
    codes,
    errors,
    header,
    loss_line,
    losses,
    notes,
    said,
    told,
    traceback,
    verdicts,
)

STYLES = [1, 2, 3, "d2", "json2", "json3", "jsond2"]
FALLING = [4.0, 2.8, 2.2, 1.9, 1.7, 1.6, 1.55, 1.5, 1.5, 1.5]
TERMS = dict(loss_cls=0.5, loss_bbox=0.7)


@pytest.mark.parametrize("style", STYLES)
def test_healthy(style):
    log = losses(FALLING + [1.2] * 30, style, length=300)
    assert codes(log) == [] and notes(log) == []
    assert told(log).startswith("Found nothing wrong in 40 loss lines")


@pytest.mark.parametrize("style", STYLES)
def test_first_nonfinite_term(style):
    log = losses(FALLING, style) + loss_line(550, dict(TERMS, loss_bbox=inf), style)
    log += losses([nan] * 3, style, start=550)
    assert verdicts(log) == [("nan", "bad-box")]
    iteration = 549 if "d2" in str(style) else 550
    assert f"iteration {iteration} (line 11), loss_bbox is inf. It never recovers." in told(log)


@pytest.mark.parametrize("style", STYLES)
def test_jump_across_an_epochs_end(style):
    (error,) = errors(losses(FALLING + [2.5] * 4, style, length=500))
    assert (error.code, error.location.line) == ("collapse", 11)
    assert codes(losses(FALLING + [2.5] * 8 + [1.5] * 3, style, length=500)) == []


def test_iteration_based_runs():
    for mark in ("Iter [{}/9000]\t", "Iter(train) [{:5}/9000]  "):
        lines = [mark.format(50 * n) + f"loss: {x}" for n, x in enumerate([*FALLING, nan], 1)]
        assert "At iteration 550 (line 11), loss is nan." in told("\n".join(lines))


def test_nan_that_passes():
    log = losses([2.0, nan, 1.8, 1.7])
    assert "finite again from epoch 1, iteration 150 (line 3)" in told(log)
    assert "never finite again from epoch 1, iteration 250" in told(
        log + losses([nan] * 2, start=200)
    )


def test_what_led_to_a_crash_is_told_with_it():
    log = losses([*FALLING, 4.0, 5.0, 6.0, nan])
    assert codes(log) == ["collapse"] and "iteration 700 (line 14), loss_cls is nan" in told(log)
    log += traceback("ValueError: matrix contains invalid numeric entries")
    assert codes(log) == ["cost-nan"] and "(line 11), the loss left its level" in told(log)


def test_rate_that_jumped_is_named():
    log = losses(FALLING, 3) + losses([3.0] * 4, 3, start=500, lr=0.1)
    assert "The learning rate went from 0.002 to 0.1 then." in told(log)


def test_loss_that_vanishes_or_turns_negative():
    assert verdicts(losses(FALLING + [0.0] * 3)) == [("collapse", "diverged")]
    assert verdicts(losses(FALLING + [-3.0] * 3)) == [("collapse", "wild-boxes")]


def test_no_boxes_from_the_start():
    log = "".join(loss_line(50 * n, dict(loss_cls=0.01, loss_bbox=0.0)) for n in range(1, 5))
    assert verdicts(log) == [("no-boxes", "all-filtered")]
    assert codes(log + loss_line(250, dict(loss_cls=0.01, loss_bbox=0.001))) == []


def test_gradient_norm():
    def log(*norms):
        return "".join(loss_line(50 * n, TERMS, grad_norm=x) for n, x in enumerate(norms, 1))

    assert codes(log(nan, 3.0, inf, 2.0)) == [] and notes(log(nan, 3.0)) == ["overflow"]
    assert codes(log(3.0, *[nan] * 8)) == ["gradient"]
    crash = log(3.0, nan) + traceback("ValueError: cost matrix is infeasible")
    assert "grad_norm is not finite from line 2" in told(crash)


def test_toods_switch_is_no_jump_but_a_later_one_is():
    start = header(3, "TOOD", more="train_cfg = dict(initial_epoch=4)")
    assert codes(start + losses([0.3] * 20 + [0.6] * 10, 3, length=250)) == []
    assert codes(start + losses([0.3] * 23 + [0.6] * 10, 3, length=250)) == ["collapse"]


@pytest.mark.parametrize("banner", ["", said("resumed epoch 1, iter 250")])
def test_resume_from_an_earlier_checkpoint(banner):
    first = losses([3.0, 2.7, 2.4, 2.2, 2.0, 1.8, 1.6, 1.4, 1.2, 1.0, 1.0, 1.0])
    assert codes(first + banner + losses([1.8, 1.8, 1.7, 1.7], start=250)) == []


def test_validation_losses_and_other_numbers_do_not_count():
    log = losses(FALLING) + said("Epoch(val) [1][50]\tloss_cls: nan, bbox_mAP_s: nan")
    log += '{"mode": "val", "epoch": 1, "iter": 50, "loss": NaN}\n'
    assert codes(log + loss_line(550, TERMS, acc=nan)) == []


def test_json_log_begins_with_its_settings():
    config = "model = dict(\n  type='ATSS',\n  bbox_head=dict(num_classes=7))\n"
    log = json.dumps(dict(env_info="PyTorch: 1.9.0\nMMDetection: 2.25.1+abc", config=config)) + "\n"
    found = answer(log + losses([2.0, nan], "json2"))
    assert found.review.setting == "MMDetection 2.25.1, torch 1.9.0; ATSS, num_classes 7"
    assert found.findings[0].location.line == 3


def test_detectron2s_log_file_has_another_prefix_than_its_console():
    log = losses([2.0, nan], "d2").replace(" d2.utils.events]:", "] d2.utils.events INFO:")
    assert "At iteration 99 (line 2), loss_cls is nan" in told(log)


def test_lines_without_losses_end_no_nan():
    log = losses([2.0, nan], 1) + said("Epoch [1][1000/1000]\tlr: 0.002, bbox_mAP: 0.0000", 1)
    assert "finite again" not in told(log + said("Epoch [2][50/1000]\tlr: 0.0", 1))


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_scalars_that_have_only_a_step(end):
    rows = [dict(config="a = 1\nb = 2\n")]
    rows += [
        dict(lr=0.01, sizes=[1, 2], loss=x, epoch=1, step=50 * n) for n, x in [(1, 2), (2, nan)]
    ]
    log = "".join(json.dumps(row) + end for row in rows)
    assert codes(log) == ["nan"] and "epoch 1, iteration 100 (line 3)" in told(log)


def test_explosion_needs_no_patience():
    assert verdicts(losses([2.58, 4.7e13])) == [("explosion", "diverged")]
    assert verdicts(losses([4e6, 5e7], lr=0.02)) == [("explosion", "diverged")]
    assert codes(losses([2.58, 4.7e13, 2.1])) == codes(losses([0.01, 20.0])) == []


def test_an_explosion_lasts_until_the_loss_is_back_near_its_level():
    def found(*totals):  # in too few iterations for a collapse
        return codes(losses(totals, every=2))

    assert found(8.5, 7.7, 1.9e4, 4.5e13, 560, 238) == found(0.5, 0.4, 1e9, 30) == ["explosion"]
    assert found(8.5, 7.7, 1.9e4, 4.5e13, 560, 12) == []
    assert found(4e6, 300, 250) == []  # it only began high


def without_boxes(*values):
    rows = (dict(loss_cls=value, loss_bbox=0.0) for value in values)
    return "".join(loss_line(50 * n, terms) for n, terms in enumerate(rows, 1))


def test_loss_that_vanishes_for_lack_of_boxes_did_not_diverge():
    log = without_boxes(1.2, 0.3, 0.001, *[0.0] * 8)
    assert verdicts(log) == [("no-boxes", "all-filtered")] and "diverged" not in told(log)
    log += said("The testing results of the whole dataset is empty.", level="ERROR")
    assert codes(log) == ["no-boxes"] and "Follow-on error: The testing" in told(log)


def test_box_loss_that_is_0_on_purpose():
    log = without_boxes(1.2, 1.0, 0.9, 0.8)
    assert codes(log) == ["no-boxes"]
    assert codes(header(more="loss_bbox=dict(type='L1Loss', loss_weight=0.0)") + log) == []
    assert codes(log + said("Epoch(val) [1][50]\tbbox_mAP: 0.31")) == []
    assert codes(log.replace("loss_bbox", "loss_iou: 0.5, loss_bbox")) == []


@pytest.mark.parametrize("every", [1, 50])
@pytest.mark.parametrize("later", [[], [3e6, 5e6], [1e9, nan], [1e9] * 9])
def test_loss_that_is_huge_before_training_could_do_it(later, every):
    log = losses([4e6, *later], every=every, lr=2e-5)
    assert verdicts(log) == [("start", "bad-inputs")]
    assert "The loaded weights" in told(log) and "diverged" not in told(log)
    crashed = log + traceback("ValueError: matrix contains invalid numeric entries")
    assert verdicts(crashed) == [("cost-nan", "bad-inputs")]


def test_start_that_is_high_or_not_finite():
    assert verdicts(losses([nan], every=1, lr=2e-5)) == [("nan", "bad-inputs")]
    assert verdicts(losses([nan], lr=0.002)) == [("nan", "diverged")]
    assert codes(losses([2.3e4], lr=2e-5)) == codes(losses([4e6, 900.0, 20.0], lr=2e-5)) == []
    assert verdicts(losses([4e6, 900.0, 20.0, nan], lr=2e-5)) == [("nan", "diverged")]


def test_first_line_without_boxes_is_enough_where_it_is_a_mean():
    terms = dict(loss_cls=0.002, loss_bbox=0.0)
    assert codes(loss_line(50, terms)) == ["no-boxes"]
    assert codes(loss_line(1, terms)) == codes(loss_line(450, terms)) == []


def test_second_stage_without_boxes():
    def log(lines, **more):
        terms = dict(loss_rpn_bbox=0.05, loss_cls=0.1, loss_bbox=0.0, **more)
        return "".join(loss_line(50 * n, terms) for n in range(1, lines + 1))

    assert (
        codes(log(5)) == ["no-boxes"] and errors(log(5))[0].subject == entry("no-positives").meaning
    )
    assert codes(log(2)) == codes(log(5, **{"s0.loss_bbox": 0.01})) == []
    assert codes(log(5).replace("loss_bbox", "other")) == []  # an RPN alone


def test_log_that_ends_in_a_spike():
    assert codes(losses([1.1, 1.6, 156.0])) == ["explosion"]
    ended = losses([1.1, 1.6, 30.0])
    assert codes(ended) == [] and notes(ended) == ["spike"]
    for totals in ([1.1, 1.6, 30.0, 1.2], [0.01, 0.5], [1.1, 1.6, 4.0], [2e4, 900.0, 300.0]):
        assert answer(losses(totals)).findings == []


@pytest.mark.parametrize("style", [3, "json2"])
@pytest.mark.parametrize(("end", "code"), [(nan, "nan"), (4.0, "collapse"), (1.5, None)])
def test_very_long_log_is_averaged_and_keeps_its_verdict(monkeypatch, style, end, code):
    log = losses(FALLING + [1.5] * 390 + [end] * 400, style)
    exact = [(error.code, error.location.line) for error in errors(log)]
    monkeypatch.setattr("mmguard.explain.reader.MAX_LOSS_LINES", 300)
    found = answer(log)
    assert len(found.run.losses) <= 300 and found.loss_lines == 800
    assert exact == ([(code, 401)] if code else []) and codes(log) == [c for c, _ in exact]
    for error in found.findings:
        assert 401 <= error.location.line <= (401 if code == "nan" else 450)


def test_json_log_whose_numbers_are_quoted():
    log = losses([2.0, nan], "json3").replace("NaN", '"NaN"').replace("100", '"100"')
    assert codes(log) == ["nan"] and "iteration 100 (line 2)" in told(log)
