"""The rule for a collapse, on made-up series. Real runs are in test_rollback.py."""

import json
import random
from math import exp, inf, nan

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmguard.rollback.loss_monitor import (
    Collapse,
    LossMonitorState,
    Shift,
    collapse,
    collapse_at_end,
    expect_change,
    lacks_box_loss,
    observe,
)

seeds = st.integers(0, 2**32)


def states(rows, every=1, lr=lambda step: 0.01):
    monitor = LossMonitorState()
    for number, row in enumerate(rows, 1):
        terms = row if isinstance(row, dict) else dict(cls=row / 4, box=3 * row / 4)
        monitor = observe(monitor, number * every, terms, lr(number * every))
        yield monitor


def alarms(rows, **settings):
    return [collapse(monitor) for monitor in states(rows, **settings)]


def last_alarm(rows, broke=False, **settings):
    *_, monitor = states(rows, **settings)
    return collapse_at_end(monitor, broke)


def noisy(totals, seed, spread=0.25):
    chance = random.Random(seed)
    return [total * chance.lognormvariate(0, spread) for total in totals]


@pytest.mark.parametrize(("age", "delay"), [(161, 50), (301, 160), (1001, 690), (5001, 1000)])
def test_exact_report_and_a_delay_that_grows_with_the_age(age, delay):
    found = alarms([dict(cls=0.5, box=1.0)] * age + [dict(cls=0.5, box=2.0)] * 1100)
    step, first = next((step, one) for step, one in enumerate(found, 1) if one)
    assert step - age == pytest.approx(delay, rel=0.05) and all(found[step:])
    moved = dict(box=Shift(1.0, 2.0))
    assert first == Collapse(first.since, Shift(1.5, 2.5), moved, Shift(0.01, 0.01))
    assert first.since == pytest.approx(age + 1, abs=age / 100)


@pytest.mark.parametrize("end", [100.0, 0.0, -1.0])
def test_an_explosion_or_a_vanished_loss_gets_no_patience_at_any_age(end):
    assert [bool(one) for one in alarms([1.5] * 200 + [end] * 3, every=50)[200:]] == [0, 0, 1]


def test_one_that_comes_back_is_over():
    found = alarms([1.5] * 10 + [3.0] * 7 + [1.5] * 3, every=50)
    assert [bool(one) for one in found[10:]] == [0, 0, 0, 0, 0, 1, 1, 1, 1, 0]


def test_one_good_line_does_not_end_it():
    assert alarms([1.5] * 10 + [3.0, 3.0, 3.0, 1.5, 3.0, 3.0], every=50)[-1].since == 501


@pytest.mark.parametrize(("age", "bump", "enough"), [(10, 3, 4), (1000, 7, 8)])
def test_a_bump_in_the_last_lines_is_none_unless_the_run_broke(age, bump, enough):
    assert not last_alarm([1.5] * age + [2.5] * bump, every=50)
    assert last_alarm([1.5] * age + [2.5] * enough, every=50)
    assert last_alarm([1.5] * age + [2.5] * 2, broke=True, every=50)


