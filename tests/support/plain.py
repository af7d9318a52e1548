"""A small anchor-free detector and its data, which need only torch and MMEngine."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from mmengine.model import BaseModel, ImgDataPreprocessor
from mmengine.registry import DATASETS, MODELS
from mmengine.structures import BaseDataElement, InstanceData
from torch import nn

from tests.support.common import GUARD
from tests.support.runs import Run

STRIDE = 8


@DATASETS.register_module(force=True)
class Rectangles(torch.utils.data.Dataset):
    """Noise with two boxes, whose colour is their class."""

    def __init__(self, images, size=(128, 96)):
        self.images, self.size = list(images), size

    def __len__(self):
        return len(self.images)

    def __getitem__(self, place):
        number, (width, height) = self.images[place], self.size
        chance = torch.Generator().manual_seed(number)
        pixels = torch.randint(64, (3, height, width), generator=chance, dtype=torch.uint8)
        corners = torch.randint(20, (2, 2), generator=chance) + torch.tensor([[0, 0], [60, 30]])
        boxes, labels = torch.cat([corners, corners + 40], 1), torch.tensor([number % 3, 1])
        for (left, top, right, bottom), label in zip(boxes.tolist(), labels):
            pixels[label, top:bottom, left:right] = 255
        sample = BaseDataElement(metainfo=dict(img_path=f"{number}.jpg"))
        sample.gt_instances = InstanceData(bboxes=boxes.float(), labels=labels)
        return dict(inputs=pixels, data_samples=sample)


def _layer(inputs, outputs, stride):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class PlainHead(nn.Module):
    """``style`` is how labels reach the loss. Each is that of some heads of MMDetection."""

    def __init__(self, width, style):
        super().__init__()
        self.num_classes, self.style = 3, style
        self.output = nn.Conv2d(width, 4 + self.num_classes + 1, 3, padding=1)

    def forward(self, features):
        return self.output(features).float()

    def loss(self, outputs, truths):
        ys, xs = (
            (torch.arange(n, device=outputs.device) + 0.5) * STRIDE for n in outputs.shape[2:]
        )
        points = torch.cartesian_prod(ys, xs).flip(1)
        labels, distances = map(torch.cat, zip(*(self._assign(points, t) for t in truths)))
        outputs = outputs.permute(0, 2, 3, 1).flatten(0, 2)
        positive = distances.amin(1) > 0
        count = positive.sum().float()
        if dist.is_initialized():
            dist.all_reduce(count.div_(dist.get_world_size()))
        errors = (outputs[:, :4] - distances.clamp(min=1).log()).abs().sum(1) * positive
        with torch.autocast(outputs.device.type, enabled=False):
            loss_cls = self._classify(outputs[:, 4:], labels)
        return dict(loss_cls=loss_cls / count, loss_bbox=errors.sum() / count)

    def _assign(self, points, truth):
        boxes = truth.bboxes
        sides = torch.cat([points[:, None] - boxes[:, :2], boxes[:, 2:] - points[:, None]], 2)
        depth, best = sides.amin(2).max(1)
        labels = truth.labels[best].masked_fill(depth <= 0, self.num_classes)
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


@MODELS.register_module(force=True)
class PlainDetector(BaseModel):
    def __init__(self, style="one-hot", width=16, depth=1):
        super().__init__(ImgDataPreprocessor(mean=[64] * 3, std=[64] * 3))
        layers = [_layer(3, width // 4, 2), _layer(width // 4, width // 2, 2)]
        self.backbone = nn.Sequential(*layers, _layer(width // 2, width, 2))
        self.neck = nn.Sequential(*(_layer(width, width, 1) for _ in range(depth)))
        self.bbox_head = PlainHead(width, style)

    def forward(self, inputs, data_samples, mode):
        outputs = self.bbox_head(self.neck(self.backbone(inputs)))
        return self.bbox_head.loss(outputs, [sample.gt_instances for sample in data_samples])


def plain_run(folder, hooks=(GUARD,), images=None, style="one-hot", **settings):
    images = images or list(range(12))
    model, dataset = dict(type="PlainDetector", style=style), dict(type="Rectangles", images=images)
    return Run(folder, dataset, hooks, model, default_scope="mmengine", **settings)
