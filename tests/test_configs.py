"""The shipped configs add the hook to the stock ones and take nothing away."""

import pytest
from mmengine.config import Config

from tests.conftest import ROOT
from tests.support import faults
from tests.support.detectors import shrink
from tests.support.runs import At, voc


@pytest.mark.parametrize(
    ("name", "hooks"),
    [
        ("retinanet_r50_guarded", ["NanGuardHook"]),
        ("rtmdet_tiny_guarded", ["EMAHook", "PipelineSwitchHook", "NanGuardHook"]),
    ],
)
def test_config_trains_guarded(name, hooks, run, clean):
    config = Config.fromfile(ROOT / f"configs/{name}.py").to_dict()
    assert [hook["type"] for hook in config["custom_hooks"]] == hooks
    planted = [At(2, faults.nan_pixel), *config["custom_hooks"]]
    guarded = run(voc(clean, indices=6), planted, model=shrink(config["model"])).train()
    assert guarded.codes == ["input-nonfinite"] and not guarded.poisoned
