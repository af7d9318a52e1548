"""Each device-side assert ends a stock process for good, and never fires under the guard."""

import subprocess
import sys

import pytest
import torch

from mmguard import GuardError
from mmguard.ops.focal_kernel import Focal
from mmguard.ops.focal_losses import focal_loss
from tests.conftest import ROOT
from tests.support import faults
from tests.support.common import GUARD, At
from tests.support.records import differences

UNGUARDED = """
import sys
from tests.support.common import At
from tests.support.faults import *
from tests.support.plain import plain_run
plain_run(sys.argv[1], [At(6, {})], style={!r}).train()
"""


@pytest.mark.parametrize(
    ("style", "fault", "code"),
    [
        ("one-hot", "nan_activations", "forward-numeric"),
        ("one-hot", "nan_pixel", "input-nonfinite"),
        ("one-hot", "set_label(9)", "label-range"),
        ("one-hot", "set_label(-1)", "label-range"),
        ("softmax", "set_label(9)", "label-range"),
        ("softmax", "set_label(-1)", "label-range"),
        ("index", "set_label(9)", "label-range"),
    ],
)
def test_device_side_assert_is_prevented(style, fault, code, plain, tmp_path):
    command = [sys.executable, "-c", UNGUARDED.format(fault, style), tmp_path / "stock"]
    stock = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert stock.returncode and "Assertion" in stock.stdout + stock.stderr

    guarded = plain([At(6, eval(fault, vars(faults))), GUARD], style=style).train()
    assert guarded.codes == [code]
    if code == "label-range":
        reference = plain([At(6, faults.remove_instance)], style=style)
    else:
        reference = plain([], images=list(range(10)), style=style)
    assert differences(guarded, reference.train()) == []


def test_a_safe_loss_tells_of_bad_input_at_its_next_call():
    def loss(logits, label):
        return focal_loss(Focal(2.0, 0.25, False), logits, label, None, "mean", None, "SafeLoss")

    logits, label = torch.zeros(1, 3).cuda(), torch.tensor([1]).cuda()
    with pytest.warns(RuntimeWarning, match="SafeLoss was given NaN"):
        assert loss(logits * faults.NAN, label).isnan().item()
        loss(logits, label)
    with pytest.raises(GuardError, match="given 7 as a target"):
        assert loss(logits, label * 7).isnan().item()
        loss(logits, label)
    assert loss(logits, label).isfinite().item()
