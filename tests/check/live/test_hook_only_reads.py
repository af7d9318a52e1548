"""In a healthy run the hook calls none of the user's code, and its own trouble stays small."""

import functools
import gc
import random
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from mmdet.datasets import CocoDataset
from mmdet.models.detectors import BaseDetector

from tests.check.helpers import HOOK, only_2x, only_3x
from tests.support import faults
from tests.support.common import GUARD, V2, At
from tests.support.detectors import small_model
from tests.support.projects import SETUP
from tests.support.recipes import Oracle
from tests.support.records import differences

if V2:
    from mmdet.core import EvalHook
    from mmdet.datasets.pipelines import LoadImageFromFile, Resize

    WATCHED = {
        CocoDataset: "__getitem__ get_ann_info _parse_ann_info load_annotations evaluate",
        LoadImageFromFile: "__call__",
        Resize: "__call__",
        BaseDetector: "forward",
        SETUP.Config: "_file2dict",
    }
else:
    from mmcv.transforms import LoadImageFromFile
    from mmdet.datasets.transforms import Resize
    from mmdet.evaluation import CocoMetric
    from mmengine.runner import EpochBasedTrainLoop, Runner, ValLoop

    WATCHED = {
        CocoDataset: "__getitem__ get_data_info parse_data_info load_data_list full_init",
        LoadImageFromFile: "transform",
        Resize: "transform",
        BaseDetector: "forward",
        CocoMetric: "process compute_metrics",
        Runner: "build_val_loop build_test_loop",
        SETUP.Config: "_file2dict",
    }


@pytest.fixture
def calls(monkeypatch):
    """Count calls as an edit in a checkout would: the code still looks like the stock code."""
    counts = Counter()

    def count(kind, name):
        stock = getattr(kind, name)

        @functools.wraps(stock)
        def counted(*args, **kwargs):
            counts[kind.__name__, name] += 1
            return stock(*args, **kwargs)

        monkeypatch.setattr(kind, name, staticmethod(counted) if name == "_file2dict" else counted)

    for kind, names in WATCHED.items():
        for name in names.split():
            count(kind, name)
    return counts


def test_a_run_has_the_calls_the_weights_and_the_random_numbers_of_stock(recipe, calls):
    def train(*hooks):
        launch = recipe.launch(*hooks)
        calls.clear()
        launch.train()
        states = random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state()
        return launch, dict(calls), repr(states[:2]), states[2].tolist()

    recipe.config["model"] = small_model("faster_rcnn")
    recipe.train["pipeline"][0]["to_float32"] = True
    recipe.train["pipeline"].insert(2, dict(type="PhotoMetricDistortion"))
    (stock, *expected), (guarded, *found) = train(), train(GUARD)
    assert found == expected and expected[0]["CocoDataset", "__getitem__"] == 24
    assert differences(guarded, stock) == [] == guarded.logged()
    assert not any("forward" in vars(part) for part in guarded.runner.model.modules())
    assert "mmguard check CONFIG" in next(x for x in guarded.logged(0) if x.startswith("mmguard"))


def test_a_low_map_is_explained_without_a_call(recipe, calls):
    def doubled(file):
        return recipe.truth(file)[0] * 2, recipe.truth(file)[1]

    recipe.launch(Oracle(doubled)).train()
    expected = dict(calls)
    calls.clear()
    assert recipe.launch(HOOK, Oracle(doubled)).train().codes == ["low-map"] and calls == expected


@pytest.mark.parametrize("resumes", [False, True])
def test_no_tensor_of_the_checkpoint_is_kept(recipe, monkeypatch, resumes):
    file = str(recipe.launch().train().folder / "epoch_1.pth")
    resume = dict(resume_from=file) if V2 else dict(load_from=file, resume=True)
    recipe.config.update(resume if resumes else dict(load_from=file))
    recipe.set_epochs(1 + resumes)
    tensors, alive = [], []

    def load(*args, stock=torch.load, **kwargs):
        content = stock(*args, **kwargs)
        tensors.extend(map(weakref.ref, content["state_dict"].values()))
        return content

    def look(runner, batch):
        alive.append(sum(tensor() is not None for tensor in tensors))

    monkeypatch.setattr(torch, "load", load)
    gc.disable()  # a cycle must not hold it either
    try:
        recipe.launch(HOOK, At(1 + 6 * resumes, look)).train()
    finally:
        gc.enable()
    assert tensors and alive == [0]


def survives_a_later_nan(recipe):
    """The first validation comes before the fault."""
    recipe.set_epochs(2)
    run = recipe.launch(At(8, faults.nan_gradient), HOOK).train()
    assert all(weight.isfinite().all() for weight in run.state.values())
    return run.codes


@pytest.mark.parametrize(
    "part",
    [
        "mmguard.check.live.project.Settings",
        "mmguard.check.input_watch.pixel_grids",
        "mmguard.check.live.split_watch.pixel_grids",
        "mmguard.check.live.low_map.headlines",
        "mmguard.diagnosis.accounts.graph_of",
        f"mmguard.integrations.{'mmcv1' if V2 else 'mmengine'}.hook.class_list",
    ],
    ids=lambda part: ".".join(part.split(".")[-2:]),
)
def test_an_optional_part_that_fails_leaves_the_rest_on(recipe, monkeypatch, part):
    monkeypatch.setattr(part, None)
    assert survives_a_later_nan(recipe) == ["guard-limited", "grad-nonfinite"]


@only_2x
def test_an_eval_hook_with_further_arguments(recipe, monkeypatch):
    def do_evaluate(hook, runner, name=""):
        hook.evaluate(runner=runner, results=[], hook="teacher")

    def after_train_epoch(hook, runner):
        hook._do_evaluate(runner=runner, name="all")

    scored = []
    monkeypatch.setattr(EvalHook, "after_train_epoch", after_train_epoch)
    monkeypatch.setattr(EvalHook, "_do_evaluate", do_evaluate)
    monkeypatch.setattr(
        EvalHook,
        "before_train_epoch",
        lambda own, _: vars(own).update(evaluate=lambda runner, results, hook: scored.append(hook)),
    )
    assert survives_a_later_nan(recipe) == ["grad-nonfinite"] and scored == ["teacher"] * 2


@only_3x
def test_a_loop_with_further_arguments(recipe, monkeypatch):
    def run(loop, name, stock=ValLoop.run):
        names.append(name)
        return stock(loop)

    def run_epoch(loop, stock=EpochBasedTrainLoop.run_epoch):
        stock(loop)
        loop.runner.val_loop.run(name="teacher")

    names = []
    monkeypatch.setattr(ValLoop, "run", run)
    monkeypatch.setattr(EpochBasedTrainLoop, "run_epoch", run_epoch)
    recipe.own = "train_cfg = dict(val_begin=9)"
    assert survives_a_later_nan(recipe) == ["grad-nonfinite"] and names == ["teacher"] * 2
