"""A stand-in for a GPU: the operations and host reads of each safe op on the path it takes there.

The twins run their Python code. On a GPU, stock's FocalLoss of logits is a fused kernel instead.
"""

import pytest
import torch

from mmguard.ops.alarms import AlarmListener
from tests.ops.inputs import valid_boxes
from tests.ops.twins import good_input, twins
from tests.support.counting import Count


@pytest.fixture(autouse=True)
def as_on_a_gpu(leave_the_cpu):
    leave_the_cpu()
    with AlarmListener():  # as under the hook, or a CPU would read each alarm at once
        yield


def totals(op, pred, *args, **kwargs):
    with Count() as count:
        value = op(pred, *args, **kwargs)
        if pred.requires_grad:
            torch.autograd.grad(value, pred, value.detach())
    return count.totals


# The most operations, and how many of them may be more than the twin's.
@pytest.mark.parametrize(
    ("name", "settings", "most", "excess"),
    [
        ("IoULoss", {}, 68, 0),
        ("GIoULoss", {}, 74, 0),
        ("DIoULoss", {}, 87, 0),
        ("CIoULoss", {}, 107, 0),
        ("AxisAlignedIoULoss", {}, 66, 0),
        ("FocalLoss", {}, 44, 0),
        ("FocalLoss", dict(activated=True), 49, 9),
        ("QualityFocalLoss", {}, 59, 0),
        ("QualityFocalLoss", dict(activated=True), 64, 11),
    ],
)
def test_losses_forward_and_backward(name, settings, most, excess):
    pred, target = good_input(name, 8000).values()
    inputs = pred.requires_grad_(), target, torch.ones(8000), 100
    (ours, reads), (theirs, _) = (totals(twin(**settings), *inputs) for twin in twins(name))
    assert reads == 0 and ours <= most and ours <= theirs + excess


@pytest.mark.parametrize(
    ("mode", "aligned", "backward", "most", "excess"),
    [
        ("iou", False, False, 18, 3),
        ("iof", False, False, 16, 3),
        ("giou", False, False, 27, 3),
        ("iou", True, False, 23, 8),
        ("iof", True, False, 21, 8),
        ("giou", True, False, 32, 8),
        ("iou", False, True, 52, 0),
        ("iof", False, True, 46, 0),
        ("giou", False, True, 72, 0),
        ("iou", True, True, 42, 0),
        ("iof", True, True, 38, 0),
        ("giou", True, True, 53, 0),
    ],
)
def test_the_calculator(mode, aligned, backward, most, excess):
    a, b = valid_boxes(400).requires_grad_(backward), valid_boxes(400)  # several of a CPU's tiles
    both = (totals(twin(), a, b, mode, aligned) for twin in twins("BboxOverlaps2D"))
    (ours, reads), (theirs, _) = both
    assert reads == 0 and ours <= most and ours <= theirs + excess
