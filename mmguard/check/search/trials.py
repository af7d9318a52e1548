"""Try a fix before it is given, and search for the setting behind a failure."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Iterator, Mapping, Sequence

from mmguard.check.failures import Failure
from mmguard.check.project import Project
from mmguard.check.rules.weights import weights_load
from mmguard.check.runner import Needs, Outcome, all_checks, run_check, run_checks
from mmguard.check.search.clues import Clues
from mmguard.check.search.paste import mirrored
from mmguard.check.search.suspects import suspects
from mmguard.config.tree import entries, same, value_at
from mmguard.findings import Finding, Fix, Severity, listing

SECONDS = 90  # for all trials of a check
_REREAD_SECONDS = 15  # beyond which the annotations are not checked again to try a fix
_REREAD = Needs.ANNOTATIONS, Needs.DATASET
_MOST_TRIALS, _MOST_STEPS = 80, 5  # of one search
_MOST_RIVALS = 12  # changes that are tried at one step, once one gets further


class Trials:
    """Runs checks again, on changed copies of the config."""

    def __init__(self, project: Project, outcomes: Sequence[Outcome]) -> None:
        self._project, self._outcomes = project, outcomes
        self._seconds_left = float(SECONDS)
        self._trials_left = 0
        self._known_errors: set[str] | None = None

    def findings(self) -> Iterator[Finding]:
        """Return all findings. Each keeps only a fix that works, or that could not be tried."""
        on_data = [outcome for outcome in self._outcomes if outcome.check.needs in _REREAD]
        is_slow = sum(outcome.seconds for outcome in on_data) > _REREAD_SECONDS
        for outcome in self._outcomes:
            findings, needs = outcome.findings, outcome.check.needs
            peers = on_data if needs is Needs.ANNOTATIONS else [outcome]
            known = _errors([item for peer in peers for item in peer.all_findings])
            if not (needs is Needs.ANNOTATIONS and is_slow):
                findings = [self._confirm(item, outcome, known) for item in findings]
            if outcome.failure:
                findings = [*findings, self._explain(outcome.failure, outcome)]
            yield from map(self._project.with_test_split, findings) if needs.is_data else findings

    def _confirm(self, found: Finding, outcome: Outcome, known: set[str]) -> Finding:
        """Keep the first fix that removes the finding, and adds no error to the ``known`` ones."""
        if not found.config_fixes:
            return found
        for fix in found.config_fixes:
            trial = self._try(fix.changes, outcome)
            if trial is None:
                return found.with_config_fixes([fix])
            remains = any(_is_like(item, found) for item in trial.findings)
            if not (trial.failure or remains) and _errors(trial.findings) <= known:
                return found.with_config_fixes([fix._replace(tested=True)])
        tried = "The most likely change to the config was tested, but it does not fix this alone."
        return replace(found, details=(*found.details, tried)).with_config_fixes(())

    def _explain(self, failure: Failure, outcome: Outcome) -> Finding:
        found = failure.finding
        if found.config_fixes or not failure.scope:  # its cause is known
            return self._confirm(found, outcome, {found.code})
        self._trials_left = _MOST_TRIALS
        fixes: list[Fix] = []
        with suppress(Exception):  # settings of an unexpected form must not hide the failure
            fixes = self._search(failure, outcome, [])
        if not fixes:
            if found.advice and not found.facts.blame:
                found = found.with_advice(f"Probably: {found.advice}")
            return found.at(
                settings=_paths_in(failure.text, self._project) or found.location.settings
            )
        for fix in fixes[:-1]:  # one that only moved the error may not be needed
            rest = [other for other in fixes if other is not fix]
            if _passes(self._try(_merged(rest), outcome)):
                fixes = rest
        # A diagnosis has only guessed at what the trials have now shown.
        hint = "" if found.facts.blame else found.advice
        said = " ".join(filter(None, [hint, *(fix.advice for fix in fixes)]))
        advice = " ".join(dict.fromkeys(re.split(r"(?<=\.) ", said)))
        changes = _merged(fixes)
        if len(changes) < 5:
            found = found.at(settings=tuple(changes))
        return found.with_config_fixes([Fix(advice, changes, tested=True)])

    def _search(self, failure: Failure, outcome: Outcome, taken: list[Fix]) -> list[Fix]:
        """First look for one change that is enough. Else go on from those that get further."""
        further: list[tuple[Failure, Fix]] = []
        seen: list[dict[str, Any]] = []
        start = self._project.changed(_merged(taken))
        for fix in suspects(Clues(start, failure)):
            if self._trials_left <= 0 or (further and len(seen) >= _MOST_RIVALS):
                break
            is_new = any(not same(value_at(start.config, k), v) for k, v in fix.changes.items())
            if is_new and not any(same(dict(fix.changes), other) for other in seen):
                seen.append(dict(fix.changes))
                self._trials_left -= 1
                trial = self._try(_merged([*taken, fix]), outcome)
                if _passes(trial):
                    return [*taken, fix]
                if trial and trial.failure and trial.failure.depth > failure.depth:
                    further.append((trial.failure, fix))
        further.sort(key=lambda item: item[0].depth, reverse=True)
        if len(taken) < _MOST_STEPS:
            for later, fix in further[:2]:
                fixes = self._search(later, outcome, [*taken, fix])
                if fixes:
                    return fixes
        return []

    def _try(self, changes: Mapping[str, Any], outcome: Outcome) -> Outcome | None:
        """Run an outcome's check again with these changes. Return None if that tells nothing."""
        if self._seconds_left <= 0:
            return None
        began, project = time.monotonic(), self._project
        project.progress(f"Trying {listing(changes, 2)}", 0, 0)
        try:
            trial = self._run_again(project.changed(mirrored(project, changes)), outcome)
        except Exception:  # the change makes no sense in this config
            return None
        finally:
            self._seconds_left -= time.monotonic() - began
        return None if trial.reason_not_checked else trial

    def _run_again(self, trial: Project, outcome: Outcome) -> Outcome:
        item = outcome.check
        if self._known_errors is None:
            self._known_errors = _errors(check_without_data(self._project))
        new = [
            found for found in check_without_data(trial) if _errors([found]) - self._known_errors
        ]
        if new:
            return Outcome(item, outcome.split, new)
        if item.needs is Needs.ANNOTATIONS:  # a new class list must fit the other files too
            return Outcome(item, findings=_findings_of(replace(trial, quick=True), *_REREAD))
        if item.needs >= Needs.TARGETS and not trial.shares_model:
            run_check(trial, weights_load)
        return run_check(trial, item, outcome.split)


