"""The tests that both generations of MMDetection pass, with Detectron2's detectors."""

import logging
import re

import pytest
import torch

from mmguard import GuardError
from mmguard.demo.drawn import CLASSES
from tests.distributed import test_ranks as ranks
from tests.rollback import test_rollback as rollback
from tests.support import faults
from tests.support.common import GUARD, At
from tests.support.generations import make_run
from tests.support.ranks import launch
from tests.support.records import differences, harm, load, nonfinite
from tests.training import test_amp as amp
from tests.training import test_oom as oom
from tests.training import test_training as training

test_too_many_skips = training.test_too_many_skips_stop_with_clean_weights
test_raise = training.test_raise_stops_at_the_first_fault_with_clean_state
test_other_errors = training.test_other_errors_pass_through_with_the_files_in_the_log
test_given_twice = training.test_the_hook_by_its_scoped_name_and_given_twice
test_a_drop_is_exact = training.test_a_drop_is_exact
test_a_head_that_grows = training.test_a_head_that_grows
test_memory_keeps_running_out = oom.test_when_it_keeps_happening_the_stop_says_what_to_lower
test_an_overflow_is_no_fault = amp.test_on_fault_raise_lets_an_overflow_pass
test_weights_that_are_not_finite = rollback.test_weights_that_are_not_finite_are_taken_back_at_once
test_bad_data_is_not_rolled_back = rollback.test_bad_data_is_not_rolled_back


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("retinanet", dict(ema=True, loss_scale=amp.DYNAMIC)),
        ("mask_rcnn", dict(validate=CLASSES, workers=2)),
        ("cascade_rcnn", dict(save_every=2)),
    ],
)
def test_healthy_run_is_untouched(model, settings, run):
    guarded = run(model=model, clip=35, **settings).train()
    assert guarded.logged() == [] and not (guarded.folder / "mmguard").exists()
    assert guarded.logged(logging.INFO)[0].endswith("NUM_CLASSES is 3, so labels run 0 to 2")
    assert differences(guarded, run([], model=model, clip=35, **settings).train()) == []
    assert not {"run_step", "after_train"} & set(vars(guarded.runner))
    assert "forward" not in vars(guarded.runner.model)


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (faults.nan_pixel, "input-nonfinite"),
        (faults.nan_activations, "loss-nonfinite"),
        (faults.nan_gradient, "grad-nonfinite"),
        (faults.scale_gradient(1e25), "grad-nonfinite"),
        (faults.scale_activations(1e20), "buffer-nonfinite"),
    ],
)
def test_skip_is_exact(fault, code, run, clean):
    training.test_skip_is_exact("retinanet", fault, code, run, clean)


def test_proposals_that_are_not_finite_are_skipped(run, clean):
    """Its samplers draw no random number before that point, so this is exact too."""
    training.test_skip_is_exact(
        "faster_rcnn", nan_and_the_same_draws, "forward-numeric", run, clean
    )


def nan_and_the_same_draws(runner, batch):
    """A skip leaves the random numbers drawn, and the RPN samples its anchors before it raises."""
    handle, state = faults.nan_activations(runner, batch), torch.get_rng_state()
    remove = handle.remove
    handle.remove = lambda: (remove(), torch.set_rng_state(state))
    return handle


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_out_of_memory(stage, run, clean):
    fault = oom.IN_FORWARD if stage == "forward" else faults.in_backward(faults.exhaust_memory)
    oom.test_the_batch_is_skipped_and_described(fault, stage, 1, run, clean)


@pytest.mark.parametrize("clip", [None, 35])
def test_an_overflow_is_the_scalers(clip, run):
    hooks, settings = [At(1, amp.overflow)], dict(loss_scale=amp.DYNAMIC, clip=clip)
    bad = [*hooks, At([3, 6], faults.nan_activations)]
    assert "Loss became infinite or NaN" in harm(run(bad, **settings))
    reference = run(hooks, images=training.without(3, 6), **settings).train()
    guarded = run([*bad, GUARD], **settings).train()
    assert differences(guarded, reference) == [] and amp.overflows(guarded) == 1
    assert guarded.scaler.state_dict() == reference.scaler.state_dict()
    assert guarded.scaler.get_scale() == 2**15


