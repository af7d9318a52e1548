"""A run that collapses with finite numbers is noticed, and on request taken back."""

import copy

import pytest
import torch

from mmguard import GuardError
from mmguard.patches import Wrap
from mmguard.rollback import loss_monitor, snapshot_store
from mmguard.rollback.snapshot import Snapshot
from mmguard.training.observers import collapse as collapse_watch
from tests.support import faults
from tests.support.common import GUARD, SGD, V2, At
from tests.support.detectors import small_model
from tests.support.generations import make_run
from tests.support.ranks import launch
from tests.support.records import differences, harm, load

pytestmark = pytest.mark.mmdet2
ROLLBACK = dict(GUARD, rollback=True, diagnose=False)
SHORT = [(loss_monitor, "BLOCK", 2), (loss_monitor, "PATIENCE", 6), (loss_monitor, "MEMORY", 8)]
SHORT += [(loss_monitor, "LONGEST_PATIENCE", 6), (collapse_watch, "FIRST_INSPECTION", 999)]
SHORT += [(snapshot_store, "PROBATION", 6), (snapshot_store, "_TIME_SHARE", 1e9)]
# One batch over and over, so that the loss is smooth. Snapshots follow steps 0, 7, 13 and 19.
STEADY = dict(images=[0, 1], optimizer={**SGD, "lr": 1e-4})


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    for setting in SHORT:
        monkeypatch.setattr(*setting)


def optimizer_of(runner):
    return runner.optimizer if V2 else runner.optim_wrapper.optimizer


def spoil(runner, batch):
    """Leave the weights finite, and the loss far up."""
    for parameter in faults.detector(runner).bbox_head.parameters():
        parameter.data.mul_(30)


def schedule(lrs):
    """Set the learning rate as a scheduler would, from a function of the step."""

    def apply(runner, batch):
        for group in optimizer_of(runner).param_groups:
            group["lr"] = lrs(runner.iter + 1)

    return At(range(999), apply)


def watching_lrs():
    """Note the lr of each step by its effect, as plain SGD moves a weight by lr x gradient."""

    def watch(runner, batch):
        def step(stock):
            weight = faults.first_conv(runner).weight
            before, gradient = weight.detach().double(), weight.grad.double()
            stock()
            hook.lrs[runner.iter + 1] = float((before - weight).norm() / gradient.norm())

        patch = Wrap(optimizer_of(runner), "step", step)
        patch.apply()
        return patch

    hook = At(range(999), watch)
    hook.lrs = {}
    return hook


def told(run):
    return [(f["code"], f["action"], f["step"]) for f in run.findings if f["action"] != "skip"]


def test_by_default_a_collapse_is_one_suspicion_and_the_run_is_left_as_it_is(run):
    settings = dict(STEADY, iterations=32, save_every=8)
    guarded = run([At(20, spoil), GUARD], **settings).train()
    assert differences(guarded, run([At(20, spoil)], **settings).train()) == []
    assert told(guarded) == [("collapse", "none", 25)] and not guarded.poisoned
    message = guarded.logged()[0]
    assert "began near step 20" in message and "only a suspicion" in message
    assert not guarded.findings[0]["facts"].get("confirmed")
    assert "learning rate" not in message  # a hook did this
    assert "iter_16.pth with load_from" in message and "rollback=True" in message


@pytest.mark.torch_new
def test_a_healthy_run_is_untouched_by_snapshots(run):
    settings = dict(STEADY, iterations=15, ema=True)
    guarded = run([ROLLBACK], **settings).train()
    assert guarded.logged() == [] and differences(guarded, run([], **settings).train()) == []


@pytest.mark.torch_new
@pytest.mark.parametrize("settings", [{}, dict(window=2)], ids=["plain", "accumulation"])
def test_all_state_goes_back_to_before_it_began(settings, run):
    states = {}

    def note(runner, batch):
        states[runner.iter] = copy.deepcopy(guarded.state)

    hooks = [At([20, 26], note), At(20, spoil), ROLLBACK]
    guarded = run(hooks, images=[0, 1], iterations=34, ema=not V2, **settings)
    guarded.train()
    assert told(guarded) == [("collapse", "rollback", 25)] and guarded.counters["rollbacks"] == 1
    assert "are those of step 19, 6 iterations ago" in guarded.logged()[0]
    assert any(key.startswith("optimizer.") for key in states[19])
    assert all(torch.equal(states[25][key], value) for key, value in states[19].items())


