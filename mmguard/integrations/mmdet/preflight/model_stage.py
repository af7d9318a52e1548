"""Check the model of a config: load its checkpoints, and run it."""

from __future__ import annotations

import os
import random
from functools import partial
from pathlib import Path
from typing import Any, Mapping

import numpy as np
import torch

from mmguard.diagnosis.incident import load
from mmguard.findings import Code, GuardError, Position, counted, one_line
from mmguard.integrations.mmdet.classes import find_label_space
from mmguard.integrations.mmdet.datasets import leaves_of, mixes_images
from mmguard.integrations.mmdet.preflight import dry_run
from mmguard.integrations.mmdet.preflight.job import Job, raised
from mmguard.preflight.weights import Weights, check_fit, check_values
from mmguard.report.problems import Severity, problem
from mmguard.training.buffers import Buffers
from mmguard.training.weight_loading import LoadTracker


class ModelStage:
    """The model is built only when it is needed."""

    def __init__(self, job: Job) -> None:
        self._job, self._review = job, job.review
        self._built: list[Any] = []

    def load(self, checkpoint: str | None) -> None:
        """A checkpoint under test comes last, so that the dry run has its weights."""
        start = self._job.setup.starting_weights(self._job.config)
        if start and "train" not in self._job.splits:
            start = start._replace(exact=True)
        tested = Weights(checkpoint, "--checkpoint", True) if checkpoint else None
        for weights in filter(None, (start, tested)):
            if "://" in weights.file:
                why = "which would be a download"
                self._review.steps.append(f"Not checked: {weights.setting}, {why}.")
                continue
            content = self._read(weights)
            if content is not None:
                self._load(weights, content)

    def run(self, datasets: Mapping[str, Any]) -> None:
        """Try the first two splits: a training step and a prediction."""
        steps = self._review.steps
        if self._job.quick:
            steps.append("With --quick, no image was opened and no batch was run.")
        elif self._job.has_errors:
            steps.append("No dry run, as the errors come first.")
        else:
            for split, dataset in list(datasets.items())[:2]:
                try:
                    if len(dataset) and self._adapter:
                        self._run(split, dataset)
                except dry_run.Skipped as reason:
                    steps.append(f"No dry run of {split}, as {reason}.")

    @property
    def _adapter(self) -> Any:
        """None if the model cannot be built."""
        self._built = self._built or [self._build()]
        return self._built[0]

    def _build(self) -> Any:
        self._job.progress("Building the model", 0, 0)
        torch.manual_seed(0)
        try:
            return self._job.setup.build_adapter(self._job.config, Position(1, 1, 1))
        except Exception as error:
            reason = dry_run.beyond_this_machine(error)
            if reason:
                self._review.steps.append(f"The model was not built, as {reason}.")
            else:
                self._job.cannot_build(error, "the model", "model")
            return None

    def _read(self, weights: Weights) -> Mapping[str, Any] | None:
        file = weights.file
        try:
            content = load(Path(file))
            if isinstance(content, dict) and isinstance(content.get("state_dict", content), dict):
                return content
            subject = f"{file} holds no dict of weights"
        except GuardError as error:
            subject = one_line(error) if os.path.exists(file) else f"{file} is missing"
        fix = f"Give {weights.setting} a checkpoint. If this is one, copy it again."
        self._review.add(
            [problem(Severity.ERROR, Code.FILE_UNREADABLE, subject, fix=fix, files=(file,))]
        )
        return None

    def _load(self, weights: Weights, content: Mapping[str, Any]) -> None:
        model = self._adapter.model if self._adapter else None
        masks = () if model is None else Buffers(model).unbounded
        self._review.add(check_values(weights.file, content, masks))
        if model is None:
            return
        watch = LoadTracker(model)
        try:
            watch.expect(content.get("state_dict", content))
            self._job.setup.load_weights(model, content)
        except Exception as error:
            subject = f"{weights.file} does not load"
            self._review.add([raised(error, Code.CHECKPOINT_MISMATCH, subject)])
            return
        total = sum(not key.endswith("num_batches_tracked") for key in model.state_dict())
        self._review.add(check_fit(weights, watch.wrong_shapes(), list(watch.missing()), total))
        self._review.steps.append(f"Loaded {weights.file} into the model.")

    def _run(self, split: str, dataset: Any) -> None:
        job, adapter, review = self._job, self._adapter, self._review
        job.progress(f"Running a {split} batch on the CPU", 0, 0)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        adapter.training = split == "train"
        known = {file for item in review.problems for file in item.files}
        samples, problems = dry_run.load_samples(dataset, 2 if adapter.training else 1, known)
        review.add(problems, split)
        if samples:
            space = find_label_space(
                adapter.model, job.model, leaves_of(dataset)[0], *job.label_options
            )
            collate = partial(job.setup.collate, job.config, split, samples)
            problems = dry_run.run_batch(adapter, collate, space, mixes_images(dataset))
            review.add(problems, split)
            if not problems:
                ran = counted(len(samples), f"{split} sample")
                review.steps.append(f"Ran {ran} through the model.")
