"""Can it learn? Train on one batch in the real runner, and look for its objects."""

from __future__ import annotations

import copy
import math
import re
import time
from collections import defaultdict
from typing import Any, Callable, Iterator

import numpy as np
import torch

from mmguard.check import pipelines
from mmguard.check.project import Project
from mmguard.check.real_steps import Training, train
from mmguard.check.rules.assignment import boxes_reach_the_loss
from mmguard.check.rules.dry_run import run_batch
from mmguard.check.runner import ERRORS_FIRST, Needs, check
from mmguard.check.shortcuts import normalise_random_layers
from mmguard.config.tree import entries, type_name
from mmguard.findings import Code, Finding, Severity, counted, listing
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.integrations.mmdet.inference import rows_of
from mmguard.integrations.mmdet.scoring import iou
from mmguard.report.problems import problem

_TITLE = "whether it can learn"
STEPS, SECONDS = 300, 600
_IMAGES, _WARMUP, _SCORED_EVERY, _MAX_NORM = 2, 30, 20, 35
_LARGE, _CROP = 512, 320  # pixels a side
_IOU, _FITS, _MISSES = 0.75, 0.8, 0.25  # the last two are shares of the objects
_FALLEN, _RUNAWAY = 0.1, 100  # times a term's highest value
_LOW = 0.3  # a tenth of a huge first loss is not yet a fit
_HAS_A_FLOOR = re.compile("centerness|dfl")


@check(_TITLE, Needs.SAMPLES, Code.CANNOT_LEARN, splits=["train"], after=[boxes_reach_the_loss])
def can_learn(project: Project, split: str) -> Iterator[Finding]:
    """With `--overfit`: the model cannot learn two images, and a loss term shows why. Its gradient
    is always 0, or it falls far below 0, or all terms fall while the predictions stay wrong. If
    training is only slow, the check says that it could not tell.
    """
    if not project.overfit:
        return
    if project.errors(split) or not run_batch(project, split).accounts:
        raise Skipped(ERRORS_FIRST)
    fit = _Fit(project, _batch(project))
    train(project.changed({project.dialect.scheduler_key: None, "momentum_config": None}), fit.feed)
    result = f"{fit.found} of the {counted(fit.objects, 'object')} of {_IMAGES} training images"
    result = f"after {counted(fit.steps, 'step')}, the model finds {result} (IoU {_IOU})"
    if fit.found >= _FITS * fit.objects:
        project.note(f"It can learn: {result}.")
        return
    stuck = [key for key in fit.history if not (fit.has_fallen(key) or _HAS_A_FLOOR.search(key))]
    if fit.flat:
        cause = f"The gradient of {fit.describe(fit.flat)} is always 0."
        fix = "Look for round(), argmax(), a comparison or a saturated clamp() in that loss."
    elif fit.runaway():
        cause = f"{fit.describe(fit.runaway())} falls far below 0."
        fix = "Check the sign of that loss. A better prediction must give a lower value."
    elif fit.history and not stuck and fit.found <= _MISSES * fit.objects and len(fit.sizes) < 2:
        cause = f"Yet the losses have fallen: {fit.describe(list(fit.history))}."
        fix = "Training and prediction disagree. Check that the coder's decode() undoes its "
        fix += "encode(), that each loss is lowest for the right answer, and model.test_cfg."
    else:
        limit = f"The limit is {STEPS} steps or {SECONDS} s"
        still = f". These had not fallen far: {fit.describe(stuck)}" if stuck else ""
        raise Skipped(f"--overfit could not tell: {result}. {limit}{still}")
    yield problem(Severity.ERROR, Code.CANNOT_LEARN, result, cause, fix=fix, splits=(split,))


def _batch(project: Project) -> Any:
    """Each image is augmented once. Large ones are cropped, which keeps the objects' size."""
    key, changes = project.key_of("train"), {}
    is_large = max(pipelines.drawn(project, "train").draws[0].image.shape) > _LARGE
    crop = dict(type="RandomCrop", crop_size=(_CROP, _CROP))
    for path, name, steps in entries(project.splits["train"], key):
        if is_large and name == "pipeline":
            ends = [n for n, step in enumerate(steps) if re.search("Pack|Bundle", type_name(step))]
            changes[path] = [*steps[: ends[0]], crop, *steps[ends[0] :]] if ends else steps
    draws = pipelines.drawn(project.changed(changes), "train").draws
    samples = [item.sample for item in draws if item.boxes is not None and len(item.boxes)]
    if len(samples) < _IMAGES:
        raise Skipped(f"it needs {_IMAGES} training images with upright boxes")
    return project.collate("train", samples[:_IMAGES])