@pytest.mark.skipif(not V2, reason="on 3.x the test above has the EMA")
def test_the_average_goes_back_too(run):
    def largest(*guard):
        state = run([At(20, spoil), *guard], **STEADY, iterations=26, ema=True).train().state
        return max(value.abs().max() for key, value in state.items() if "ema_bbox_head" in key)

    assert largest(ROLLBACK) < largest() / 5


@pytest.mark.slow
def test_the_rate_is_held_down_keeps_its_decays_and_survives_a_resume(run):
    def lrs(step):
        return 1e-3 * (1 if step < 20 else 4 if step < 28 else 8) * (1 if step < 33 else 0.1)

    settings = dict(images=[0, 1], optimizer=dict(type="SGD", lr=1e-3), iterations=35)
    lrs_seen = watching_lrs()
    hooks = [schedule(lrs), lrs_seen, At(20, spoil), ROLLBACK]
    guarded = run(hooks, save_every=30, **settings).train()
    expected = {19: 1e-3, 25: 4e-3, 26: 1e-3, 28: 1e-3, 32: 1e-3, 33: 1e-4, 35: 1e-4}
    assert {step: lrs_seen.lrs[step] for step in expected} == pytest.approx(expected, rel=0.01)
    assert guarded.findings[0]["facts"]["rollback"]["config_rate"] == pytest.approx(2.5e-4)
    assert any("guard/lr_factor: 0.125" in record.getMessage() for record in guarded.records)

    lrs_seen.lrs.clear()
    resumed = run(hooks, resume=guarded.folder / "iter_30.pth", **settings).train()
    assert [lrs_seen.lrs[32], lrs_seen.lrs[33]] == pytest.approx([1e-3, 1e-4], rel=0.01)
    assert resumed.counters["rollbacks"] == 1


@pytest.mark.slow
@pytest.mark.once
def test_a_stable_rate_is_kept_once_and_then_lowered_until_the_run_stops(run):
    guarded = run([At([20, 27, 34], spoil), dict(ROLLBACK, max_rollbacks=2)], **STEADY, epochs=50)
    with pytest.raises(GuardError, match=r"(?s)stopped at a collapse.*2 rollbacks did not help"):
        guarded.train()
    first, second = (finding["facts"]["rollback"] for finding in guarded.findings[:2])
    assert [first["to"], second["to"]] == [19, 13]
    assert [first["rate"], second["rate"]] == pytest.approx([1e-4, 2.5e-5])
    assert ["optimizer.lr" in message for message in guarded.logged()[:2]] == [False, True]


@pytest.mark.slow
def test_the_statistics_survive_a_resume_and_a_collapse_from_before_it_is_only_told(run):
    settings = dict(STEADY, iterations=28)
    first = run([At(20, spoil), GUARD], save_every=22, **settings).train()
    checkpoint = first.folder / "iter_22.pth"
    assert "mmguard." not in repr(load(checkpoint)["meta"]["mmguard"])
    assert told(run(resume=checkpoint, **settings).train()) == told(first) != []
    resumed = run([ROLLBACK], resume=checkpoint, **settings).train()
    assert told(resumed) == told(first) and not resumed.findings[0]["facts"].get("confirmed")


@pytest.mark.slow
def test_a_rate_too_high_from_the_start_is_taken_back_at_the_skip_limit(run):
    settings = dict(model="tood", optimizer={**SGD, "lr": 1.0}, iterations=16, ema=True)
    assert harm(run([], **settings))
    guarded = run([dict(ROLLBACK, diagnose=True, max_consecutive_skips=2)], **settings).train()
    taken = next(f for f in guarded.findings if f["action"] == "rollback")
    assert taken["code"] == "skip-limit" and "The weights diverged" in taken["message"]
    rollback = taken["facts"]["rollback"]
    assert (rollback["to"], rollback["config_rate"]) == (0, pytest.approx(rollback["rate"]))
    assert 0.002 < rollback["rate"] < 0.1
    assert not guarded.poisoned and guarded.counters["skipped"] < 8


