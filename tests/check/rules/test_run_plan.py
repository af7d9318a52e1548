"""Whether a run ends as planned: its epochs, its switches, and the checkpoint that it keeps."""

import pytest

from tests.check import loaders
from tests.check.helpers import ERROR, HOOK, NOTE, WARNING, fixed, only_3x
from tests.support.common import V2
from tests.support.fixed import Fixed
from tests.support.projects import SETUP

EXPERIMENTS = ()
QUICK = ["--quick"]


def sampler(settings, split="train"):
    return f"{split}_dataloader = dict(sampler=dict(_delete_=True, **{settings!r}))"


@only_3x
@pytest.mark.parametrize("split", ["train", "val"])
def test_an_infinite_sampler_in_a_loop_that_waits_for_its_end(recipe, split):
    recipe.own = sampler(dict(type="InfiniteSampler"), split)
    result = fixed(recipe, (ERROR, "epoch-endless"), says="Use DefaultSampler", arguments=QUICK)
    assert split == "val" or not any("ends at" in step for step in result.report["steps"])


@only_3x
def test_an_infinite_sampler_in_a_loop_that_counts_iterations(recipe):
    recipe.config["train_cfg"] = dict(by_epoch=False, max_iters=4)
    recipe.own = sampler(dict(type="InfiniteSampler"))
    assert recipe.check().found == []


@only_3x
def test_a_sampler_of_the_users_is_drawn_past_its_length(recipe):
    recipe.own = sampler(dict(type=loaders.RepeatingSampler.__name__, times=3))
    assert recipe.check().found == []
    recipe.own = sampler(dict(type=loaders.RepeatingSampler.__name__, times=10**9))
    fixed(recipe, (ERROR, "epoch-endless"), says="has a length of 12, but still draws")


def cut_recipe(recipe, epochs, warmup=200):
    """A schedule for 300 epochs, as RTMDet's on 3.x and with YOLOX's switch on 2.x."""
    recipe.set_epochs(epochs)
    if V2:
        recipe.config["lr_config"] = dict(
            policy="step", step=[200, 275], warmup="linear", warmup_iters=warmup
        )
        recipe.hooks = [dict(type="YOLOXModeSwitchHook", num_last_epochs=50)]
        return
    cosine = dict(type="CosineAnnealingLR", begin=150, end=300, T_max=150)
    recipe.config["param_scheduler"] = [
        dict(type="LinearLR", start_factor=1e-5, by_epoch=False, end=warmup),
        dict(cosine, convert_to_iter_based=True),
    ]
    later = recipe.train["pipeline"]
    recipe.hooks = [dict(type="PipelineSwitchHook", switch_epoch=280, switch_pipeline=later)]


def test_a_recipe_that_was_cut_short(recipe):
    cut_recipe(recipe, 300)
    assert recipe.check(*QUICK).found == []
    cut_recipe(recipe, 45)
    result = fixed(recipe, (WARNING, "schedule-cut"), says="warmup takes 74%", arguments=QUICK)
    text = result.text("schedule-cut")
    assert "before the learning rate has decayed" in text and "no switch falls within" in text


def test_fix_scales_it_to_the_run(recipe):
    cut_recipe(recipe, 45)
    done = Fixed(recipe, *QUICK)
    assert done.result.found == []
    config = SETUP.read_config(str(done.config))
    if V2:
        assert (config.lr_config.warmup_iters, config.lr_config.step) == (27, [30, 41])
        assert config.custom_hooks[0].num_last_epochs == 3
    else:
        warmup, cosine = config.param_scheduler
        assert (warmup.end, cosine.begin, cosine.end) == (27, 22, 45)
        assert config.custom_hooks[0].switch_epoch == 42


def test_a_short_warmup_without_a_decay_is_only_a_note(recipe):
    cut_recipe(recipe, 45, warmup=20)
    recipe.hooks = []
    assert recipe.check(*QUICK).found == [(NOTE, "lr-schedule")]


@only_3x
def test_save_best_auto_with_a_score_for_each_class(recipe):
    recipe.own = "default_hooks = dict(checkpoint=dict(type='CheckpointHook', save_best='auto'))"
    assert recipe.check(*QUICK).found == []
    recipe.own += "\nval_evaluator = dict(classwise=True)"
    run = recipe.launch(HOOK).train()
    (saver,) = (hook for hook in run.runner.hooks if hasattr(hook, "key_indicators"))
    assert saver.key_indicators == ["coco/disc_precision"] and run.codes == ["save-best"]
    assert "coco/bbox_mAP" in run.scores
    fixed(recipe, (WARNING, "save-best"), says="'coco/bbox_mAP'", arguments=QUICK)
