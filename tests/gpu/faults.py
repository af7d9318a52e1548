"""Faults for a ``Loop``: in the batch's second sample, in the model for one step, or for good."""

import torch

NAN = float("nan")


def set_pixel(value):
    def fault(loop, batch):
        images = batch[0]
        images[1] = images[1].clone()
        images[1][0, 5, 5] = value

    return fault


def bad_label(loop, batch):
    targets = batch[1]
    targets[1] = dict(targets[1], labels=torch.tensor([9, targets[1]["labels"][1]]))


def remove_instance(loop, batch):
    """Take out the instance that ``bad_label`` spoils."""
    target = batch[1][1]
    batch[1][1] = dict(target, boxes=target["boxes"][1:], labels=target["labels"][1:])


def scale_activations(factor):
    """Scale what goes into the first BatchNorm."""
    return lambda loop, batch: loop.first_conv.register_forward_hook(lambda m, i, out: out * factor)


def nan_gradient(loop, batch):
    return loop.first_conv.weight.register_hook(lambda gradient: gradient * NAN)


def scale_weights(path, factor):
    def fault(loop, batch):
        dict(loop.detector.named_parameters())[path].data.mul_(factor)

    return fault


def in_forward(action):
    return lambda loop, batch: loop.detector.neck.register_forward_hook(lambda *_: action(loop))


def in_backward(action):
    return lambda loop, batch: loop.first_conv.weight.register_hook(lambda _: action(loop))


def exhaust_memory(loop):
    torch.empty(2**50, dtype=torch.uint8, device=loop.device)


nan_pixel = set_pixel(NAN)
nan_activations = scale_activations(NAN)
nan_weights = scale_weights("backbone.0.0.weight", NAN)
