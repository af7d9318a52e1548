"""A small anchor-free detector and its data, which need only torch."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.support.amp import autocast

CLASSES = 3
STRIDE = 8


def rectangles(number, size=(128, 96)):
    """Return 8-bit noise with two boxes, whose colour is their class; the boxes; their labels."""
    chance, (width, height) = torch.Generator().manual_seed(number), size
    pixels = torch.randint(64, (3, height, width), generator=chance, dtype=torch.uint8)
    corners = torch.randint(20, (2, 2), generator=chance) + torch.tensor([[0, 0], [60, 30]])
    boxes, labels = torch.cat([corners, corners + 40], 1), torch.tensor([number % CLASSES, 1])
    for (left, top, right, bottom), label in zip(boxes.tolist(), labels):
        pixels[label, top:bottom, left:right] = 255
    return pixels, boxes.float(), labels


def batches(count=6, first=0, size=(128, 96)):
    """Each is ``(images, targets)`` on the CPU. Batch n, from 0, has 2n.jpg and (2n + 1).jpg."""

    def sample(number):
        pixels, boxes, labels = rectangles(number, size)
        return pixels.float() / 64 - 1, dict(boxes=boxes, labels=labels, file_name=f"{number}.jpg")

    return [tuple(zip(sample(2 * n), sample(2 * n + 1))) for n in range(first, first + count)]


def detect(model, batch, dtype=None):
    """Move a batch to the model's device, and return its losses under autocast to ``dtype``."""
    device = next(model.parameters()).device
    images = torch.stack([image.to(device, non_blocking=True) for image in batch[0]])
    boxes, labels = (
        [target[key].to(device, non_blocking=True) for target in batch[1]]
        for key in ("boxes", "labels")
    )
    with autocast(device.type, dtype):
        return model(images, boxes, labels)


def layer(inputs, outputs, stride=1, kernel=3):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def small_backbone(width):
    layers = [layer(3, width // 4, 2), layer(width // 4, width // 2, 2)]
    return nn.Sequential(*layers, layer(width // 2, width, 2))


class Head(nn.Module):
    """``style`` is how labels reach the loss. Each is that of some heads of MMDetection.

    "one-hot" and "index" end in a binary cross-entropy, for which a NaN is a device-side assert.
    Every kernel here is deterministic on a GPU, given ``cudnn.deterministic``.
    """

    def __init__(self, width, style):
        super().__init__()
        self.num_classes, self.style = CLASSES, style
        self.output = nn.Conv2d(width, 4 + self.num_classes + 1, 3, padding=1)

    def forward(self, features):
        return self.output(features).float()

    def loss(self, outputs, boxes, labels):
        ys, xs = (
            (torch.arange(n, device=outputs.device) + 0.5) * STRIDE for n in outputs.shape[2:]
        )
        points = torch.cartesian_prod(ys, xs).flip(1)
        assigned = (self._assign(points, *truth) for truth in zip(boxes, labels))
        labels, distances = map(torch.cat, zip(*assigned))
        outputs = outputs.permute(0, 2, 3, 1).flatten(0, 2)
        positive = distances.amin(1) > 0
        count = positive.sum().float()
        if dist.is_initialized():
            dist.all_reduce(count.div_(dist.get_world_size()))
        errors = (outputs[:, :4] - distances.clamp(min=1).log()).abs().sum(1) * positive
        with autocast(outputs.device.type, None):
            loss_cls = self._classify(outputs[:, 4:], labels)
        return dict(loss_cls=loss_cls / count, loss_bbox=errors.sum() / count)

    def _assign(self, points, boxes, labels):
        sides = torch.cat([points[:, None] - boxes[:, :2], boxes[:, 2:] - points[:, None]], 2)
        depth, best = sides.amin(2).max(1)
        labels = labels[best].masked_fill(depth <= 0, self.num_classes)
        return labels, sides[torch.arange(len(best), device=best.device), best]

    def _classify(self, logits, labels):
        if self.style == "softmax":  # SSD, R-CNN
            return F.cross_entropy(logits, labels, reduction="none").sum()
        if self.style == "index":  # GFL, VFNet
            targets = torch.zeros_like(logits)
            targets[torch.arange(len(labels), device=labels.device), labels] = targets.new_ones(())
        else:  # TOOD, YOLOX
            targets = F.one_hot(labels, self.num_classes + 1).float()
        return F.binary_cross_entropy(logits.sigmoid(), targets, reduction="sum")


class Detector(nn.Module):
    """``backbone`` makes a module that gives ``width`` channels at a stride of 8."""

    def __init__(self, style, width=16, depth=1, backbone=small_backbone):
        super().__init__()
        self.backbone = backbone(width)
        self.neck = nn.Sequential(*(layer(width, width) for _ in range(depth)))
        self.bbox_head = Head(width, style)

    def forward(self, images, boxes, labels):
        return self.bbox_head.loss(self.bbox_head(self.neck(self.backbone(images))), boxes, labels)
