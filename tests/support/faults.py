"""Faults to plant with ``At``: in the batch, or in the model for one iteration."""

import torch

NAN = float("nan")


def detector(runner):
    model = getattr(runner.model, "module", runner.model)
    return getattr(model, "student", model)


def first_conv(runner):
    return next(m for m in detector(runner).backbone.modules() if isinstance(m, torch.nn.Conv2d))


def nan_pixel(runner, batch):
    batch["inputs"][1] = batch["inputs"][1].float()
    batch["inputs"][1][0, 5, 5] = NAN


def scale_activations(factor):
    """Scale what goes into the first BatchNorm."""

    def fault(runner, batch):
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
        batch["data_samples"][1].gt_instances.labels[0] = label

    return fault


def set_box(box):
    def fault(runner, batch):
        boxes = batch["data_samples"][1].gt_instances.bboxes.tensor
        boxes[0] = boxes.new_tensor(box)

    return fault


def remove_instance(runner, batch):
    """Take out the instance that ``set_label`` and ``set_box`` spoil."""
    sample = batch["data_samples"][1]
    sample.gt_instances = sample.gt_instances[1:]
