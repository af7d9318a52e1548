"""The safe focal losses: stock's numbers on good input, and sound ones on any other."""

import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.losses import FocalLoss, QualityFocalLoss

from mmguard import GuardError, SafeFocalLoss, SafeQualityFocalLoss
from tests.ops.inputs import (
    DTYPES,
    INF,
    NAN,
    assert_same,
    extreme_values,
    seeds,
    value_and_gradient,
)
from tests.ops.test_overlaps import CountKernels
from tests.support.common import V2

every_loss = pytest.mark.parametrize("quality", [False, True], ids=["focal", "quality"])
both_forms = pytest.mark.parametrize("activated", [False, True], ids=["logits", "activated"])
exponents = st.sampled_from([0.0, 0.5, 1.0, 2.0, 3.3])


def make(quality, exponent=2.0, twin=False, **settings):
    if quality:
        return (QualityFocalLoss if twin else SafeQualityFocalLoss)(beta=exponent, **settings)
    return (FocalLoss if twin else SafeFocalLoss)(gamma=exponent, **settings)


def sample(quality, activated, rows=6, classes=4, dense=False):
    logits, labels = torch.randn(rows, classes) * 2, torch.randint(classes + 1, (rows,))
    target = (labels, torch.rand(rows)) if quality else labels
    if dense:
        target = torch.rand(rows, classes) * (torch.rand(rows, classes) > 0.5)
    return logits.sigmoid() if activated else logits, target


def in_double(target):
    if isinstance(target, tuple):
        return target[0], target[1].double()
    return target.double() if target.is_floating_point() else target


@every_loss
@both_forms
@given(
    seed=seeds,
    exponent=exponents,
    dense=st.just(False) if V2 else st.booleans(),
    weight=st.sampled_from([None, (6,), (6, 4), (24,)]),
    how=st.sampled_from([("none", None), ("sum", None), ("mean", None), ("mean", 3.5)]),
)
def test_equals_stock_and_its_float64_self(quality, activated, seed, exponent, dense, weight, how):
    torch.manual_seed(seed)
    pred, target = sample(quality, activated, dense=dense)
    weight = None if weight is None else torch.rand(6 if quality else weight)
    settings = dict(activated=activated, reduction=how[0], loss_weight=2.0)
    ours = value_and_gradient(make(quality, exponent, **settings), pred, target, weight, how[1])
    twin = make(quality, exponent, twin=True, **settings)
    assert_same(ours, value_and_gradient(twin, pred, target, weight, how[1]), rtol=1e-3)
    exact = value_and_gradient(twin, pred.double(), in_double(target), weight, how[1])
    assert_same(ours, exact, rtol=1e-3)


@every_loss
@both_forms
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(("rows", "classes"), [(2000, 80), (500, 80), (140_000, 1), (2, 140_000)])
def test_tiles_equal_stock(quality, activated, reduction, rows, classes):
    torch.manual_seed(0)
    inputs = *sample(quality, activated, rows, classes), torch.rand(rows)
    settings = dict(activated=activated, reduction=reduction)
    ours = value_and_gradient(make(quality, 1.5, **settings), *inputs)
    assert_same(ours, value_and_gradient(make(quality, 1.5, twin=True, **settings), *inputs))
    with torch.no_grad():
        assert torch.equal(make(quality, 1.5, **settings)(*inputs), ours[0])


@every_loss
@both_forms
def test_a_gpus_path_gives_the_same(quality, activated, leave_the_cpu):
    torch.manual_seed(0)
    inputs = *sample(quality, activated, 5000, 30), torch.rand(5000), torch.tensor(7)
    loss = make(quality, activated=activated, loss_weight=2.0)
    expected = value_and_gradient(loss, *inputs)
    leave_the_cpu()
    assert_same(value_and_gradient(loss, *inputs), expected)


@pytest.mark.skipif(V2, reason="its losses take no dense targets")
@every_loss
@pytest.mark.parametrize("shape", [(2, 3, 5), (4, 2, 3, 3)])
def test_dense_targets_of_any_shape(quality, shape):
    torch.manual_seed(0)
    inputs = (
        torch.randn(shape),
        torch.rand(shape),
        torch.rand(shape[:1] + shape[2:] if quality else shape),
    )
    for reduction in ("none", "mean"):
        ours = value_and_gradient(make(quality, reduction=reduction), *inputs)
        assert_same(
            ours, value_and_gradient(make(quality, twin=True, reduction=reduction), *inputs)
        )