def check_without_data(project: Project) -> list[Finding]:
    """Run the checks that need nothing but the config. No fix may add an error to those."""
    return _findings_of(replace(project, reads_data=False), Needs.SETTINGS, Needs.ANNOTATIONS)


def _findings_of(project: Project, *needs: Needs) -> list[Finding]:
    for outcome in run_checks(project, all_checks(*needs)):
        if outcome.crash:
            raise outcome.crash
    return project.findings


def _passes(trial: Outcome | None) -> bool:
    return trial is not None and not (trial.failure or _errors(trial.findings))


def _paths_in(text: str, project: Project) -> tuple[str, ...]:
    """Return the settings whose value is a path that an error mentions."""
    settings = entries({key: project.config.get(key) for key in project.dialect.known_keys})
    paths = ((key, value) for key, _, value in settings if isinstance(value, str))
    return tuple(key for key, value in paths if "/" in value[1:] and value in text)


def _merged(fixes: Sequence[Fix]) -> dict[str, Any]:
    return {key: value for fix in fixes for key, value in fix.changes.items()}


def _errors(findings: Sequence[Finding]) -> set[str]:
    return {item.code for item in findings if item.severity is Severity.ERROR}


def _is_like(item: Finding, found: Finding) -> bool:
    is_as_bad = item.severity is not Severity.NOTE or found.severity is Severity.NOTE
    here, there = set(item.location.settings), set(found.location.settings)
    is_there = here & there or not (here or there)
    return item.code is found.code and is_as_bad and bool(is_there)
