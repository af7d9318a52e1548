"""``FastCocoMetric``, for MMDetection 3.x. Importing this registers it."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any, Sequence

import mmdet.registry
import mmengine.registry
import numpy as np
import torch
from mmdet.evaluation import CocoMetric
from mmengine.logging import print_log
from pycocotools import mask as rle
from pycocotools.cocoeval import COCOeval
from terminaltables import AsciiTable

from mmguard.boundary import is_from_signal
from mmguard.findings import GuardError
from mmguard.patches import Patches

_PRECISIONS = ["mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l"]
_RECALLS = ["AR@100", "AR@300", "AR@1000", "AR_s@1000", "AR_m@1000", "AR_l@1000"]


@mmengine.registry.METRICS.register_module(force=True)  # which every project searches
@mmdet.registry.METRICS.register_module(force=True)
class FastCocoMetric(CocoMetric):
    """``CocoMetric`` on hotcoco: the same arguments, keys and values, in less time."""

    __module__ = "mmguard"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if find_spec("hotcoco") is None:
            raise GuardError(
                "FastCocoMetric needs hotcoco, which needs Python 3.10 or later. "
                'Run pip install --no-deps "hotcoco>=1.3,<2", or use CocoMetric.'
            )
        super().__init__(*args, **kwargs)

    def process(self, data_batch: Any, data_samples: Sequence[Any]) -> None:
        for sample in data_samples:
            found = sample["pred_instances"]
            if "masks" in found and getattr(found["masks"], "dtype", None) is torch.bool:
                masks = [_encode(mask) for mask in found["masks"].cpu().numpy()]
                sample = dict(sample, pred_instances=dict(found, masks=masks))
            super().process(data_batch, [sample])

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        is_empty = not any(len(found["labels"]) for _, found in results)
        if is_empty or self.format_only or "proposal_fast" in self.metrics:  # no use for hotcoco
            return super().compute_metrics(results)
        with Patches() as patches:  # stock finds the ids, and writes the files that are asked for
            patches.set(self, "metrics", [])
            if self.outfile_prefix is None:
                patches.set(self, "results2json", lambda *_: {})
            scores = super().compute_metrics(results)
        try:
            for metric in self.metrics:
                print_log(f"Evaluating {metric}...", "current")
                scores.update(self._report(metric, self._evaluate(metric, results)))
            return scores
        except Exception as error:  # stock then gives its own result or its own error
            if is_from_signal(error):
                raise
            print_log(f"FastCocoMetric leaves these results to CocoMetric: {error!r}", "current")
        return super().compute_metrics(results)

    def _evaluate(self, metric: str, results: list[Any]) -> Any:
        from mmguard.integrations.mmdet.hotcoco_eval import accumulated

        evaluation = COCOeval(iouType="segm" if metric == "segm" else "bbox")
        params = evaluation.params
        params.imgIds, params.useCats = sorted(self.img_ids), metric != "proposal"
        params.catIds = sorted(self.cat_ids) if params.useCats else self.cat_ids
        params.maxDets, params.iouThrs = sorted(self.proposal_nums), self.iou_thrs
        predictions = [found for _, found in results]
        evaluation.eval = accumulated(params, self._coco_api, predictions, self.cat_ids)
        evaluation.summarize()
        return evaluation

    def _report(self, metric: str, evaluation: Any) -> dict[str, float]:
        stats, items = dict(zip(_PRECISIONS + _RECALLS, evaluation.stats)), self.metric_items
        if metric == "proposal":
            return {k: float(f"{stats[k]:.3f}") for k in (_RECALLS if items is None else items)}
        scores = self._by_class(evaluation.eval["precision"]) if self.classwise else {}
        for item in _PRECISIONS if items is None else items:
            scores[f"{metric}_{item}"] = float(round(stats[item], 3))
        summary = " ".join(f"{stats[item]:.3f}" for item in _PRECISIONS)
        print_log(f"{metric}_mAP_copypaste: {summary}", "current")
        return scores

    def _by_class(self, precisions: np.ndarray) -> dict[str, float]:
        rows = []
        for index, category in enumerate(self._coco_api.loadCats(self.cat_ids)):
            whole, *sizes = (precisions[:, :, index, area, -1] for area in range(4))
            parts = [part[part > -1] for part in (whole, whole[0], whole[5], *sizes)]
            means = [round(part.mean(), 3) if part.size else np.nan for part in parts]
            rows.append([category["name"], *means])
        print_log("\n" + AsciiTable([["category", *_PRECISIONS], *rows]).table, "current")
        return {f"{row[0]}_precision": row[1] for row in rows}


def _encode(mask: np.ndarray) -> dict[str, Any]:
    """Return stock's RLE. Stock transposes the whole mask, and this only the object's part."""
    rows = np.flatnonzero(mask.any(1))
    top, bottom = (rows[0], rows[-1] + 1) if len(rows) else (0, 0)
    columns = np.flatnonzero(mask[top:bottom].any(0))
    part = np.zeros((len(columns), bottom - top + 2), bool)
    part[:, 1:-1] = mask[top:bottom, columns].T
    column, row = np.divmod(np.flatnonzero(part[:, 1:] != part[:, :-1]), bottom - top + 1)
    # A run that goes on in the next column seems to end and to begin at the same place.
    edges, times = np.unique(columns[column] * len(mask) + top + row, return_counts=True)
    counts = np.diff(np.concatenate([[0], edges[(times == 1) & (edges < mask.size)], [mask.size]]))
    return rle.frPyObjects(dict(size=mask.shape, counts=counts.tolist()), *mask.shape)
