"""Heads that decide by their loss's name whether they sample."""

import pytest
from mmcv import ConfigDict
from mmdet.models import build_head

from tests.support.detectors import made_safe, stock

pytestmark = pytest.mark.oldest
HEADS = ["retinanet", "gfl", "sabl/sabl_retinanet_r50_fpn_1x_coco.py"]
HEADS += ["guided_anchoring/ga_retinanet_r50_fpn_1x_coco.py"]


def head_of(model):
    return build_head(ConfigDict(model["bbox_head"], train_cfg=model["train_cfg"]))


@pytest.mark.parametrize("name", HEADS)
def test_a_safe_focal_loss_averages_over_the_positives(name):
    head = head_of(made_safe(stock(name)["model"]))
    assert type(head.loss_cls).__name__.startswith("Safe") and head.sampling is False


def test_another_loss_beside_a_safe_one_still_samples():
    model = made_safe(stock(HEADS[-1])["model"])
    model["bbox_head"]["loss_cls"] = dict(type="CrossEntropyLoss", use_sigmoid=True)
    head = head_of(model)
    assert type(head.loss_loc).__name__ == "SafeFocalLoss" and head.sampling is True
