"""What old releases lack. The tests of the pure functions need torch alone, from 1.8."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mmguard.old_torch import before_1_9
from mmguard.ops import box_formulas, overlaps
from mmguard.ops.box_losses import box_loss
from mmguard.ops.focal_kernel import Focal
from mmguard.ops.focal_losses import focal_loss, quality_focal_loss
from tests.ops.inputs import DTYPES, NAN, valid_boxes, value_and_gradient

pytestmark = pytest.mark.core
FORMULAS = dict(
    log=box_formulas.iou("log", 1e-6),
    giou=box_formulas.GIOU,
    diou=box_formulas.diou(1e-6),
    ciou=box_formulas.ciou(1e-6),
)


@pytest.fixture(autouse=True)
def as_torch_1_8(monkeypatch):
    monkeypatch.delattr(torch, "aminmax", raising=False)
    monkeypatch.setattr(before_1_9, "CLAMPS_TO_TENSORS", False)
    torch.manual_seed(0)


def close(ours, theirs):
    return all(torch.allclose(a.double(), b.double(), 1e-2, 1e-4) for a, b in zip(ours, theirs))


def plain_iou(a, b):
    overlap = (
        (torch.min(a[..., 2:], b[..., 2:]) - torch.max(a[..., :2], b[..., :2])).relu().prod(-1)
    )
    return overlap / (sum((x[..., 2:] - x[..., :2]).prod(-1) for x in (a, b)) - overlap)


@pytest.mark.parametrize("aligned", [False, True])
def test_overlaps(aligned):
    a, b = valid_boxes(2, 400)
    theirs = value_and_gradient(lambda a: plain_iou(a if aligned else a[:, None], b), a)
    assert close(value_and_gradient(overlaps.box_overlaps, a, b, "iou", aligned), theirs)
    assert close([overlaps.box_overlaps(a, b, "iou", aligned)], theirs)


@pytest.mark.parametrize("key", FORMULAS)
def test_box_losses(key):
    def loss(pred, target, weight=None):
        return box_loss(FORMULAS[key], 4, pred, target, weight, "mean", torch.tensor(2), "loss")

    pred, target = valid_boxes(2, 4).double()
    pred[:, 2:] += 150  # below an IoU of 0.5, where CIoU holds nothing constant
    assert torch.autograd.gradcheck(loss, (pred.clone().requires_grad_(), target))
    pred[0], pred[1, 0], weight = pred[0].flip(0), NAN, torch.tensor([1.0, 0, 1, 1])
    for dtype in DTYPES:
        inputs = [tensor.to(dtype) for tensor in (pred, target, weight)]
        exact = value_and_gradient(loss, *(tensor.double() for tensor in inputs))
        assert close(value_and_gradient(loss, *inputs), exact) and exact[1][0].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [5, 50_000])
@pytest.mark.parametrize("activated", [False, True])
def test_focal_losses(dtype, rows, activated):
    pred, labels = (torch.rand(rows, 3) * 0.8 + 0.1).to(dtype), torch.randint(4, (rows,))
    weight = torch.rand(rows).index_fill(0, torch.tensor([1]), 0)

    def plain(pred):
        p, target = pred if activated else pred.sigmoid(), F.one_hot(labels, 4)[:, :3].float()
        entropy = F.binary_cross_entropy(p, target, reduction="none")
        return (entropy * (p - target) ** 2 * weight[:, None]).sum()

    expected = value_and_gradient(plain, pred.float())
    pred[1] = NAN
    for loss, alpha, target, scale in [
        (focal_loss, 0.5, labels, 2.0),
        (quality_focal_loss, None, (labels, torch.ones(rows)), 1.0),
    ]:
        focal, rest = Focal(2.0, alpha, activated), (target, weight, "sum", None, "loss", scale)
        assert close(value_and_gradient(partial(loss, focal), pred, *rest), expected)


@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("name", "settings", "later"),
    [
        ("IoULoss", dict(linear=False), "mode"),
        ("IoULoss", dict(linear=True), "mode"),
        ("FocalLoss", {}, "activated"),
        ("QualityFocalLoss", {}, "activated"),
    ],
)
def test_twins_of_mmdet_2_15(name, settings, later):
    """Their constructors do not set the options that came later."""
    pytest.importorskip("mmdet")
    from tests.ops.twins import good_input, twins

    ours, theirs = (kind(**settings) for kind in twins(name))
    vars(ours).pop(later, None)
    inputs = good_input(name).values()
    assert close(value_and_gradient(ours, *inputs), value_and_gradient(theirs, *inputs))
