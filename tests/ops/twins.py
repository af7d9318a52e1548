"""Each safe op beside its stock twin, and good input for both."""

import pytest
import torch
from mmdet.models import losses

import mmguard
from tests.ops.inputs import valid_boxes
from tests.support.common import V2

BOX_LOSSES = ["IoULoss", "GIoULoss", "DIoULoss", "CIoULoss", "AxisAlignedIoULoss"]
LOSSES = [*BOX_LOSSES, "FocalLoss", "QualityFocalLoss"]


def twins(name):
    """Return the safe class and the stock one."""
    if name == "AxisAlignedIoULoss":
        home = pytest.importorskip("mmdet3d.models.losses")
    elif name == "BboxOverlaps2D":
        home = pytest.importorskip("mmdet.core" if V2 else "mmdet.models.task_modules")
    else:
        home = losses
    return getattr(mmguard, f"Safe{name}"), getattr(home, name)


def good_input(name, rows=6):
    """Return a loss's ``pred`` and ``target``. There are 3 classes."""
    torch.manual_seed(0)
    if name in BOX_LOSSES:
        pred, target = valid_boxes(2, rows, dimensions=3 if name == "AxisAlignedIoULoss" else 2)
        return dict(pred=pred, target=target)
    labels = torch.arange(rows) % 4
    target = labels if name == "FocalLoss" else (labels, torch.rand(rows))
    return dict(pred=torch.rand(rows, 3), target=target)
