"""``FastCocoMetric``, for MMDetection 3.x. Importing this registers it."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any, Sequence

import mmdet.registry
import mmengine.registry
import torch
from mmdet.evaluation.metrics import coco_metric
from mmengine.logging import print_log

from mmguard.boundary import is_from_signal
from mmguard.findings import GuardError
from mmguard.patches import Patches


@mmengine.registry.METRICS.register_module(force=True)  # which every project searches
@mmdet.registry.METRICS.register_module(force=True)
class FastCocoMetric(coco_metric.CocoMetric):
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
        from mmguard.integrations.mmdet.hotcoco_eval import encoded

        for sample in data_samples:
            found = sample["pred_instances"]
            if "masks" in found and getattr(found["masks"], "dtype", None) is torch.bool:
                masks = [encoded(mask) for mask in found["masks"].cpu().numpy()]
                sample = dict(sample, pred_instances=dict(found, masks=masks))
            super().process(data_batch, [sample])

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        """Run stock's method, with hotcoco, and with the predictions kept in memory."""
        from mmguard.integrations.mmdet.hotcoco_eval import Evaluation

        files: dict[str, Any] = {}

        def dump(stock: Any, content: object, path: str) -> None:
            files[path] = content
            if self.outfile_prefix is not None or path.endswith(".gt.json"):
                stock(content, path)

        if any(len(found["labels"]) for _, found in results):
            try:
                with Patches() as patches:
                    patches.wrap(coco_metric, "dump", dump).set(coco_metric, "load", files.get)
                    patches.set(coco_metric.COCO, "loadRes", lambda _, found: found)
                    for name in ("COCOeval", "COCOevalMP"):
                        patches.set(coco_metric, name, Evaluation)
                    return super().compute_metrics(results)
            except Exception as error:  # stock then gives its own result or its own error
                if is_from_signal(error):
                    raise
                print_log(f"FastCocoMetric leaves this to CocoMetric: {error!r}", "current")
        return super().compute_metrics(results)