@every_loss
@both_forms
@pytest.mark.parametrize("exponent", [0.5, 2.0])
def test_gradcheck(quality, activated, exponent):
    torch.manual_seed(0)
    loss = make(quality, exponent, activated=activated, reduction="none")
    pred, target = sample(quality, activated)
    pred = pred.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: loss(x, in_double(target)), pred)
    soft, weight = (torch.rand(shape).double().requires_grad_() for shape in (pred.shape, 6))
    assert torch.autograd.gradcheck(loss, (pred, soft, weight))


@pytest.mark.slow
@every_loss
@both_forms
@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data(), exponent=exponents, autocast=st.booleans(), large=st.booleans())
def test_any_finite_input_gives_finite_values(
    quality, activated, dtype, data, exponent, autocast, large
):
    values = data.draw(st.lists(extreme_values(dtype), min_size=8, max_size=8))
    copies = 5000 if large else 1
    pred = torch.tensor(values, dtype=torch.float64).to(dtype).view(2, 4).repeat(copies, 1)
    labels = torch.tensor([0, 4]).repeat(copies)
    score = data.draw(st.sampled_from([0.0, 0.5, 1e-4, 1.0]))
    target = (labels, torch.full((len(labels),), score)) if quality else labels
    with torch.autocast("cpu", enabled=autocast):
        loss = make(quality, exponent, activated=activated, reduction="sum")
        value, gradient = value_and_gradient(loss, pred, target)
    assert 0 <= value < INF and gradient.isfinite().all()


def one(loss, x, y, dtype=torch.float32, through=lambda x: x):
    """Return the loss and its derivative for one prediction whose target is ``y``."""
    labels = torch.tensor([0 if y else 1])
    target = (labels, torch.tensor([float(y)])) if isinstance(loss, QualityFocalLoss) else labels
    pred = torch.tensor([[x]], dtype=dtype)
    return tuple(map(float, value_and_gradient(lambda x: loss(through(x), target), pred)))


def sigmoid(x):
    return x.float().sigmoid().to(x.dtype)


@pytest.mark.parametrize(
    ("quality", "exponent", "dtype", "x", "y", "slope"),
    [
        (False, 2, torch.float16, 43680, 0, 0.75),
        (True, 2, torch.float16, 32768, 0, 1),
        (False, 2, torch.float32, 3e38, 0, 0.75),
        (True, 2, torch.float32, 3e38, 0, 1),
        (True, 0.5, torch.float32, 0, 0.5, 0),
        *[
            (quality, 0.5, dtype, x, int(x > 0), 0)
            for quality in (False, True)
            for dtype, ends in zip(DTYPES, [(16.75, -88.75), (8.5, -17.5), (6.25, -89)])
            for x in ends
        ],
    ],
)
def test_saturated_logits(quality, exponent, dtype, x, y, slope):
    value, gradient = one(make(quality, exponent), x, y, dtype)
    assert 0 <= value < INF and gradient == pytest.approx(slope, abs=1e-3)


@every_loss
def test_a_confident_hit_keeps_its_digits(quality):
    share = 1 if quality else 0.25
    assert one(make(quality, 0.0), 12, 1)[0] == pytest.approx(share * math.exp(-12), rel=1e-4)


def test_probabilities_near_the_ends():
    focal, quality = SafeFocalLoss(activated=True), SafeQualityFocalLoss(activated=True)
    for x in (-30, -50):
        assert one(focal, x, 1, through=sigmoid) == pytest.approx((-x / 4, -0.25), rel=1e-4)
    # The sigmoid of 17 rounds to 1, and has no slope left for any loss to use.
    assert one(focal, 17, 0, through=sigmoid)[0] == pytest.approx(12.75, rel=0.03)
    assert one(quality, 17, 0, through=sigmoid)[0] == pytest.approx(17, rel=0.03)
    for loss in (focal, quality):
        assert 0 < one(loss, 1, 0)[1] < 1e5 and -1e5 < one(loss, 0, 1)[1] < 0
        assert one(loss, 1.0000002, 0) == one(loss, 1, 0)
        assert one(loss, -1e-9, 1) == one(loss, 0, 1)
        for x, y in [(8.5, 0), (8.5, 1), (-17.5, 0), (-12.48, 1), (-11.25, 1), (-18, 1)]:
            assert all(abs(v) < INF for v in one(loss, x, y, torch.float16, sigmoid))


