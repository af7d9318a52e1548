"""Hooks that change a run's objective or its data on purpose, so that its loss jumps."""

from mmguard.patches import Wrap
from tests.support.common import V2, At
from tests.support.faults import detector

ALWAYS = range(10**6)


def labels_of(batch):
    if V2:
        return batch["gt_labels"].data[0]
    return [sample.gt_instances.labels for sample in batch["data_samples"]]


def weigh_box_loss(head, weight):
    def loss(stock, *args, **kwargs):
        losses = stock(*args, **kwargs)
        return {**losses, "loss_bbox": [weight() * part for part in losses["loss_bbox"]]}

    patch = Wrap(head, "loss" if V2 else "loss_by_feat", loss)
    patch.apply()
    return patch


def ramp_box_weight(start, end, last):
    """Weight the box loss by 1 up to step ``start``, and by ``last`` from ``end``."""

    def weigh(runner, batch):
        share = min(max((runner.iter + 1 - start) / (end - start), 0), 1)
        return weigh_box_loss(detector(runner).bbox_head, lambda: 1 + (last - 1) * share)

    return At(ALWAYS, weigh)


def degrade_images(steps):
    """A switch to a pipeline that shuffles the colours, and blanks every other row."""

    def degrade(runner, batch):
        for image in batch["img"].data[0] if V2 else batch["inputs"]:
            image.copy_(image.roll(runner.iter, 0))
            image[:, ::2] = 0

    return At(steps, degrade)


def keep_one_class(steps):
    """A curriculum that begins with finding the objects, whatever their class."""

    def merge(runner, batch):
        for labels in labels_of(batch):
            labels.zero_()

    return At(steps, merge)


def unfreeze(step):
    """Train the whole backbone from this step on, its BatchNorm statistics too."""

    def thaw(runner, batch):
        backbone = detector(runner).backbone
        backbone.frozen_stages, backbone.norm_eval = -1, False
        backbone.requires_grad_(True).train()

    return At(step, thaw)
