"""Read MMDetection 2.x's batches and results into plain values."""

from __future__ import annotations

from functools import partial
from operator import setitem
from typing import Any, Iterator

import numpy as np
import torch

from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.fields import box_format, describes_the_image
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.targets.samples import Field, ImageTarget, Instances, Sample, as_array, select_rows
from mmguard.training.predictions import Prediction

_PER_INSTANCE = ("gt_bboxes", "gt_labels", "gt_masks")
_CHECKED_APART = {"img", "img_metas", "points", "gt_bboxes", "gt_labels"}


def read_batch(batch: Any) -> list[Sample]:
    """Return a view of each sample. Raises TypeError for a layout that it does not know."""
    if not (isinstance(batch, dict) and "img_metas" in batch):
        found = list(batch) if isinstance(batch, dict) else type(batch).__name__
        raise TypeError(f"expected a dict with the key 'img_metas', found {found}")
    metas = batch["img_metas"]
    if isinstance(metas, list) and not any(isinstance(meta, dict) for meta in metas):
        return _read_test_batch(batch)
    if not _is_container(metas):
        raise TypeError(f"'img_metas' is a {type(metas).__name__}, and not a DataContainer")
    containers = {key: value.data for key, value in batch.items() if _is_container(value)}
    beside = {key: value for key, value in batch.items() if key not in containers}
    samples: list[Sample] = []
    for device in range(len(containers["img_metas"])):
        samples += _read_samples({key: parts[device] for key, parts in containers.items()}, beside)
    return samples


def read_files(batch: Any) -> list[str | None]:
    try:
        return [sample.file for sample in read_batch(batch)]
    except (TypeError, LookupError):
        return []


def read_results(results: Any) -> list[Prediction]:
    """Read what ``forward_test`` gives: for each image, a table of boxes for each class."""
    predictions = []
    for result in results:
        result = result.get("ins_results", ()) if isinstance(result, dict) else result
        tables = result[0] if isinstance(result, tuple) and result else result  # with masks
        tables = [tables] if isinstance(tables, np.ndarray) else tables  # an RPN's
        labels = [label for label, table in enumerate(tables) if len(table)]
        numbers = [torch.as_tensor(tables[label]) for label in labels]
        predictions.append(Prediction(numbers, torch.tensor(labels)))
    return predictions


def read_detections(dataset: Any, results: Any) -> Iterator[tuple[str | None, Any, Any, Any]]:
    """Return each image's file with its boxes, scores and labels, from a whole evaluation."""
    part = leaves_of(dataset)[0]
    for info, result in zip(getattr(part, "data_infos", ()), results):
        tables = result[0] if isinstance(result, tuple) else result
        if isinstance(tables, list) and all(getattr(t, "shape", ())[1:] == (5,) for t in tables):
            rows, labels = (
                np.concatenate(tables),
                np.repeat(range(len(tables)), list(map(len, tables))),
            )
            file = file_of(dict(img_info=info, img_prefix=getattr(part, "img_prefix", "")))
            yield file, rows[:, :4], rows[:, 4], labels


def _read_test_batch(batch: Any) -> list[Sample]:
    """Read the first of its augmentations."""
    firsts = {key: batch[key][0] for key in ("img_metas", "img", "points") if key in batch}
    columns = {
        key: value.data[0] if _is_container(value) else value for key, value in firsts.items()
    }
    return list(_read_samples(columns, {}))


def _read_samples(columns: dict[str, Any], beside: dict[str, Any]) -> Iterator[Sample]:
    """``beside`` has the keys that are in no DataContainer."""
    for index, meta in enumerate(columns["img_metas"]):
        file = file_of({"ori_filename": None, **meta})
        sample = Sample(file or f"sample {index} of the batch", file, _size(meta.get("ori_shape")))
        sample.is_rgb = bool((meta.get("img_norm_cfg") or {}).get("to_rgb"))
        for key, tensors in (("img", sample.images), ("points", sample.clouds)):
            if key in columns:
                tensors.append(columns[key][index])
        if "gt_bboxes" in columns or "gt_labels" in columns:
            instances = _read_instances(columns, index)
            instances.image_size = _size(meta.get("img_shape"))  # the tensor is padded
            sample.instances.append(instances)
        for key, column in columns.items():
            if key not in _CHECKED_APART and len(column) == len(columns["img_metas"]):
                value, put = column[index], partial(setitem, column, index)
                sample.add_floats(key, value)
                if key == "gt_semantic_seg":
                    sample.semantic_mask = ImageTarget.of(value, put)
        sample.other_fields = partial(_other_fields, columns, beside, index)
        yield sample


def _other_fields(columns: dict[str, Any], beside: dict[str, Any], index: int) -> dict[str, Field]:
    metas = columns["img_metas"]
    found = {key: Field(value) for key, value in beside.items()}
    for key, value in metas[index].items():
        found[key] = Field(value, partial(_set_meta, metas, index, key))
    for key in columns.keys() - {"img_metas", *_PER_INSTANCE}:
        column = columns[key]  # a tensor, if it is stacked
        put = partial(setitem, column, index) if isinstance(column, list) else None
        found[key] = Field(column[index], put)
    return {key: field for key, field in found.items() if not describes_the_image(key)}


def _set_meta(metas: list[Any], index: int, key: str, value: Any) -> None:
    metas[index] = {**metas[index], key: value}


def _read_instances(columns: dict[str, Any], index: int) -> Instances:
    fields = {key: columns[key][index] for key in _PER_INSTANCE if key in columns}

    def keep(rows: np.ndarray) -> None:
        for key, value in fields.items():
            columns[key][index] = select_rows(value, rows)

    instances = Instances({key: len(value) for key, value in fields.items()}, keep)
    if "gt_bboxes" in fields:
        instances.boxes = as_array(fields["gt_bboxes"])
        instances.form = box_format(fields["gt_bboxes"], instances.boxes)
    if "gt_labels" in fields:
        labels = as_array(fields["gt_labels"])
        instances.labels = labels if labels.ndim == 1 else None
    return instances


def _size(shape: Any) -> tuple[int, int] | None:
    is_one = isinstance(shape, tuple) and len(shape) in (2, 3) and np.isscalar(shape[0])
    return (shape[1], shape[0]) if is_one and 0 not in shape else None


def _is_container(value: Any) -> bool:
    return hasattr(value, "cpu_only")
