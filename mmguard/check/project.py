"""A config with all that checks read or build from it. Each part is made once, when needed."""

from __future__ import annotations

import copy
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, Callable, Collection, Iterable, Mapping, NamedTuple, Sequence, TypeVar, cast

import torch

from mmguard.check.checkpoints import is_on_this_machine, noting_lost_weights
from mmguard.check.failures import Failure, failing_as
from mmguard.config.dialects import Config, Dialect
from mmguard.config.files import NO_FILE, ConfigFile
from mmguard.config.rules.base import Settings
from mmguard.config.tree import changed, differences, same, type_name, value_at
from mmguard.data.probes import ImageFiles, ProgressCallback, no_progress
from mmguard.data.source import Form, Metric, Source
from mmguard.data.summary import read_source
from mmguard.data.table import Table
from mmguard.findings import Code, Finding, Position, Severity, listing
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.adapter import DetectorAdapter
from mmguard.integrations.mmdet.built_datasets import read_loaded
from mmguard.integrations.mmdet.classes import (
    class_counts,
    class_names,
    configured_hook,
    find_label_space,
)
from mmguard.integrations.mmdet.datasets import copy_of, leaves_of
from mmguard.integrations.mmdet.framework import Curve, Framework, Skipped, configured_inits
from mmguard.integrations.mmdet.scoring import BaseScorer
from mmguard.targets.labels import LabelSpace

_Input = TypeVar("_Input", bound=Callable[..., Any])


def cached(function: _Input) -> _Input:
    """Compute an input of the checks once for each project. If it fails, keep the error."""

    @wraps(function)
    def get(project: Project, *arguments: Any) -> Any:
        key = function, arguments
        if key not in project.cache:
            try:
                project.cache[key] = function(project, *arguments)
            except Exception as error:
                project.cache[key] = error
        if isinstance(project.cache[key], Exception):
            raise project.cache[key]
        return project.cache[key]

    return cast(_Input, get)


class Annotations(NamedTuple):
    """One dataset, below its wrappers.

    Attributes:
        table: None if it could not be read.
        findings: What the reader found wrong with the files.
        dataset: The built one, if only its own loader can read it.
        labels: In that case, the label of each of the table's categories.
        as_coco: In that case, its file read as COCO, if the loader seems to miss class names.
    """

    source: Source
    table: Table | None = None
    findings: Sequence[Finding] = ()
    dataset: Any = None
    labels: Sequence[int] = ()
    as_coco: Table | None = None


