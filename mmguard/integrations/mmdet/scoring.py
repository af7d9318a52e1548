"""Run the real metric on a few images. Each generation has a subclass of ``BaseScorer``."""

from __future__ import annotations

import copy
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

_MOST_UNSEEN = 200
NEAR_ZERO = 0.01
_LEARNED_BY = 500  # iterations, and half of the run


@dataclass
class Predicted:
    """``masks`` are in RLE. They are None where the model or the annotations have none."""

    index: int
    sample: Any
    boxes: np.ndarray
    labels: np.ndarray
    masks: Sequence[Any] | None
    model_has_masks: bool

    @property
    def scores(self) -> np.ndarray:
        return np.linspace(1, 0.9, len(self.labels), dtype=np.float32)


class BaseScorer(ABC):
    """Works on copies, and writes only to a temporary folder.

    Attributes:
        dataset: The one that indices refer to.
        coco: The annotation file in pycocotools, if the metric scores against one.
        has_own_file: Whether that is a setting of the metric's, and not the dataset's.
        reads_samples: Whether a metric takes its ground truth from the pipeline's output.
        is_stock: Whether the metric is known to work on a sample, and to have no side effects.
        has_all: Whether ``score`` uses every metric.
        is_complete: Whether the latest result had all that the real evaluation will give.
        kept: The bytes that each metric of the user's has kept of the real outputs, by its name.
    """

    dataset: Any
    coco: Any = None
    has_own_file = reads_samples = is_stock = False
    has_all = is_complete = True
    kept: Mapping[str, int] = {}

    @classmethod
    @abstractmethod
    def build(cls, config: Mapping[str, Any], split: str, dataset: object) -> BaseScorer: ...

    @staticmethod
    def scored_part(dataset: Any) -> Any:
        return dataset

    def use(self, dataset: object) -> None:
        self.dataset = self.scored_part(dataset)

    @property
    def annotation_file(self) -> str:
        return str(getattr(self.dataset, "ann_file", ""))

    def reason_to_skip(self) -> str:
        meta = getattr(self.dataset, "metainfo", None)
        is_panoptic = hasattr(self.dataset, "THING_CLASSES") or "stuff_classes" in (meta or ())
        return "its annotations are panoptic" if is_panoptic else ""

    def images_with_id_0(self) -> list[int]:
        """Return the index of the image whose annotation pycocotools cannot match, if any."""
        wanted = self.coco.anns.get(0, {}).get("image_id") if self.coco else None
        indices = range(len(self.dataset) if wanted is not None else 0)
        return next(([index] for index in indices if self.image_id(index) == wanted), [])

    @abstractmethod
    def image_id(self, index: int) -> object: ...

    @abstractmethod
    def score(self, predictions: Sequence[Predicted], renumber: bool, unseen: bool) -> Any:
        """``renumber`` gives the annotations ids from 1. With ``unseen``, the images of the
        metric's file that the dataset lacks count too, in proportion."""

    @abstractmethod
    def score_outputs(self, indices: Sequence[int], batch: object, outputs: Any) -> Any:
        """Score what the model has really predicted."""

    def part_of(self, coco: Any, indices: Sequence[int], renumber: bool, unseen: bool) -> Any:
        """Return a copy of a pycocotools file with only these images."""
        ids = [self.image_id(index) for index in indices]
        if unseen and len(coco.imgs) > len(self.dataset):
            lacking = sorted(
                set(coco.imgs) - set(map(self.image_id, range(len(self.dataset)))), key=str
            )
            ids += lacking[: min(_MOST_UNSEEN, len(lacking) * len(ids) // len(self.dataset))]
        ids = [key for key in dict.fromkeys(ids) if key in coco.imgs]
        boxes = copy.deepcopy([box for key in ids for box in coco.imgToAnns.get(key, ())])
        if renumber:
            for number, box in enumerate(boxes, 1):
                box["id"] = number
        part = copy.copy(coco)
        part.dataset = dict(coco.dataset, images=[coco.imgs[key] for key in ids], annotations=boxes)
        part.createIndex()
        return part


def masks_of(dataset: Any, index: int) -> list[Any] | None:
    """Return the annotated masks in RLE, for the boxes that are not ignored."""
    from pycocotools import mask as rle

    if hasattr(dataset, "get_data_info"):
        record = dataset.get_data_info(index)
        given: Iterable[Any] = [
            i.get("mask") for i in record["instances"] if not i.get("ignore_flag")
        ]
    else:
        record, given = dataset.data_infos[index], dataset.get_ann_info(index).get("masks", [None])

    def encode(mask: Any) -> Any:
        if isinstance(mask, dict) and not isinstance(mask["counts"], list):
            return dict(mask)
        parts = rle.frPyObjects(mask, record["height"], record["width"])
        return rle.merge(parts) if isinstance(mask, list) else parts

    try:
        return [encode(mask) for mask in given]
    except Exception:  # missing or malformed, which the annotations' rules report
        return None


class Training(NamedTuple):
    """How far the weights have come. ``total`` is 0 at test time, and ``done`` 0 if unknown."""

    done: int
    total: int

    @property
    def is_early(self) -> bool:
        return self.done < max(_LEARNED_BY, self.total / 2)


def headlines(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the overall mAPs among a metric's results."""
    named = {k: v for k, v in metrics.items() if re.search(r"(^|/|bbox_|segm_)m?AP$", str(k))}
    return {name: float(value) for name, value in named.items()}


def has_learned(metrics: Mapping[str, Any]) -> bool:
    return max(headlines(metrics).values(), default=0) > NEAR_ZERO


def iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    one, other = boxes[:, None], others[None]
    low, high = np.maximum(one[..., :2], other[..., :2]), np.minimum(one[..., 2:], other[..., 2:])
    shared = (high - low).clip(0).prod(-1)
    areas = (one[..., 2:] - one[..., :2]).prod(-1) + (other[..., 2:] - other[..., :2]).prod(-1)
    return shared / np.maximum(areas - shared, 1e-9)
