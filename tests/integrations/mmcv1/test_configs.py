"""The shipped configs, and BCCD."""

import pytest
from mmcv import Config

import mmguard
from mmguard.findings import Position
from mmguard.integrations.mmcv1.adapter import build_adapter
from tests.conftest import ROOT
from tests.support import faults
from tests.support.common import GUARD, SGD, At
from tests.support.detectors import nodes, shrink, small_model, stock

BCCD_CLASSES = ("Platelets", "RBC", "WBC")


@pytest.mark.parametrize(("name", "file", "swaps"), [("tood", "tood_r50", 5), ("ssd", "ssd300", 1)])
def test_config_trains_guarded(name, file, swaps, run):
    config = Config.fromfile(str(ROOT / f"configs/mmdet2/{file}_safe.py"))._cfg_dict.to_dict()
    assert config["custom_hooks"] == [*stock(name)["custom_hooks"], dict(type="NanGuardHook")]
    assert sum(str(node.get("type")).startswith("Safe") for node in nodes(config["model"])) == swaps
    hooks = [At(2, faults.nan_pixel), *config["custom_hooks"]]
    guarded = run(hooks, model=shrink(config["model"]), images=range(4), epochs=5).train()
    assert guarded.codes == ["input-nonfinite"] and not guarded.poisoned


def test_the_speed_ups_say_that_they_need_3x(run):
    with pytest.raises(mmguard.GuardError, match=r"FastCocoMetric needs MMDetection 3\.x"):
        mmguard.FastCocoMetric()
    with pytest.raises(mmguard.GuardError, match=r"Constructor needs MMDetection 3\.x"):
        run(optimizer=dict(SGD, constructor="MergedGroupsConstructor")).train()


def test_bccd_poisons_stock_ssd_and_not_the_guarded_one(run, bccd):
    def train(hooks):
        model = small_model("ssd")
        model["train_cfg"]["assigner"]["min_pos_iou"] = 0.0
        settings = dict(classes=BCCD_CLASSES, validate=BCCD_CLASSES, epochs=4)
        settings.update(optimizer=dict(SGD, lr=0.01), clip=35)
        training = run(hooks, root=bccd, model=model, **settings)
        for split in ("train", "val"):
            training.config.data[split].ann_file = str(bccd / f"ImageSets/Main/{split}.txt")
        training.config.evaluation.interval = 4
        lines = [record.getMessage() for record in training.train().records]
        return training, float(lines[-1 - bool(hooks)].split("mAP: ")[1][:6])

    unguarded, score = train([])
    assert unguarded.poisoned and score == 0
    guarded, score = train([GUARD])
    assert not guarded.poisoned and score > 0.1
    (finding,) = guarded.findings
    assert finding["code"] == "box-degenerate"
    assert finding["files"] == [str(bccd / "JPEGImages/BloodImage_00343.jpg")]


def test_a_model_with_sync_bn_is_rebuilt_on_an_mmcv_that_cannot_revert_it(monkeypatch):
    """As mmcv 1.3.9."""
    monkeypatch.delattr("mmcv.cnn.utils.revert_sync_batchnorm", raising=False)
    model = small_model("ssd")
    model["backbone"]["norm_cfg"] = dict(type="SyncBN")
    built = build_adapter(Config(dict(model=model)), Position(1, 1, 1)).model
    assert type(built.backbone.bn1).__name__ == "BatchNorm2d"