@dataclass(eq=False, repr=False)
class Project:
    """What every check is given.

    Attributes:
        config: In plain dicts.
        checkpoint: Weights that the user wants to test.
        quick: Whether to open no image and run no batch.
        overfit: Whether to train on a few images.
        reads_data: If False, there are no tables, and the checks see only the class lists.
        original: The user's own project, if this one tries a change to its config.
        shares_model: Whether the original's model stands for this one's.
        findings: What the checks have found so far.
        init_error: What ``init_weights`` raised, if the model builds only without its files.
        lost_weights: The files that the model has read while it was built, and does not hold.
        held_back: The splits with errors that would make their experiments meaningless.
        scored: The splits on which the metric has been tried.
        notes: What they have done and measured, a sentence each.
        priors: The number of anchors or points, once a check has counted them.
    """

    framework: Framework
    config: Config
    file: ConfigFile = NO_FILE
    checkpoint: str | None = None
    gpus: int | None = None
    quick: bool = False
    progress: ProgressCallback = field(default=no_progress)
    overfit: bool = False
    images: ImageFiles = field(default_factory=ImageFiles)
    reads_data: bool = True
    original: Project | None = None
    shares_model: bool = False
    findings: list[Finding] = field(default_factory=list, init=False)
    notes: list[str] = field(default_factory=list, init=False)
    unchecked: dict[str, list[str]] = field(default_factory=dict, init=False)
    priors: int = field(default=0, init=False)
    init_error: Exception | None = field(default=None, init=False)
    lost_weights: list[str] = field(default_factory=list, init=False)
    held_back: set[str] = field(default_factory=set, init=False)
    scored: set[str] = field(default_factory=set, init=False)
    cache: dict[tuple[object, tuple[Any, ...]], Any] = field(default_factory=dict, init=False)
    built_datasets: dict[str, Any] = field(default_factory=dict, init=False)

    def changed(self, changes: Mapping[str, Any]) -> Project:
        """Return a trial of these changes. It shares the parts that they leave alone."""
        trial = replace(self, config=changed(self.config, changes), original=self.original or self)
        trial.shares_model = trial._has_same(
            "model", "data_preprocessor", *self.dialect.weight_keys
        )
        return trial

    def note(self, sentence: str) -> None:
        self.notes.append(sentence)

    def omit(self, title: str, reason: str) -> None:
        self.unchecked.setdefault(reason, []).append(title)

    def omissions(self) -> list[str]:
        """Say what was not checked, with one sentence for each reason."""
        return [
            f"Not checked: {listing(dict.fromkeys(titles), 5)}, because {reason}."
            for reason, titles in self.unchecked.items()
        ]

    def hold_back(self, splits: Iterable[str]) -> None:
        self.held_back.update(splits)

    def can_use(self, split: str) -> bool:
        """Return whether there is such a split, and experiments on it would mean something."""
        return split in self.splits and split not in self.held_back

    def errors(self, split: str) -> set[str]:
        """Return the codes of the errors that have been found in a split so far."""
        errors = (item for item in self.findings if item.severity is Severity.ERROR)
        return {item.code for item in errors if split in item.location.splits}

    # The config

    @property
    def dialect(self) -> Dialect:
        return self.framework.dialect

    @property
    def splits(self) -> dict[str, Any]:
        """The settings of each split's dataset."""
        return self.dialect.datasets(self.config)

    @property
    def dataset_keys(self) -> list[str]:
        return list(map(self.key_of, self.splits))

    @property
    def model_config(self) -> Config:
        return Settings(self.config, self.dialect).model

    @property
    def label_options(self) -> tuple[int | None, Collection[int]]:
        """The hook's ``num_classes`` and ``ignore_labels``."""
        hook = configured_hook(self.config)
        return hook.get("num_classes"), hook.get("ignore_labels", ())

    def key_of(self, split: str) -> str:
        return self.dialect.dataset_key.format(split)

    def metric_key(self, split: str) -> str:
        return self.dialect.metric_key.format(split)

    @cached
    def settings(self) -> Settings:
        has_weights = bool(self.checkpoint or self.framework.starting_weights(self.config))
        return Settings(
            self.config, self.dialect, self.file, "train" in self.splits, has_weights, self.gpus
        )

    @cached
    def checked_splits(self) -> list[str]:
        """A test split that repeats the validation split is not checked again."""

        def gist(split: str) -> object:
            metrics = [source.metric._replace(setting="") for source in self.sources(split)]
            return self.splits[split], metrics

        is_twin = {"val", "test"} <= set(self.splits) and gist("val") == gist("test")
        return [split for split in self.splits if not (is_twin and split == "test")]

    def same_splits(self, split: str) -> tuple[str, ...]:
        """Return a checked split together with the one that repeats it, if any."""
        has_twin = split == "val" and self.checked_splits() != list(self.splits)
        return ("val", "test") if has_twin else (split,)

    def with_test_split(self, finding: Finding) -> Finding:
        """Say that a finding on the validation data holds for a test split that repeats it."""
        splits, settings = finding.location.splits, finding.location.settings
        if "val" not in splits or "test" not in self.same_splits("val"):
            return finding
        pairs = zip(self.sources("val"), self.sources("test"))
        more = tuple(test.setting for val, test in pairs if val.setting in settings)
        return finding.at(splits=(*splits, "test"), settings=settings + more)

    # The data

    @cached
    def sources(self, split: str) -> list[Source]:
        """Describe the datasets of a split without building them."""
        framework, found = self.framework, []
        for path, settings in sources.leaves(self.splits[split], self.key_of(split)):
            try:
                source = framework.describe(
                    split, path, framework.dataset_class(settings), settings
                )
            except Exception:  # settings of another form: building it will tell what is wrong
                found.append(Source(split, path, type_name(settings), Form.OTHER, "", ()))
                continue
            metrics = framework.metrics(self.config, split) if source.form is Form.COCO else ()
            metric = min(
                metrics,
                key=lambda m: (m.ann_file != source.ann_file, not m.masks),
                default=Metric(),
            )
            stray = sources.stray_classes(settings, self.config)
            found.append(replace(source, stray_classes=stray, metric=metric))
        return found

    @cached
    def annotations(self) -> list[Annotations]:
        return [
            self._read(source, number) if self.reads_data else Annotations(source)
            for split in self.checked_splits()
            for number, source in enumerate(self.sources(split))
        ]

    def tables(self) -> list[Table]:
        return [part.table for part in self.annotations() if part.table]

    @cached
    def dataset(self, split: str) -> Any:
        if split not in self.splits:
            raise Skipped(f"there is no {split} dataset")
        self.progress(f"Building the {split} dataset", 0, 0)
        with failing_as(Code.BUILD_ERROR, "the dataset cannot be built", self.key_of(split), split):
            built = self._with_other_pipelines(split) or self.framework.build_dataset(
                self.splits[split], split
            )
        self.built_datasets[split] = built
        return built

    def has_dataset(self, split: str) -> bool:
        """Return whether it has been built, here or for the original."""
        return split in (self.original or self).built_datasets

    def sample_pool(self, split: str) -> Any:
        """Return the dataset to draw samples from: for an evaluation, the part that is scored."""
        dataset = self.dataset(split)
        return dataset if split == "train" else self.framework.scorer_class.scored_part(dataset)

    def class_names(self, split: str) -> tuple[str, ...]:
        return class_names(leaves_of(self.dataset(split))[0])

    def listed_classes(self, split: str) -> tuple[str, ...]:
        """Return the class list without building the dataset."""
        return self.sources(split)[0].names

    def collate(self, split: str, samples: Sequence[Any]) -> Any:
        """Make a batch of copies of these samples."""
        return self.framework.collate(self.config, split, copy.deepcopy(samples))

    # The model, the schedule and the metric

    @property
    def builds_model(self) -> bool:
        """A quick check builds it only to load local weights into it."""
        if not self.quick or self.checkpoint:
            return True
        named = self.framework.starting_weights(self.config), *configured_inits(self.model_config)
        return any(weights and "://" not in weights.file for weights in named)

    def adapter(self) -> DetectorAdapter:
        """The model, on a CPU. The check of the weights loads into it what the run would load."""
        return (
            self.original.adapter() if self.original and self.shares_model else self._build_model()
        )

    def model_if_built(self) -> torch.nn.Module | None:
        with suppress(Skipped, Failure):
            return self.adapter().model
        return None

    def class_counts(self) -> dict[str, int]:
        """Return each ``num_classes`` of the model by key path, unless the hook sets one."""
        return {} if self.label_options[0] else class_counts(self.model_config)

    def has_part(self, name: str) -> bool:
        return name in self.model_config

    def label_space(self, split: str) -> LabelSpace:
        dataset = leaves_of(self.dataset(split))[0]
        return find_label_space(
            self.adapter().model, self.model_config, dataset, *self.label_options
        )

    def run_length(self) -> tuple[str, int] | None:
        """Return "epoch" or "iter", and how many of them the run has."""
        return self.framework.run_length(self.config)

    @cached
    def curve(self) -> Curve | None:
        """Step the real schedulers through to the end."""
        if not self.run_length():
            raise Skipped("the config does not say how long it trains")
        batch = self.dialect.batch_setting(self.config, "train")[1] * (self.gpus or 1)
        epoch_length = max(1, -(-(self.original or self)._count_training_samples() // batch))
        self.progress("Stepping the schedule", 0, 0)
        with failing_as(Code.LR_SCHEDULE, "the schedule fails", self.dialect.scheduler_key):
            return self.framework.configured_curve(self.config, epoch_length, batch)

    @cached
    def scorer(self, split: str) -> BaseScorer:
        key, dataset = self.metric_key(split), self.dataset(split)
        if self.original and self._has_same(key):
            with suppress(Skipped, Failure):
                scorer = copy.copy(self.original.scorer(split))
                scorer.use(dataset)
                return scorer
        with failing_as(Code.METRIC_ERROR, "the evaluator cannot be built", key, split):
            return self.framework.scorer_class.build(self.config, split, dataset)

    def _has_same(self, *keys: str) -> bool:
        before = (self.original or self).config
        return all(same(value_at(before, key), value_at(self.config, key)) for key in keys)

    def _read(self, source: Source, number: int) -> Annotations:
        if source.form is Form.OTHER:
            return self._read_through_loader(source, number)
        earlier = self.original.annotations() if self.original else []
        shared = next((part for part in earlier if part.source == source), None)
        self.progress(f"Reading the {source.split} annotations", 0, 0)
        return shared or Annotations(source, *read_source(source))

    def _read_through_loader(self, source: Source, number: int) -> Annotations:
        dataset = as_coco = None
        with suppress(Skipped, Failure, IndexError):  # the check that builds it reports the error
            dataset = leaves_of(self.dataset(source.split))[number]
            source = replace(source, classes=class_names(dataset))
        # People copy the COCO loader to change it. If that goes wrong, the names may be why.
        lacks_names = len(getattr(dataset, "cat_ids", source.names)) < len(source.names)
        if source.ann_file.endswith(".json") and (dataset is None or lacks_names):
            as_coco = read_source(replace(source, form=Form.COCO))[0]
        if dataset is not None:
            try:
                table, labels = read_loaded(source, dataset, self.framework.unfiltered(dataset))
                return Annotations(source, table, (), dataset, labels, as_coco)
            except Exception:
                why = f"the records of {source.kind} hold no plain boxes"
                self.omit(f"the boxes and images of {source.title}", why)
        return Annotations(source, dataset=dataset, as_coco=as_coco)

    def _count_training_samples(self) -> int:
        """Under a wrapper, only building the dataset can tell."""
        bare = (t for t in self.tables() if t.source.setting == self.key_of("train"))
        table = next(bare, None)
        return int(table.used_images.sum()) if table else len(self.dataset("train"))

    def _with_other_pipelines(self, split: str) -> Any:
        """Spare a trial the reading of the annotations, if it changes only pipelines."""
        if not (self.original and self.has_dataset(split)):
            return None
        key, settings = self.key_of(split), self.splits[split]
        leaves = dict(sources.leaves(settings, key))
        for path in differences(self.original.splits[split], settings, key):
            if not path.startswith(tuple(f"{leaf}.pipeline" for leaf in leaves)):
                return None
        steps = (leaf.get("pipeline", []) for leaf in leaves.values())

        def renew(part: Any, is_leaf: bool) -> None:
            if is_leaf:
                part.pipeline = type(part.pipeline)(self.framework.as_settings(next(steps)))

        return copy_of(self.original.dataset(split), renew)

    @cached
    def _build_model(self) -> DetectorAdapter:
        if not self.builds_model:
            raise Skipped("--quick builds no model unless there are weights to load")
        others = (v for key, v in self.config.items() if key not in self.dialect.known_keys)
        if "model" not in self.config and any(isinstance(v, dict) and "type" in v for v in others):
            raise Skipped("the config has no model, so only a script of your own can build one")
        self.progress("Building the model", 0, 0)
        torch.default_generator.manual_seed(20_171)  # the user's checkpoint may have begun with 0
        with failing_as(Code.BUILD_ERROR, "the model cannot be built", "model"):
            config = self.framework.as_settings(self.config)
            named = () if self.checkpoint else configured_inits(self.model_config)
            files = {item.file for item in named if is_on_this_machine(self.framework, item.file)}
            try:
                with noting_lost_weights(self.lost_weights):
                    return self.framework.build_adapter(config, Position(1, 1, 1), files)
            except Exception as error:
                if not files:
                    raise
                self.init_error = error
            return self.framework.build_adapter(config, Position(1, 1, 1))
