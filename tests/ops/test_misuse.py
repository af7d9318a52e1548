"""What a twin refuses, its safe op refuses with the same type; what it takes, so does that."""

import inspect
import pickle

import pytest
import torch

from mmguard import GuardError
from tests.ops.inputs import assert_same
from tests.ops.twins import BOX_LOSSES, LOSSES, good_input, twins

pytestmark = pytest.mark.onedl
FLAT, FOCAL, QUALITY = BOX_LOSSES[:4], ["FocalLoss"], ["QualityFocalLoss"]
LABELS = torch.arange(6) % 4


def refuses_as_its_twin(name, use):
    safe, stock = twins(name)
    with pytest.raises((AssertionError, IndexError, RuntimeError, ValueError)) as theirs:
        use(stock)
    with pytest.raises(GuardError, match=f"Safe{name}") as ours:
        use(safe)
    copy = pickle.loads(pickle.dumps(ours.value))
    assert isinstance(copy, theirs.type)
    assert (type(copy), str(copy), copy.code) == (ours.type, str(ours.value), ours.value.code)


def each(table):
    """Make a case of each name of each row. A change is a dict, or makes one of the good input."""
    cases = [
        pytest.param(name, settings, change, id=f"{name}: {title}")
        for title, names, settings, change in table
        for name in names
    ]
    return pytest.mark.parametrize(("name", "settings", "change"), cases)


def call(loss, name, change):
    inputs = good_input(name)
    return loss(**{**inputs, **(change(**inputs) if callable(change) else change)})


def both(change):
    return lambda pred, target: dict(pred=change(pred), target=change(target))


MISUSE = [
    ("unknown reduction", LOSSES, dict(reduction="max"), {}),
    ("unknown reduction, avg_factor", LOSSES, dict(reduction="max"), dict(avg_factor=2)),
    ("sum, avg_factor", LOSSES, dict(reduction="sum"), dict(avg_factor=2)),
    ("override sum, avg_factor", LOSSES, {}, dict(reduction_override="sum", avg_factor=2)),
    ("unknown override", LOSSES, {}, dict(reduction_override="max")),
    ("empty override", LOSSES, {}, dict(reduction_override="")),
    ("override before all else", LOSSES, {}, dict(reduction_override=True, target=(LABELS,))),
    ("unknown mode", ["IoULoss"], dict(mode="cube"), {}),
    ("softmax", FOCAL + QUALITY, dict(use_sigmoid=False), {}),
    ("fewer predictions", LOSSES, {}, lambda pred, target: dict(pred=pred[:2])),
    ("one prediction, flat", LOSSES, {}, lambda pred, target: dict(pred=pred[0])),
    ("one pair, flat", BOX_LOSSES, {}, both(lambda boxes: boxes[0])),
    ("three columns", BOX_LOSSES, {}, both(lambda boxes: boxes[:, :3])),
    ("seven columns", BOX_LOSSES, {}, both(lambda boxes: boxes.repeat(1, 2)[:, :7])),
    ("one target", FLAT[:2], {}, lambda pred, target: dict(target=target[:1])),
    ("no targets", BOX_LOSSES, {}, lambda pred, target: dict(target=target[:0])),
    ("fewer weights", LOSSES, {}, dict(weight=torch.ones(5))),
    ("weights of two columns", LOSSES, {}, dict(weight=torch.ones(6, 2))),
    ("weights of one column", FLAT, {}, dict(weight=torch.ones(6, 1))),
    ("weights by class", QUALITY, {}, dict(weight=torch.ones(6, 3))),
    ("one weight", FOCAL, {}, dict(weight=torch.tensor(1.0))),
    ("label too large", FOCAL, {}, dict(target=LABELS + 1)),
    ("label too small", FOCAL, {}, dict(target=LABELS - 2)),
    ("labels as floats", FOCAL, {}, dict(target=LABELS / 2)),
    ("labels as a column", FOCAL, {}, dict(target=LABELS[:, None])),
    ("targets of other classes", FOCAL + QUALITY, {}, dict(target=torch.ones(6, 2))),
    ("three parts", QUALITY, {}, dict(target=(LABELS, LABELS / 4, LABELS))),
    ("fewer scores", QUALITY, {}, dict(target=(LABELS, torch.ones(2)))),
    ("scores as a column", QUALITY, {}, dict(target=(LABELS, torch.ones(6, 1)))),
]


