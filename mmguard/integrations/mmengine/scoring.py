"""Run MMEngine's metrics on a few images."""

from __future__ import annotations

import copy
import os
import pickle
import re
import tempfile
from contextlib import contextmanager, suppress
from typing import Any, Iterator, Sequence

import torch
from mmengine.config import ConfigDict
from mmengine.evaluator import Evaluator
from mmengine.runner import Runner

from mmguard.config.dialects import COCO_METRICS, Config
from mmguard.config.tree import changed, entries
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.integrations.mmdet.scoring import BaseScorer, Predicted
from mmguard.integrations.mmdet.sources import is_stock

_STOCK = {*COCO_METRICS, "VOCMetric"}
_OUTPUT = re.compile(r"(outfile|pklfile|jsonfile|submission)_prefix|out_file_path|output_dir")


class Scorer(BaseScorer):
    def __init__(self, evaluator: Evaluator, dataset: object) -> None:
        self.use(dataset)
        metrics = list(evaluator.metrics) if type(evaluator) is Evaluator else []
        scoring = [m for m in metrics if not getattr(m, "format_only", "Dump" in type(m).__name__)]
        stock = list(filter(_is_stock, scoring))
        self._metrics = stock or scoring
        self._all, self.has_all = scoring, len(self._metrics) == len(scoring)
        files = [getattr(metric, "_coco_api", None) for metric in self._metrics]
        self.coco = next(filter(None, files), None)
        self.has_own_file = bool(self.coco)
        self.reads_samples = not all(files)
        self.is_stock = bool(stock)

    @classmethod
    def build(cls, config: Config, split: str, dataset: object) -> Scorer:
        settings = config.get(f"{split}_evaluator")
        if not settings:
            raise Skipped(f"there is no {split}_evaluator")
        with tempfile.TemporaryDirectory() as folder:  # some make their output folder at once
            outputs = {p: v for p, k, v in entries([settings], "") if _OUTPUT.fullmatch(k) and v}
            moved = {path: os.path.join(folder, os.path.basename(v)) for path, v in outputs.items()}
            settings = ConfigDict(dict(evaluator=changed([settings], moved)[0])).evaluator
            return cls(Runner.build_evaluator(None, copy.deepcopy(settings)), dataset)

    def reason_to_skip(self) -> str:
        return super().reason_to_skip() or (
            "" if self._metrics else "no metric of its evaluator can be tried"
        )

    def image_id(self, index: int) -> object:
        return self.dataset.get_data_info(index).get("img_id")

    def score(self, predictions: Sequence[Predicted], renumber: bool, unseen: bool) -> Any:
        samples, lacks_masks = [], any(p.model_has_masks and p.masks is None for p in predictions)
        for item in predictions:
            found = dict(bboxes=item.boxes, scores=item.scores, labels=item.labels)
            instances: Any = {name: torch.as_tensor(value) for name, value in found.items()}
            if item.model_has_masks and not lacks_masks:
                instances["masks"] = copy.deepcopy(item.masks or [])
            samples.append(dict(item.sample["data_samples"].to_dict(), pred_instances=instances))
            for part in samples[-1].values():  # a detector turns the true boxes into tensors
                if isinstance(part, dict) and hasattr(part.get("bboxes"), "tensor"):
                    part["bboxes"] = part["bboxes"].tensor
        indices = [item.index for item in predictions]
        self.is_complete = self.has_all and not lacks_masks
        with self._evaluator(self._metrics, indices, renumber, unseen) as evaluator:
            for metric in evaluator.metrics:
                if lacks_masks and "segm" in getattr(metric, "metrics", ()):
                    metric.metrics = [name for name in metric.metrics if name != "segm"]
            evaluator.process(samples, {})
            return evaluator.evaluate(len(samples))

    def score_outputs(self, indices: Sequence[int], batch: object, outputs: Any) -> Any:
        with self._evaluator(self._all, indices, False, False) as evaluator:
            evaluator.process(data_samples=outputs, data_batch=batch)
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                own = (m for m in evaluator.metrics if not (_is_stock(m) or is_stock(type(m))))
                self.kept = {type(m).__name__: len(pickle.dumps(m.results)) for m in own}
            return evaluator.evaluate(len(indices))

    @contextmanager
    def _evaluator(
        self, metrics: Sequence[Any], indices: Sequence[int], renumber: bool, unseen: bool
    ) -> Iterator[Evaluator]:
        """Give one with copies of these metrics, which know only these images."""
        with tempfile.TemporaryDirectory() as folder:
            evaluator = Evaluator(list(map(copy.copy, metrics)))
            for metric in evaluator.metrics:
                metric.results, metric.collect_dir = [], None
                metric.dataset_meta = metric.dataset_meta or getattr(self.dataset, "metainfo", None)
                for name, value in vars(metric).items():
                    if _OUTPUT.fullmatch(name) and value:
                        setattr(metric, name, os.path.join(folder, "results"))
                if getattr(metric, "_coco_api", None) is not None:
                    metric._coco_api = self.part_of(metric._coco_api, indices, renumber, unseen)
                    metric.img_ids = None
            yield evaluator


def _is_stock(metric: object) -> bool:
    kind = type(metric)
    return kind.__name__ in _STOCK and kind.__module__.startswith(("mmdet.", "mmguard"))
