"""The safe IoU losses: stock's numbers on good boxes, and sound ones on any others."""

import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models import losses

import mmguard
from tests.ops.inputs import (
    DTYPES,
    INF,
    NAN,
    assert_same,
    boxes_with_ties,
    extreme_values,
    scales,
    seeds,
    valid_boxes,
    value_and_gradient,
)

LOSSES = {
    "log": ("IoULoss", {}, -math.log(1e-6)),
    "linear": ("IoULoss", dict(mode="linear"), 1),
    "square": ("IoULoss", dict(mode="square"), 1),
    "giou": ("GIoULoss", {}, 2),
    "diou": ("DIoULoss", {}, 2),
    "ciou": ("CIoULoss", {}, 2),
    "3d": ("AxisAlignedIoULoss", {}, 1),
}
FLAT = [key for key in LOSSES if key != "3d"]
every_loss = pytest.mark.parametrize("key", LOSSES)


def safe(key, **settings):
    name, own, _ = LOSSES[key]
    return getattr(mmguard, f"Safe{name}")(**own, **settings)


def stock(key, **settings):
    if key == "3d":
        return pytest.importorskip("mmdet3d.models.losses").AxisAlignedIoULoss(**settings)
    name, own, _ = LOSSES[key]
    return getattr(losses, name)(**own, **settings)


def boxes_for(key, count, **settings):
    return valid_boxes(count, dimensions=3 if key == "3d" else 2, **settings)


@pytest.mark.parametrize("key", FLAT)
@given(
    seed=seeds,
    scale=scales,
    weight=st.sampled_from([None, (9,), (9, 4)]),
    how=st.sampled_from([("none", None), ("sum", None), ("mean", None), ("mean", 3.5)]),
)
def test_equals_stock_and_its_float64_self(key, seed, scale, weight, how):
    torch.manual_seed(seed)
    target = valid_boxes(9, scale=scale)
    pred = torch.cat([valid_boxes(5, scale=scale), target[5:] + (torch.rand(4, 4) - 0.5) * scale])
    weight = None if weight is None else torch.rand(weight)
    settings, options = dict(reduction=how[0], loss_weight=2.0), dict(avg_factor=how[1])
    ours = value_and_gradient(safe(key, **settings), pred, target, weight, **options)
    twin = stock(key, **settings)
    assert_same(ours, value_and_gradient(twin, pred, target, weight, **options), rtol=2e-3)
    exact = value_and_gradient(twin, pred.double(), target.double(), weight, **options)
    assert_same(ours, exact, rtol=1e-5)


@every_loss
def test_subgradients_at_ties_are_stocks(key):
    torch.manual_seed(0)
    pair = [boxes_with_ties(2000, 3 if key == "3d" else 2).requires_grad_() for _ in range(2)]
    ours, theirs = (make(key, reduction="none")(*pair) for make in (safe, stock))
    assert_same(
        [ours.detach(), *torch.autograd.grad(ours.sum(), pair)],
        [theirs.detach(), *torch.autograd.grad(theirs.sum(), pair)],
        rtol=1e-7,
    )


@pytest.mark.parametrize("key", ["log", "ciou"])
@pytest.mark.parametrize("share", [1, 0.01], ids=["tiles", "few rows count"])
@pytest.mark.parametrize("shape", [(40_000,), (40_000, 4)])
def test_many_rows_equal_stock(key, share, shape):
    torch.manual_seed(0)
    pred, target = valid_boxes(2, 40_000).double()
    inputs = pred, target, torch.rand(shape) * (torch.rand(shape) < share)
    assert_same(value_and_gradient(safe(key), *inputs), value_and_gradient(stock(key), *inputs))


@every_loss
def test_a_gpus_path_gives_the_same(key, leave_the_cpu):
    torch.manual_seed(0)
    pred, target, weight = boxes_for(key, 2000), boxes_for(key, 2000), torch.rand(2000)
    pred[::7] = pred[::7].flip(1)
    weights = [None, weight, weight * (weight < 0.1), weight * 0]
    expected = [value_and_gradient(safe(key), pred, target, each) for each in weights]
    leave_the_cpu()
    for each, theirs in zip(weights, expected):
        assert_same(value_and_gradient(safe(key), pred, target, each), theirs, rtol=1e-6)


