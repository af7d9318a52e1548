"""The check suggests a speed-up only where it has measured one, and knows the fast metric."""

import sys

import pytest

from mmguard.check.rules import speed_ups
from tests.check.helpers import ERROR, HOOK, NOTE, WARNING, only_3x
from tests.support.recipes import Oracle

pytestmark = only_3x
EXPERIMENTS = "speed_ups", "metric", "dry_run"
FAST = "val_evaluator = dict(type='FastCocoMetric')\n"


@pytest.fixture
def times(monkeypatch, recipe):
    """Each variant really runs, but its time is the next one of this list."""
    given = []

    def seconds(work):
        work()
        return given.pop(0)

    monkeypatch.setattr(speed_ups, "_seconds", seconds)
    monkeypatch.setattr(speed_ups, "_MANY_IMAGES", 12)
    recipe.own = "optim_wrapper = dict(paramwise_cfg=dict(norm_decay_mult=0))\n"
    return given


def test_both_are_suggested_and_can_be_pasted(recipe, times):
    times += [0.05, 0.01, 0.05, 0.01]
    result = recipe.check()
    assert result.found == [(NOTE, "speed-up")] * 2 and not times
    pasted = "".join(finding["paste"] for finding in result.findings)
    assert "FastCocoMetric" in pasted and "MergedGroupsConstructor" in pasted
    after = recipe.follow(result)
    assert after.found == [] and any(" 1.000 " in step for step in after.report["steps"])
    assert recipe.launch(HOOK, Oracle(recipe.truth)).train().score == 1


def test_a_small_gain_is_not_suggested(recipe, times):
    times += [0.05, 0.049, 0.0009, 0.0001]
    assert recipe.check().found == [] and not times


def test_nothing_is_timed_where_it_cannot_be_used(recipe, times, monkeypatch):
    monkeypatch.setitem(sys.modules, "hotcoco", None)
    recipe.config["resume"] = True
    times += [1, 0, 1, 0]
    assert (NOTE, "speed-up") not in recipe.check().found and len(times) == 4


def test_the_fast_metric_without_its_library(recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "hotcoco", None)
    recipe.own = FAST
    result = recipe.check()
    assert result.found == [(ERROR, "metric-error")] and "pip install" in result.text(
        "metric-error"
    )


@pytest.mark.slow
def test_the_fast_metric_gets_the_findings_of_stock(recipe):
    recipe.boxes[0]["id"] = 0
    recipe.own = "default_hooks = dict(checkpoint=dict(type='CheckpointHook', save_best='auto'))\n"
    recipe.config["val_evaluator"] = dict(recipe.settings()["val_evaluator"], classwise=True)
    stock, in_hook = recipe.check(), recipe.launch(HOOK).train().codes
    assert {(WARNING, "metric-ceiling"), (WARNING, "save-best")} <= set(stock.found)
    recipe.own += FAST
    fast = recipe.check()
    assert fast.found == stock.found and fast.text("metric-ceiling") == stock.text("metric-ceiling")
    assert recipe.launch(HOOK).train().codes == in_hook != []
