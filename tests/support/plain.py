"""The torch-only detector and its data for MMEngine's runner, without MMDetection."""

import torch
from mmengine.model import BaseModel, ImgDataPreprocessor
from mmengine.registry import DATASETS, MODELS
from mmengine.structures import BaseDataElement, InstanceData

from tests.support.common import GUARD
from tests.support.runs import Run
from tests.support.torch_detector import Detector, rectangles


@DATASETS.register_module(force=True)
class Rectangles(torch.utils.data.Dataset):
    def __init__(self, images, size=(128, 96)):
        self.images, self.size = list(images), size

    def __len__(self):
        return len(self.images)

    def __getitem__(self, place):
        number = self.images[place]
        pixels, boxes, labels = rectangles(number, self.size)
        sample = BaseDataElement(metainfo=dict(img_path=f"{number}.jpg"))
        sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)
        return dict(inputs=pixels, data_samples=sample)


@MODELS.register_module(force=True)
class PlainDetector(BaseModel):
    def __init__(self, style="one-hot", **sizes):
        super().__init__(ImgDataPreprocessor(mean=[64] * 3, std=[64] * 3))
        self.backbone, self.neck, self.bbox_head = Detector(style, **sizes).children()

    def forward(self, inputs, data_samples, mode):
        outputs = self.bbox_head(self.neck(self.backbone(inputs)))
        truths = [sample.gt_instances for sample in data_samples]
        return self.bbox_head.loss(outputs, [t.bboxes for t in truths], [t.labels for t in truths])


def plain_run(folder, hooks=(GUARD,), images=None, style="one-hot", **settings):
    images = images or list(range(12))
    model, dataset = dict(type="PlainDetector", style=style), dict(type="Rectangles", images=images)
    return Run(folder, dataset, hooks, model, default_scope="mmengine", **settings)
