"""`--overfit` finds faults that nothing else does, and accuses no correct set-up."""

from unittest import mock

import pytest
import torch

import mmguard
from tests.check.helpers import ERROR
from tests.support.common import V2
from tests.support.detectors import small_model, tiny_ssd
from tests.support.projects import SETUP

if V2:
    from mmdet.core.bbox.builder import BBOX_CODERS as CODERS
    from mmdet.models.builder import MODELS
else:
    from mmdet.registry import MODELS
    from mmdet.registry import TASK_UTILS as CODERS

EXPERIMENTS = "dry_run", "overfit"
CANNOT = "cannot-learn"


@CODERS.register_module()
class OwnCoder(CODERS.get("DeltaXYWHBBoxCoder")):
    """It doubles the targets."""

    def __init__(self, inverts=True, **settings):
        super().__init__(**settings)
        self.inverts = inverts

    def encode(self, boxes, truth):
        return 2 * super().encode(boxes, truth) + 1

    def decode(self, boxes, deltas, *args, **kwargs):
        return super().decode(boxes, (deltas - 1) / 2 if self.inverts else deltas, *args, **kwargs)


@MODELS.register_module()
class OwnBoxLoss(MODELS.get("L1Loss")):
    def __init__(self, mistake="", **settings):
        super().__init__(**settings)
        self.mistake = mistake

    def forward(self, predicted, *args, **kwargs):
        rounded = torch.round(100 * predicted) / 100
        loss = super().forward(rounded if self.mistake == "round" else predicted, *args, **kwargs)
        return -loss if self.mistake == "sign" else loss


@pytest.fixture
def head(recipe):
    """A small RetinaNet with the user's coder and box loss, both correct so far."""
    model = recipe.config["model"] = small_model("retinanet")
    model["backbone"].update(num_stages=2, out_indices=(1,), strides=(1, 2), dilations=(1, 1))
    model["neck"].update(in_channels=[16], start_level=0, num_outs=1, add_extra_convs=False)
    head = model["bbox_head"]
    head.update(stacked_convs=0, loss_bbox=dict(type="OwnBoxLoss"))
    head["anchor_generator"].update(strides=[8], scales_per_octave=1)
    head["bbox_coder"]["type"] = "OwnCoder"
    recipe.optimizer["lr"] = 0.01
    recipe.ignore += ["--ignore", "object-scale"]
    return head


def steps(result):
    return "\n".join(result.report["steps"])


def test_correct_code_learns_despite_a_long_warmup(all_experiments, recipe, head, capsys):
    recipe.set_epochs(1000)
    warmup = dict(type="LinearLR", start_factor=1e-6, by_epoch=False, end=2000)
    older = dict(policy="fixed", warmup="linear", warmup_iters=2000, warmup_ratio=1e-6)
    recipe.config.update(dict(lr_config=older) if V2 else dict(param_scheduler=warmup))
    assert "can learn" not in steps(recipe.check())
    result = recipe.check("--overfit")
    assert result.status == 0 and "It can learn: after " in steps(result)
    assert "Overfitting for at most 300 steps or 600 s: 30 of 300" in capsys.readouterr().err


@pytest.mark.parametrize(
    "part, mistake, says",
    [
        ("bbox_coder", dict(inverts=False), "decode() undoes its encode()"),
        ("loss_bbox", dict(mistake="sign"), "falls far below 0"),
        ("loss_bbox", dict(mistake="round"), "The gradient of loss_bbox"),
    ],
    ids=["decode", "sign", "no gradient"],
)
def test_a_fault_that_only_training_shows(all_experiments, recipe, head, part, mistake, says):
    head[part].update(mistake)
    result = recipe.check("--overfit")
    assert result.found == [(ERROR, CANNOT)], steps(result)
    assert says in result.text(CANNOT) and "loss_bbox (" in result.text(CANNOT)


def test_a_slow_start_is_no_fault(recipe, monkeypatch):
    monkeypatch.setattr("mmguard.check.rules.overfit.STEPS", 20)
    recipe.config["model"], recipe.optimizer = small_model("detr"), dict(type="AdamW", lr=1e-4)
    result = recipe.check("--overfit")
    assert result.found == [] and "could not tell: after 20 steps" in steps(result)
    assert "The limit is 20 steps or 600 s. These had not fallen far: loss" in steps(result)


def test_large_mosaics_are_cropped(recipe, head, monkeypatch):
    *load, pack = recipe.train["pipeline"]
    mixing = [dict(type="Mosaic", img_scale=(128, 128)), *load[3:], pack]
    inner = dict(recipe.train, pipeline=load[:2])
    recipe.train = dict(type="MultiImageMixDataset", dataset=inner, pipeline=mixing)
    scored = mock.Mock(wraps=SETUP.as_test_batch)
    monkeypatch.setattr(SETUP, "as_test_batch", scored)
    monkeypatch.setattr("mmguard.check.rules.overfit._LARGE", 200)
    monkeypatch.setattr("mmguard.check.rules.overfit._CROP", 128)
    result = recipe.check("--overfit")
    assert result.found == [] and "It can learn" in steps(result)
    assert SETUP.read_batch(scored.call_args[0][0])[0].images[0].shape == (3, 128, 128)


def test_a_time_limit_and_a_divergence_prove_nothing(recipe, monkeypatch):
    recipe.config["model"], file = tiny_ssd(), recipe.save
    with monkeypatch.context() as patch:
        patch.setattr("mmguard.check.rules.overfit.SECONDS", 1e-9)
        result = mmguard.check(file(), overfit=True, ignore=["val-is-train"])
    assert result.passed and "could not tell: after 1 step," in str(result)
    recipe.optimizer["lr"] = 1e30
    result = recipe.check("--overfit", "--ignore", "learning-rate")
    assert result.found == [] and "could not tell: it diverged" in steps(result)
    with pytest.raises(mmguard.GuardError, match="without --quick"):
        mmguard.check(file(), overfit=True, quick=True)
