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


@MODELS.register_module()
class FillingResNet(ResNet):
    """Takes NaN for a missing pixel."""

    def forward(self, images):
        return super().forward(images.masked_fill(images.isnan(), 0))


@MODELS.register_module()
class StatefulResNet(ResNet):
    """Holds values that are not finite on purpose. With ``clears``, each step writes one."""

    def __init__(self, clears=False, **settings):
        super().__init__(**settings)
        self.clears = clears
        self.register_buffer("placeholder", torch.full((2,), float("nan")))
        self.register_buffer("running_min", torch.zeros(1))
        self.register_buffer("scratch", torch.zeros(1))
        self.unused = torch.nn.Parameter(torch.full((1,), float("nan")))

    def forward(self, images):
        self.placeholder[0] = images.mean()
        self.running_min.copy_(torch.minimum(self.running_min, images.min()))
        if self.clears:
            self.scratch.fill_(float("nan"))
        return super().forward(images)


@MODELS.register_module()
class UnsafeResNet(ResNet):
    """Applies an operation to its last features, many of which are 0 after their ReLU."""

    def __init__(self, operation, **settings):
        super().__init__(**settings)
        self.operation = operation

    def forward(self, images):
        *others, last = super().forward(images)
        return (*others, UNSAFE[self.operation](last + 0 * self.conv1.weight.sum()))


UNSAFE = {
    "sqrt": lambda x: x.sqrt(),
    "log": lambda x: x.log(),
    "pow": lambda x: x.pow(0.5),
    "half": lambda x: (x.half() * 6e4 * 6e4).float() / 1e9,
}
