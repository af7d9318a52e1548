"""Under a model of the user's, the real step decides. On both generations."""

import functools

import numpy as np
import pytest
import torch
from mmdet.models import RetinaNet

from tests.support import faults
from tests.support.common import GUARD, V2, At, image
from tests.support.detectors import made_safe, small_model
from tests.support.forks import MODELS
from tests.support.generations import without
from tests.support.records import differences, harm

pytestmark = pytest.mark.mmdet2
ALWAYS = range(99)
FLAT = faults.set_box([40, 30, 40, 50])


@MODELS.register_module()
class OwnRetinaNet(RetinaNet):
    """Calls ``before_loss`` with the boxes, the labels and the metainfo of each sample."""

    before_loss = None

    def loss(self, inputs, samples):
        for sample in samples:
            truth = sample.gt_instances
            boxes = getattr(truth.bboxes, "tensor", truth.bboxes)
            type(self).before_loss(boxes, truth.labels, sample.metainfo)
        return super().loss(inputs, samples)

    def forward_train(self, img, img_metas, gt_bboxes, gt_labels):
        for each in zip(gt_bboxes, gt_labels, img_metas):
            type(self).before_loss(*each)
        return super().forward_train(img, img_metas, gt_bboxes, gt_labels)


@pytest.fixture
def own(run, monkeypatch):
    def make(hooks, before_loss=lambda boxes, labels, meta: None, **settings):
        monkeypatch.setattr(OwnRetinaNet, "before_loss", before_loss)
        return run(hooks, model=dict(small_model("retinanet"), type="OwnRetinaNet"), **settings)

    return make


def targets(batch):
    if V2:
        return zip(batch["gt_bboxes"].data[0], batch["gt_labels"].data[0])
    return ((s.gt_instances.bboxes.tensor, s.gt_instances.labels) for s in batch["data_samples"])


def actions(run):
    return [(finding["code"], finding["action"]) for finding in run.findings]


def as_sizes(boxes, labels):
    boxes[:, 2:] -= boxes[:, :2]


def from_sizes(boxes, labels, meta):
    boxes[:, 2:] += boxes[:, :2]


def as_points(boxes, labels):
    boxes[:, 2:] = boxes[:, :2]


def from_points(boxes, labels, meta):
    boxes[:, 2:] += 20


