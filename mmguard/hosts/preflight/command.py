"""The whole check, from a config file."""

from __future__ import annotations

import argparse
import os
import random
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any, Iterator, NoReturn, Sequence

import numpy as np
import torch

from mmguard import _hook_adapter
from mmguard.checks.preflight import traps, weights
from mmguard.checks.preflight.classes import check_labels
from mmguard.checks.preflight.images import ImageCheck, Progress
from mmguard.checks.preflight.source import Form, Metric, Source
from mmguard.checks.preflight.survey import Survey
from mmguard.checks.preflight.table import Table
from mmguard.checks.preflight.weights import Weights
from mmguard.checks.settings import type_name, walk
from mmguard.diagnose.incident import load
from mmguard.diagnose.modes import HAS_MODES
from mmguard.findings import Code, GuardError, Position, counted
from mmguard.guard.buffers import Buffers
from mmguard.guard.loading import LoadWatch
from mmguard.hosts.bench import quietly
from mmguard.hosts.classes import class_names, configured_label_space, find_label_space
from mmguard.hosts.datasets import leaves_of, mixes_images
from mmguard.hosts.preflight import dry_run, sources
from mmguard.hosts.preflight.loaded import read_loaded
from mmguard.hosts.preflight.model import describe_model
from mmguard.patches import Patch
from mmguard.report.review import Review, Severity, problem

_BUILD_FIXES = {
    "unexpected keyword argument 'classes'": "On 3.x, write metainfo=dict(classes=...).",
    "unexpected keyword argument 'metainfo'": "On 2.x, write classes=(...).",
    "is not in the": "Check the spelling, and that custom_imports names the module of that class.",
    "No such file": "Set data_root and ann_file. Relative paths start where you run from.",
}


def check(
    file: str, overrides: Sequence[str], checkpoint: str | None, quick: bool, progress: Progress
) -> Review:
    """Raises ``GuardError`` if there is no config to check. ``quick`` opens no image or model."""
    try:
        host = import_module(f"mmguard.hosts.{_hook_adapter()}.setup")
    except ImportError as error:
        raise GuardError(f"a check needs MMDetection's environment: {error}") from error
    with quietly(), _offline():
        run = Check(host, _read(host, file, overrides), file, None if quick else progress)
        run.settings()
        run.data()
        run.classes()
        run.weights(checkpoint)
        if not quick:
            run.dry_run()
    return run.review


