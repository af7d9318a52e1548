"""Try advice before it is given, and look for the setting behind a failure."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Callable, Iterator, Mapping, Sequence

from mmguard.check.project import Experiment, Failure, Rehearsal
from mmguard.config.read import ABSENT
from mmguard.config.tree import changed, entries, keys_of, same, value_at
from mmguard.config.write import as_command, as_options, as_python
from mmguard.findings import Code, Finding, Fix, Severity, listing

SECONDS = 90  # for all trials of a check
_MOST_TRIALS, _MOST_STEPS = 80, 5  # of one search
_MOST_RIVALS = 12  # changes that are tried at one step, once one gets further


class Trials:
    """Runs experiments again on changed copies of the config.

    Args:
        rules: The checks that need neither data nor a model. No fix may add an error to those.
        suspects: Gives the changes that may end a failure, the likeliest first.
    """

    def __init__(
        self,
        rehearsal: Rehearsal,
        rules: Experiment,
        suspects: Callable[[Rehearsal, Failure], Iterator[Fix]],
    ) -> None:
        self._rehearsal = rehearsal
        self._rules = rules
        self._suspects = suspects
        self._seconds_left = float(SECONDS)
        self._trials_left = 0

    def confirm(self, found: Finding, others: Sequence[Finding], check: Experiment) -> Finding:
        """Keep the first of its fixes with which ``check`` passes. It has also found ``others``."""
        known = _errors([found, *others])
        for fix in found.config_fixes:
            outcome = self._run(fix.changes, check)
            if isinstance(outcome, list):
                remains = any(_is_like(item, found) for item in outcome)
                if not remains and _errors(outcome) <= known:
                    return found.with_config_fixes([fix._replace(tested=True)])
            if outcome is None:
                return found.with_config_fixes((fix,))
        tried = "The likeliest change to the config was tried, and is not enough by itself."
        return (
            replace(found, details=(*found.details, tried)).with_config_fixes(())
            if found.config_fixes
            else found
        )

    def explain(self, failure: Failure, check: Experiment) -> Finding:
        if failure.problem.code is Code.METRIC_FILE:  # whose cause is known
            return self.confirm(failure.problem, [], check)
        self._trials_left = _MOST_TRIALS
        fixes: list[Fix] = []
        with suppress(Exception):  # settings of an unexpected form must not hide the failure
            fixes = self._search(failure, check, [])
        if not fixes:
            named = _paths_in(failure.text, self._rehearsal) or failure.problem.location.settings
            return untried(failure).at(settings=named)
        for fix in fixes[:-1]:  # one that only moved the error may not be needed
            rest = [other for other in fixes if other is not fix]
            fixes = rest if _passes(self._run(_merged(rest), check)) else fixes
        # A diagnosis has only guessed at what the trials have now shown.
        hint = "" if failure.problem.facts.blame else failure.problem.advice
        words = hint, *(fix.advice for fix in fixes)
        advice = " ".join(dict.fromkeys(re.split(r"(?<=\.) +", " ".join(words).strip())))
        changes = _merged(fixes)
        found = failure.problem.at(
            settings=tuple(changes) if len(changes) < 5 else failure.problem.location.settings
        )
        return found.with_config_fixes([Fix(advice, changes, tested=True)])

    def _search(self, failure: Failure, check: Experiment, taken: list[Fix]) -> list[Fix]:
        """First look for one change that is enough. Else go on from those that get further."""
        further: list[tuple[Failure, Fix]] = []
        seen: list[dict[str, Any]] = []
        start = self._rehearsal.changed(_merged(taken))
        for fix in self._suspects(start, failure):
            if self._trials_left <= 0 or (further and len(seen) >= _MOST_RIVALS):
                break
            is_new = any(not same(value_at(start.config, k), v) for k, v in fix.changes.items())
            if is_new and not any(same(dict(fix.changes), other) for other in seen):
                seen.append(dict(fix.changes))
                self._trials_left -= 1
                outcome = self._run(_merged([*taken, fix]), check)
                if _passes(outcome):
                    return [*taken, fix]
                if isinstance(outcome, Failure) and outcome.depth > failure.depth:
                    further.append((outcome, fix))
        further.sort(key=lambda item: item[0].depth, reverse=True)
        for outcome, fix in further[:2] if len(taken) < _MOST_STEPS else ():
            fixes = self._search(outcome, check, [*taken, fix])
            if fixes:
                return fixes
        return []

    def _run(self, changes: Mapping[str, Any], check: Experiment) -> list[Finding] | Failure | None:
        """Return None if the trial tells nothing."""
        if self._seconds_left <= 0:
            return None
        began, original = time.monotonic(), self._rehearsal
        original.progress(f"Trying {listing(changes, 2)}", 0, 0)
        try:
            trial = original.changed(mirrored(original, changes))
            before, after = _errors(list(self._rules(original))), list(self._rules(trial))
            new = [item for item in after if _errors([item]) - before]
            return new or list(check(trial))
        except Failure as failure:
            return failure
        except Exception:  # it was skipped, or the change makes no sense in this config
            return None
        finally:
            self._seconds_left -= time.monotonic() - began


def untried(failure: Failure) -> Finding:
    found = failure.problem
    is_hint = found.advice and not (found.config_fixes or found.facts.blame)
    return found.with_advice(f"Probably: {found.advice}") if is_hint else found


def mirrored(rehearsal: Rehearsal, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Change the test split too, where it has the same value as the validation split."""
    config, both = rehearsal.config, dict(changes)
    for val, test in rehearsal.setup.dialect.twin_keys:
        for path, value in changes.items():
            twin = path.replace(val, test, 1)
            if path.startswith(val) and value_at(config, test) not in (ABSENT, None):
                parents = (value_at(config, key.rpartition(".")[0] or key) for key in (path, twin))
                is_alike = same(value_at(config, path), value_at(config, twin))
                if is_alike and (value_at(config, path) is not ABSENT or same(*parents)):
                    both.setdefault(twin, value)
    return both


