"""Parts such as users add to MMDetection, each with a weakness."""

import torch
from mmdet.models.backbones import ResNet
from mmdet.models.roi_heads import Shared2FCBBoxHead

from tests.support.common import V2
from tests.support.detectors import small_model

if V2:
    from mmdet.models.builder import MODELS
else:
    from mmdet.registry import MODELS


@MODELS.register_module()
class StretchingResNet(ResNet):
    """Stretches each image's contrast, which is 0 / 0 for a blank one."""

    def __init__(self, eps=0.0, **settings):
        super().__init__(**settings)
        self.eps = eps

    def forward(self, images):
        images = images - images.amin((2, 3), keepdim=True)
        return super().forward(images / (images.amax((2, 3), keepdim=True) + self.eps))


@MODELS.register_module()
class StyledResNet(ResNet):
    """Looks up a vector by each image's brightest value, in a table that may be too short."""

    def __init__(self, rows, **settings):
        super().__init__(**settings)
        self.styles = torch.nn.Embedding(rows, 3)

    def forward(self, images):
        style = self.styles(images.amax((1, 2, 3)).clamp(min=0).long())
        return super().forward(images + style[:, :, None, None])


@MODELS.register_module()
class ZeroShotBBoxHead(Shared2FCBBoxHead):
    """At test time, lowers the scores of the classes that were seen in training."""

    def __init__(self, seen, **settings):
        super().__init__(**settings)
        self.seen = seen

    def forward(self, features):
        scores, deltas = super().forward(features)
        if not self.training:
            scores[:, self.seen] -= 1
        return scores, deltas


def with_backbone(kind, model="ssd", **settings):
    config = small_model(model)
    config["backbone"].update(type=kind, **settings)
    return config


def zero_shot(seen):
    config = small_model("faster_rcnn")
    config["roi_head"]["bbox_head"].update(type="ZeroShotBBoxHead", seen=seen)
    return config
