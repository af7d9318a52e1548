"""Have a dataset of MMDetection 2.x evaluate a few of its images."""

from __future__ import annotations

import copy
import inspect
import os
import tempfile
from typing import Any, Mapping, Sequence

import numpy as np
from mmcv.runner import EvalHook

from mmguard.config.dialects import Config
from mmguard.diagnosis.stock_code import is_from
from mmguard.integrations.mmdet.classes import class_names
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.integrations.mmdet.scoring import BaseScorer, Predicted

_OF_THE_HOOK = {"dynamic_intervals", "tmpdir", "gpu_collect", "broadcast_bn_buffer"}
_STOCK = {f"{kind}.evaluate" for kind in ("CocoDataset", "VOCDataset", "CustomDataset")}


def require_stock_script(config: Config) -> None:
    if "type" in (config.get("evaluation") or {}):
        raise Skipped("evaluation has a type, which only a training script of your own can use")


class Scorer(BaseScorer):
    """``options`` go to the dataset's ``evaluate``."""

    def __init__(self, options: Mapping[str, Any], dataset: object) -> None:
        self._options = options
        self.use(dataset)

    @classmethod
    def build(cls, config: Config, split: str, dataset: object) -> Scorer:
        require_stock_script(config)
        own = {*inspect.signature(EvalHook.__init__).parameters, *_OF_THE_HOOK}
        settings = config.get("evaluation") or {}
        return cls({key: value for key, value in settings.items() if key not in own}, dataset)

    @staticmethod
    def scored_part(dataset: Any) -> Any:
        return leaves_of(dataset)[0]

    def use(self, dataset: object) -> None:
        super().use(dataset)
        evaluate, self.coco = self.dataset.evaluate, getattr(self.dataset, "coco", None)
        self.is_stock = is_from(evaluate, "mmdet.") and evaluate.__qualname__ in _STOCK

    def image_id(self, index: int) -> object:
        return self.dataset.data_infos[index].get("id")

    def score(self, predictions: Sequence[Predicted], renumber: bool, unseen: bool) -> Any:
        labels, results = range(len(class_names(self.dataset))), []
        lacks_masks = any(item.model_has_masks and item.masks is None for item in predictions)
        for item in predictions:
            table = np.hstack([item.boxes, item.scores[:, None]])
            result: Any = [table[item.labels == label] for label in labels]
            if item.model_has_masks and not lacks_masks:
                pairs = list(zip(copy.deepcopy(item.masks or []), item.labels))
                result = result, [[mask for mask, n in pairs if n == label] for label in labels]
            results.append(result)
        options, self.is_complete = dict(self._options), not lacks_masks
        if lacks_masks and "segm" in options.get("metric", ()):
            options["metric"] = "bbox"
        return self._evaluate([item.index for item in predictions], results, renumber, options)

    def score_outputs(self, indices: Sequence[int], batch: object, outputs: Any) -> Any:
        return self._evaluate(indices, outputs, False, dict(self._options))

    def _evaluate(
        self, indices: Sequence[int], results: Any, renumber: bool, options: dict[str, Any]
    ) -> Any:
        part = copy.copy(self.dataset)
        part.data_infos = [part.data_infos[index] for index in indices]
        if self.coco is not None:
            part.coco = self.part_of(self.coco, indices, renumber, False)
            part.img_ids = [self.image_id(index) for index in indices]
        with tempfile.TemporaryDirectory() as folder:
            moved = {
                k: os.path.join(folder, "results") for k in options if k.endswith("file_prefix")
            }
            return part.evaluate(results, **{**options, **moved, "logger": "silent"})
