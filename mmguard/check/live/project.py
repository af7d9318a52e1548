"""A run that is about to begin, as a ``Project``. Nothing in it is built or called: it is only
read.
"""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, cast

import numpy as np
import torch

from mmguard.check.project import Annotations, Project, cached
from mmguard.config.rules.base import Settings
from mmguard.data.source import Form, Metric, Source
from mmguard.data.summary import read_source
from mmguard.data.table import Table
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.adapter import DetectorAdapter
from mmguard.integrations.mmdet.built_datasets import holds_boxes
from mmguard.integrations.mmdet.classes import class_counts, class_names, head_counts
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.framework import Curve, Weights, installed_framework
from mmguard.integrations.mmdet.held_records import held_annotations
from mmguard.integrations.mmdet.integration import DetectorIntegration
from mmguard.targets.labels import LabelSpace
from mmguard.training.weight_loading import LoadTracker

_SLACK = 2  # pixels. The VOC loaders cut decimals off, and subtract 1.
COMPARED_IMAGES = 2000


class Loaded(NamedTuple):
    """The checkpoint that a runner has loaded or resumed. ``outline`` has none of its tensors."""

    weights: Weights
    outline: Mapping[str, Any]
    tracker: LoadTracker


class LiveProject(Project):
    """``datasets`` has the built ones, by split. ``num_classes`` is the hook's option."""

    def __init__(
        self,
        runner: Any,
        adapter: DetectorAdapter,
        datasets: Mapping[str, Any],
        num_classes: int | None,
    ) -> None:
        framework = installed_framework()
        super().__init__(framework, framework.live_config(runner), gpus=runner.world_size)
        self.runner, self._adapter, self._num_classes = runner, adapter, num_classes
        self.built_datasets.update(datasets)
        self.loaded: Loaded | None = None

    def release(self) -> None:
        """Let go of the annotations and the checkpoint, which a long run must not keep."""
        self.cache.clear()
        self.findings, self.loaded = [], None

    def hold_back(self, splits: Iterable[str]) -> None:
        """The run goes on in spite of errors, so everything is checked."""

    def settings(self) -> Settings:
        is_named = any(self.config.get(key) for key in self.dialect.weight_keys)
        has_weights = bool(self.loaded) or is_named or _has_statistics(self._adapter.model)
        has_launcher = torch.distributed.is_available() and torch.distributed.is_initialized()
        return Settings(
            self.config, self.dialect, self.file, True, has_weights, self.gpus, has_launcher
        )

    def checked_splits(self) -> list[str]:
        return list(self.built_datasets)

    def dataset(self, split: str) -> Any:
        return self.built_datasets[split]

    def adapter(self) -> DetectorAdapter:
        return self._adapter

    def class_counts(self) -> dict[str, int]:
        return (
            {}
            if self._num_classes
            else class_counts(self.model_config) or head_counts(self._adapter.model)
        )

    def has_part(self, name: str) -> bool:
        return name in self.model_config or hasattr(self._adapter.model, name)

    def label_space(self, split: str) -> LabelSpace:
        return cast(DetectorIntegration, self._adapter).label_space

    def listed_classes(self, split: str) -> tuple[str, ...]:
        return class_names(self.dataset(split))

    def run_length(self) -> tuple[str, int]:
        return self.framework.live_length(self.runner)

    def curve(self) -> Curve | None:
        return self.framework.live_curve(self.runner)

    @cached
    def annotations(self) -> list[Annotations]:
        found = list(self._annotations("train", self.dataset("train"), Metric()))
        for dataset, metric in self.framework.live_validation(self.runner):
            found += self._annotations("val", dataset, metric)
        return found

    def _annotations(self, split: str, whole: Any, metric: Metric) -> Iterator[Annotations]:
        """Read the files as the stock loader does, unless the dataset holds other boxes."""
        datasets = leaves_of(whole)
        paths = [path for path, _ in sources.leaves(self.splits.get(split), self.key_of(split))]
        if len(paths) != len(datasets):
            paths = [f"the {split} dataset, part {n + 1}" for n in range(len(datasets))]
            paths = paths if len(paths) > 1 else [f"the {split} dataset"]
        for path, dataset in zip(paths, datasets):
            source = self._describe(split, path, dataset, metric)
            if source.form is not Form.OTHER:
                table, findings = read_source(
                    source, getattr(vars(dataset).get("coco"), "dataset", None)
                )
                if not (table and _holds_other_boxes(dataset, table)):
                    yield Annotations(source, table, findings)
                    continue
            yield Annotations(replace(source, form=Form.OTHER))

    def _describe(self, split: str, path: str, dataset: Any, metric: Metric) -> Source:
        try:
            settings = dict(
                self.framework.live_settings(dataset), pipeline=sources.live_pipeline(dataset)
            )
            source = self.framework.describe(split, path, type(dataset), settings)
        except (AttributeError, TypeError):  # a dataset need be no more than a list
            source = Source(split, path, type(dataset).__name__, Form.OTHER, "", ())
        metric = metric if source.form is Form.COCO else Metric()
        return replace(source, metric=metric, stray_classes=sources.stray_classes({}, self.config))


def image_paths(table: Table) -> list[str]:
    return [os.path.normpath(table.path(row)) for row in range(len(table.files))]


def _holds_other_boxes(dataset: Any, table: Table) -> bool:
    """Return whether the dataset has loaded boxes that the stock loader would not have."""
    held: dict[str, Any] = {}
    if holds_boxes(dataset):
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # other records
            for item in islice(held_annotations(dataset), COMPARED_IMAGES):
                held[os.path.normpath(item.file)] = item.boxes
    if not held:
        return False
    paths, used = image_paths(table), np.flatnonzero(table.used)
    expected: dict[str, list[int]] = {path: [] for path in paths if path in held}
    for row in used[np.array([path in held for path in paths], bool)[table.image[used]]]:
        expected[paths[table.image[row]]].append(row)
    for path, rows in expected.items():
        for box in np.array(held[path], float).reshape(-1, 4):
            if not (np.abs(table.boxes[rows] - box) <= _SLACK).all(1).any():
                return bool(np.isfinite(box).all())
    return False


def _has_statistics(model: torch.nn.Module) -> bool:
    """Return whether weights have been loaded in some way that the config does not show."""
    frozen = (module for module in model.modules() if getattr(module, "norm_eval", False))
    buffers = (item for module in frozen for item in module.named_buffers())
    return any(name.endswith("running_mean") and bool(value.any()) for name, value in buffers)
