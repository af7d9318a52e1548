"""A ResNet-50 with a feature pyramid's top-down path, in torch alone, as a detector's backbone."""

import torch.nn.functional as F
from torch import nn

from tests.support.torch_detector import layer


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        layers = layer(inputs, width, kernel=1), layer(width, width, stride)
        self.body = nn.Sequential(*layers, layer(width, 4 * width, kernel=1)[:2])
        is_same = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if is_same else layer(inputs, 4 * width, stride, 1)[:2]

    def forward(self, features):
        return F.relu(self.body(features) + self.shortcut(features))


class ResNet50(nn.Module):
    """Gives ``width`` channels at a stride of 8. It has ResNet-50's own size at a width of 256."""

    def __init__(self, width):
        super().__init__()
        inputs, stages = width // 4, []
        self.stem = nn.Sequential(layer(3, inputs, 2, 7), nn.MaxPool2d(3, 2, 1))
        for number, count in enumerate([3, 4, 6, 3]):
            inner = width // 4 * 2**number
            blocks = [Bottleneck(inputs, inner, 2 if number else 1)]
            inputs = 4 * inner
            blocks += [Bottleneck(inputs, inner, 1) for _ in range(count - 1)]
            stages.append(nn.Sequential(*blocks))
        self.stages = nn.ModuleList(stages)
        self.laterals = nn.ModuleList(nn.Conv2d(width * 2**n, width, 1) for n in (1, 2, 3))

    def forward(self, images):
        features, levels = self.stages[0](self.stem(images)), []
        for stage, lateral in zip(self.stages[1:], self.laterals):
            features = stage(features)
            levels.append(lateral(features))
        merged = levels.pop()
        for level in reversed(levels):
            merged = level + F.interpolate(merged, level.shape[2:])
        return merged
