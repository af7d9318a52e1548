"""``checked_ops`` on the device. test_asserts has what such a label does without it."""

import pytest
import torch

from mmguard import GuardError, checked_ops
from mmguard.old_torch import TORCH
from tests.gpu import faults
from tests.support.torch_detector import batches


@pytest.mark.parametrize(
    ("style", "code", "operation"),
    [
        ("one-hot", "target-range", "one_hot"),
        # Up to torch 1.8, that is Python code which ends in nll_loss.
        ("softmax", "target-range", "cross_entropy" if TORCH >= (1, 9) else "nll_loss"),
        ("index", "index-range", "indexing"),
    ],
)
def test_a_bad_label_is_named_and_the_device_stays_usable(style, code, operation, loop):
    made, ((images, targets),) = loop(style), batches(1)
    spoiled = images, list(targets)
    faults.bad_label(made, spoiled)
    with pytest.raises(GuardError) as stop, checked_ops(made.model):
        made.loss_fn(spoiled)
    assert stop.value.code == code and f"{operation}, before its kernel ran" in str(stop.value)
    assert "9 went into" in str(stop.value)

    with checked_ops(made.model):
        checked = made.loss_fn((images, targets))
    plain = made.loss_fn((images, targets))
    assert [name for name in plain if not torch.equal(checked[name], plain[name])] == []
