"""Account for every parameter and loss term, after the first steps of the real runner."""

from __future__ import annotations

import inspect
import re
import sys
from difflib import get_close_matches
from typing import Collection, Iterator

from mmguard.check.project import Project
from mmguard.check.rules.dry_run import batch_runs, run_batch
from mmguard.check.runner import Needs, check
from mmguard.config.tree import type_name
from mmguard.diagnosis.accounts import Accounts
from mmguard.diagnosis.stock_code import is_users_addition, is_users_own
from mmguard.findings import Code, Finding, Severity, counted, listing
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.report.problems import problem

_STAGE = re.compile("(before|after)_")
_STATISTIC = re.compile(r"(?i)acc|mean|avg|num|ratio|rate|recall|scale|score|temp|weight|iou")


@check("the optimizer's steps", Needs.SAMPLES, splits=["train"], requires=batch_runs)
def everything_trains(project: Project, split: str) -> Iterator[Finding]:
    accounts = run_batch(project, split).accounts
    if accounts is None:  # the check of the batch says why
        return
    if not accounts.updates:
        raise Skipped("the first iterations take none")
    project.note(
        f"Took {counted(accounts.updates, 'optimizer step')}. Of {len(accounts.parameters)} "
        f"parameters, {len(accounts.trainable)} are trainable, {len(accounts.with_gradient)} had a "
        f"gradient, {len(accounts.optimized)} are in the optimizer and {len(accounts.changed)} "
        "changed."
    )
    yield from judge_accounts(project, accounts)


@check("the hooks", Needs.SAMPLES, Code.HOOK_UNUSED, splits=["train"], requires=batch_runs)
def hooks_are_called(project: Project, split: str) -> Iterator[Finding]:
    """A hook of yours has a method such as `after_iter` on 3.x, or `before_train` on 2.x, that is
    no stage of this framework's `Hook`. The runner never calls it, and nothing says so.
    """
    loop = type_name(project.config.get("train_cfg") or {})
    if loop not in ("", "EpochBasedTrainLoop", "IterBasedTrainLoop"):
        return  # another loop may have other stages
    for kind in map(type, filter(is_users_addition, run_batch(project, split).hooks)):
        stages = {name for base in kind.__mro__[1:] for name in vars(base) if _STAGE.match(name)}
        for name in filter(_STAGE.match, vars(kind)):
            if name not in stages and not _may_call(kind, name):
                likely = listing(get_close_matches(name, stages, 3, 0))
                yield problem(
                    Severity.WARNING,
                    Code.HOOK_UNUSED,
                    f"the runner never calls {kind.__name__}.{name}",
                    f"This version's Hook has no such method. The closest are {likely}.",
                    fix="Give it the name and the arguments of one of Hook's methods.",
                    settings=("custom_hooks",),
                )


def _may_call(kind: type, name: str) -> bool:
    """Return whether the class's own module may call a method of that name."""
    try:
        source = inspect.getsource(sys.modules[kind.__module__])
    except (KeyError, OSError, TypeError):
        return True
    return bool(re.search(rf"[.'\"]{name}\b", source))


def judge_accounts(project: Project, accounts: Accounts) -> Iterator[Finding]:
    model = project.adapter().model
    yield from _parameters(accounts, "find_unused_parameters': True" in str(project.config))
    if any(map(is_users_own, model.modules())):
        yield from _loss_terms(accounts)


def _parameters(accounts: Accounts, is_meant: bool) -> Iterator[Finding]:
    """``is_meant`` says that the config expects parameters without a gradient."""
    # On a batch without positives, a box loss is 0 or constant, and a head may skip a branch.
    is_idle = any(not any(part.any() for part in parts) for parts in accounts.terms.values())
    unused = [name for name in accounts.unreached if not (is_meant or (is_idle and "head" in name))]
    if unused:
        yield _untrained(
            f"no gradient reaches {counted(len(unused), 'trainable parameter')} in the first "
            f"{counted(accounts.updates, 'step')}",
            f"That is in {_modules(unused)}. They learn nothing unless a later step uses them. "
            "On several GPUs, a step that leaves them out makes the run fail.",
            "Check that forward uses each of them, and its result. If they are unused on purpose "
            "or start later, set find_unused_parameters=True.",
        )
    left_out = sorted(accounts.with_gradient.difference(accounts.optimized, accounts.changed))
    if left_out:
        yield _untrained(
            f"the optimizer lacks {counted(len(left_out), 'parameter')} with a gradient",
            f"That is in {_modules(left_out)}. Such weights never change.",
            "Have the optimizer's constructor include them, or freeze them if that is meant.",
        )
    if accounts.unregistered:
        yield _untrained(
            f"the loss uses {counted(len(accounts.unregistered), 'parameter')} outside the model",
            f"That is in {listing(dict.fromkeys(sorted(accounts.unregistered)), 4)}. Such weights "
            "are neither trained nor saved.",
            "Create layers in __init__, and keep them in nn.ModuleList, not in a list or a dict.",
        )
    if accounts.highest_lr > 0 and accounts.updates > 1 and not accounts.changed:
        yield _untrained(
            "the optimizer's steps change no parameter",
            f"{len(accounts.with_gradient)} had a gradient, at lr={accounts.highest_lr:.3g}.",
            "Check that the loss is not multiplied by 0, and that step() writes to the parameters.",
        )


def _loss_terms(accounts: Accounts) -> Iterator[Finding]:
    unsummed = sorted(key for key in accounts.unsummed if not _STATISTIC.search(key))
    if unsummed:
        yield problem(
            Severity.WARNING,
            Code.LOSS_UNUSED,
            f"the total loss leaves out {listing(map(repr, unsummed))}",
            "Only keys with 'loss' in their name are summed. The others are only logged.",
            fix="Put 'loss' in the name. If the value is only for the log, detach it.",
        )
    constant = [
        key
        for key, parts in accounts.terms.items()
        if "loss" in key and key not in accounts.summed | accounts.unsummed
        if any(part.any() for part in parts)
    ]
    frozen = set(accounts.parameters).difference(accounts.trainable)
    if constant and not any("head" in name for name in frozen):  # whose loss has no gradient
        yield problem(
            Severity.WARNING,
            Code.LOSS_UNUSED,
            f"no gradient comes from {listing(map(repr, constant))}",
            "Such a term is added to the logged loss, but it trains nothing.",
            fix="Look for detach(), item(), numpy() or torch.tensor() in its computation. If the "
            "value is only for the log, take 'loss' out of its name.",
        )


def _untrained(subject: str, detail: str, fix: str) -> Finding:
    return problem(Severity.WARNING, Code.PARAMETER_UNTRAINED, subject, detail, fix=fix)


def _modules(parameters: Collection[str]) -> str:
    return listing(dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in parameters), 4)