@pytest.mark.parametrize("rows", [0, 3])
def test_a_loss_of_0_reaches_all_that_wants_a_gradient(rows):
    """DDP waits for the gradient of each parameter."""
    pair = [valid_boxes(rows).requires_grad_() for _ in range(2)]
    gradients = torch.autograd.grad(safe("giou")(*pair, torch.zeros(rows)), pair)
    assert all(torch.equal(gradient, torch.zeros(rows, 4)) for gradient in gradients)


def test_a_second_derivative_is_refused():
    pred = valid_boxes(3).requires_grad_()
    (slope,) = torch.autograd.grad(safe("giou")(pred, valid_boxes(3)) ** 2, pred, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        slope.sum().backward()


@every_loss
def test_gradcheck(key):
    torch.manual_seed(0)
    pred, target = boxes_for(key, 12).double(), boxes_for(key, 12).double()
    if key == "ciou":  # above an IoU of 0.5, its definition holds a factor constant
        pred[:, 2:] += 150
    inputs = [tensor.requires_grad_() for tensor in (pred, target, torch.rand(12).double())]
    assert torch.autograd.gradcheck(safe(key, reduction="none"), inputs)


@pytest.mark.slow
@every_loss
@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data(), autocast=st.booleans())
def test_any_finite_boxes_give_values_in_range(key, dtype, data, autocast):
    size = 24 if key == "3d" else 16
    values = data.draw(st.lists(extreme_values(dtype), min_size=size, max_size=size))
    pred, target = torch.tensor(values, dtype=torch.float64).to(dtype).view(2, 2, -1)
    with torch.autocast("cpu", enabled=autocast):
        value, gradient = value_and_gradient(safe(key, reduction="none"), pred, target)
    assert ((value >= -1e-6) & (value <= LOSSES[key][2] + 1e-5)).all()
    assert gradient.isfinite().all()


def square(side):
    return [0, 0, side, side]


@pytest.mark.parametrize(
    ("keys", "dtype", "pred", "target", "low", "high"),
    [
        ("ciou", torch.float32, square(6), square(6), 0, 1e-6),
        ("ciou", torch.bfloat16, [100.2, 100.2, 200.4, 200.4], [100, 100, 200, 200], 0, 1e-6),
        ("giou", torch.float32, [1, 1, 0, 0], square(1), 1, 2),
        ("giou", torch.float32, [2, 2, 0, 0], square(1), 1, 2),
        ("giou", torch.float16, [1, 1, 0, 0], square(0), 1, 2),
        ("log", torch.float32, [2, 2, 0, 0], square(1), 13.81, 13.82),
        ("diou ciou", torch.float32, [2, 2, -2, -2], [2, 2, 3, 3], 1, 2),
        ("log giou diou ciou", torch.float32, square(2.1e19), square(2.1e19), 0, 1e-6),
        ("giou diou ciou", torch.float16, square(1), [255, 255, 256, 256], 1.99, 2),
        ("diou ciou", torch.float16, square(181), square(181), 0, 1e-6),
        ("log giou diou ciou", torch.float16, square(256), square(256), 0, 1e-6),
        ("diou ciou", torch.float16, square(0), square(0), 1, 1),
        ("3d", torch.float32, [10, 10, 0, 0, 0, 1], [4, 4, 0, 5, 5, 1], 1, 1),
        *[
            ("3d", dtype, [0, 0, 0, side, side, side], [0, 0, 0, side, side, side], 0, 1e-6)
            for dtype, side in [(torch.float32, 0.005), (torch.float32, 7e12), (torch.float16, 41)]
        ],
    ],
)
def test_where_stock_fails(keys, dtype, pred, target, low, high):
    pred, target = torch.tensor([pred], dtype=dtype), torch.tensor([target], dtype=dtype)
    for key in keys.split():
        for truth in (target, target.float()):
            value, gradient = value_and_gradient(safe(key), pred, truth)
            assert low <= value <= high
            assert gradient.abs().max() < 1000


