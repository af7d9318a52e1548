"""Faults to plant with ``At``: in the batch, or in the model for one iteration."""

import torch

from mmguard.patches import Wrap
from tests.support.common import D2, V2

NAN = float("nan")


def detector(runner):
    model = getattr(runner.model, "module", runner.model)
    return getattr(model, "student", model)


def first_conv(runner):
    backbone = detector(runner).backbone.bottom_up if D2 else detector(runner).backbone
    return next(m for m in backbone.modules() if isinstance(m, torch.nn.Conv2d))


def scale_activations(factor):
    """Scale what goes into the first BatchNorm."""

    def fault(runner, batch):
        if D2:  # whose convolutions hold their norm
            return first_conv(runner).norm.register_forward_pre_hook(lambda m, i: i[0] * factor)
        return first_conv(runner).register_forward_hook(lambda m, i, output: output * factor)

    return fault


def scale_gradient(factor):
    def fault(runner, batch):
        return first_conv(runner).weight.register_hook(lambda grad: grad * factor)

    return fault


nan_activations = scale_activations(NAN)
nan_gradient = scale_gradient(NAN)


def set_label(label):
    def fault(runner, batch):
        if D2:
            labels = batch[1]["instances"].gt_classes
        else:
            labels = batch["gt_labels"].data[0][1] if V2 else _truth(batch).labels
        labels[0] = label

    return fault


def set_box(box):
    def fault(runner, batch):
        if D2:
            boxes = batch[1]["instances"].gt_boxes.tensor
        else:
            boxes = batch["gt_bboxes"].data[0][1] if V2 else _truth(batch).bboxes.tensor
        boxes[0] = boxes.new_tensor(box)

    return fault


def remove_instance(runner, batch):
    """Take out the instance that ``set_label`` and ``set_box`` spoil."""
    if D2:
        batch[1]["instances"] = batch[1]["instances"][1:]
    elif V2:
        for column in (batch["gt_bboxes"].data[0], batch["gt_labels"].data[0]):
            column[1] = column[1][1:]
    else:
        batch["data_samples"][1].gt_instances = _truth(batch)[1:]


def _truth(batch):
    return batch["data_samples"][1].gt_instances


def in_forward(part, action):
    """Call ``action`` when a part of the detector has run."""

    def fault(runner, batch):
        module = detector(runner).get_submodule("backbone" if D2 and part == "neck" else part)
        return module.register_forward_hook(lambda *args: action() and None)

    return fault


def in_loss(action):
    """Call ``action`` when the head has its losses, and so is through with its collectives."""

    def fault(runner, batch):
        if D2:
            head, name = getattr(detector(runner), "roi_heads", detector(runner)), "forward"
        else:
            head, name = detector(runner).bbox_head, "loss" if V2 else "loss_by_feat"
        patch = Wrap(head, name, lambda stock, *a, **k: (stock(*a, **k), action())[0])
        patch.apply()
        return patch

    return fault


def in_backward(action):
    def fault(runner, batch):
        return first_conv(runner).weight.register_hook(lambda grad: action() and None)

    return fault


def exhaust_memory():
    torch.empty(2**50, dtype=torch.uint8, device="cuda" if torch.cuda.is_available() else "cpu")


def raise_bug():
    raise ValueError("a bug of the user's")


def set_pixels(value, where=(0, 5, 5)):
    """Change the second image."""

    def fault(runner, batch):
        if D2:
            images, second = batch[1], "image"
        else:
            images, second = batch["img"].data[0] if V2 else batch["inputs"], 1
        images[second] = images[second].float()
        images[second][where] = value

    return fault


nan_pixel = set_pixels(NAN)
huge_pixel = set_pixels(-3.4e38)  # as depth maps and GeoTIFFs mark missing values
blank_image = set_pixels(0, ...)


def add_class(runner, batch):
    """Give a RetinaNet one more class, as class-incremental training does."""
    model = detector(runner)
    head, name = (model.head, "cls_score") if D2 else (model.bbox_head, "retina_cls")
    old, count = getattr(head, name), (model if D2 else head).num_classes
    new = torch.nn.Conv2d(old.in_channels, old.out_channels // count * (count + 1), 3, padding=1)
    torch.nn.init.constant_(new.weight, 0.01)
    torch.nn.init.constant_(new.bias, -4.6)
    setattr(head, name, new)
    model.num_classes = head.num_classes = head.cls_out_channels = count + 1
