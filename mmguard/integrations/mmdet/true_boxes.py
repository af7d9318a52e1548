"""The annotated boxes of a run's dataset, without a call to it."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from typing import Any, Iterator

import numpy as np

from mmguard.data.coco import read_coco
from mmguard.data.source import Form
from mmguard.data.text import Unreadable
from mmguard.data.voc import read_voc
from mmguard.integrations import installed_generation
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.held_records import held_annotations
from mmguard.targets.annotation_index import Annotation


def true_boxes(dataset: Any) -> Iterator[Annotation]:
    """Leave out the parts whose records have another form."""
    for leaf in leaves_of(dataset):
        with suppress(AttributeError, LookupError, TypeError, ValueError, Unreadable):
            yield from _of_leaf(leaf)


def holds_boxes(dataset: Any) -> bool:
    """A dataset of 2.x parses a sample's annotations only when that is fetched."""
    return hasattr(type(dataset), "get_data_info")


def _of_leaf(dataset: Any) -> Iterator[Annotation]:
    if holds_boxes(dataset):
        with suppress(LookupError):  # it has its own way to read its records
            return held_annotations(dataset)
    return _from_files(dataset)


def _from_files(dataset: Any) -> Iterator[Annotation]:
    setup = import_module(f"mmguard.integrations.{installed_generation()}.setup")
    source = setup.describe("val", "", type(dataset), setup.live_settings(dataset))
    if source.form is Form.OTHER:
        return
    content = getattr(vars(dataset).get("coco"), "dataset", None)
    table, _ = read_coco(source, content) if source.form is Form.COCO else read_voc(source)
    rows = defaultdict(list)
    for row in np.flatnonzero(table.used):
        rows[table.image[row]].append(row)
    for image, (width, height) in enumerate(table.sizes):
        boxes, labels = table.boxes[rows[image]], table.labels[table.category[rows[image]]]
        yield Annotation(table.path(image), (width, height), boxes.tolist(), labels.tolist())
