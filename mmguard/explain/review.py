"""Put the findings of runs together, so that each problem is told once and with its effects."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Iterable, NamedTuple

from mmguard.errors.catalogue import Role
from mmguard.errors.clues import too_few_classes
from mmguard.errors.context import Context, Sign
from mmguard.errors.matching import unwrapped
from mmguard.explain import error_findings, health, hook_log, loss_findings
from mmguard.explain.causes import context_of
from mmguard.explain.failures import Failure, LoggedError
from mmguard.explain.health import UnhealthySteps
from mmguard.explain.loss_curve import LossCurve
from mmguard.explain.run import Run
from mmguard.findings import Code, Finding

MAX_FINDINGS = 100  # of each severity
_SHARED_LETTERS = 12  # letters of a message that a title must share with it
_NO_BOXES = "no-boxes"


@dataclass
class Review:
    """What the logs of some runs show.

    Attributes:
        collapses: Each collapse that a run ended in, also if ``errors`` has it only as a part of a
            crash or as a repeat.
        setting: The versions and settings of the first run with an error, or of the last run.
    """

    errors: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    collapses: list[Finding] = field(default_factory=list)
    unhealthy: list[UnhealthySteps] = field(default_factory=list)
    setting: str = ""


class _Problem(NamedTuple):
    """A finding with the failures that it covers. Those of the loss lines may have none."""

    finding: Finding
    failures: tuple[Failure, ...] = ()

    @property
    def errors(self) -> list[LoggedError]:
        return [error for failure in self.failures for error in failure.errors]

    @property
    def is_from_losses(self) -> bool:
        return self.finding.facts.error is None

    @property
    def identity(self) -> str:
        if not self.is_from_losses:
            return self.errors[0].identity
        # A jump and a fall of the loss have the same code.
        return self.finding.subject if self.finding.code == Code.COLLAPSE else self.finding.code

    @property
    def is_mention(self) -> bool:
        return not self.is_from_losses and all(failure.is_mention for failure in self.failures)

    @property
    def follows_divergence(self) -> bool:
        return not self.is_from_losses and _follows_divergence(self.failures[0])


def review(runs: Iterable[Run]) -> Review:
    result, run = Review(), None
    told: list[_Problem] = []
    for run in runs:
        crashed = any(_follows_divergence(one) for one in run.failures if not one.survived)
        curve = LossCurve(run.losses, run.last.settings.switch_epoch, crashed)
        context = context_of(run, curve)
        from_losses = list(loss_findings.loss_errors(run, curve, context))
        for one in _errors_of(run, curve, context, from_losses):
            _add_once(told, one)
            result.setting = result.setting or str(run.last.settings)
        result.collapses += [one for one in from_losses if one.code == Code.COLLAPSE]
        result.notes += [*loss_findings.loss_notes(run, curve), *error_findings.error_notes(run)]
        result.unhealthy += health.unhealthy_by_losses(run, curve)
        del result.collapses[MAX_FINDINGS:], result.notes[MAX_FINDINGS:]
    result.errors = [one.finding for one in told]
    if run:
        result.setting = result.setting or str(run.last.settings)
        early = None if told else loss_findings.early_score(run)
        if early:
            result.notes.append(early)
    return result


def _errors_of(
    run: Run, curve: LossCurve, context: Context, from_losses: list[Finding]
) -> list[_Problem]:
    """Return them in the order of the log."""
    found = [_Problem(finding) for finding in from_losses]
    for failure in run.failures:
        if not error_findings.matters(failure, run):
            continue
        finding = error_findings.failure_finding(failure, run, curve, context)
        before = (one for one in found if run.order_of(one.finding) <= run.order_of(finding))
        earlier = [one for one in before if one.is_from_losses and one.finding.code != _NO_BOXES]
        if _follows_divergence(failure):  # the loss lines that led to a crash are told with it
            details = (*finding.details, *(one.finding.details[0] for one in earlier))
            found = [one for one in found if not any(one is other for other in earlier)]
            found.append(_Problem(replace(finding, details=details), (failure,)))
            continue
        cause = _cause_of(failure, found, earlier, context)
        if cause:
            details = cause.finding.details + error_findings.follow_on_details(failure)
            both = _Problem(replace(cause.finding, details=details), (*cause.failures, failure))
            found = [both if one is cause else one for one in found]
        else:
            found.append(_Problem(finding, (failure,)))
    unloaded = error_findings.unloaded_head(run, context)
    if unloaded and not any(one.finding.code == unloaded.code for one in found):
        found.append(_Problem(unloaded))
    low_score = loss_findings.low_score(run, context)
    if low_score and not any(_explains_low_score(one) for one in found):
        found.append(_Problem(low_score))
    found.sort(key=lambda one: run.order_of(one.finding))
    # An empty validation ends no run, unless save_best then misses its key.
    kinds = (one.first.kind for one in run.failures if one.first.raised and not one.survived)
    if any(kind and not kind.has_cause("wrong-metric") for kind in kinds):
        found.sort(key=lambda one: one.finding.code == "no-detections")
    return found


def _follows_divergence(failure: Failure) -> bool:
    return bool(failure.first.kind and failure.first.kind.follows_divergence)


def _cause_of(
    failure: Failure, found: list[_Problem], earlier: list[_Problem], context: Context
) -> _Problem | None:
    """Return the finding that this failure only followed from."""
    first = failure.first
    if first.name == "no-detections" and found and found[0].finding.code == _NO_BOXES:
        return found[0]
    if first.is_guard_stop:
        may_follow_nan = bool(hook_log.NUMERIC_STOP.search(first.text))
    elif too_few_classes(context):  # that is a fault of its own
        may_follow_nan = False
    else:
        may_follow_nan = first.kind.may_follow_nan if first.kind else first.on_device
    if not may_follow_nan:
        return None
    crashes = [one for one in found if one.follows_divergence]
    if crashes:
        return crashes[-1]
    return earlier[-1] if earlier and Sign.COLLAPSED in context.signs else None


def _explains_low_score(found: _Problem) -> bool:
    if found.is_from_losses or found.finding.code in ("no-detections", "checkpoint"):
        return True
    kind = found.errors[0].kind
    if not kind or kind.role is not Role.FIRST:
        return False
    return kind.has_cause("diverged") or kind.has_cause("bad-inputs")


def _add_once(told: list[_Problem], new: _Problem) -> None:
    """A mention of an error, as in a report's title, gives way to the error itself."""
    told[:] = [known for known in told if not _only_mentions(known, new)]
    for index, known in enumerate(told):
        if _only_mentions(new, known):
            return
        is_quoted_again = known.is_mention and new.is_mention and _quotes(new, known)
        if is_quoted_again or known.identity == new.identity:
            repeats = [*(known.finding.facts.repeats or ()), new.finding.location.line]
            finding = known.finding.with_facts(repeats=repeats[:MAX_FINDINGS])
            told[index] = known._replace(finding=finding)
            return
    if len(told) < MAX_FINDINGS:
        told.append(new)


def _only_mentions(title: _Problem, other: _Problem) -> bool:
    if not title.is_mention or other.is_mention:
        return False
    identities = {other.identity, *(error.identity for error in other.errors)}
    if title.identity in identities or _quotes(title, other):
        return True
    role = title.errors[0].role
    is_assertion = bool(other.errors) and _letters(other.errors[0]).startswith("assertion")
    return role is Role.ECHO or (role in (Role.ASSERTED, Role.GPU) and is_assertion)


def _quotes(title: _Problem, other: _Problem) -> bool:
    """A title may cut the message short, or go on after it."""
    mine = _letters(title.errors[0])
    pairs = (sorted((mine, _letters(error)), key=len) for error in other.errors)
    return any(len(short) >= _SHARED_LETTERS and long.startswith(short) for short, long in pairs)


def _letters(error: LoggedError) -> str:
    return re.sub(r"[\W\d_]+", "", unwrapped(error.text)).lower()