class Check:
    """The stages of a check. Without ``progress``, images are not opened."""

    def __init__(self, host: Any, config: Any, name: str, progress: Progress | None) -> None:
        self.review = Review(name)
        self._host, self._config = host, config
        self._model = config.get("model") or {}
        self._splits = {split: (place, part) for split, place, part in host.splits(config)}
        hooks = (node for _, node in walk(config.get("custom_hooks")))
        hook = next((node for node in hooks if type_name(node) == "NanGuardHook"), {})
        self._labels = hook.get("num_classes"), hook.get("ignore_labels", ())
        self._images = ImageCheck(progress) if progress else None
        self._built: dict[str, Any] = {}
        self._sources = {split: list(self._describe(split)) for split in self._splits}
        self._twins = self._sources.pop("test") if self._tests_on_val() else []
        everything = [source for part in self._sources.values() for source in part]
        model = describe_model(self._model, self._labels[0])
        self._survey = Survey(self.review, model, everything)

    def settings(self) -> None:
        used = {"model": self._model, **dict(self._splits.values())}
        self.review.add(traps.check_settings(used))
        if "train" in self._splits:
            self.review.add(traps.check_rate(self._host.schedule(self._config)))
            if not self._host.starting_weights(self._config):
                self.review.add(traps.check_frozen(self._model))

    def data(self) -> None:
        for split, parts in self._sources.items():
            for source in parts:
                if source.form is not Form.OTHER:
                    self._open_files(self._survey.read(source))
            foreign = any(source.form is Form.OTHER for source in parts)
            if foreign or (self._images is not None and not self.review.count(Severity.ERROR)):
                self._build(split)
        if self._images is not None:
            self.review.steps.append(f"Looked at {counted(len(self._images), 'data file')}.")
        else:
            self.review.steps.append("With --quick, no image was opened and no batch was run.")

    def classes(self) -> None:
        self._survey.compare()
        if self._twins:
            twins = zip(self._sources["val"], self._twins)
            self.review.share("val", "test", {val.setting: test.setting for val, test in twins})

    def weights(self, checkpoint: str | None) -> None:
        """A checkpoint under test comes last, so that the dry run has its weights."""
        start = self._host.starting_weights(self._config)
        if start and "train" not in self._splits:
            start = start._replace(exact=True)
        tested = Weights(checkpoint, "--checkpoint", True) if checkpoint else None
        for item in filter(None, (start, tested)):
            if "://" in item.file:
                self.review.steps.append(f"Not checked: {item.setting}, which would be a download.")
            else:
                self._check_weights(item)

    def dry_run(self) -> None:
        steps, errors = self.review.steps, self.review.count(Severity.ERROR)
        if errors or not HAS_MODES:
            steps.append(f"No dry run, as {'errors come first' if errors else 'torch is too old'}.")
            return
        for split, dataset in list(self._built.items())[:2]:
            if len(dataset) and self._bench:
                try:
                    self._run_split(split, dataset)
                except dry_run.Skipped as reason:
                    steps.append(f"No dry run of {split}, as {reason}.")

    def _run_split(self, split: str, dataset: Any) -> None:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        bench, known = self._bench, {file for item in self.review.problems for file in item.files}
        bench.training = split == "train"
        samples, problems = dry_run.load_samples(dataset, 2 if bench.training else 1, known)
        self.review.add(problems, split)
        if samples:
            space = find_label_space(bench.model, self._model, leaves_of(dataset)[0], *self._labels)
            collate = partial(self._host.collate, self._config, split, samples)
            self.review.add(dry_run.run_batch(bench, collate, space, mixes_images(dataset)), split)
            self.review.steps.append(
                f"Ran {counted(len(samples), f'{split} sample')} through the model."
            )

    def _describe(self, split: str) -> Iterator[Source]:
        place, part = self._splits[split]
        for path, settings in sources.leaves(part, place):
            try:
                kind = self._host.dataset_class(settings)
                source = self._host.describe(split, path, kind, settings)
                metrics = list(self._host.metrics(self._config, split))
            except Exception:  # settings of another form: building it will tell what is wrong
                yield Source(split, path, type_name(settings), Form.OTHER, "", ())
                continue
            stray = sources.stray_classes(settings, self._config)
            metrics.sort(key=lambda metric: (metric.ann_file != source.ann_file, not metric.masks))
            metric = metrics[0] if metrics and source.form is Form.COCO else Metric()
            yield replace(source, stray_classes=stray, metric=metric)

    def _tests_on_val(self) -> bool:
        def gist(split: str) -> Any:
            metrics = [source.metric._replace(setting="") for source in self._sources[split]]
            return self._splits[split][1], metrics

        return {"val", "test"} <= set(self._splits) and gist("val") == gist("test")

    def _open_files(self, table: Table | None) -> None:
        if table and self._images is not None and table.source.loading.local:
            self.review.add(self._images.check(table), table.source.split)

    def _build(self, split: str) -> None:
        place, part = self._splits[split]
        try:
            self._built[split] = self._host.build_dataset(part, split)
            built = leaves_of(self._built[split])
        except Exception as error:
            self._cannot_build(error, "the data set", place, split)
            built = [None] * len(self._sources[split])
        for source, dataset in zip(self._sources[split], built):
            if source.form is Form.OTHER:
                self._read_loaded(source, dataset)

    def _read_loaded(self, source: Source, dataset: Any) -> None:
        if dataset is not None:
            source = replace(source, classes=class_names(dataset))
        # People copy the COCO loader to change it. If that goes wrong, the names may be why.
        lacks_names = len(getattr(dataset, "cat_ids", source.names)) < len(source.names)
        if source.ann_file.endswith(".json") and (dataset is None or lacks_names):
            self._survey.read_names(replace(source, form=Form.COCO))
        if dataset is None:
            return
        try:
            table, labels = read_loaded(source, dataset, self._host.unfiltered(dataset))
        except Exception:
            self.review.steps.append(
                f"Not checked: {source.title}, as the records of {source.kind} hold no plain boxes."
            )
            return
        space = configured_label_space(self._model, source.names, *self._labels)
        self._survey.examine(table, check_labels(table, labels, space))
        self._open_files(table)

    def _check_weights(self, item: Weights) -> None:
        try:
            content = load(Path(item.file))
            if not isinstance(content, dict):
                raise GuardError(f"{item.file} holds a {type(content).__name__}, not a checkpoint")
        except GuardError as error:
            subject = str(error) if os.path.exists(item.file) else f"{item.file} is missing"
            fix = f"Give {item.setting} a checkpoint. If this is one, copy it again."
            self.review.add([problem(Severity.ERROR, Code.FILE_UNREADABLE, subject[:400], fix=fix)])
            return
        model = self._bench and self._bench.model
        exempt = Buffers(model).unbounded if model else ()
        self.review.add(weights.check_values(item.file, content, exempt))
        if model:
            watch = LoadWatch(model)
            watch.expect(content.get("state_dict", content))
            try:
                self._host.load_weights(model, content)
            except Exception as error:
                subject = f"{item.file} does not load"
                self.review.add([dry_run.failure(error, Code.CHECKPOINT_MISMATCH, subject)])
                return
            self.review.add(
                weights.check_fit(
                    item, watch.wrong_shapes(), list(watch.missing()), len(model.state_dict())
                )
            )
            self.review.steps.append(f"Loaded {item.file} into the model.")

    @cached_property
    def _bench(self) -> Any:
        torch.manual_seed(0)
        try:
            return self._host.build_bench(self._config, Position(1, 1, 1))
        except Exception as error:
            if reason := dry_run.beyond_this_machine(error):
                self.review.steps.append(f"The model was not built, as {reason}.")
            else:
                self._cannot_build(error, "the model", "model")
            return None

    def _cannot_build(self, error: Exception, what: str, place: str, split: str = "") -> None:
        fix = next((fix for sign, fix in _BUILD_FIXES.items() if sign in str(error)), "")
        subject = f"{what} cannot be built"
        self.review.add(
            [dry_run.failure(error, Code.BUILD_ERROR, subject, fix=fix, settings=(place,))], split
        )


def _read(host: Any, file: str, overrides: Sequence[str]) -> Any:
    sys.path.append(os.getcwd())  # for custom_imports
    try:
        config, parsed = host.read_config(file), argparse.Namespace()
        host.DictAction(["--cfg-options"], "values")(None, parsed, overrides)
        config.merge_from_dict(parsed.values)
        config = host.activate(config)
    except Exception as error:
        text = " ".join(str(error).split())
        raise GuardError(f"cannot read {file}: {type(error).__name__}: {text}") from error
    if not any(True for _ in host.splits(config)):
        key, other = host.OTHER_GENERATION
        hint = f" It is for {other}; check it in such an environment." if key in config else ""
        raise GuardError(f"{file} has no data set to check.{hint}")
    return config


@contextmanager
def _offline() -> Iterator[None]:
    """Stop the downloads that a model starts by itself, past ``without_pretraining``."""

    def refuse(url: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise dry_run.Skipped(f"it would download {url}")

    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_OFFLINE="1")
    with Patch(torch.hub, "download_url_to_file", refuse):
        yield
