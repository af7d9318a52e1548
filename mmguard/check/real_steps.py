"""Start the framework's own runner in a scratch folder, and let it train a copy of the model."""

from __future__ import annotations

import re
import traceback
from contextlib import suppress
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple

import torch
from torch.utils.data import DataLoader

from mmguard.check.checkpoints import is_on_this_machine
from mmguard.check.confinement import Refused, confined
from mmguard.check.failures import Failure, as_failure, reason_of
from mmguard.check.project import Project
from mmguard.config.dialects import Config
from mmguard.config.tree import type_name
from mmguard.diagnosis.accounts import Accounts
from mmguard.diagnosis.isolation import sandbox
from mmguard.diagnosis.stock_code import is_users_addition
from mmguard.findings import Code, Severity, listing
from mmguard.integrations.mmdet.adapter import DetectorAdapter
from mmguard.integrations.mmdet.datasets import copy_of
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.patches import Patches
from mmguard.report.problems import problem

_OF_A_CHECKPOINT = {Code.FILE_UNREADABLE, Code.CHECKPOINT_MISMATCH, Code.RESUME}
_ONLY_REPORTS = re.compile("Logger|Checkpoint|Visuali|Profiler|Eval|Wandb|NanGuard")
# The functions in an error's traceback, and the setting that they were working on.
_SETTINGS = {
    ("resume",): "resume",
    ("load_checkpoint",): "load_from",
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
    ("batches",): "model",  # the feed
    ("call_hook",): "custom_hooks",
}


class Enough(BaseException):
    """Ends the runner's loop, past any ``except Exception`` of the user's."""


class Training(NamedTuple):
    """A runner whose loop has begun. ``adapter`` has its model, and ``patches`` end with it."""

    adapter: DetectorAdapter
    optimizers: Iterable[torch.optim.Optimizer]
    hooks: list[object]
    accounts: Accounts
    patches: Patches


# Stands in for the train dataloader, so that no worker starts. The run ends when it does.
Feed = Callable[[Training], Iterator[object]]


def train(project: Project, feed: Feed | None) -> None:
    """Without a ``feed``, only build the runner. An error of the model is raised as it is."""
    config = _config(project)
    try:
        _train(project, config, feed)
    except Refused as refusal:
        if not config.get("custom_hooks"):
            raise
        frames = (frame for frame, _ in traceback.walk_tb(refusal.__traceback__))
        hooks = [f.f_locals.get("hook") for f in frames if f.f_code.co_name == "call_hook"]
        reason = re.sub("^it", type(hooks[0]).__name__ if hooks else "it", str(refusal))
        try:
            _train(project, {**config, "custom_hooks": []}, feed)
        except Exception as error:  # the model may need its hooks
            raise Skipped(f"{reason}, and without custom_hooks {reason_of(error)}") from error
        project.omit("the custom hooks", reason)


def _train(project: Project, config: Config, feed: Feed | None) -> None:
    splits = ["train", "val"] if project.has_dataset("val") else ["train"]
    datasets = {split: copy_of(project.dataset(split), lambda *_: None) for split in splits}
    accounts = None

    def batches(loader: object) -> Iterator[object]:
        nonlocal accounts
        if feed and loader is run.loader:
            accounts = Accounts(adapter.model, run.optimizers)
            accounts.watch(patches)
            yield from feed(Training(adapter, run.optimizers, run.hooks, accounts, patches))
        raise Enough

    copied = sandbox(project.adapter(), None)
    with project.framework.isolated(), copied as adapter, confined() as (patches, folder):
        patches.set(DataLoader, "__iter__", batches)
        config = {**config, "work_dir": folder}
        try:
            run = project.framework.scratch_run(config, adapter.model, datasets, patches)
            for kind in (type(hook) for hook in run.hooks if is_users_addition(hook)):
                for name in filter(re.compile("(before|after)_val").match, vars(kind)):
                    project.omit(f"{kind.__name__}.{name}", "no hook runs around validation")
            run.hooks[:] = [h for h in run.hooks if not _ONLY_REPORTS.search(str(type(h).__mro__))]
            if feed:
                with suppress(Enough):
                    run.train()
        except Exception as error:
            failure = _failure(project, error, adapter.model, accounts.terms if accounts else {})
            if failure is None:
                raise
            raise failure from error


def _config(project: Project) -> Config:
    """Leave out the guard, and what another check has found to fail or to be a download."""
    config, original = dict(project.config), project.original or project
    if isinstance(config.get("custom_hooks"), (list, tuple)):
        config["custom_hooks"] = [
            hook
            for hook in config["custom_hooks"]
            if not (isinstance(hook, dict) and type_name(hook) == "NanGuardHook")
        ]
    try:
        original.curve()
    except Exception:
        config[project.dialect.scheduler_key] = None
    start = project.framework.starting_weights(config)
    errors = {item.code for item in original.findings if item.severity is Severity.ERROR}
    is_known_to_fail = errors & _OF_A_CHECKPOINT
    if start and not is_known_to_fail and is_on_this_machine(project.framework, start.file):
        return {**config, start.setting: start.file}
    return {**config, **dict.fromkeys(project.dialect.weight_keys)}


def _failure(
    project: Project, error: Exception, model: torch.nn.Module, terms: Mapping[str, object]
) -> Exception | None:
    if isinstance(error, Skipped):
        return None
    if not any(value.requires_grad for value in model.parameters()):
        code, subject = Code.PARAMETER_UNTRAINED, "nothing is trainable"
        detail = "Every parameter has requires_grad=False, so the run fails at its start."
        fix = "Leave the parts that should learn unfrozen."
    elif terms and not any("loss" in key for key in terms):
        code, subject = Code.LOSS_UNUSED, "no key of the model's losses has 'loss' in its name"
        detail = f"Only such keys are summed. The keys are {listing(map(repr, terms), 8)}."
        fix = "Put 'loss' in the name of each term that should be trained, as in loss_cls."
    else:
        called = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        key = next((key for names, key in _SETTINGS.items() if called.issuperset(names)), "")
        if key == "model":
            return None
        key = project.dialect.no_resume[0] if key == "resume" else key
        subject = f"the run fails on {key}" if key else "the runner cannot be built"
        return as_failure(error, Code.BUILD_ERROR, subject, key or "runner", runs_model=True)
    return Failure(problem(Severity.ERROR, code, subject, detail, fix=fix), "", "model")
