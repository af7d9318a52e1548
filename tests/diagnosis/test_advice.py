"""The fix follows the diagnosis, works if it is followed, and is told once."""

import logging
import re

import pytest

from mmguard import GuardError
from tests.support import faults
from tests.support.common import GUARD, SGD, V2, At
from tests.support.detectors import small_model
from tests.support.forks import with_backbone
from tests.support.records import harm

pytestmark = pytest.mark.mmdet2
QUICK = dict(GUARD, max_consecutive_skips=2, check_first=False)
LR_KEY = "optimizer.lr" if V2 else "optim_wrapper.optimizer.lr"


def stop_of(guarded):
    with pytest.raises(GuardError) as caught:
        guarded.train()
    return str(caught.value)


def blames_lr(guarded):
    return [text for text in guarded.logged() if re.search(r"learning rate|optimizer\.lr", text)]


@pytest.mark.parametrize(
    ("operation", "fix"), [("sqrt", ".sqrt()"), ("log", ".log()"), ("pow", ".pow(p)")]
)
def test_an_operation_at_0_gets_its_own_fix(operation, fix, run):
    model = with_backbone("UnsafeResNet", operation=operation)
    assert harm(run([], model=model))
    guarded = run([QUICK], model=model)
    message = stop_of(guarded)
    assert f"x.clamp(min=1e-12){fix}" in message and "An operation is unsafe" in message
    assert not blames_lr(guarded) and "std" not in message


@pytest.mark.slow
def test_toods_old_formula(run, monkeypatch):
    def old_formula(logits, probabilities):
        return (logits.sigmoid() * probabilities.sigmoid()).sqrt()

    def saturate(runner, batch):
        faults.detector(runner).bbox_head.tood_cls.bias.data[0] = -110

    settings = dict(model="tood", optimizer=SGD, epochs=2)
    assert run([At(4, saturate), QUICK], **settings).train().codes == []
    monkeypatch.setattr("mmdet.models.dense_heads.tood_head.sigmoid_geometric_mean", old_formula)
    assert harm(run([At(4, saturate)], **settings))
    guarded = run([At(4, saturate), QUICK], **settings)
    message = stop_of(guarded)
    assert "SqrtBackward0" in message and "use sigmoid_geometric_mean" in message
    assert not blames_lr(guarded) and "rollback" not in message


def test_an_overflow_in_a_part_that_casts_to_float16_by_itself(run):
    message = stop_of(run([QUICK], model=with_backbone("UnsafeResNet", operation="half")))
    assert "Compute that part in float32" in message and "std" not in message


def sixteen_bits(factor):
    def scale(runner, batch):
        images = batch["img"].data[0] if V2 else batch["inputs"]
        for place in (0, 1):
            images[place] = images[place].float() * factor

    return At(range(999), scale)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [257, 1e30], ids=["diverges", "overflows at once"])
def test_inputs_far_from_unit_scale_get_the_preprocessor(factor, run):
    model = small_model("ssd")
    model["backbone"]["norm_eval"] = True
    settings = dict(model=model, optimizer={**SGD, "lr": 1e-3}, epochs=3)
    assert run([QUICK], **settings).train().codes == []
    assert harm(run([sixteen_bits(factor)], **settings))
    guarded = run([sixteen_bits(factor), QUICK], **settings)
    message = stop_of(guarded)
    assert (
        re.search("The inputs are (probably )?to blame", message)
        and "Set mean and std in" in message
    )
    assert not blames_lr(guarded)


@pytest.mark.slow
def test_the_advised_rate_is_the_configs_and_works_and_the_cause_is_told_once(run):
    def warm_up(runner, batch):
        for group in (runner.optimizer if V2 else runner.optim_wrapper).param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * (runner.iter + 1) / 20

    def trained_at(lr):
        hooks = [At(range(20), warm_up), dict(type="NanGuardHook")]
        return run(hooks, model="tood", optimizer={**SGD, "lr": lr}, epochs=5)

    guarded = trained_at(8.0)
    message = stop_of(guarded)
    lower = float(re.search(rf"Lower {LR_KEY} from 8 to ([\d.]*\d)\.", message)[1])
    assert "checkpoint" not in message and "load_from" not in message
    told = "\n".join(guarded.logged(logging.INFO))
    assert len(f"{told}\n{message}".splitlines()) <= 40
    assert told.count("skipped the batch") == 1 and "inspect it" not in told
    skips = [finding["message"] for finding in guarded.findings if finding["action"] == "skip"]
    assert len(skips) > 1 and all(f"Lower {LR_KEY}" in skip for skip in skips)
    assert told.index("probably too high") < told.index("Lower ") < told.index("Its inputs")
    assert trained_at(lower).train().codes == []


@pytest.mark.slow
def test_weights_that_a_hook_ruins_are_put_down_to_the_rate_only_as_an_inference(run):
    def ruin(runner, batch):
        faults.detector(runner).bbox_head.reg_convs[0][0].weight.data.mul_(1e38)
        faults.detector(runner).neck.extra_layers[0][0].conv.weight.data.mul_(1e38)

    settings = dict(optimizer={**SGD, "lr": 1e-3}, epochs=3, save_every=1)
    guarded = run([At(8, ruin), QUICK], **settings)
    message = stop_of(guarded)
    assert f"start from {guarded.folder / 'epoch_1.pth'}" in message
    assert "This cause was not tested" in message
    tried = run([At(8, ruin), dict(QUICK, rollback=True)], **settings).train()
    assert tried.counters["rollbacks"] == 1 and not blames_lr(tried)


def test_an_error_that_passes_through_is_quoted(run):
    guarded = run([At(2, faults.in_forward("neck", faults.raise_bug)), GUARD])
    assert harm(guarded) == "a bug of the user's"
    assert "ValueError: a bug of the user's" in guarded.findings[0]["message"]