@each(MISUSE)
def test_misuse_of_a_loss(name, settings, change):
    refuses_as_its_twin(name, lambda kind: call(kind(**settings), name, change))


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4), (2, 4)], dict(mode="diou")),
        ([(2, 4), (2, 4)], dict(mode=["iou"])),
        ([(2, 3), (2, 4)], {}),
        ([(2, 4), (2, 6)], {}),
        ([(4,), (2, 4)], {}),
        ([(), (2, 4)], {}),
        ([(2, 2, 4), (3, 2, 4)], {}),
        ([(2, 4), (3, 4)], dict(is_aligned=True)),
    ],
)
def test_misuse_of_the_calculator(shapes, options):
    refuses_as_its_twin("BboxOverlaps2D", lambda kind: kind()(*map(torch.ones, shapes), **options))


ODD_USE = [
    ("a further keyword", BOX_LOSSES[4:], {}, dict(ignored=1)),
    ("a further keyword, no weight", FLAT, {}, dict(ignored=1, weight=torch.zeros(6))),
    ("linear in forward", ["IoULoss"], {}, dict(linear=True)),
    ("linear", ["IoULoss"], dict(linear=True), {}),
    (
        "torch's old name for the mean",
        FLAT + FOCAL + QUALITY,
        dict(reduction="elementwise_mean"),
        {},
    ),
    ("none, avg_factor", LOSSES, dict(reduction="none"), dict(avg_factor=2)),
    ("avg_factor as a tensor", LOSSES, {}, dict(avg_factor=torch.tensor([3]))),
    ("one weight", BOX_LOSSES + QUALITY, {}, dict(weight=torch.tensor(0.5))),
    ("one weight in a row", BOX_LOSSES + QUALITY, {}, dict(weight=torch.tensor([0.5]))),
    ("weights as one row", BOX_LOSSES[4:] + QUALITY, {}, dict(weight=LABELS[None] / 2)),
    ("flat weights by class", FOCAL, {}, dict(weight=torch.linspace(0, 1, 18))),
    ("a mask as weights", LOSSES, {}, dict(weight=LABELS > 1)),
    ("whole numbers as weights", LOSSES, {}, dict(weight=LABELS)),
    ("one target for all", FLAT[2:], {}, lambda pred, target: dict(target=target[:1])),
    ("a list, and labels as floats", QUALITY, {}, dict(target=[LABELS.float(), LABELS / 4])),
]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@each(ODD_USE)
def test_what_the_twin_takes(name, settings, change):
    ours, theirs = (call(kind(**settings), name, change) for kind in twins(name))
    assert ours.shape == theirs.shape
    assert_same([ours], [theirs])


@pytest.mark.parametrize("name", LOSSES)
def test_loss_weight_and_avg_factor_may_be_learnt(name):
    def gradients(kind):
        loss = call(kind(loss_weight=factors[0]), name, dict(avg_factor=factors[1]))
        return torch.autograd.grad(loss, factors)

    factors = [torch.tensor(value, requires_grad=True) for value in (2.0, 3.0)]
    assert_same(*map(gradients, twins(name)))


@pytest.mark.parametrize("name", [*LOSSES, "BboxOverlaps2D"])
def test_the_arguments_are_the_twins(name):
    method = "forward" if name in LOSSES else "__call__"
    for attribute in ("__init__", method):
        ours, theirs = (inspect.signature(getattr(kind, attribute)) for kind in twins(name))
        assert [(p.name, p.kind, p.default) for p in ours.parameters.values()] == [
            (p.name, p.kind, p.default) for p in theirs.parameters.values()
        ]
