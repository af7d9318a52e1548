"""The rules on settings work on a config from a log, without a framework."""

import subprocess
import sys

import pytest

from mmguard.config.read import ABSENT
from mmguard.config.rules import check_config

RESNET = dict(type="ResNet", norm_eval=True)
MISTAKES = {
    "std-zero": dict(model=dict(data_preprocessor=dict(std=[0, 1, 1]))),
    "norm-frozen": dict(model=dict(backbone=RESNET)),
    "learning-rate": dict(optimizer=dict(type="SGD", lr=2)),
    "loss-undecoded": dict(
        model=dict(bbox_head=dict(type="RetinaHead", loss_bbox=dict(type="GIoULoss")))
    ),
}


@pytest.mark.parametrize("code", MISTAKES)
def test_a_part_of_a_config(code):
    (found,) = check_config(MISTAKES[code])
    assert found.code == code and found.config_fixes


def test_weights_make_frozen_layers_fine():
    assert not list(check_config(dict(MISTAKES["norm-frozen"], load_from="a.pth")))


def test_an_unknown_value_costs_only_its_rule():
    config = dict(MISTAKES["std-zero"], optim_wrapper=ABSENT, custom_hooks=ABSENT)
    assert [found.code for found in check_config(config)] == ["std-zero"]


def test_they_need_neither_torch_nor_numpy():
    code = "import sys, mmguard.config.rules, mmguard.config.write; "
    code += "assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
