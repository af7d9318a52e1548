"""The schedule as it will run, and the learning rate against its recipe."""

import re
from contextlib import suppress

import pytest

from mmguard import GuardError
from mmguard.config.dialects import Schedule
from mmguard.config.rules.learning_rate import Recipe, check_rate
from tests.check.helpers import ERROR, HOOK, NOTE, WARNING, fixed, only_3x
from tests.support.common import V2, Hook
from tests.support.detectors import FILES, STOCK
from tests.support.projects import SETUP

EXPERIMENTS = ()
KEY, QUICK = SETUP.dialect.scheduler_key, ["--quick"]
WARMUP = dict(type="LinearLR", start_factor=0.001, by_epoch=False, end=8)
STEPS = dict(type="MultiStepLR", milestones=[2, 3])
SCHEDULES = [
    [WARMUP, STEPS],
    [WARMUP, dict(type="CosineAnnealingLR", begin=2, end=4, T_max=2, convert_to_iter_based=True)],
    [dict(type="OneCycleLR", eta_max=0.01, total_steps=24, by_epoch=False)],
    [dict(WARMUP, end=3), dict(STEPS, by_epoch=False, begin=9, milestones=[4, 7])],
]
if V2:
    LINEAR = dict(warmup="linear", warmup_iters=8, warmup_ratio=0.001)
    SCHEDULES = [
        dict(LINEAR, policy="step", step=[2, 3]),
        dict(LINEAR, policy="CosineAnnealing", min_lr=0, by_epoch=False),
        dict(policy="OneCycle", max_lr=0.01),
        dict(policy="cyclic", target_ratio=(2, 0.1)),
    ]


class Rates(Hook):
    def __init__(self):
        self.seen = []

    def __deepcopy__(self, memo):
        return self

    def before_train_iter(self, runner, *args, **kwargs):
        self.seen.append((runner.optimizer if V2 else runner.optim_wrapper).param_groups[0]["lr"])


def real_rates(recipe, *hooks):
    rates = Rates()
    return recipe.launch(*hooks, rates).train(), rates.seen


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_peak_and_the_end_are_those_of_the_real_run(recipe, schedule):
    recipe.set_epochs(4)
    recipe.config[KEY] = schedule
    recipe.own = "evaluation = dict(interval=9)" if V2 else "train_cfg = dict(val_interval=9)"
    result, (run, rates) = recipe.check(*QUICK), real_rates(recipe, HOOK)
    (step,) = (step for step in result.report["steps"] if step.startswith("The learning rate"))
    peak, when, end = re.search(
        r"at (\S+) at iteration (\d+).* ends at (\S+) after 24", step
    ).groups()
    assert (peak, end) == (f"{max(rates):.3g}", f"{rates[-1]:.3g}")
    assert rates[int(when) - 1] == pytest.approx(max(rates))
    assert result.found == [] == run.codes
    assert rates == real_rates(recipe)[1]


def test_a_warmup_that_counts_epochs(recipe):
    recipe.set_epochs(3)
    slow = dict(policy="fixed", warmup="linear", warmup_iters=500, warmup_ratio=0.001)
    wrong = (
        dict(slow, warmup_by_epoch=True)
        if V2
        else [dict(type="LinearLR", start_factor=0.001, end=500)]
    )
    recipe.config[KEY] = wrong
    run, rates = real_rates(recipe, HOOK)
    says = f"peaks at {max(rates):.3g}"
    assert max(rates) < 0.01 * 0.005 and says in run.said("lr-schedule")
    fixed(recipe, (ERROR, "lr-schedule"), says=says, arguments=QUICK)


@pytest.mark.filterwarnings("error:Seems like `optimizer.step")
def test_a_warmup_longer_than_the_run(recipe):
    slow = dict(policy="fixed", warmup="linear", warmup_iters=1000, warmup_ratio=0.001)
    recipe.config[KEY] = slow if V2 else [dict(WARMUP, end=1000)]
    assert recipe.check(*QUICK).found == [(NOTE, "lr-schedule")]  # a run to see that it starts
    run = recipe.launch(HOOK).train()
    assert run.logged() == [] and run.said("lr-schedule")
    recipe.set_epochs(40)
    fixed(recipe, (WARNING, "lr-schedule"), says="reaches only 24.0%", arguments=QUICK)


@pytest.mark.parametrize("epochs, found", [(12, []), (100, [WARNING]), (7, [])])
def test_milestones_of_another_length_of_run(recipe, epochs, found):
    recipe.config[KEY] = (
        dict(policy="step", step=[8, 11]) if V2 else [dict(STEPS, milestones=[8, 11])]
    )
    recipe.set_epochs(epochs)
    assert recipe.check(*QUICK).found == [(severity, "lr-schedule") for severity in found]
    if found:
        fixed(recipe, (WARNING, "lr-schedule"), says="for 89% of the run", arguments=QUICK)