def share_recovered(loss, dimensions=2, steps=1000):
    """Fit 2,000 boxes, each inverted on some axis, to one target."""
    torch.manual_seed(0)
    corners = torch.rand(8000, 2 * dimensions) * 20 - 5
    pred = corners[(corners[:, :dimensions] > corners[:, dimensions:]).any(1)][:2000]
    target = torch.tensor([0.0] * dimensions + [10.0] * dimensions).expand_as(pred)
    optimizer = torch.optim.Adam([pred.requires_grad_()], lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(pred, target).backward()
        optimizer.step()
    misses = safe("3d" if dimensions == 3 else "linear", reduction="none")(pred.detach(), target)
    return float((misses < 0.1).float().mean())


@pytest.mark.once
@pytest.mark.slow
@every_loss
def test_inverted_boxes_are_pulled_back(key):
    # Once a box has unfolded into a sliver, these two have stock's gradient, which Adam is slow on.
    steps = {"square": 3000, "log": 7000}.get(key, 1000)
    assert share_recovered(safe(key, reduction="sum"), 3 if key == "3d" else 2, steps) >= 0.99


def test_stock_does_not_pull_inverted_boxes_back():
    assert share_recovered(stock("giou", reduction="sum")) < 0.5


@every_loss
@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_row_of_weight_0_has_no_effect(key, bad):
    pred, target, weight = boxes_for(key, 3), boxes_for(key, 3), torch.tensor([1, 0, 0.5])
    expected = value_and_gradient(safe(key), pred, target, weight)
    pred[1, 0], target[1, 1] = bad, bad
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert all(map(torch.equal, value_and_gradient(safe(key), pred, target, weight), expected))
        value, gradient = value_and_gradient(safe(key), pred, target, torch.zeros(3))
    assert value == 0 and not gradient.any()


@every_loss
@pytest.mark.parametrize("where", ["pred", "target", "weight"])
def test_a_row_that_counts_warns_and_shows_in_the_value(key, where):
    inputs = dict(pred=boxes_for(key, 3), target=boxes_for(key, 3), weight=torch.ones(3))
    _, expected = value_and_gradient(safe(key, reduction="sum"), *inputs.values())
    inputs[where][1] = INF
    with pytest.warns(RuntimeWarning, match=f"Safe{LOSSES[key][0]} was given NaN or infinity"):
        value, gradient = value_and_gradient(safe(key, reduction="sum"), *inputs.values())
        rows = safe(key)(**inputs, reduction_override="none")
    assert value.isnan() and rows.isnan().tolist() == [False, True, False]
    assert torch.equal(gradient[::2], expected[::2]) and not gradient[1].any()


@every_loss
@pytest.mark.parametrize("options", [{}, dict(weight=torch.zeros(0)), dict(avg_factor=0)])
def test_empty_input(key, options):
    value, gradient = value_and_gradient(safe(key), boxes_for(key, 0), boxes_for(key, 0), **options)
    assert value == 0 and gradient.numel() == 0


@every_loss
def test_no_read_from_the_device(key):
    """A meta tensor has no values, so reading one would raise."""
    pred, target = (boxes_for(key, 5).to("meta") for _ in range(2))
    weight = torch.ones(5, device="meta")
    loss = safe(key)(pred.requires_grad_(), target, weight, avg_factor=weight.sum())
    assert torch.autograd.grad(loss, pred)[0].shape == pred.shape


def test_the_calculators_bad_boxes_show_in_the_next_loss():
    """An assigner finds no positives among NaN boxes, so no loss would see them."""
    none = valid_boxes(0)
    with pytest.warns(RuntimeWarning):
        mmguard.SafeBboxOverlaps2D()(torch.full((2, 4), NAN), valid_boxes(1))
    assert safe("giou")(none, none).isnan()
    assert safe("giou")(none, none) == 0


def test_wrong_arguments_are_named():
    with pytest.raises(mmguard.GuardError, match=r"shape \(N, 4\), got \(2, 5\)"):
        safe("giou")(torch.zeros(2, 5), torch.zeros(2, 5))
    with pytest.raises(mmguard.GuardError, match="avg_factor cannot"):
        safe("giou", reduction="sum")(valid_boxes(1), valid_boxes(1), avg_factor=2)
    with pytest.raises(mmguard.GuardError, match="reduction is 'max'"):
        safe("3d", reduction="max")
