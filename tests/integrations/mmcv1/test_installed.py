"""The bare names, from the installed package."""

import pytest

from mmguard.demo.drawn import add_box
from tests.support.common import GUARD
from tests.support.detectors import STOCK, made_safe, small_model
from tests.support.records import read_findings

NAMES = """
from mmcv.runner import HOOKS
from mmdet.core.bbox.iou_calculators.builder import IOU_CALCULATORS
from mmdet.models.builder import LOSSES
print(*(name in registry for name, registry in [
    ('NanGuardHook', HOOKS), ('SafeBboxOverlaps2D', IOU_CALCULATORS), ('SafeGIoULoss', LOSSES)
]))
"""


@pytest.mark.parametrize(
    "first", ["mmcv.runner", "mmcv.cnn", "mmdet.models", "mmdet.apis", "mmdet.core", "mmguard"]
)
def test_any_import_order_registers(first, installed):
    result = installed.python("-c", f"import {first}{NAMES}")
    assert result.stdout == "True True True\n" and "could not register" not in result.stderr


def test_stock_train_script(installed, run, data, tmp_path):
    add_box(data, "train_001", "disc", (9, 9, 9, 9))
    config = run([GUARD], root=data, model=made_safe(small_model("tood")), images=range(4)).config
    config.dump(str(tmp_path / "config.py"))
    script = [STOCK.parent / "tools/train.py", tmp_path / "config.py", "--no-validate"]
    result = installed.python(*script, "--work-dir", tmp_path)
    assert "WARNING - mmguard [box-degenerate]" in result.stderr
    assert read_findings(tmp_path / "mmguard/findings.jsonl")[0]["code"] == "box-degenerate"


def test_the_demo_says_what_it_needs(installed):
    result = installed.call("mmguard", "demo", check=False)
    assert result.returncode == 2 and "MMDetection 3" in result.stderr