def test_a_resume_keeps_the_counters(run):
    """Here the hook is registered after ``resume_or_load``."""
    length = dict(iterations=12, save_every=6)
    training.test_a_resume_keeps_the_counters(length, "model_0000005.pth", run)


def spoil_the_update(runner, batch):
    runner.optimizer.state[faults.first_conv(runner).weight]["exp_avg"].fill_(float("inf"))


def test_no_checkpoint_is_poisoned_or_lost(run):
    def spoilt(file):
        return nonfinite(load(file)["model"])

    settings = dict(iterations=6, save_every=3, keep=1)
    assert all(map(spoilt, run([At(6, spoil_the_update)], **settings).train().folder.glob("*.pth")))
    guarded = run([At(6, spoil_the_update), GUARD], **settings)
    with pytest.raises(GuardError, match="a checkpoint, which was not written"):
        guarded.train()
    (file,) = guarded.folder.glob("*.pth")
    assert not spoilt(file) and "mmguard." not in repr(load(file)["mmguard"])


def test_a_checkpoint_right_after_a_numeric_fault_pushes_no_older_one_out(run):
    def kept(iteration):
        hooks = [At(iteration, faults.nan_gradient), GUARD]
        folder = run(hooks, iterations=4, save_every=2, keep=1).train().folder
        return sorted(path.name for path in folder.glob("model_0*"))

    assert kept(4) == ["model_0000001.pth", "model_0000003.pth"]
    assert kept(3) == ["model_0000003.pth"]


@pytest.mark.parametrize("ddp", [{}, dict(find_unused_parameters=True)], ids=str)
def test_two_ranks(ddp, tmp_path, clean):
    ranks.test_two_ranks("retinanet", ddp, tmp_path, clean)


def spoil(runner, batch):
    for parameter in faults.detector(runner).head.parameters():
        parameter.data.mul_(30)


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr(rollback, "spoil", spoil)
    for setting in rollback.SHORT:
        monkeypatch.setattr(*setting)


def test_all_state_goes_back(run, short_spans):
    rollback.test_all_state_goes_back_to_before_it_began({}, run)


def test_the_loss_scale_goes_back(run, short_spans):
    rollback.test_the_loss_scale_goes_back(run)


def test_snapshots_leave_a_healthy_run_untouched(run, short_spans):
    rollback.test_a_healthy_run_is_untouched_by_snapshots(run)


def test_a_collapse_is_suspected_or_confirmed_by_trials_that_leave_no_trace(run, short_spans):
    settings = dict(rollback.STEADY, iterations=28, save_every=8)
    guarded, stock = (run([At(20, spoil), *g], **settings).train() for g in ([GUARD], []))
    assert differences(guarded, stock) == [] and rollback.told(guarded) == [
        ("collapse", "none", 25)
    ]
    assert "model_0000015.pth as MODEL.WEIGHTS" in guarded.logged()[0]
    tried = run([At(20, spoil), rollback.ROLLBACK], **settings).train()
    assert rollback.told(tried) == [("collapse", "rollback", 25)]
    anchors = [r.runner.storage.history("num_pos_anchors").values() for r in (tried, stock)]
    assert anchors[0] == anchors[1]


def test_an_lr_that_is_too_high_is_rolled_back_and_named(run):
    settings = dict(model="faster_rcnn", optimizer=dict(type="SGD", lr=50.0), iterations=14)
    # Which of Detectron2's two checks meets the first NaN depends on the CPU's rounding.
    assert re.search("Loss became infinite or NaN|Training has diverged", harm(run([], **settings)))
    guard = dict(GUARD, rollback=True, max_consecutive_skips=2)
    guarded = run([guard], **settings).train()
    taken = next(f for f in guarded.findings if f["action"] == "rollback")
    assert "lower SOLVER.BASE_LR from 50 to" in taken["message"] and not guarded.poisoned


def stop_at_a_checkpoint(rank, folder, root):
    make_run(folder, root, [At(2, spoil_the_update), GUARD], iterations=6, save_every=2).train()


def test_a_stop_of_the_rank_that_saves_ends_the_other(tmp_path, clean):
    for outcome in launch(2, tmp_path, stop_at_a_checkpoint, clean):
        assert outcome.exit_code == 1 and "a checkpoint, which was not written" in outcome.value
