"""Run a config's model over its train and val images, through the test pipeline."""

from __future__ import annotations

import math
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch

from mmguard.config.tree import plain, type_name, walk
from mmguard.data.source import Form, Source
from mmguard.data.table import Table
from mmguard.errors import advice_for
from mmguard.findings import GuardError, Position, quote
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.adapter import DetectorAdapter, quietly
from mmguard.integrations.mmdet.config_files import open_config
from mmguard.integrations.mmdet.detections import Detections
from mmguard.integrations.mmdet.framework import Framework, installed_framework
from mmguard.integrations.mmdet.own_labels import file_at, read_own_labels
from mmguard.integrations.mmdet.trained_weights import load_trained
from mmguard.integrations.versions import require_framework
from mmguard.targets.samples import as_array

_OF_THE_MODEL = "model", "data_preprocessor", "custom_imports", "custom_hooks", "default_scope"
_OF_THE_LABELS = "ann_file", "filter_cfg", "filter_empty_gt", "indices"


class _Part(NamedTuple):
    """One dataset, below its wrappers. Its settings have the test pipeline."""

    source: Source
    settings: dict[str, Any]


@contextmanager
def open_detector(config: Path, overrides: Sequence[str]) -> Iterator[Detector]:
    with quietly():
        require_framework("an audit")
        framework = installed_framework()
        with framework.isolated():
            yield Detector(framework, config, overrides)


