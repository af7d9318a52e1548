"""What a check is, and the one loop that runs checks: for the command, a trial and the hook.

A check is a function with ``@check`` in a module of ``rules/``. It takes a ``Project``, and yields
its findings. It may raise ``Failure`` where the run would raise, or ``Skipped``.
"""

from __future__ import annotations

import pkgutil
import time
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import lru_cache, wraps
from importlib import import_module
from typing import Callable, Iterable, Iterator, Sequence

import numpy as np

from mmguard.boundary import is_from_signal
from mmguard.check.failures import Failure, reason_of
from mmguard.check.project import Annotations, Project
from mmguard.check.result import merged
from mmguard.config.dialects import SPLITS
from mmguard.config.rules import RULES
from mmguard.config.rules.base import Rule
from mmguard.data.table import Table
from mmguard.findings import Code, Finding, Severity
from mmguard.integrations.mmdet.framework import Skipped

ERRORS_FIRST = "the errors must be fixed first"
# Errors that leave the data and the model usable.
_HARMLESS_TO_EXPERIMENTS = {Code.HOOK_OPTION, Code.METRIC_FILE}


class Needs(IntEnum):
    """The most expensive thing that a check uses. Checks run in this order."""

    SETTINGS = auto()
    ANNOTATIONS = auto()
    IMAGES = auto()
    DATASET = auto()
    MODEL = auto()
    SCHEDULE = auto()
    TARGETS = auto()  # the masks or labels of all samples
    SAMPLES = auto()

    @property
    def is_data(self) -> bool:
        return Needs.ANNOTATIONS <= self <= Needs.DATASET


@dataclass(frozen=True, eq=False)
class Check:
    """A function that looks for one kind of mistake.

    Attributes:
        title: What it checks, to follow "Not checked:". ``{}`` stands for the split.
        code: If given, the function's docstring is this code's section in docs/findings.md.
        splits: If given, it runs once for each of these, and takes the split as an argument.
        after: Checks that run first.
        requires: A check that must have run to its end, on the same split.
    """

    function: Callable[..., Iterable[Finding]]
    title: str
    needs: Needs
    code: Code | None = None
    splits: Sequence[str] = ()
    after: Sequence[Check] = ()
    requires: Check | None = None

    @property
    def position(self) -> tuple[int, ...]:
        earlier = [*self.after, self.requires] if self.requires else self.after
        return max([(self.needs,), *((*other.position, 0) for other in earlier)])


def check(
    title: str,
    needs: Needs,
    code: Code | None = None,
    *,
    splits: Sequence[str] = (),
    after: Sequence[Check] = (),
    requires: Check | None = None,
) -> Callable[[Callable[..., Iterable[Finding]]], Check]:
    return lambda function: Check(function, title, needs, code, splits, after, requires)


def for_each_dataset(
    function: Callable[[Project, Annotations], Iterable[Finding]],
) -> Callable[[Project], Iterator[Finding]]:
    """Apply a function to each dataset below the wrappers, and give its findings their split."""

    @wraps(function)
    def apply(project: Project) -> Iterator[Finding]:
        for part in project.annotations():
            with np.errstate(all="ignore"):
                findings = list(function(project, part))
            yield from (finding.at(splits=(part.source.split,)) for finding in findings)

    return apply


def for_each_table(
    function: Callable[[Project, Table], Iterable[Finding]],
) -> Callable[[Project], Iterator[Finding]]:
    """The same for the datasets whose annotations could be read."""

    @wraps(function)
    def apply(project: Project, part: Annotations) -> Iterable[Finding]:
        return function(project, part.table) if part.table else ()

    return for_each_dataset(apply)


@dataclass
class Outcome:
    """What came of one check on one split. ``error`` is what ended it early, if anything."""

    check: Check
    split: str = ""
    findings: list[Finding] = field(default_factory=list)
    error: Exception | None = None
    seconds: float = 0

    @property
    def title(self) -> str:
        return self.check.title.format(self.split)

    @property
    def failure(self) -> Failure | None:
        return self.error if isinstance(self.error, Failure) else None

    @property
    def all_findings(self) -> list[Finding]:
        return [*self.findings, self.failure.finding] if self.failure else self.findings

    @property
    def crash(self) -> Exception | None:
        """An unexpected error in a check that runs none of the user's code."""
        is_expected = isinstance(self.error, (Skipped, Failure))
        return None if is_expected or self.check.needs > Needs.DATASET else self.error

    @property
    def reason_not_checked(self) -> str:
        return reason_of(self.error) if self.error and not self.failure else ""


def all_checks(*needs: Needs) -> list[Check]:
    """Return the checks that need one of these, or else all."""
    return [item for item in _discover() if item.needs in needs or not needs]


def run_checks(project: Project, checks: Iterable[Check]) -> Iterator[Outcome]:
    """Run checks in the order of their needs. Each can see what the earlier ones have found."""
    outcomes: list[Outcome] = []
    for item in sorted(checks, key=lambda item: item.position):
        splits = [s for s in project.checked_splits() if s in item.splits] if item.splits else [""]
        for split in splits:
            required = (o for o in outcomes if (o.check, o.split) == (item.requires, split))
            unmet = next((outcome for outcome in required if outcome.error), None)
            if item.needs >= Needs.SCHEDULE and split in project.held_back:
                project.omit(f"the {split} experiments", ERRORS_FIRST)
                continue
            if unmet:
                outcome = Outcome(
                    item, split, error=Skipped(unmet.reason_not_checked or ERRORS_FIRST)
                )
            else:
                outcome = run_check(project, item, split)
            # An input that several checks share fails for each of them. Report that once.
            if outcome.failure and any(outcome.error is other.error for other in outcomes):
                outcome.error = Skipped(outcome.failure.finding.subject)
            outcomes.append(outcome)
            if outcome.reason_not_checked:
                project.omit(outcome.title, outcome.reason_not_checked)
            project.findings += outcome.all_findings
            project.hold_back(_spoiled_splits(outcome))
            yield outcome


def run_check(project: Project, item: Check, split: str = "") -> Outcome:
    """Turn whatever happens into an ``Outcome``."""
    outcome, began = Outcome(item, split), time.monotonic()
    try:
        for finding in item.function(project, split) if split else item.function(project):
            outcome.findings.append(finding)
    except Exception as error:  # the user's code and files are not always what mmguard expects
        if is_from_signal(error):
            raise
        outcome.error = error
    outcome.findings, outcome.seconds = merged(outcome.findings), time.monotonic() - began
    return outcome


def _spoiled_splits(outcome: Outcome) -> Iterator[str]:
    """Experiments on wrong data or settings would only repeat the error, and less clearly."""
    if outcome.check.needs <= Needs.DATASET or outcome.check.needs is Needs.TARGETS:
        for finding in outcome.all_findings:
            if finding.severity is Severity.ERROR and finding.code not in _HARMLESS_TO_EXPERIMENTS:
                yield from finding.location.splits or SPLITS


@lru_cache(maxsize=None)
def _discover() -> list[Check]:
    package = import_module("mmguard.check.rules")
    names = (f"{package.__name__}.{item.name}" for item in pkgutil.iter_modules(package.__path__))
    members = (member for name in names for member in vars(import_module(name)).values())
    found = dict.fromkeys(member for member in members if isinstance(member, Check))
    return [*(_on_settings(function, code) for function, code in RULES.items()), *found]


def _on_settings(function: Rule, code: Code | None) -> Check:
    @wraps(function)
    def apply(project: Project) -> Iterable[Finding]:
        return function(project.settings())

    return Check(apply, "the config", Needs.SETTINGS, code)