class _Fit:
    """Feeds the runner, with a short schedule of its own.

    Attributes:
        found: The most objects that any prediction has found.
        history: Each loss term's value at each step.
        flat: The terms whose gradient was 0 whenever it was measured.
        sizes: Those of the backbone's inputs. A model may resize them, and only in training.
    """

    def __init__(self, project: Project, batch: Any) -> None:
        self._project, self._batch = project, batch
        self._truth = [sample.instances[0] for sample in project.framework.read_batch(batch)]
        self.objects, self.found, self.steps = sum(map(len, self._truth)), 0, 0
        self.history: dict[str, list[float]] = defaultdict(list)
        self.flat: list[str] = []
        self.sizes: set[object] = set()

    def feed(self, training: Training) -> Iterator[object]:
        model, began = training.adapter.model, time.monotonic()
        self._prepare(training)
        modes = {module: module.training for module in model.modules()}
        groups = [group for optimizer in training.optimizers for group in optimizer.param_groups]
        rates, spent = [group.get("initial_lr", group["lr"]) for group in groups], 0.0
        while spent < 1 and self.found < _FITS * self.objects and not self.runaway():
            title = f"Overfitting for at most {STEPS} steps or {SECONDS} s"
            self._project.progress(title, self.steps, STEPS)
            for group, rate in zip(groups, rates):
                group["lr"] = rate * min(1, (self.steps + 1) / _WARMUP, 3 * (1 - spent))
            for module, mode in modes.items():
                module.training = mode
            yield copy.deepcopy(self._batch)
            self.steps += 1
            spent = max(self.steps / STEPS, (time.monotonic() - began) / SECONDS)
            if not all(math.isfinite(values[-1]) for values in self.history.values()):
                raise Skipped(f"--overfit could not tell: it diverged at step {self.steps}")
            if self.steps % _SCORED_EVERY == 0 or spent >= 1:
                for module, mode in modes.items():  # BatchNorm's statistics lag behind
                    module.training = mode and hasattr(module, "running_var")
                self._score(training)

    def has_fallen(self, key: str) -> bool:
        """A term that was never positive has no scale, and counts as fallen."""
        values = self.history[key]
        peak = max(np.median(values[n : n + 10]) for n in range(0, len(values), 10))
        return bool(peak < 0 or 0 <= np.median(values[-10:]) < min(_FALLEN * peak, _LOW))

    def runaway(self) -> list[str]:
        terms = self.history.items()
        return [key for key, values in terms if values[-1] < _RUNAWAY * min(values[0], -1)]

    def describe(self, keys: list[str]) -> str:
        return listing(f"{k} ({self.history[k][0]:.3g} to {self.history[k][-1]:.3g})" for k in keys)

    def _prepare(self, training: Training) -> None:
        model, patches = training.adapter.model, training.patches
        trained = [(n, p) for n, p in model.named_parameters() if p.requires_grad]
        later = [value for name, value in trained if "backbone" not in name]

        def is_flat(term: torch.Tensor) -> bool:
            if not (later and term.requires_grad and term):
                return False
            gradients = torch.autograd.grad(term, later, retain_graph=True, allow_unused=True)
            return {bool(item.any()) for item in gradients if item is not None} == {False}

        def add_up(stock: Callable[..., Any], losses: Any, *args: Any, **kwargs: Any) -> Any:
            for key in (key for key in losses if "loss" in key):
                parts = losses[key] if isinstance(losses[key], list) else [losses[key]]
                term = torch.stack([part.float().mean() for part in parts]).sum()
                self.history[key].append(float(term.detach()))
                if not self.steps and is_flat(term):
                    self.flat.append(key)
                elif key in self.flat and not is_flat(term):
                    self.flat.remove(key)
            return stock(losses, *args, **kwargs)

        def step(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
            torch.nn.utils.clip_grad_norm_(model.parameters(), _MAX_NORM)
            return stock(*args, **kwargs)

        name = "parse_losses" if hasattr(model, "parse_losses") else "_parse_losses"
        patches.wrap(model, name, add_up)
        for optimizer in training.optimizers:
            patches.wrap(optimizer, "step", step)
        if hasattr(model, "data_preprocessor"):
            patches.set(model.data_preprocessor, "batch_augments", None)
        if hasattr(model, "backbone"):
            model.backbone.register_forward_pre_hook(lambda _, x: self.sizes.add(x[0].shape))
        normalise_random_layers(model)

    def _score(self, training: Training) -> None:
        batch = self._project.framework.as_test_batch(copy.deepcopy(self._batch))
        with torch.no_grad():
            outputs: Any = training.adapter.predict(batch)
        found = 0
        for rows, truth in zip(map(rows_of, outputs), self._truth):
            if len(rows) and not rows[:, :4].any():
                raise Skipped("the model predicts no boxes")  # as SOLO, which has only masks
            has_classes = rows[:, 5].any()  # an RPN has none
            rows = rows[np.argsort(-rows[:, 4])[: 2 * len(truth)]]
            matches = iou(np.asarray(truth.boxes), rows[:, :4]) >= _IOU
            if has_classes:
                matches &= np.asarray(truth.labels)[:, None] == rows[:, 5]
            found += int(matches.any(1).sum())
        self.found = max(self.found, found)