class Detector:
    """Datasets and the model are built only when they are needed.

    Attributes:
        sources: The datasets below all wrappers, val first. A ``part`` is an index of these.
        recipe: The settings that the predictions depend on.
    """

    def __init__(self, framework: Framework, config: Path, overrides: Sequence[str]) -> None:
        self._framework, self._file = framework, config
        self.config, _ = open_config(framework, str(config), overrides)
        with self._failing("read the datasets' settings"):
            self._parts = list(self._find_parts())
        if not self._parts:
            raise GuardError(f"{config} has neither a train nor a val dataset")
        self.sources = [part.source for part in self._parts]
        self.recipe = [
            {key: self.config.get(key) for key in (*_OF_THE_MODEL, "test_cfg")},
            *(_without(part.settings, _OF_THE_LABELS) for part in self._parts),
        ]
        dialect, validates = framework.dialect, self.sources[0].split == "val"
        # Padding changes a prediction, so the batches are those of the run's validation.
        self.batch_size = dialect.batch_setting(self.config, "val")[1] if validates else 1
        loader = self.config.get("val_dataloader") or self.config.get("data") or {}
        self._workers = loader.get("num_workers", loader.get("workers_per_gpu", 0))
        self._datasets: dict[int, Any] = {}
        self._adapter: DetectorAdapter | None = None

    @property
    def own_metric(self) -> str:
        """The name of the run's metric, unless that is COCO's."""
        key = self._framework.dialect.metric_key.format("val")
        names = [type_name(node) for _, node in walk(self.config.get(key))]
        names = [name[: -len("Metric")] for name in names if name.endswith("Metric")]
        if "mAP" in ((self.config.get("evaluation") or {}).get("metric") or ()):
            return "VOC"  # on 2.x, a dataset evaluates itself
        return "" if any("Coco" in name for name in names) else next(iter(names), "")

    def read_labels(self, part: int) -> tuple[Table, list[str]]:
        """Ask a dataset of the user's. Also return all else that it says of each image, as text."""
        dataset, source = self._dataset(part), self.sources[part]
        with self._failing(f"read the boxes of {source.kind}"):
            if source.trains and source.filters.indices is None:
                self._datasets[part] = self._framework.unfiltered(dataset)
            return read_own_labels(source, dataset, self._datasets[part])

    def load(self, checkpoint: Path) -> list[str]:
        """Build the model. Return what the user should know about its weights."""
        framework, train = self._framework, max(self.sources, key=lambda source: source.trains)
        dataset = self._datasets.get(self.sources.index(train))
        goes_by_file = train.form is Form.COCO or hasattr(dataset, "cat_ids")
        with self._failing("build the model"):
            settings = framework.as_settings(self.config)
            adapter = framework.build_adapter(settings, Position(1, 1, 1, "test"))
        ordered = () if goes_by_file else train.names
        with self._failing(f"load {checkpoint}"):
            notes = load_trained(framework, self.config, adapter.model, checkpoint, ordered)
            adapter.model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self._adapter = adapter
        return notes

    def detect(
        self, part: int, table: Table, batches: Sequence[list[int]]
    ) -> Iterator[list[Detections]]:
        """Predict for each batch of the table's rows, after ``load``."""
        dataset = self._dataset(part)
        if table.source.form is not Form.OTHER:  # the loader may have other rows than the table
            with self._failing(f"find the images of {table.source.title} in its dataset"):
                places = {Path(file_at(dataset, index)): index for index in range(len(dataset))}
                batches = [[places[Path(table.path(row))] for row in rows] for rows in batches]
        dataset.test_mode = True  # or it would replace an image that it cannot load
        loader = torch.utils.data.DataLoader(
            _Samples(dataset), batch_sampler=batches, num_workers=self._workers, collate_fn=list
        )
        with self._failing(f"predict on the {table.source.split} images"):
            for samples in loader:
                found = iter(self._run([one for one in samples if not isinstance(one, str)]))
                yield [
                    Detections(failure=s) if isinstance(s, str) else next(found) for s in samples
                ]

    def _run(self, samples: Sequence[Any]) -> list[Detections]:
        if not (samples and self._adapter):
            return []
        factors = [self._framework.metainfo(one).get("scale_factor", 1) for one in samples]
        scales = [math.sqrt(np.prod(np.resize(factor, 2))) for factor in factors]
        batch = self._framework.collate(self.config, "val", samples)
        with torch.no_grad():
            outputs: Any = self._adapter.predict(batch)
        return [Detections(rows_of(one), scale) for one, scale in zip(outputs, scales)]

    def _find_parts(self) -> Iterator[_Part]:
        framework = self._framework
        datasets, key = framework.dialect.datasets(self.config), framework.dialect.dataset_key
        tested = sources.leaves([datasets.get("val"), datasets.get("test")], "")
        usual = next((one.get("pipeline") for _, one in tested), self.config.get("test_pipeline"))
        if not usual:
            raise GuardError(f"{self._file} has no val or test dataset, and no test_pipeline")
        for split in ("val", "train"):
            for path, own in sources.leaves(datasets.get(split), key.format(split)):
                pipeline = plain(own.get("pipeline", usual) if split == "val" else usual)
                for _, step in walk(pipeline):
                    if type_name(step) == "LoadAnnotations":  # masks are slow, and may be broken
                        step.update({k: False for k in ("with_mask", "with_seg") if k in step})
                settings = dict(_without(own, ("separate_eval",)), pipeline=pipeline)
                kind = framework.dataset_class(settings)
                yield _Part(framework.describe(split, path, kind, settings), settings)

    def _dataset(self, part: int) -> Any:
        if part not in self._datasets:
            source, settings = self._parts[part]
            if source.form is not Form.OTHER:  # its table tells which images to use
                settings = dict(_without(settings, ("filter_cfg", "indices")), test_mode=True)
            with self._failing(f"build the dataset {source.setting}"):
                self._datasets[part] = self._framework.build_dataset(settings, source.split)
        return self._datasets[part]

    @contextmanager
    def _failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except GuardError:
            raise
        except Exception as error:
            advice = advice_for(error) or f"To find the cause, run mmguard check on {self._file}."
            raise GuardError(f"cannot {action}: {quote(error)}\n{advice}") from error


class _Samples(torch.utils.data.Dataset):
    """Gives the error, as text, for a sample that cannot be loaded."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: int) -> object:
        try:
            return self._dataset[index] or "the pipeline left nothing of it"
        except Exception as error:
            return quote(error)


def _without(settings: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def rows_of(output: Any) -> np.ndarray:
    if hasattr(output, "pred_instances"):
        found = output.pred_instances
        columns = getattr(found.bboxes, "tensor", found.bboxes), found.scores, found.labels
        rows = np.column_stack([as_array(column) for column in columns])
    else:  # 2.x has an array for each class, and perhaps masks beside those
        output = output["ins_results"] if isinstance(output, dict) else output
        output = output[0] if isinstance(output, tuple) else output
        classes = [output] if isinstance(output, np.ndarray) else output
        rows = np.vstack([np.insert(one, 5, n, axis=1) for n, one in enumerate(classes)])
    if rows.shape[1] != 6:
        raise GuardError("the model predicts rotated or 3D boxes, but an audit needs upright ones")
    return rows.astype(np.float32)
