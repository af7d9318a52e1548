"""Read the batches and the outputs of MMEngine's validation and test loops."""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np
import torch

from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.targets.samples import as_array
from mmguard.training.predictions import Prediction


def read_files(batch: object) -> list[str | None]:
    samples = batch.get("data_samples") if isinstance(batch, dict) else None
    if not isinstance(samples, (list, tuple)):
        return []
    if samples and isinstance(samples[0], (list, tuple)):  # a batch for each augmentation
        samples = samples[0]
    return [file_of(getattr(sample, "__dict__", {})) for sample in samples]


def read_predictions(outputs: Sequence[object] | None) -> list[Prediction]:
    # A validation loop may add a sample that only carries the losses.
    return [_read(sample) for sample in outputs or () if not hasattr(sample, "loss")]


def read_detections(
    outputs: Sequence[object] | None,
) -> Iterator[tuple[str | None, np.ndarray, np.ndarray, np.ndarray]]:
    """Return each image's file with its 2D boxes, scores and labels."""
    for sample in outputs or ():
        found = getattr(sample, "pred_instances", None)
        parts = [getattr(found, name, None) for name in ("bboxes", "scores", "labels")]
        if all(isinstance(part, torch.Tensor) for part in parts):
            boxes, scores, labels = map(as_array, parts)
            yield file_of(vars(sample)), boxes, scores, labels


def _read(sample: object) -> Prediction:
    numbers, labels = [], torch.empty(0)
    for suffix in ("", "_3d"):
        instances = getattr(sample, f"pred_instances{suffix}", None)
        for name in ("bboxes", "scores"):
            value = getattr(instances, name + suffix, None)
            value = getattr(value, "tensor", value)
            if isinstance(value, torch.Tensor):
                numbers.append(value)
        labels = getattr(instances, f"labels{suffix}", labels)
    return Prediction(numbers, torch.as_tensor(labels))
