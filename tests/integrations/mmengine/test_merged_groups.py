"""MergedGroupsConstructor trains to the weights that the default constructor gives."""

import copy

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS
from torch import nn

from mmguard import GuardError
from tests.support import faults
from tests.support.common import ADAMW, GUARD, SGD, At
from tests.support.detectors import small_model, stock
from tests.support.records import differences
from tests.support.runs import voc

pytestmark = pytest.mark.torch_new

DEFAULT, MERGED = "DefaultOptimWrapperConstructor", "MergedGroupsConstructor"
PARAMWISE = dict(norm_decay_mult=0, bias_lr_mult=2, custom_keys={"0.": dict(lr_mult=0.1)})
SCHEDULERS = {
    "Step": dict(step_size=2),
    "MultiStep": dict(milestones=[2, 4]),
    "Constant": dict(end=4),
    "Exponential": dict(gamma=0.9),
    "CosineAnnealing": dict(T_max=6, eta_min_ratio=0.1),
    "Linear": dict(end=4),
    "Poly": dict(end=6, eta_min=1e-4),
    "CosineRestart": dict(periods=[3, 9], restart_weights=[1, 0.5], eta_min_ratio=0.1),
    "ReduceOnPlateau": dict(patience=0, rule="greater"),
    "mmdet.QuadraticWarmup": dict(end=4),
}
SCHEDULES = [
    *(
        dict(more, type=name + kind)
        for name, more in SCHEDULERS.items()
        for kind in ("LR", "Momentum")
    ),
    dict(type="OneCycleLR", eta_max=0.1, total_steps=8),
]


def network():
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.LayerNorm(4))]
    layers[3].weight.requires_grad = False
    return nn.Sequential(*layers)


def build(model, constructor, optimizer=SGD, paramwise=PARAMWISE, **more):
    settings = dict(optimizer=optimizer, paramwise_cfg=paramwise, constructor=constructor)
    return build_optim_wrapper(model, dict(settings, **more))


def trained(constructor, schedule, **settings):
    import mmdet.engine  # noqa: F401

    model = network()
    wrapper = build(model, constructor, **settings)
    scheduler = PARAM_SCHEDULERS.build(dict(schedule), default_args=dict(optimizer=wrapper))
    for step in range(6):
        wrapper.update_params((model(torch.randn(3, 4)) - 1).square().mean())
        scheduler.step(*[dict(loss=-step)] if "Plateau" in schedule["type"] else [])
    return torch.cat([value.flatten() for value in model.parameters()]), wrapper


@pytest.mark.parametrize("optimizer", [SGD, ADAMW, dict(ADAMW, foreach=True)])
def test_every_stock_scheduler_gives_the_same_weights(optimizer):
    for schedule in SCHEDULES:
        if "momentum" in optimizer or schedule["type"] != "mmdet.QuadraticWarmupMomentum":
            theirs, default = trained(DEFAULT, schedule, optimizer=optimizer)
            ours, merged = trained(MERGED, schedule, optimizer=optimizer)
            assert torch.equal(ours, theirs), schedule
            assert merged.get_lr()["lr"][0] == default.get_lr()["lr"][0]  # which the log shows
    assert [len(each.optimizer.param_groups) for each in (default, merged)] == [11, 4]


def test_clipping_agrees_to_rounding():
    clip = dict(clip_grad=dict(max_norm=0.01))
    theirs, ours = (trained(name, SCHEDULES[0], **clip)[0] for name in (DEFAULT, MERGED))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-8)
    assert not torch.allclose(ours, trained(MERGED, SCHEDULES[0])[0])


@pytest.mark.parametrize(
    ("schedule", "key", "for_base"),
    [
        (dict(type="OneCycleLR", total_steps=8), "eta_max", [0.01]),
        (dict(type="ReduceOnPlateauLR", patience=0, rule="greater"), "min_value", []),
    ],
)
def test_a_list_needs_a_value_for_each_merged_group(schedule, key, for_base):
    groups = build(network(), MERGED).optimizer.param_groups
    values = [1e-4, 2e-4, 3e-4, 4e-4]
    places = {place: value for g, value in zip(groups, values) for place in g["merged_from"]}
    each = [places[place] for place in range(11)] + for_base
    theirs = trained(DEFAULT, {**schedule, key: each})[0]
    assert torch.equal(trained(MERGED, {**schedule, key: values + for_base})[0], theirs)
    with pytest.raises(ValueError, match=f"expected {4 + len(for_base)} "):
        trained(MERGED, {**schedule, key: each})


def test_a_shared_parameter_is_refused_or_bypassed_as_in_stock():
    model = network()
    model[4].weight = model[2].weight
    with pytest.raises(ValueError, match="more than one parameter group"):
        build(model, MERGED)
    groups = build(model, MERGED, paramwise=dict(bypass_duplicate=True)).param_groups
    assert [len(group["params"]) for group in groups] == [10]


def test_state_of_other_groups_is_refused():
    model = network()
    with pytest.raises(GuardError, match=r"11 parameter groups are not the 4 .* load_from"):
        build(model, MERGED).load_state_dict(build(model, DEFAULT).state_dict())
    with pytest.raises(ValueError, match="different number of parameter groups"):
        build(model, DEFAULT).load_state_dict(build(model, MERGED).state_dict())


def test_groups_of_the_same_sizes_with_other_members_are_refused():
    one, other = (
        build(network(), MERGED, paramwise=dict(custom_keys={key: dict(lr_mult=2)}))
        for key in ("2.", "4.")
    )
    torch.optim.SGD.load_state_dict(other.optimizer, one.optimizer.state_dict())  # no complaint
    other = build(network(), MERGED, paramwise=dict(custom_keys={"4.": dict(lr_mult=2)}))
    with pytest.raises(GuardError, match="paramwise_cfg"):
        other.load_state_dict(one.state_dict())


def test_without_paramwise_cfg_the_state_is_stocks():
    wrapper = trained(DEFAULT, SCHEDULES[0], paramwise=None)[1]
    ours = build(network(), MERGED, paramwise=None)
    ours.load_state_dict(wrapper.state_dict())
    assert len(ours.optimizer.state) == 11
    assert "load_state_dict" not in vars(copy.deepcopy(ours.optimizer))


@pytest.mark.slow
def test_rtmdet_trains_skips_and_resumes_to_the_same_weights(engine_run, clean):
    def train(constructor, **more):
        paramwise = stock("rtmdet")["optim_wrapper"]["paramwise_cfg"]
        return engine_run(
            voc(clean, indices=4),
            [At(2, faults.nan_pixel), GUARD],
            small_model("rtmdet"),
            epochs=2,
            optimizer=ADAMW,
            wrapper=dict(constructor=constructor, paramwise_cfg=paramwise),
            checkpoint={},
            param_scheduler=[dict(type="CosineAnnealingLR", T_max=4, by_epoch=False)],
            auto_scale_lr=dict(enable=True, base_batch_size=8),
            **more,
        ).train()

    theirs, ours = train(DEFAULT), train(MERGED)
    assert len(ours.runner.optim_wrapper.optimizer.param_groups) == 2
    weights = theirs.runner.model.state_dict()
    assert all(torch.equal(v, weights[k]) for k, v in ours.runner.model.state_dict().items())
    assert ours.codes == theirs.codes == ["input-nonfinite"]
    resumed = train(MERGED, resume=True, load_from=str(ours.folder / "epoch_1.pth"))
    assert differences(resumed, ours) == []
    with pytest.raises(GuardError, match="MergedGroupsConstructor"):
        train(MERGED, resume=True, load_from=str(theirs.folder / "epoch_1.pth"))