def test_a_scheduler_that_inherits_anothers_argument(recipe):
    recipe.config[KEY] = dict(policy="step", step=[8]) if V2 else dict(STEPS)
    other = dict(policy="CosineAnnealing", min_lr=0) if V2 else dict(type="CosineAnnealingLR")
    recipe.own = f"{KEY} = {other!r}"
    fixed(recipe, (ERROR, "lr-schedule"), says="unexpected keyword argument", arguments=QUICK)


def rate(lr, kind="SGD", batch=2, gpus=None, recipe=("faster_rcnn_1x.py", 0.02, 2), detr=False):
    name, usual, its_batch = recipe
    base = Recipe(name, Schedule("optimizer", dict(type=kind, lr=usual), its_batch, 16, False))
    schedule = Schedule("optimizer", dict(type=kind, lr=lr), batch, 16, False, gpus)
    return list(check_rate(schedule, base if name else None, detr))


@pytest.mark.parametrize("lr", [1e-7, 1e-5, 0.02, 0.05, 0.4, 3])
@pytest.mark.parametrize("name", ["faster_rcnn_1x.py", ""])
def test_every_wrong_rate_leads_to_the_same_right_one(lr, name):
    (found,) = rate(lr, gpus=1, recipe=(name, 0.02, 2))
    assert found.severity == (NOTE if lr == 0.02 else WARNING)
    assert found.config_fixes[0].changes == {"optimizer.lr": 0.0025} and rate(0.0025, gpus=1) == []


def test_rates_that_are_fine():
    assert (
        rate(0.02)
        == rate(0.02, gpus=8)
        == rate(0.005)
        == rate(2.5e-4)
        == rate(0.16, batch=16, gpus=8)
        == []
    )
    for lr in (1e-5, 1e-4, 4e-4):
        assert rate(lr, "AdamW", recipe=("dino_8xb2-12e.py", 1e-4, 2)) == []


@pytest.mark.parametrize("name", ["dino_8xb2-12e.py", ""])
def test_adamw_at_a_hundred_times_the_recipe(name):
    (found,) = rate(1e-2, "AdamW", recipe=(name, 1e-4, 2), detr=True)
    assert found.severity == WARNING and found.config_fixes[0].changes["optimizer.lr"] <= 2e-4


@only_3x
def test_the_recipe_is_the_stock_config_and_its_name_gives_the_batch(recipe):
    file = recipe.root / "own.py"
    settings = {key: value for key, value in recipe.settings().items() if "dataloader" in key}
    settings.update(
        optim_wrapper=dict(optimizer=dict(lr=0.045)), _base_=str(STOCK / FILES["rtmdet"])
    )
    file.write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    recipe.save = lambda: file
    said = recipe.check("--quick", "--gpus", "2").text("learning-rate")
    assert (
        "rtmdet_l_8xb32-300e_coco.py has 0.004 for batches of 256" in said and "2 GPUs is 4" in said
    )


def test_a_rate_that_learns_nothing(recipe):
    recipe.own = (
        "optimizer = dict(lr=1e-7)" if V2 else "optim_wrapper = dict(optimizer=dict(lr=1e-7))"
    )
    assert "learn almost nothing" in recipe.launch(HOOK).train().said("learning-rate")
    fixed(recipe, (WARNING, "learning-rate"), says="has 0.005 for batches of 2", arguments=QUICK)


def test_a_run_that_diverges_is_advised_no_higher_rate_than_at_its_start(recipe):
    recipe.own = (
        "optimizer = dict(lr=1e6)" if V2 else "optim_wrapper = dict(optimizer=dict(lr=1e6))"
    )
    run = recipe.launch(dict(HOOK, diagnose=True))
    with suppress(GuardError):
        run.train()
    assert "lr=0.005" in run.said("learning-rate")
    advised = {
        value for one in run.findings for fix in one["fixes"] for value in fix["changes"].values()
    }
    assert advised == {0.005}


def test_a_base_with_an_absurd_rate_is_no_reference():
    def found(base):
        own = Schedule("optimizer", dict(type="SGD", lr=0.29), 4, None, False)
        recipe = Recipe("saved.py", own._replace(optimizer=dict(type="SGD", lr=base)), False)
        return [finding.code for finding in check_rate(own, recipe, is_detr=False)]

    assert found(10) == ["learning-rate"] and found(0.2) == []
