"""The safe ops inside real detectors, with and without the hook."""

import pytest
import torch

from tests.support import faults
from tests.support.common import GUARD, SGD, At
from tests.support.detectors import made_safe, small_model
from tests.support.records import differences
from tests.support.runs import voc


def curve(trained, key="loss"):
    return torch.tensor(trained.runner.message_hub.get_scalar(f"train/{key}").data[0])


def tood(initial_epoch):
    model = small_model("tood")
    model["train_cfg"]["initial_epoch"] = initial_epoch
    return model


def detr_with_quality_targets():
    """Its head chooses these targets by the loss's class."""
    model = small_model("detr")
    model["bbox_head"]["loss_cls"] = dict(type="QualityFocalLoss", use_sigmoid=True)
    return model


MODELS = {
    name: lambda name=name: small_model(name)
    for name in ("retinanet", "fcos", "gfl", "yolox", "rtmdet", "dino")
}
MODELS.update(
    {"early tood": lambda: tood(9), "late tood": lambda: tood(0), "detr": detr_with_quality_targets}
)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_training_follows_stock(name, engine_run, clean):
    model, settings = MODELS[name](), dict(optimizer={**SGD, "lr": 1e-4})
    assert made_safe(model) != model
    stock = engine_run(voc(clean, indices=6), [], model=model, **settings).train()
    safe = engine_run(voc(clean, indices=6), model=made_safe(model), **settings).train()
    assert safe.logged() == []
    torch.testing.assert_close(curve(safe), curve(stock), rtol=2e-3, atol=0)


def overflow_exp(runner, batch):
    """What TOOD's box branch does when it diverges."""
    return runner.model.bbox_head.tood_reg.register_forward_hook(lambda m, i, out: out + 100)


@pytest.mark.parametrize("initial_epoch", [9, 0])
def test_the_hook_takes_a_safe_ops_report_for_a_fault(initial_epoch, engine_run, clean):
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        engine_run(voc(clean), [At(3, overflow_exp)], model=tood(initial_epoch)).train()

    model = made_safe(tood(initial_epoch))
    guarded = engine_run(voc(clean), [At(3, overflow_exp), GUARD], model=model).train()
    assert guarded.codes == ["op-nonfinite"]
    first = "SafeGIoULoss" if initial_epoch else "SafeBboxOverlaps2D"
    assert f"\n  {first} was given NaN or infinity in " in guarded.logged()[0]
    never_saw_it = voc(clean, indices=[0, 1, 2, 3, 6, 7, 8, 9, 10, 11])
    assert differences(guarded, engine_run(never_saw_it, [], model=model).train()) == []


@pytest.mark.parametrize("initial_epoch", [9, 0])
def test_without_the_hook_an_overflow_warns_and_shows_in_the_loss(initial_epoch, engine_run, clean):
    model = made_safe(tood(initial_epoch))
    with pytest.warns(RuntimeWarning, match=r"mmguard \[op-nonfinite\]"):
        unguarded = engine_run(voc(clean, indices=6), [At(3, overflow_exp)], model=model).train()
    assert curve(unguarded).isnan().tolist() == [False, False, True]


def test_without_the_hook_a_dead_model_logs_no_healthy_loss(engine_run, clean):
    model = made_safe(small_model("retinanet"))
    with pytest.warns(RuntimeWarning, match="SafeFocalLoss was given NaN"):
        dead = engine_run(voc(clean), [At(3, faults.nan_activations)], model=model).train()
    assert curve(dead, "loss_cls").isnan().tolist() == [False] * 2 + [True] * 4


def test_inverted_predictions_do_not_make_the_loss_negative(engine_run, clean):
    def train(model):
        def invert(runner, batch):
            for scale in runner.model.bbox_head.scales:
                scale.scale.data.fill_(-1)

        return engine_run(voc(clean), [At(1, invert)], model=model, epochs=2)

    stock = train(tood(9))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        stock.train()
    assert curve(stock, "loss_bbox").nan_to_num().min() < 0

    safe = train(made_safe(tood(9))).train()
    assert 0 <= curve(safe, "loss_bbox").min() <= curve(safe, "loss_bbox").max() < 5
    assert not safe.poisoned


def test_a_nan_in_a_safe_focal_loss_is_a_skip(engine_run, clean):
    model = made_safe(small_model("retinanet"))
    guarded = engine_run(voc(clean), [At(2, faults.nan_activations), GUARD], model=model).train()
    assert guarded.codes == ["op-nonfinite"] and not guarded.poisoned
    assert guarded.logged()[0].count("SafeFocalLoss was given") == 1
