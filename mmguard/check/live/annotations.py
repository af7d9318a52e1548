"""Check the annotation files of a run's datasets, and let the run itself overrule the result.

The files are read as the stock loader reads them, but that may have been edited.
"""

from __future__ import annotations

import os
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from mmguard.check.project import Rehearsal
from mmguard.check.result import Review
from mmguard.check.rules.annotations import DatasetChecker
from mmguard.check.rules.settings import describe_model
from mmguard.data.source import Form, Metric, Source
from mmguard.data.table import Table
from mmguard.findings import Code, Finding, Fix, Severity
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.datasets import leaves_of, mixes_images
from mmguard.integrations.mmdet.true_boxes import holds_boxes, true_boxes
from mmguard.report.problems import problem
from mmguard.targets.samples import Sample

# Findings that say that the loader leaves boxes out.
_OF_LOST_BOXES = {Code.DATA_EMPTY, Code.BOX_FILTERED, Code.BOX_FORMAT, Code.BOX_DEGENERATE}
_OF_LOST_BOXES |= {Code.BOX_OUTSIDE, Code.ANNOTATION_FORM}
_MANY = 0.25  # of the boxes: if so many seem lost, the first batches will show whether they are
_COMPARED = 2000  # images
_SLACK = 2  # pixels. The VOC loaders cut decimals off, and subtract 1.


class LiveAnnotations:
    """Call ``read``, then ``certain``, and ``see`` with each of the first batches.

    Attributes:
        doubtful: Findings that stand unless a batch has boxes that they call lost.
        crowded: Findings that wait for the number of anchors.
    """

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.doubtful: list[Finding] = []
        self.crowded: list[Finding] = []
        self._rehearsal = rehearsal
        self._problems: list[Finding] = []
        self._validated: list[tuple[Source, dict[Any, str]]] = []
        self._box_counts: dict[str, int] = {}  # by training image, if many boxes seem lost

    def read(self, num_classes: int | None, validated: Sequence[tuple[Any, Metric]]) -> None:
        parts = list(self._describe("train", self._rehearsal.dataset("train"), Metric()))
        for dataset, metric in validated:
            parts += self._describe("val", dataset, metric)
        tables = self._check(parts, num_classes)
        datasets = {source.setting: dataset for source, dataset in parts}
        if self._problems:
            edited = [t.source for t in tables if _holds_others(datasets[t.source.setting], t)]
            if edited:
                parts = [(replace(s, form=Form.OTHER) if s in edited else s, d) for s, d in parts]
                tables = self._check(parts, num_classes)
        for table in tables:
            if table.source.metric.coco:
                rows = np.flatnonzero(table.used_images)[:_COMPARED]
                files = {table.image_ids[row]: table.files[row] for row in rows}
                self._validated.append((table.source, files))
            elif table.source.trains and table.used.sum() <= (1 - _MANY) * table.listed.sum():
                counts = np.bincount(table.image[table.used], minlength=len(table.files))
                self._box_counts.update(zip(_paths(table), counts.tolist()))

    def certain(self, has_batches: bool) -> list[Finding]:
        """Return the findings that need not wait for the first batches."""
        problems, self._problems = self._problems, []
        self.crowded = [item for item in problems if item.code is Code.IMAGE_CROWDED]
        if has_batches and self._box_counts:
            self.doubtful = [item for item in problems if item.code in _OF_LOST_BOXES]
        return [item for item in problems if item not in self.crowded + self.doubtful]

    def see(self, samples: Sequence[Sample]) -> None:
        if not self.doubtful:
            return
        if mixes_images(self._rehearsal.dataset("train")) and any(self._box_counts.values()):
            return  # the boxes may be those of other images
        for sample in samples:
            expected = self._box_counts.get(os.path.normpath(sample.file or ""))
            if expected is not None and sum(map(len, sample.instances)) > expected:
                self.doubtful = []

    def check_metric_file(self, images: Mapping[Any, Any] | None) -> Iterator[Finding]:
        """``images`` has those of the metric's own file by their ids, if it has such a file."""
        validated, self._validated = self._validated, []
        if images is None:
            return
        key = self._rehearsal.setup.dialect.metric_key.format("val")
        for source, files in validated:
            theirs = {number: images.get(number, {}).get("file_name", "") for number in files}
            other = [n for n in files if Path(files[n]).stem != Path(theirs[n]).stem]
            if other:
                yield problem(
                    Severity.ERROR,
                    Code.METRIC_FILE,
                    f"the metric reads a file with other images than {source.ann_file}",
                    f"Image {other[0]!r} is {files[other[0]]} in the dataset, and "
                    f"{theirs[other[0]] or 'missing'} in the metric's file.",
                    fix=f"Give the metric ann_file={source.ann_file!r}.",
                    fixes=[Fix(changes={f"{key}.ann_file": source.ann_file})],
                    settings=(key,),
                )

    def _check(self, parts: Sequence[tuple[Source, Any]], num_classes: int | None) -> list[Table]:
        review, rehearsal = Review(), self._rehearsal
        facts = describe_model(rehearsal.model, num_classes, rehearsal.adapter().model)
        checker = DatasetChecker(review, facts, [source for source, _ in parts])
        for source, dataset in parts:
            if source.form is not Form.OTHER:
                checker.read(source, getattr(vars(dataset).get("coco"), "dataset", None))
        checker.compare()
        self._problems = review.problems
        return checker.tables

    def _describe(self, split: str, whole: Any, metric: Metric) -> Iterator[tuple[Source, Any]]:
        setup, datasets = self._rehearsal.setup, leaves_of(whole)
        key, configured = self._rehearsal.splits.get(split, ("", None))
        paths = [path for path, _ in sources.leaves(configured, key)]
        if len(paths) != len(datasets):
            paths = [f"the {split} dataset, part {n + 1}" for n in range(len(datasets))]
            paths = paths if len(paths) > 1 else [f"the {split} dataset"]
        stray = sources.stray_classes({}, self._rehearsal.config)
        for key_path, dataset in zip(paths, datasets):
            try:
                settings = setup.live_settings(dataset)
                settings["pipeline"] = sources.live_pipeline(dataset)
                source = setup.describe(split, key_path, type(dataset), settings)
            except (AttributeError, TypeError):  # a dataset need be no more than a list
                source = Source(split, key_path, type(dataset).__name__, Form.OTHER, "", ())
            scored_by = metric if source.form is Form.COCO else Metric()
            yield replace(source, metric=scored_by, stray_classes=stray), dataset


def _holds_others(dataset: Any, table: Table) -> bool:
    """Return whether the dataset has loaded boxes that the stock loader would not have."""
    if not holds_boxes(dataset):
        return False
    paths, used = _paths(table), np.flatnonzero(table.used)
    held = {os.path.normpath(a.file): a.boxes for a in islice(true_boxes(dataset), _COMPARED)}
    expected: dict[str, list[int]] = {path: [] for path in paths if path in held}
    for row in used[np.array([path in held for path in paths], bool)[table.image[used]]]:
        expected[paths[table.image[row]]].append(row)
    for path, rows in expected.items():
        for box in np.array(held[path], float).reshape(-1, 4):
            if not (np.abs(table.boxes[rows] - box) <= _SLACK).all(1).any():
                return bool(np.isfinite(box).all())
    return False


def _paths(table: Table) -> list[str]:
    return [os.path.normpath(table.path(row)) for row in range(len(table.files))]
