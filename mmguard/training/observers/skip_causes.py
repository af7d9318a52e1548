"""Say what a series of faults had in common, when there were too many to go on."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from typing import Callable, Iterable, Iterator, Sequence

from mmguard.advice import Advice, RunProgress
from mmguard.diagnosis.verdict import has_own_fix
from mmguard.findings import (
    BEYOND_CHANCE,
    NUMERIC_CODES,
    Action,
    Blame,
    Code,
    Facts,
    Finding,
    Fix,
    advise,
    counted,
    listing,
    name_ranks,
)

_BEYOND_CHANCE_ON_ONE_RANK = 6
_CONCLUSIVE = Blame.DATA, Blame.WEIGHTS, Blame.PRECISION, Blame.SET_UP, Blame.MODEL
_GIST = 2  # details of a diagnosis: the cause, and the operation


def explain_limit(
    exceeded: str,
    faults: Sequence[Finding],
    told: Finding | None,
    progress: RunProgress,
    advice: Advice,
    remedy_for_weights: Callable[[], Fix],
) -> Finding:
    """Describe the stop. ``faults`` are those that used up the budget, oldest first.

    ``told`` is a diagnosis of their cause that the log has in full already.
    """
    stop = Finding(Code.SKIP_LIMIT, Action.STOP, "the limit of skipped batches", (f"{exceeded}.",))
    if not faults:
        return stop.with_facts(codes={}, diverged=False)
    kinds = Counter(fault.code for fault in faults).most_common()
    commonest = kinds[0][0]
    numeric = commonest in NUMERIC_CODES
    alike = [f for f in faults if f.code is commonest or (numeric and f.code in NUMERIC_CODES)]
    latest = alike[-1]
    counts = f"{exceeded}. The faults: {listing((f'{code} ({n})' for code, n in kinds), 8)}."
    ranks = sorted({rank for fault in alike for rank in fault.location.ranks})
    counts += f" They were on {name_ranks(ranks)}." if ranks else ""
    evidence = [counts]
    diagnosed = [fault for fault in alike if fault.facts.blame in _CONCLUSIVE]
    diagnosed += [told] if told and numeric else []
    in_each_batch: tuple[str, ...] = ()
    if len({frozenset(fault.location.batch) for fault in alike}) >= BEYOND_CHANCE:
        in_each_batch = _shared(fault.location.batch for fault in alike)
    if progress.ever_stepped and not (diagnosed or in_each_batch):
        diagnosed = [fault for fault in alike if has_own_fix(fault)]
    facts = Facts(codes={str(code): n for code, n in kinds})
    for own in (fault.facts for fault in (*alike, *diagnosed)):
        facts = Facts(
            blame=own.blame,
            nan_origin=own.nan_origin,
            incident=own.incident,
            replay_needs=own.replay_needs,
        ).over(facts)
    files: tuple[str, ...] = ()
    diverged = False
    if commonest in (Code.LOSS_SCALE, Code.OUT_OF_MEMORY):
        fixes = latest.fixes
        details, evidence = [counts, *latest.details], []
    elif diagnosed and not (len(ranks) == 1 and diagnosed[-1].facts.blame is not Blame.DATA):
        chosen = diagnosed[-1]
        blamed = diagnosed if chosen.location.files else ()
        files = tuple(dict.fromkeys(file for fault in blamed for file in fault.location.files))
        fixes, details = chosen.fixes, list(chosen.details[: _GIST if chosen is told else None])
        evidence += [] if chosen is told else [*_shared_facts(alike), *chosen.evidence]
        diverged = chosen.facts.blame in (Blame.WEIGHTS, Blame.MODEL)
    elif numeric:
        files = in_each_batch
        diverged = progress.ever_stepped and not files
        if len(ranks) == 1 and len(alike) >= _BEYOND_CHANCE_ON_ONE_RANK and not files:
            cause = "The other ranks have the same weights, so those are probably not the cause."
            fix = f"Check the device of rank {ranks[0]} for faults, and its share of the data."
            fixes = advise(fix)
            diverged = False
        else:
            found = _numeric_cause(files, progress, advice, remedy_for_weights)
            cause, fixes = found.cause, (found,)
        details = [cause]
        evidence += [*_shared_facts(alike), f"The latest: {' '.join(latest.details)}"]
    else:
        files = tuple(dict.fromkeys(file for fault in alike for file in fault.location.files))
        details = [*_shared_folder(files), *_shared_facts(alike)]
        details += [f"The latest, {latest.subject}:", *(f"  {line}" for line in latest.details)]
        fixes = latest.fixes
        if not progress.ever_stepped and len(files) > 1:
            details.append("No batch has been valid yet, so the cause is probably in the config.")
    facts = replace(facts, diverged=diverged)
    stop = replace(stop, details=tuple(details), fixes=fixes, facts=facts, evidence=tuple(evidence))
    return stop.at(files=files)


def _numeric_cause(
    shared_files: Sequence[str],
    progress: RunProgress,
    advice: Advice,
    remedy_for_weights: Callable[[], Fix],
) -> Fix:
    if not progress.ever_stepped:
        cause = "No iteration has succeeded yet, so the cause is probably the set-up, not a file."
        return Fix(advice.check_setup, cause=cause)
    if shared_files:
        cause = f"Each of these batches held {listing(shared_files)}, which is probably the cause."
        return Fix("Inspect that file and its annotation.", cause=cause)
    found = remedy_for_weights()
    weights = "The batches passed the data checks and no one file stands out, so the weights have"
    return found._replace(cause=f"{weights} probably diverged. {found.cause}".strip())


def _shared_folder(files: Sequence[str]) -> Iterator[str]:
    if len(files) == 1:
        yield f"The same file failed each time: {files[0]}."
    elif files:
        folder = os.path.dirname(os.path.commonprefix(list(files)))
        yield f"{counted(len(files), 'file')}{f' in {folder}' if folder else ''} failed."


def _shared_facts(faults: Sequence[Finding]) -> Iterator[str]:
    terms = _shared(fault.facts.terms or () for fault in faults)
    if terms:
        yield f"These terms were not finite each time: {listing(terms)}."
    labels = _shared(fault.facts.labels or () for fault in faults)
    if labels:
        yield f"Out of range each time: label {listing(labels)}."
    failures = {(fault.facts.transform, fault.facts.error) for fault in faults}
    transform, error = failures.pop()
    if transform and not failures:
        yield f"Each time, {transform} raised {error}."


def _shared(groups: Iterable[Sequence[str]]) -> tuple[str, ...]:
    first, *others = groups
    return tuple(item for item in dict.fromkeys(first) if all(item in other for other in others))