@pytest.mark.slow
def test_a_mishap_in_the_warm_up_leaves_the_schedule_as_it_is(run):
    hooks = [schedule(lambda step: 1e-4 * step / 100), At(20, spoil), ROLLBACK]
    guarded = run(hooks, **STEADY, iterations=26).train()
    assert told(guarded) == [("collapse", "rollback", 25)]
    assert not any("lr_factor" in record.getMessage() for record in guarded.records)


@pytest.mark.slow
def test_in_the_warm_up_the_advice_allows_for_the_rise_to_come(run):
    hooks = [schedule(lambda step: 1e-6 if step < 20 else 1e-5), At(20, spoil), ROLLBACK]
    taken = run(hooks, **STEADY, iterations=26).train().findings[0]
    assert taken["facts"]["rollback"]["config_rate"] == pytest.approx(1e-6)
    assert "optimizer.lr from 0.0001 to 1e-06." in taken["message"]


def test_weights_that_are_not_finite_are_taken_back_at_once(run):
    def poison(runner, batch):
        faults.first_conv(runner).weight.data.fill_(faults.NAN)

    assert "[state-nonfinite]" in harm(run([At(3, poison), GUARD]))
    guarded = run([At(3, poison), ROLLBACK]).train()
    assert told(guarded) == [("state-nonfinite", "rollback", 3)] and not guarded.poisoned


def test_bad_data_is_not_rolled_back(run):
    hooks = [At(range(3, 99), faults.nan_pixel), dict(ROLLBACK, max_consecutive_skips=2)]
    guarded = run(hooks)
    assert "stopped at the limit" in harm(guarded)
    assert guarded.counters["rollbacks"] == 0


@pytest.mark.torch_new
@pytest.mark.skipif(not (V2 or hasattr(torch.amp, "GradScaler")), reason="make test-new, test-2x")
def test_the_loss_scale_goes_back(run):
    scales = {}
    note = At(range(99), lambda runner, _: scales.update({runner.iter: guarded.scaler.get_scale()}))
    scaling = dict(init_scale=4.0, growth_interval=4)
    guarded = run([At(20, spoil), note, ROLLBACK], **STEADY, iterations=26, loss_scale=scaling)
    guarded.train()
    assert scales[25] == scales[19] < scales[24]


def test_a_snapshot_that_fails_costs_a_warning(run, monkeypatch):
    monkeypatch.setattr(Snapshot, "__init__", lambda *_: faults.exhaust_memory())
    guarded = run([ROLLBACK], **STEADY, iterations=9).train()
    (warning,) = guarded.logged()
    assert "cannot take a snapshot" in warning


def lose_boxes(runner, batch):
    for place in (0, 1):
        if V2:
            for column in (batch["gt_bboxes"].data[0], batch["gt_labels"].data[0]):
                column[place] = column[place][:0]
        else:
            sample = batch["data_samples"][place]
            sample.gt_instances = sample.gt_instances[:0]


def test_a_box_loss_of_zero_from_the_start_is_told_with_its_cause(run):
    guarded = run([At(range(99), lose_boxes), ROLLBACK], epochs=2).train()
    assert told(guarded) == [("no-positives", "none", 7)]
    assert "No batch has had a box" in guarded.logged()[0]
    model = small_model("ssd")
    model["train_cfg"]["assigner"].update(pos_iou_thr=1.0, min_pos_iou=1.0)
    assert "assigner matches none" in run(model=model, epochs=2).train().logged()[0]


def test_a_stretch_of_images_without_boxes_is_no_collapse(run):
    assert run([At(range(9, 99), lose_boxes), GUARD], **STEADY, iterations=20).train().codes == []


def on_two_ranks(rank, folder, root):
    for setting in SHORT:
        setattr(*setting)

    hooks = [*[At(20, spoil)] * rank, ROLLBACK]  # the other rank cannot see it by itself
    settings = dict(images=range(4), optimizer={**SGD, "lr": 1e-7}, epochs=28)
    guarded = make_run(folder, root, hooks, **settings).train()
    return told(guarded), faults.first_conv(guarded.runner).weight.detach()


@pytest.mark.slow
def test_ranks_share_the_statistics_and_go_back_together(tmp_path, clean):
    first, second = launch(2, tmp_path, on_two_ranks, clean)
    assert first.value[0] == [("collapse", "rollback", 25)]
    assert torch.equal(first.value[1], second.value[1])
