"""The shipped configs add the hook to the stock ones and take nothing away."""

import pytest
from mmengine.config import Config

from tests.conftest import ROOT
from tests.support import faults
from tests.support.common import At
from tests.support.detectors import nodes, shrink
from tests.support.runs import LOAD, PACK, voc


def load(name):
    return Config.fromfile(ROOT / f"configs/{name}.py").to_dict()


@pytest.mark.parametrize(
    ("name", "hooks", "swaps"),
    [
        ("retinanet_r50_guarded", [], 0),
        ("rtmdet_tiny_guarded", ["EMAHook", "PipelineSwitchHook"], 0),
        ("rtmdet_tiny_fast", ["EMAHook", "PipelineSwitchHook"], 0),
        ("retinanet_r50_safe", [], 2),
        ("tood_r50_safe", [], 5),
        ("ssd300_safe", ["NumClassCheckHook", "CheckInvalidLossHook"], 1),
    ],
)
def test_config_trains_guarded(name, hooks, swaps, engine_run, clean):
    config = load(name)
    assert [hook["type"] for hook in config["custom_hooks"]] == [*hooks, "NanGuardHook"]
    assert sum(str(node.get("type")).startswith("Safe") for node in nodes(config["model"])) == swaps
    planted = [At(2, faults.nan_pixel), *config["custom_hooks"]]
    guarded = engine_run(voc(clean, indices=6), planted, model=shrink(config["model"])).train()
    assert guarded.codes == ["input-nonfinite"] and not guarded.poisoned


def test_ssd_validates(engine_run, clean):
    config = load("ssd300_safe")
    data = voc(clean, [LOAD[0], dict(type="Resize", scale=(128, 96)), LOAD[1], PACK], indices=2)
    settings = dict(
        model=shrink(config["model"]),
        val_dataloader=dict(dataset=data, sampler=dict(type="DefaultSampler", shuffle=False)),
        val_evaluator=dict(type="VOCMetric"),
        val_cfg={},
    )
    with pytest.raises(AttributeError, match="loss_cls"):
        engine_run(voc(clean, indices=2), [], **settings).train()
    guarded = engine_run(voc(clean), config["custom_hooks"], **settings).train()
    assert 0 <= guarded.runner.message_hub.get_scalar("val/pascal_voc/mAP").current() <= 1