def with_paste(rehearsal: Rehearsal, found: Finding) -> Finding:
    """Write its first fix out: as options where they can say it, and else as lines of a config."""
    config, setup, file = rehearsal.config, rehearsal.setup, rehearsal.file
    known = setup.dialect.known_keys if config else ()
    fixes = [
        fix for fix in found.config_fixes if all(keys_of(key)[0] in known for key in fix.changes)
    ]
    if not fixes:
        return found.with_config_fixes(())
    changes = mirrored(rehearsal, fixes[0].changes)
    options = as_options(changes)
    try:
        is_exact = same(setup.with_options(config, options), changed(config, changes))
    except Exception:  # the framework's parser refuses them
        is_exact = False
    own = file.own if file.path else config
    paste = as_command(options) if is_exact else as_python(changes, config, own, file.base)
    advice = fixes[0].advice or found.advice
    return replace(found, fixes=(Fix(advice, changes, fixes[0].tested, tuple(paste)),))


def _paths_in(text: str, rehearsal: Rehearsal) -> tuple[str, ...]:
    """Return the settings whose value is a path that an error mentions."""
    settings = entries(
        {key: rehearsal.config.get(key) for key in rehearsal.setup.dialect.known_keys}
    )
    paths = ((key, value) for key, _, value in settings if isinstance(value, str))
    return tuple(key for key, value in paths if "/" in value[1:] and value in text)


def _merged(fixes: Sequence[Fix]) -> dict[str, Any]:
    return {key: value for fix in fixes for key, value in fix.changes.items()}


def _passes(outcome: object) -> bool:
    return isinstance(outcome, list) and not _errors(outcome)


def _errors(problems: Sequence[Finding]) -> set[Code]:
    return {item.code for item in problems if item.severity is Severity.ERROR}


def _is_like(item: Finding, found: Finding) -> bool:
    is_as_bad = item.severity is not Severity.NOTE or found.severity is Severity.NOTE
    here, there = set(item.location.settings), set(found.location.settings)
    is_there = here & there or not (here or there)
    return item.code is found.code and is_as_bad and bool(is_there)