@pytest.mark.parametrize("every", [1, 50])
def test_a_huge_first_loss_is_not_the_level_for_good(every):
    start = [22000.0] + [3.0] * (1000 // every)
    assert not any(alarms(start, every=every)) and not last_alarm(start, every=every)
    assert alarms(start + [6.0] * (800 // every), every=every)[-1].total == Shift(3.0, 6.0)


@pytest.mark.parametrize("every", [1, 50])
@pytest.mark.parametrize(("rpn", "alarmed"), [(0.05, False), (0.6, True)])
def test_a_second_stage_may_rise_while_its_proposals_improve(rpn, alarmed, every):
    def rows(iterations, rpn, second):
        row = dict(loss_rpn_cls=rpn, loss_cls=second, loss_bbox=second)
        return [row] * (iterations // every)

    series = rows(50, 0.7, 0.3) + rows(300, 0.1, 0.08) + rows(600, rpn, 0.3)
    assert any(alarms(series, every=every)) == alarmed


def test_a_term_that_rises_while_the_sum_falls():
    rows = [dict(cls=1.0, box=0.05)] * 10 + [dict(cls=0.3, box=0.6)] * 20
    assert not any(alarms(rows, every=50))


def test_pseudo_labels_may_come_and_go():
    rows = [dict(cls=1.0, unsup_loss_cls=share) for share in [0.01] * 20 + [2.0] * 30 + [0.0] * 30]
    assert not any(alarms(rows, every=50))


def test_level_stands_still_however_long_it_lasts():
    assert alarms([1.5] * 10 + [2.5] * 500, every=50)[-1].total == Shift(1.5, 2.5)


@pytest.mark.parametrize("end", [0.0, 0.001, -4.0])
def test_fall_to_zero_or_below(end):
    assert alarms([1.5] * 10 + [end] * 3, every=50)[-1].total == Shift(1.5, end)


def test_a_term_that_jumps_while_another_falls():
    found = alarms([dict(cls=0.7, box=0.8)] * 10 + [dict(cls=0.0, box=1.7)] * 6, every=50)[-1]
    assert found.moved == dict(box=Shift(0.8, 1.7)) and not found.vanished


@pytest.mark.parametrize("end", [0.0, -0.3])
def test_a_box_term_that_vanishes_by_itself(end):
    found = alarms([dict(cls=0.7, box=0.8)] * 10 + [dict(cls=0.7, box=end)] * 6, every=50)[-1]
    assert found.moved == dict(box=Shift(0.8, end)) and found.vanished


@pytest.mark.parametrize("norm", [3000.0, 0.1])
def test_a_gradient_norm_that_jumps_under_a_flat_loss_is_none(norm):
    rows = [dict(box=1.0, grad_norm=3.0)] * 10 + [dict(box=1.0, grad_norm=norm)] * 30
    assert not any(alarms(rows, every=50))


@pytest.mark.parametrize(("norm", "is_dead"), [(0.3, True), (3.0, False)])
def test_an_early_jump_from_which_only_the_loss_comes_back(norm, is_dead):
    rows = [(3.2, 4.0), *[(4.3, 15.0)] * 10, *[(3.2, 2.0)] * 10, *[(2.2, norm)] * 50]
    found = alarms([dict(box=loss, grad_norm=norm) for loss, norm in rows])[-1]
    assert (found and list(found.moved)) == (["grad_norm"] if is_dead else None)


def test_an_explosion_or_a_zero_right_after_the_first_iteration():
    assert alarms([10.0] + [1e5] * 50)[-1].since == 2
    assert alarms([2.5] + [0.0] * 50)[-1].vanished
    assert not any(alarms([0.02] + [2.0] * 300))


def test_one_that_is_well_on_its_way_back_is_given_time():
    assert not any(alarms([1.0] * 300 + [1 + 2 * exp(-n / 45) for n in range(300)]))
    assert alarms([1.0] * 300 + [1.6 + 2 * exp(-n / 45) for n in range(300)])[-1]


@pytest.mark.parametrize(("after", "alarmed"), [(0.9, False), (0.0, True), (500.0, True)])
def test_an_expected_change_excuses_a_mild_rise_alone(after, alarmed):
    *_, monitor = states([2.0] * 50 + [0.3] * 251)
    monitor = expect_change(monitor)
    for step in range(302, 400):
        monitor = observe(monitor, step, dict(box=after))
    assert bool(collapse(monitor)) == alarmed


@pytest.mark.parametrize(("restart", "alarmed"), [(0.01, False), (0.05, True)])
def test_a_return_to_a_rate_that_was_healthy_may_raise_the_loss(restart, alarmed):
    def lr(step):
        return 0.01 * 0.99**step if step <= 300 else restart

    assert any(alarms([2.0] * 30 + [0.5] * 270 + [0.9] * 200, lr=lr)) == alarmed


def test_a_box_loss_of_zero_from_the_start():
    def lacks(rows):
        return [lacks_box_loss(monitor) for monitor in states(rows)]

    assert lacks([dict(cls=1.0, loss_bbox=0.0)] * 51) == [False] * 50 + [True]
    assert not any(lacks([dict(cls=1.0, unsup_loss_bbox=0.0)] * 60))
    assert not any(lacks([dict(loss_rpn_bbox=0.1, loss_bbox=0.0)] * 60))


def test_every_state_is_stored_whole_in_json_types():
    for monitor in states([1.5] * 45 + [300.0] * 65):
        assert LossMonitorState.load(json.loads(json.dumps(monitor.dump()))) == monitor


@settings(max_examples=15)
@given(seeds, st.sampled_from([1, 100]))
def test_founding_jump_in_noise(seed, ramp):
    totals = [1.5] * 300 + [1.5 + (n + 1) / ramp for n in range(ramp)] + [2.5] * 300
    found = alarms(noisy(totals, seed, 0.12))[-1]
    assert 300 < found.since <= 350 + ramp


HEALTHY = {
    "flat": [1.5] * 600,
    "steep start": [1.5 + 300 * exp(-n / 15) for n in range(600)],
    "rate step": [1.5] * 300 + [0.9] * 300,
    "overfitting": [2 * exp(-n / 100) for n in range(600)],
    "slow rise": [1 + n / 1500 for n in range(600)],
    "spike": [1.5] * 300 + [40.0] * 30 + [1.5] * 270,
}


@pytest.mark.parametrize("shape", HEALTHY)
@pytest.mark.parametrize("spread", [0.05, 0.25, 0.5])
def test_healthy_series_never_alarm(shape, spread):
    for seed in range(8):
        assert not any(alarms(noisy(HEALTHY[shape], seed, spread)))


def test_a_slow_rise_in_heavy_noise_never_alarms():
    assert not any(alarms(noisy(HEALTHY["slow rise"], 19160, 0.5)))


def test_rise_in_the_warm_up_counts_only_after_the_loss_has_fallen():
    warming = dict(every=50, lr=lambda step: min(step, 1000) / 1e5)
    assert not any(alarms([0.5, 0.5, 0.6, 0.9, 1.4, 1.9, 2.1, 2.1, 2.0, 2.0, 2.0], **warming))
    assert alarms([3.0, 2.0, 1.6, 1.5, 1.5, 1.5, 1.5, *[2.5] * 5], **warming)[-1]


def test_terms_that_trade_places_as_at_toods_switch():
    rows = [dict(cls=0.2, box=0.6)] * 10 + [dict(cls=0.5, box=0.4)] * 10
    assert not any(alarms(rows, every=50))


@pytest.mark.parametrize("before", [{}, dict(l1=0.0)])
@pytest.mark.parametrize("every", [1, 50])
def test_added_term_as_in_yolox(before, every):
    for start in range(100, 110):
        rows = [dict(cls=1.0, **before)] * start + [dict(cls=1.0, l1=0.9)] * 150
        assert not any(alarms(rows, every=every))


def test_resume_from_an_earlier_step():
    *_, monitor = states([1.0] * 20, every=50)
    for step in range(250, 800, 50):
        monitor = observe(monitor, step, dict(cls=0.5, box=1.5))
        assert not collapse(monitor)


@settings(max_examples=25)
@given(st.sets(st.integers(0, 29), max_size=10), st.sampled_from([nan, inf, -inf]))
def test_nonfinite_values_enter_nothing(places, bad):
    faulty = clean = LossMonitorState()
    for place, total in enumerate([1.5] * 15 + [3.0] * 15):
        step = 50 * (place + 1)
        faulty = observe(faulty, step, dict(cls=total, box=bad if place in places else 0.1))
        if place not in places:
            clean = observe(clean, step, dict(cls=total, box=0.1))
    assert faulty == clean and collapse(faulty)


def test_state_is_bounded():
    sizes = [len(repr(monitor)) for monitor in states([1.5] * 3000 + [3.0] * 5000)]
    assert max(sizes) < 1.05 * max(sizes[:4500])


def test_the_stored_form_of_format_1_still_reads():
    healthy = [[step, dict(box=1.0, loss=1.0), 0.01] for step in (1, 11, 21)]
    away = [[step, dict(box=3.0, loss=3.0), 0.5] for step in range(31, 81, 10)]
    stored = [[dict(box=3.0)], 71, 1.0, 0.01, True, healthy, [22, away[0], away, True]]
    found = Collapse(22, Shift(1.0, 3.0), dict(box=Shift(1.0, 3.0)), Shift(0.01, 0.5))
    assert (
        collapse(LossMonitorState.load(stored)) == found
        and LossMonitorState.load(stored).dump() == stored
    )