def test_half_precision_sums_and_mixed_types():
    pred, labels = torch.zeros(7000, 80, dtype=torch.float16), torch.full((7000,), 80)
    assert SafeFocalLoss()(pred, labels, avg_factor=100) == pytest.approx(727.8, abs=0.1)
    pred, target = sample(True, False)
    expected = QualityFocalLoss()(pred.half().float(), target)
    assert SafeQualityFocalLoss()(pred.half(), target) == pytest.approx(float(expected))


@every_loss
@both_forms
def test_background_is_num_classes_or_minus_one(quality, activated):
    pred, loss = sample(quality, activated, 2)[0], make(quality, activated=activated)
    targets = [torch.tensor([1, label]) for label in (4, -1)]
    results = [
        value_and_gradient(loss, pred, (t, torch.ones(2)) if quality else t) for t in targets
    ]
    assert all(map(torch.equal, *results))


@every_loss
@pytest.mark.parametrize("label", [-2, 5, 255])
def test_other_labels_give_a_clear_error_unless_their_weight_is_0(quality, label):
    pred, labels = torch.zeros(2, 4), torch.tensor([1, label])
    target = (labels, torch.ones(2)) if quality else labels
    with pytest.raises(
        GuardError, match=f"given {label} as a target .* labels run 0 to 3"
    ) as caught:
        make(quality)(pred, target)
    assert caught.value.code == "target-range"
    assert make(quality)(pred, target, torch.tensor([1.0, 0])).isfinite()


@pytest.mark.parametrize("score", [-0.5, 1.5])
def test_scores_out_of_range_give_a_clear_error(score):
    pred = torch.full((1, 1), 5.0)
    with pytest.raises(GuardError, match=f"given {score} as a target"):
        SafeQualityFocalLoss()(pred, (torch.tensor([0]), torch.tensor([score])))
    with pytest.raises(GuardError, match=f"given {score} as a target"):
        SafeFocalLoss()(pred, torch.tensor([[score]]))
    assert SafeQualityFocalLoss()(pred, (torch.tensor([0]), torch.tensor([1.0000002]))) >= 0


@every_loss
@both_forms
def test_a_row_of_weight_0_has_no_effect(quality, activated):
    (pred, target), weight = sample(quality, activated, 3), torch.tensor([1, 0, 0.5])
    loss = make(quality, activated=activated)
    expected = value_and_gradient(loss, pred, target, weight)
    pred[1] = NAN
    if quality:
        target[0][1], target[1][1] = 0, NAN
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert all(map(torch.equal, value_and_gradient(loss, pred, target, weight), expected))


@every_loss
@both_forms
@pytest.mark.parametrize("bad", [NAN, -INF])
def test_a_value_that_counts_warns_and_shows_in_the_loss(quality, activated, bad):
    (pred, target), loss = sample(quality, activated, 3), make(quality, activated=activated)
    _, expected = value_and_gradient(loss, pred, target)
    pred[1, 2], expected[1, 2] = bad, 0
    with pytest.warns(RuntimeWarning, match="FocalLoss was given NaN or infinity"):
        value, gradient = value_and_gradient(loss, pred, target)
        rows = loss(pred, target, reduction_override="none").view(3, -1).sum(1)
    assert value.isnan() and rows.isnan().tolist() == [False, True, False]
    assert torch.equal(gradient, expected)


@every_loss
def test_empty_input_and_an_avg_factor_of_0(quality):
    value, gradient = value_and_gradient(make(quality), *sample(quality, False, 0))
    assert value == 0 and gradient.shape == (0, 4)
    inputs = sample(quality, False)
    for zero in (0, torch.tensor(0.0)):
        total = make(quality, reduction="sum")(*inputs)
        assert make(quality)(*inputs, avg_factor=zero) == pytest.approx(float(total))


@every_loss
@both_forms
def test_off_the_cpu_a_large_input_takes_few_kernels_and_no_read(quality, activated):
    """A meta tensor has no values, so reading one would raise."""
    pred, weight = torch.empty(200_000, 80, device="meta"), torch.empty(200_000, device="meta")
    target = (weight.long(), weight) if quality else weight.long()
    with CountKernels() as counter:
        loss = make(quality, activated=activated)(
            pred.requires_grad_(), target, weight, weight.sum()
        )
        torch.autograd.grad(loss, pred)
    assert counter.calls < 200


def test_shapes_that_do_not_fit_are_named():
    with pytest.raises(GuardError, match=r"targets \(3,\) do not fit \(2, 4\)"):
        SafeFocalLoss()(torch.zeros(2, 4), torch.zeros(3).long())
    with pytest.raises(GuardError, match="3 weights do not fit"):
        SafeFocalLoss()(torch.zeros(2, 4), torch.zeros(2).long(), torch.ones(3))
