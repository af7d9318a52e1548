"""Datasets and transforms as users write them."""

import torch
from mmdet.datasets import CocoDataset, XMLDataset

from tests.support.common import V2

if V2:
    from mmdet.datasets import DATASETS
    from mmdet.datasets import PIPELINES as TRANSFORMS
else:
    from mmdet.registry import DATASETS, TRANSFORMS


@DATASETS.register_module()
class FromOneDataset(XMLDataset):
    def _parse_instance_info(self, *args, **kwargs):
        instances = super()._parse_instance_info(*args, **kwargs)
        return [dict(item, bbox_label=item["bbox_label"] + 1) for item in instances]

    def get_ann_info(self, place):
        truth = super().get_ann_info(place)
        return dict(truth, labels=truth["labels"] + 1)


@DATASETS.register_module()
class OwnCocoDataset(CocoDataset):
    """Its constructor might change anything, so its files are not read past it."""

    def __init__(self, **settings):
        super().__init__(**settings)


@DATASETS.register_module()
class SizesDataset(CocoDataset):
    """Hands COCO's x, y, width and height on, where corners are needed."""

    def parse_data_info(self, raw):
        record = super().parse_data_info(raw)
        for item, annotation in zip(record["instances"], raw["raw_ann_info"]):
            item["bbox"] = annotation["bbox"]
        return record

    def get_ann_info(self, place):
        truth = super().get_ann_info(place)
        truth["bboxes"][:, 2:] -= truth["bboxes"][:, :2]
        return truth


@DATASETS.register_module()
class NoObjectsDataset(OwnCocoDataset):
    def parse_data_info(self, raw):
        return dict(super().parse_data_info(raw), instances=[])

    def _parse_ann_info(self, image, annotations):
        return super()._parse_ann_info(image, [])


@DATASETS.register_module()
class ShapesDataset(CocoDataset):
    CLASSES = ("disc", "square", "triangle")
    METAINFO = dict(classes=CLASSES)  # noqa: RUF012


@TRANSFORMS.register_module()
class Refuse:
    def __call__(self, results):
        raise ValueError("not today")


@TRANSFORMS.register_module()
class Discard:
    def __call__(self, results):
        return None


@TRANSFORMS.register_module()
class ToFractions:
    def __call__(self, results):
        return dict(results, img=results["img"].astype("float32") / 255)


@TRANSFORMS.register_module()
class Unchanged:
    def __call__(self, results):
        return results


@TRANSFORMS.register_module()
class TurnOver:
    """Counts its calls, as a transform with a state of its own."""

    calls = 0

    def __call__(self, results):
        TurnOver.calls += 1
        return dict(results, img=results["img"][::-1, ::-1].copy())


@TRANSFORMS.register_module()
class Mirror:
    """Mirrors the image and its boxes, and its masks only if it is told to."""

    def __init__(self, masks):
        self.masks = masks

    def __call__(self, results):
        boxes, width = (
            getattr(results["gt_bboxes"], "tensor", results["gt_bboxes"]),
            results["img"].shape[1],
        )
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        if self.masks:
            results["gt_masks"] = results["gt_masks"].flip("horizontal")
        return dict(results, img=results["img"][:, ::-1].copy())


if not V2:
    from mmdet.registry import DATA_SAMPLERS, MODELS
    from mmengine.dataset import DefaultSampler

    @DATA_SAMPLERS.register_module()
    class RepeatingSampler(DefaultSampler):
        def __init__(self, times, **settings):
            super().__init__(**settings)
            self.times = times

        def __iter__(self):
            for _ in range(self.times):
                yield from super().__iter__()

    @MODELS.register_module()
    class OneOutput(torch.nn.Linear):
        def __init__(self, in_features, out_features):
            super().__init__(in_features, 1)

    @MODELS.register_module()
    class Downloading(torch.nn.Module):
        def __init__(self, **settings):
            torch.hub.load_state_dict_from_url("file:///absent/weights.pth")
