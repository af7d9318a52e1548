"""Keep a few of an evaluation's predictions, and say from them why its mAP is near 0."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping

import numpy as np

from mmguard.check.live.low_map import NEAR_ZERO, Detections, Training, explain_low_map, headlines
from mmguard.check.text import as_finding
from mmguard.config.tree import entries
from mmguard.findings import Severity
from mmguard.integrations.mmdet.classes import class_names
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.true_boxes import true_boxes
from mmguard.report.text import render
from mmguard.training.guard import Guard

IMAGES = 48
_BOXES = 200


class LowMapWatch:
    """One for a run, so that each cause is told once."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._images: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._told: set[str] = set()

    def add(self, images: Iterable[tuple[str | None, Any, Any, Any]]) -> None:
        """Each is a file with its predicted boxes, scores and labels. Only a few are read."""
        for file, boxes, scores, labels in images if len(self._images) < IMAGES else ():
            if file and boxes.shape[1:] == (4,):
                best = np.argsort(-scores, kind="stable")[:_BOXES]
                self._images[file] = boxes[best].astype(float), labels[best]
            if len(self._images) >= IMAGES:
                break

    def conclude(
        self, metrics: Mapping[str, Any], model: Any, dataset: Any, training: Training
    ) -> None:
        images, self._images = self._images, {}
        scores = {name: value for name, value in headlines(metrics).items() if "segm" not in name}
        # CocoMetric gives no result at all where there is no prediction.
        is_empty = not headlines(metrics) and not any(len(boxes) for boxes, _ in images.values())
        if not images or not (is_empty or max(scores.values(), default=1) <= NEAR_ZERO):
            return
        seen = list(_with_truth(images, dataset))
        if not seen:
            return
        name, value = next(iter(scores.items()), ("the mAP", 0.0))
        settings = entries(dict(test_cfg=getattr(model, "test_cfg", None)), "model")
        thresholds = [(path, v) for path, key, v in settings if key == "score_thr"]
        names = class_names(leaves_of(dataset)[0])
        found = explain_low_map(name, value, seen, names, next(iter(thresholds), None), training)
        cause, reporter = f"{found.severity}{found.subject.partition(':')[2]}", self._guard.reporter
        if cause in self._told or found.code.value in self._guard.options.silence:
            return
        self._told.add(cause)
        finding = as_finding(found.at(splits=()))
        if found.severity is Severity.NOTE:
            reporter.log.note(*render(finding, reporter.position).split("\n  "))
        else:
            reporter.report(finding)


def _with_truth(images: dict[str, Any], dataset: Any) -> Iterator[Detections]:
    for truth in true_boxes(dataset):
        predicted, boxes = images.pop(truth.file, None), np.array(truth.boxes, float)
        if predicted is not None and boxes.size == 4 * len(truth.labels):
            labels = np.array(truth.labels, int)
            yield Detections(predicted[0], predicted[1], boxes.reshape(-1, 4), labels)
        if not images:
            return
