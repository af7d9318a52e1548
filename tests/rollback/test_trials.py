"""A rise of the loss is a collapse only if a trial shows that the weights are at fault."""

import logging

import pytest

from mmguard.rollback import trials
from mmguard.training.observers import collapse as collapse_watch
from tests.rollback.test_rollback import (  # noqa: F401
    ROLLBACK,
    STEADY,
    schedule,
    short_spans,
    spoil,
    told,
)
from tests.support import changes, faults
from tests.support.common import GUARD, SGD, At
from tests.support.detectors import small_model
from tests.support.generations import make_run
from tests.support.ranks import launch
from tests.support.records import differences, harm

pytestmark = [pytest.mark.mmdet2, pytest.mark.slow]
UPSET = 3
LOUD = changes.ramp_box_weight(19, 20, 20)


def levels_taken(run):
    return [message for message in run.logged(logging.INFO) if "its new level" in message]


def weigh_by_a_buffer(runner, batch):
    """A snapshot holds this weight too, and must not bring it into a trial."""
    head = faults.detector(runner).bbox_head
    if runner.iter == 0:
        head.register_buffer("weight", next(head.parameters()).new_ones(()))
    head.weight.fill_(1 if runner.iter < 19 else 20)
    return changes.weigh_box_loss(head, lambda: head.weight)


def other_labels(runner, batch):
    for labels in changes.labels_of(batch):
        labels.copy_((labels + 1) % 3)


# It learns its one batch, and then stands still: the loss stays wherever a change puts it.
LEARNED = schedule(lambda step: 0.005 if step < 10 else 1e-8)
CHANGES = {
    "a step": LOUD,
    "a ramp": changes.ramp_box_weight(16, 24, 20),
    "a weight of 0": changes.ramp_box_weight(19, 20, 0),
    "a weight in a buffer": At(range(99), weigh_by_a_buffer),
    "other data": At(range(20, 99), other_labels),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_objective_is_the_new_level(change, run):
    hooks, settings = [LEARNED, CHANGES[change]], dict(STEADY, iterations=30)
    guarded = run([*hooks, ROLLBACK], **settings).train()
    assert guarded.logged() == [] and levels_taken(guarded)
    assert differences(guarded, run(hooks, **settings).train()) == []


@pytest.mark.once
def test_by_default_such_a_change_costs_one_warning_and_never_stops_the_run(run):
    guarded = run([LEARNED, LOUD, dict(GUARD, on_fault="raise")], **STEADY, iterations=30).train()
    assert told(guarded) == [("collapse", "none", 29)]


@pytest.mark.once
def test_a_collapse_at_the_time_of_a_change_is_still_rolled_back(run):
    guarded = run([LOUD, At(20, spoil), ROLLBACK], **STEADY, iterations=26).train()
    assert told(guarded) == [("collapse", "rollback", 25)]


def test_a_resume_on_other_data(run):
    settings = dict(images=[0, 1], optimizer=SGD)
    first = run([ROLLBACK], **settings, iterations=20, save_every=20).train()
    settings.update(images=[4, 5], iterations=32, resume=first.folder / "iter_20.pth")
    hook = At(range(99), other_labels)
    guarded = run([hook, ROLLBACK], **settings).train()
    assert guarded.logged() == [] and levels_taken(guarded)
    assert differences(guarded, run([hook], **settings).train()) == []


@pytest.mark.parametrize(("unfreezes", "actions"), [(True, []), (False, ["rollback"])])
def test_unfrozen_layers_may_cost_a_rise_for_a_while(unfreezes, actions, run):
    def upset(runner, batch):
        for parameter in faults.detector(runner).bbox_head.reg_convs.parameters():
            parameter.data.mul_(UPSET)

    model = small_model("ssd")
    model["backbone"]["frozen_stages"] = 1
    hooks = [LEARNED, At(20, upset), *[changes.unfreeze(20)] * unfreezes, ROLLBACK]
    guarded = run(hooks, model=model, **STEADY, iterations=30).train()
    assert [finding["action"] for finding in guarded.findings] == actions
    assert bool(levels_taken(guarded)) == unfreezes


@pytest.mark.once
def test_a_rollback_in_the_last_iteration_leaves_a_better_model(run):
    def largest(*guard):
        state = run([At(20, spoil), *guard], **STEADY, iterations=25).train().state
        return max(value.abs().max() for key, value in state.items() if "bbox_head" in key)

    assert largest(ROLLBACK) < largest() / 10


def test_batches_that_fail_under_earlier_weights_too_are_not_rolled_back(run):
    hooks = [At(range(16, 99), faults.nan_activations), dict(ROLLBACK, max_consecutive_skips=2)]
    guarded = run(hooks, **STEADY, iterations=30)
    assert "the earlier weights fail on these batches too" in harm(guarded)
    assert guarded.counters["rollbacks"] == 0


def blind(runner, batch):
    """What too high a learning rate leaves, without its jump in the loss: no features."""
    backbone = faults.detector(runner).backbone
    for name, parameter in backbone.named_parameters():
        parameter.data.mul_(0 if name.endswith("weight") else 1)


@pytest.fixture
def early_look(monkeypatch):
    monkeypatch.setattr(collapse_watch, "FIRST_INSPECTION", 8)
    monkeypatch.setattr(trials, "RELEARNING_STEPS", 20)


@pytest.mark.usefixtures("early_look")
@pytest.mark.parametrize(("iterations", "action"), [(30, "rollback"), (12, "none")])
def test_a_run_that_ignores_its_images_starts_again_unless_it_is_nearly_over(
    iterations, action, run
):
    settings = dict(images=[0, 1], optimizer={**SGD, "lr": 0.02}, iterations=iterations)
    guarded = run([At(2, blind), ROLLBACK], **settings).train()
    assert told(guarded) == [("collapse", action, 9)]
    message = guarded.logged()[0]
    assert "has learned nothing" in message and "optimizer.lr from 0.02 to 0.0013" in message
    assert ("not rolled back" in message) == (action == "none")


@pytest.mark.usefixtures("early_look")
@pytest.mark.parametrize("lr", [1e-7, 0.005], ids=["slow", "quick"])
def test_a_run_that_learns_is_left_as_it_is_by_the_look(lr, run):
    settings = dict(images=[0, 1], optimizer={**SGD, "lr": lr}, iterations=10, ema=True)
    guarded = run([ROLLBACK], **settings).train()
    assert guarded.logged() == [] and differences(guarded, run([], **settings).train()) == []


def change_on_two_ranks(rank, folder, root):
    from tests.rollback.test_rollback import SHORT

    for setting in SHORT:
        setattr(*setting)
    hooks = [LEARNED, *[changes.ramp_box_weight(19, 20, 40)] * rank, ROLLBACK]
    settings = dict(images=range(4), optimizer={**SGD, "lr": 1e-7}, epochs=30)
    guarded = make_run(folder, root, hooks, **settings).train()
    return guarded.logged(), len(levels_taken(guarded))


def test_ranks_take_a_new_level_together(tmp_path, clean):
    outcomes = launch(2, tmp_path, change_on_two_ranks, clean, patience=60)
    assert [outcome.value for outcome in outcomes] == [([], 1), ([], 0)]
