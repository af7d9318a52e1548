"""Check the datasets of a config: directly if their form is known, else through loaders."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any, Iterator

from mmguard.check.project import Rehearsal, Skipped
from mmguard.check.rules.annotations import DatasetChecker
from mmguard.check.rules.classes import check_labels
from mmguard.check.rules.images import ImageCheck
from mmguard.check.rules.settings import describe_model
from mmguard.check.runner import Job
from mmguard.config.tree import type_name
from mmguard.data.source import Form, Metric, Source
from mmguard.data.table import Table
from mmguard.findings import counted
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.advice import ADVICE
from mmguard.integrations.mmdet.classes import class_names, configured_label_space
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.tables import read_loaded


class DataStage:
    """Call ``read``, and then ``compare``.

    Attributes:
        image_seconds: How much of the time went into opening files.
    """

    def __init__(self, job: Job) -> None:
        self.image_seconds = 0.0
        self._job, self._review, self._rehearsal = job, job.review, job.rehearsal
        self._images = job.rehearsal.once("images", lambda: ImageCheck(job.rehearsal.progress))
        self._sources = {
            split: list(describe_split(job.rehearsal, split)) for split in job.rehearsal.splits
        }
        self._twins = self._sources.pop("test") if self._tests_on_val() else []
        everything = [source for part in self._sources.values() for source in part]
        model = describe_model(job.rehearsal.model, job.label_options[0])
        self._checker = DatasetChecker(job.review, model, everything)

    @property
    def splits(self) -> list[str]:
        """Without a test split that is the same as the validation split."""
        return list(self._sources)

    @property
    def tables(self) -> list[Table]:
        """The annotations that could be read."""
        return self._checker.tables

    @property
    def training_samples(self) -> int | None:
        """None where only building the dataset can tell, as under a wrapper."""
        sources = self._sources.get("train", ())
        counts = [item.images_left for item in self._review.summaries if "train" in item.splits]
        is_bare = [source.setting for source in sources] == [self._rehearsal.key_of("train")]
        return counts[0] if is_bare and counts else None

    def read(self) -> None:
        job = self._job
        for split, parts in self._sources.items():
            direct = [source for source in parts if source.form is not Form.OTHER]
            for source in direct:
                job.rehearsal.progress(f"Reading the {split} annotations", 0, 0)
                self._open_files(self._checker.read(source))
            # After an error, building would only fail again, and less clearly.
            # But a wrapper that is given the data's settings is the cause of such errors.
            settings = self._rehearsal.splits[split][1]
            is_misplaced = (
                isinstance(settings, dict) and "dataset" in settings and "ann_file" in settings
            )
            if len(direct) < len(parts) or is_misplaced or not (job.quick or job.errors(split)):
                self._build(split)
        if not job.quick:
            self._review.steps.append(f"Looked at {counted(len(self._images), 'data file')}.")

    def compare(self) -> None:
        self._checker.compare(self._images.fingerprint)
        if self._twins:
            twins = zip(self._sources["val"], self._twins)
            self._review.share("val", "test", {val.setting: test.setting for val, test in twins})

    def _tests_on_val(self) -> bool:
        def gist(split: str) -> Any:
            metrics = [source.metric._replace(setting="") for source in self._sources[split]]
            return self._rehearsal.splits[split][1], metrics

        return {"val", "test"} <= set(self._sources) and gist("val") == gist("test")

    def _open_files(self, table: Table | None) -> None:
        if table and not self._job.quick and table.source.loading.local:
            began = time.monotonic()
            self._review.add(self._images.check(table), table.source.split)
            self.image_seconds += time.monotonic() - began

    def _build(self, split: str) -> None:
        if self._job.perform(f"the {split} dataset", lambda trial: [trial.dataset(split)][:0]):
            datasets = leaves_of(self._rehearsal.dataset(split))
        else:
            self._rehearsal.give(("dataset", split), Skipped("the dataset was not built"))
            datasets = [None] * len(self._sources[split])
        for source, dataset in zip(self._sources[split], datasets):
            if source.form is Form.OTHER:
                self._read_loaded(source, dataset)

    def _read_loaded(self, source: Source, dataset: Any) -> None:
        if dataset is not None:
            source = replace(source, classes=class_names(dataset))
        # People copy the COCO loader to change it. If that goes wrong, the names may be why.
        lacks_names = len(getattr(dataset, "cat_ids", source.names)) < len(source.names)
        if source.ann_file.endswith(".json") and (dataset is None or lacks_names):
            self._checker.read_names(replace(source, form=Form.COCO))
        if dataset is None:
            return
        try:
            table, labels = read_loaded(source, dataset, self._rehearsal.setup.unfiltered(dataset))
        except Exception:
            why = f"the records of {source.kind} hold no plain boxes"
            self._review.steps.append(f"Not checked: boxes and images in {source.title}, as {why}.")
            return
        space = configured_label_space(
            self._rehearsal.model, source.names, *self._job.label_options
        )
        self._checker.examine(table, check_labels(table, labels, space, ADVICE))
        self._open_files(table)


def describe_split(rehearsal: Rehearsal, split: str) -> Iterator[Source]:
    setup, config = rehearsal.setup, rehearsal.config
    key_path, part = rehearsal.splits[split]
    for path, settings in sources.leaves(part, key_path):
        try:
            source = setup.describe(split, path, setup.dataset_class(settings), settings)
        except Exception:  # settings of another form: building it will tell what is wrong
            yield Source(split, path, type_name(settings), Form.OTHER, "", ())
            continue
        metrics = list(setup.metrics(config, split)) if source.form is Form.COCO else []
        metrics.sort(key=lambda metric: (metric.ann_file != source.ann_file, not metric.masks))
        stray = sources.stray_classes(settings, config)
        yield replace(source, stray_classes=stray, metric=metrics[0] if metrics else Metric())
