"""Start the framework's own runner in a scratch folder, and let it take its first steps."""

from __future__ import annotations

import copy
import re
import tempfile
import traceback
from contextlib import ExitStack, suppress
from typing import Iterator

import torch
from torch.utils.data import DataLoader

from mmguard.check.confinement import confine
from mmguard.check.failures import Failure, as_failure
from mmguard.check.project import Project
from mmguard.check.shortcuts import TiledConvolutions, normalise_random_layers
from mmguard.config.dialects import Config
from mmguard.config.tree import type_name
from mmguard.diagnosis.accounts import Accounts
from mmguard.diagnosis.isolation import sandbox
from mmguard.findings import Code, Severity, listing
from mmguard.integrations.mmdet.datasets import copy_of
from mmguard.integrations.mmdet.framework import ScratchRun, Skipped
from mmguard.patches import Patches
from mmguard.report.problems import problem

_STEPS = 2  # some errors need what the first step has left behind
_ONLY_REPORTS = re.compile("Logger|Checkpoint|Visuali|Profiler|Eval|Wandb|NanGuard")
# The functions in an error's traceback, and the setting that they were working on.
_SETTINGS = {
    ("build_train_loop", "build_dataloader"): "train_dataloader",
    ("build_val_loop", "build_dataloader"): "val_dataloader",
    ("build_train_loop",): "train_cfg",
    ("build_val_loop",): "val_cfg",
    ("build_optim_wrapper",): "optim_wrapper",
    ("register_default_hooks",): "default_hooks",
    ("register_custom_hooks",): "custom_hooks",
    ("build_dataloader",): "data",
    ("compat_loader_args",): "data",
    ("build_optimizer",): "optimizer",
    ("build_runner",): "runner",
    ("compat_runner_args",): "runner",
    ("register_optimizer_hook",): "optimizer_config",
    ("_load_for_val_loss",): "workflow",
    ("train_step",): "model",
    ("backward",): "model",
    ("call_hook",): "custom_hooks",
}


class _Enough(BaseException):
    """Ends the runner's loop, past any ``except Exception`` of the user's."""


def take_steps(project: Project, batch: object | None) -> Accounts | None:
    """Train a copy of the model on a batch. Without one, only build the runner."""
    splits = ["train", "val"] if project.has_dataset("val") else ["train"]
    datasets = {split: copy_of(project.dataset(split), lambda *_: None) for split in splits}
    config, framework = _config(project), project.framework
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(framework.isolated())
        model = stack.enter_context(sandbox(project.adapter(), None)).model
        patches = stack.enter_context(TiledConvolutions())
        confine(patches, folder)
        steps = _Steps(model, batch, patches)
        try:
            run = framework.scratch_run({**config, "work_dir": folder}, model, datasets, patches)
            if batch is not None:
                steps.take(run)
        except Exception as error:
            raise _failure(error, steps) from error
        return steps.accounts


class _Steps:
    """Stands in for the train dataloader's iterator, so that no worker starts."""

    def __init__(self, model: torch.nn.Module, batch: object, patches: Patches) -> None:
        self.model, self._batch, self._patches = model, batch, patches
        self.accounts: Accounts | None = None
        self._run: ScratchRun
        patches.set(DataLoader, "__iter__", lambda loader: self._batches(loader))

    def take(self, run: ScratchRun) -> None:
        self._run = run
        run.hooks[:] = [h for h in run.hooks if not _ONLY_REPORTS.search(str(type(h).__mro__))]
        with suppress(_Enough):
            run.train()

    def _batches(self, loader: object) -> Iterator[object]:
        if loader is self._run.loader:
            accounts = self.accounts = Accounts(self.model, self._run.optimizers)
            accounts.watch(self._patches)
            for _ in range(_STEPS):
                normalise_random_layers(self.model)
                yield copy.deepcopy(self._batch)
                accounts.see_values()
                # A step from random weights may diverge, which says nothing of the real run.
                for name, value in accounts.first_values.items():
                    accounts.parameters[name].data = value.clone()
        raise _Enough


def _config(project: Project) -> Config:
    config = dict(project.config)
    if isinstance(config.get("custom_hooks"), (list, tuple)):
        config["custom_hooks"] = [
            hook
            for hook in config["custom_hooks"]
            if not (isinstance(hook, dict) and type_name(hook) == "NanGuardHook")
        ]
    try:
        (project.original or project).curve()
    except Exception:  # the check of the schedule reports it
        config[project.dialect.scheduler_key] = None
    return config


def _failure(error: Exception, steps: _Steps) -> Exception:
    model, accounts = steps.model, steps.accounts
    if isinstance(error, Skipped):
        return error
    if not any(value.requires_grad for value in model.parameters()):
        code, subject = Code.PARAMETER_UNTRAINED, "nothing is trainable"
        detail = "Every parameter has requires_grad=False, so the run fails at its start."
        fix = "Leave the parts that should learn unfrozen."
    elif accounts and accounts.terms and not any("loss" in key for key in accounts.terms):
        code, subject = Code.LOSS_UNUSED, "no key of the model's losses has 'loss' in its name"
        detail = f"Only such keys are summed. The keys are {listing(map(repr, accounts.terms), 8)}."
        fix = "Put 'loss' in the name of each term that should be trained, as in loss_cls."
    else:
        called = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        key = next((key for names, key in _SETTINGS.items() if called.issuperset(names)), "")
        if key == "model":
            subject = "a training step fails in the runner"
            return as_failure(error, Code.STEP_ERROR, subject, key, model=model)
        subject = f"the run fails on {key}" if key else "the runner cannot be built"
        return as_failure(error, Code.BUILD_ERROR, subject, key or "runner", runs_model=True)
    return Failure(problem(Severity.ERROR, code, subject, detail, fix=fix), "", "model")
