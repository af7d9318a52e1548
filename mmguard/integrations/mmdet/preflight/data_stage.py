"""Check the datasets of a config: directly if their form is known, else through loaders."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator

from mmguard.annotations.source import Form, Metric, Source
from mmguard.annotations.table import Table
from mmguard.findings import counted
from mmguard.integrations.mmdet.advice import ADVICE
from mmguard.integrations.mmdet.classes import class_names, configured_label_space
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.preflight import sources
from mmguard.integrations.mmdet.preflight.config import describe_model
from mmguard.integrations.mmdet.preflight.job import Job
from mmguard.integrations.mmdet.preflight.loaded import read_loaded
from mmguard.preflight.classes import check_labels
from mmguard.preflight.dataset_checker import DatasetChecker
from mmguard.preflight.images import ImageCheck
from mmguard.preflight.settings import type_name


class DataStage:
    """Call ``read``, and then ``compare``. ``built`` has the built datasets, by split."""

    def __init__(self, job: Job) -> None:
        self.built: dict[str, Any] = {}
        self._job, self._review = job, job.review
        self._images = ImageCheck(job.progress)
        self._sources = {split: list(self._describe(split)) for split in job.splits}
        self._twins = self._sources.pop("test") if self._tests_on_val() else []
        everything = [source for part in self._sources.values() for source in part]
        model = describe_model(job.model, job.label_options[0])
        self._checker = DatasetChecker(job.review, model, everything)

    def read(self) -> None:
        job = self._job
        for split, parts in self._sources.items():
            direct = [source for source in parts if source.form is not Form.OTHER]
            for source in direct:
                job.progress(f"Reading the {split} annotations", 0, 0)
                self._open_files(self._checker.read(source))
            # After an error, building would only fail again, and less clearly.
            if len(direct) < len(parts) or not (job.quick or job.has_errors):
                job.progress(f"Building the {split} dataset", 0, 0)
                self._build(split)
        if not job.quick:
            self._review.steps.append(f"Looked at {counted(len(self._images), 'data file')}.")

    def compare(self) -> None:
        self._checker.compare()
        if self._twins:
            twins = zip(self._sources["val"], self._twins)
            self._review.share("val", "test", {val.setting: test.setting for val, test in twins})

    def _describe(self, split: str) -> Iterator[Source]:
        setup, config = self._job.setup, self._job.config
        key_path, part = self._job.splits[split]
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

    def _tests_on_val(self) -> bool:
        def gist(split: str) -> Any:
            metrics = [source.metric._replace(setting="") for source in self._sources[split]]
            return self._job.splits[split][1], metrics

        return {"val", "test"} <= set(self._sources) and gist("val") == gist("test")

    def _open_files(self, table: Table | None) -> None:
        if table and not self._job.quick and table.source.loading.local:
            self._review.add(self._images.check(table), table.source.split)

    def _build(self, split: str) -> None:
        key_path, part = self._job.splits[split]
        try:
            self.built[split] = self._job.setup.build_dataset(part, split)
            datasets = leaves_of(self.built[split])
        except Exception as error:
            self._job.cannot_build(error, "the dataset", key_path, split)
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
            table, labels = read_loaded(source, dataset, self._job.setup.unfiltered(dataset))
        except Exception:
            why = f"the records of {source.kind} hold no plain boxes"
            self._review.steps.append(f"Not checked: {source.title}, as {why}.")
            return
        space = configured_label_space(self._job.model, source.names, *self._job.label_options)
        self._checker.examine(table, check_labels(table, labels, space, ADVICE))
        self._open_files(table)