CONVENTIONS = {
    "x, y, width, height": (as_sizes, from_sizes),
    "points": (as_points, from_points),
    "another frame": (lambda boxes, labels: boxes.mul_(8), lambda boxes, *_: boxes.div_(8)),
    "labels to map": (lambda _, labels: labels.add_(2), lambda _, labels, meta: labels.sub_(2)),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_a_convention_is_left_alone_and_is_not_blamed_for_another_fault(name, own):
    encode, decode = CONVENTIONS[name]
    hooks = [At(ALWAYS, lambda runner, batch: [encode(*t) for t in targets(batch)] and None)]
    guarded = own([*hooks, At(3, faults.nan_activations), GUARD], decode, images=range(8)).train()
    assert actions(guarded) == [("loss-nonfinite", "skip")]
    stock = own(hooks, decode, images=without(3, images=range(8))).train()
    assert differences(guarded, stock) == []


def test_a_passing_fault_in_the_first_steps_proves_nothing(own):
    hooks = [At(ALWAYS, lambda runner, batch: [as_points(*t) for t in targets(batch)] and None)]

    def fail_once(boxes, labels, meta):
        from_points(boxes, labels, meta)
        if not calls:
            calls.append(1)
            raise RuntimeError("a hiccup")

    calls = []
    guarded = own([*hooks, GUARD], fail_once, images=range(6)).train()
    assert (guarded.counters["skipped"], guarded.counters["dropped"]) == (1, 0)


@pytest.mark.parametrize(
    ("fault", "code"), [(FLAT, "box-degenerate"), (faults.set_label(9), "label-range")]
)
def test_a_fault_costs_its_first_batch_and_later_only_its_box(fault, code, own):
    with pytest.raises(AssertionError if code == "box-degenerate" else (IndexError, RuntimeError)):
        assert "inf" not in " ".join(r.getMessage() for r in own([At(2, fault)]).train().records)
    guarded = own([At([2, 4], fault), GUARD], images=range(8)).train()
    assert actions(guarded)[0] == (code, "skip")
    assert (guarded.counters["skipped"], guarded.counters["dropped"]) == (1, 1)
    clean = own([At(3, faults.remove_instance)], images=without(2, images=range(8))).train()
    assert differences(guarded, clean) == []


def test_no_box_is_dropped_for_a_model_that_keeps_a_row_for_each_outside_the_batch(own):
    def shift_by_row(boxes, labels, meta):
        boxes += torch.arange(len(boxes))[:, None]

    guarded = own([At([2, 4], FLAT), GUARD], shift_by_row, images=range(8)).train()
    assert (guarded.counters["skipped"], guarded.counters["dropped"]) == (2, 0)


def test_no_box_is_dropped_for_a_model_that_reads_only_the_middle_one(own):
    def four_boxes(runner, batch):
        """The first is flat. Of the three others, a mirror image would keep the second in place."""
        boxes = torch.tensor([[40.0, 30, 40, 50], [4, 4, 40, 40], [9, 9, 90, 80], [60, 8, 99, 50]])
        labels = torch.tensor([0, 0, 1, 0])
        for number in range(2):
            if V2:
                batch["gt_bboxes"].data[0][number] = boxes.clone()
                batch["gt_labels"].data[0][number] = labels.clone()
            else:
                sample = batch["data_samples"][number]
                kind = type(sample.gt_instances)
                box_kind = type(sample.gt_instances.bboxes)
                sample.gt_instances = kind(bboxes=box_kind(boxes.clone()), labels=labels.clone())

    def shift_by_the_label_of_row_1(boxes, labels, meta):
        if not (boxes[:, 2] > boxes[:, 0]).all():
            raise RuntimeError("a box has no width")
        if len(labels) > 1:
            boxes.add_(9 * labels[1])

    hooks = [At([1, 2], four_boxes), GUARD]
    guarded = own(hooks, shift_by_the_label_of_row_1, images=range(10)).train()
    assert (guarded.counters["skipped"], guarded.counters["dropped"]) == (2, 0)


def test_a_method_that_the_user_has_replaced_is_no_stock_code(run, monkeypatch):
    name = "forward_train" if V2 else "loss"
    stock = getattr(RetinaNet, name)

    @functools.wraps(stock)
    def mapping(self, *args, **kwargs):
        for labels in kwargs["gt_labels"] if V2 else [s.gt_instances.labels for s in args[1]]:
            labels.clamp_(max=2)
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(RetinaNet, name, mapping, raising=False)
    hooks = [At(2, faults.set_label(9)), GUARD]
    assert run(hooks, model="retinanet", images=range(4)).train().findings == []


def test_a_convention_is_not_blamed_for_a_fault_in_the_batch_where_it_first_comes(own):
    def first(runner, batch):
        as_points(*next(iter(targets(batch))))
        return faults.nan_activations(runner, batch)

    guarded = own([At(2, first), GUARD], from_points, images=range(4)).train()
    assert actions(guarded) == [("loss-nonfinite", "skip")]


def test_the_users_num_classes_declares_the_labels(own):
    guarded = own([At(2, faults.set_label(9)), dict(GUARD, num_classes=3)], images=range(4)).train()
    assert actions(guarded) == [("label-range", "drop")]


def add_meta(make):
    """Give the first sample one box and the second two, each with ``make(labels)`` beside."""

    def plant(runner, batch):
        if V2:
            for column in (batch["gt_bboxes"].data[0], batch["gt_labels"].data[0]):
                column[0] = column[0][:1]
            for meta, labels in zip(batch["img_metas"].data[0], batch["gt_labels"].data[0]):
                meta["extra"] = make(labels)
            return
        first = batch["data_samples"][0]
        first.gt_instances = first.gt_instances[:1]
        for sample in batch["data_samples"]:
            sample.set_metainfo(dict(extra=make(sample.gt_instances.labels)))

    return At(ALWAYS, plant)


@pytest.mark.parametrize(
    "make", [lambda labels: labels.numpy() + 10, lambda labels: list(map(str, labels.tolist()))]
)
def test_a_field_with_a_row_for_each_box_goes_with_it(make, own):
    def compare(boxes, labels, meta):
        aligned.append(list(meta["extra"]) == list(make(labels)))

    aligned = []
    guarded = own([add_meta(make), At([2, 3], FLAT), GUARD], compare, images=range(6)).train()
    assert guarded.counters["dropped"] == 1 and aligned and all(aligned)


NOT_UNDERSTOOD = {
    "padded": lambda labels: np.pad(labels.numpy() + 10.0, (0, 5 - len(labels))),
    "pairs of indices": lambda labels: np.array([[0, len(labels) - 1]] * 3),
    "a count": len,
    "nested": lambda labels: dict(rows=labels + 10),
    "a row and a column for each box": lambda labels: torch.eye(len(labels)),
}


@pytest.mark.parametrize("name", NOT_UNDERSTOOD)
def test_a_field_that_is_not_understood_keeps_the_box_in_its_batch(name, run):
    hooks = [add_meta(NOT_UNDERSTOOD[name]), At(2, FLAT)]
    guarded = run([*hooks, GUARD], images=range(4)).train()
    assert actions(guarded) == [("box-degenerate", "skip")] and not guarded.poisoned
    assert "extra" in guarded.logged()[0]


def test_a_nan_pixel_is_named_once_it_has_failed_a_step(run, clean):
    assert harm(run([At(2, faults.nan_pixel)], images=range(4)))
    guarded = run([At(2, faults.nan_pixel), GUARD], images=range(4)).train()
    assert actions(guarded) == [("input-nonfinite", "skip")]
    assert guarded.findings[0]["files"] == [image(clean, 3)]


def test_a_label_that_a_safe_loss_refuses_costs_only_its_batch(run, monkeypatch):
    monkeypatch.setattr(OwnRetinaNet, "before_loss", lambda boxes, labels, meta: None)
    model = made_safe(dict(small_model("retinanet"), type="OwnRetinaNet"))
    hooks = [At(2, faults.set_label(7))]
    assert "was given 7 as a target" in harm(run(hooks, model=model))
    guarded = run([*hooks, GUARD], model=model).train()
    assert actions(guarded) == [("label-range", "skip")]
    assert not differences(guarded, run([], model=model, images=without(2)).train())
