"""Say what a series of faults had in common, when there were too many to go on."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from mmguard.findings import (
    BEYOND_CHANCE,
    NUMERIC_CODES,
    Action,
    Code,
    Finding,
    counted,
    listing,
    name_ranks,
)

_BEYOND_CHANCE_ON_ONE_RANK = 6
_CONCLUSIVE = ("data", "weights", "precision", "set-up", "model")  # as a diagnosis's blame
SET_UP_FIX = "Check the preprocessor's std for a 0, the loss settings and the loaded weights."


class Progress(NamedTuple):
    """How far the run had come."""

    ever_stepped: bool
    rate: float | None
    sound_checkpoint: str | None  # the latest that was written while the numbers were sound


def explain_limit(overdraft: str, faults: Sequence[Finding], progress: Progress) -> Finding:
    """Describe the stop. ``faults`` are those that used up the budget, oldest first."""
    kinds = Counter(fault.code for fault in faults).most_common()
    commonest = kinds[0][0]
    numeric = commonest in NUMERIC_CODES
    alike = [f for f in faults if f.code is commonest or (numeric and f.code in NUMERIC_CODES)]
    latest = alike[-1]
    details = [
        f"{overdraft}.",
        f"The faults: {listing((f'{code.value} ({n})' for code, n in kinds), 8)}.",
    ]
    if ranks := sorted({rank for fault in alike for rank in fault.ranks}):
        details.append(f"They were on {name_ranks(ranks)}.")
    diagnosed = [fault for fault in alike if fault.facts.get("blame") in _CONCLUSIVE]
    facts: dict[str, Any] = {"codes": {code.value: n for code, n in kinds}}
    for fault in (*alike, *diagnosed):
        facts.update(
            {k: fault.facts[k] for k in ("blame", "birth", "incident") if k in fault.facts}
        )
    files: tuple[str, ...]
    diverged = False
    if commonest in (Code.LOSS_SCALE, Code.OUT_OF_MEMORY):
        files, fix = (), latest.fix
        details += ["The latest:", *(f"  {line}" for line in latest.details)]
    elif diagnosed and not (len(ranks) == 1 and diagnosed[-1].facts["blame"] != "data"):
        blamed = diagnosed if diagnosed[-1].files else ()
        files = tuple(dict.fromkeys(file for fault in blamed for file in fault.files))
        fix, lines = diagnosed[-1].fix, (f"  {line}" for line in diagnosed[-1].details)
        details += [*_shared_facts(alike), "The latest that was run again:", *lines]
        diverged = diagnosed[-1].facts["blame"] in ("weights", "model")
    elif numeric:
        distinct = len({frozenset(fault.batch) for fault in alike})
        files = _shared(fault.batch for fault in alike) if distinct >= BEYOND_CHANCE else ()
        cause, fix = _numeric_cause(files, progress)
        diverged = progress.ever_stepped and not files
        if len(ranks) == 1 and len(alike) >= _BEYOND_CHANCE_ON_ONE_RANK and not files:
            cause = "The other ranks have the same weights, so those are probably not the cause."
            fix = f"Check the device of rank {ranks[0]} for faults, and its share of the data."
            diverged = False
        details += [*_shared_facts(alike), cause, f"The latest: {' '.join(latest.details)}"]
    else:
        files = tuple(dict.fromkeys(file for fault in alike for file in fault.files))
        details += [*_shared_place(files), *_shared_facts(alike)]
        details += [f"The latest, {latest.subject}:", *(f"  {line}" for line in latest.details)]
        fix = latest.fix
        if commonest is Code.BOX_CLIPPED:
            fix = "The pipeline leaves no boxes to learn from. Check its crops and shifts."
        elif not progress.ever_stepped and len(files) > 1:
            details.append("No batch has been sound yet, so the cause is probably in the config.")
    return Finding(
        Code.SKIP_LIMIT,
        Action.STOP,
        "the limit of what may be skipped",
        tuple(details),
        fix,
        files,
        facts={**facts, "diverged": diverged},
    )


def divergence_fix(progress: Progress) -> str:
    now = "" if progress.rate is None else f" (now {progress.rate:.3g})"
    checkpoint = progress.sound_checkpoint or "an earlier checkpoint"
    return (
        f"Lower the learning rate{now}, lengthen the warm-up or set clip_grad, and start from "
        f"{checkpoint} with load_from. A resume would bring the old rate back."
    )


def _numeric_cause(shared_files: Sequence[str], progress: Progress) -> tuple[str, str]:
    if not progress.ever_stepped:
        return (
            "No iteration has succeeded yet, so the cause is probably the set-up, not a file.",
            SET_UP_FIX,
        )
    if shared_files:
        return (
            f"Each of these batches held {listing(shared_files)}, which is probably the cause.",
            "Inspect that file and its annotation.",
        )
    return (
        "The batches passed the data checks and no one file stands out, so the weights have "
        "probably diverged.",
        divergence_fix(progress),
    )


def _shared_place(files: Sequence[str]) -> Iterator[str]:
    if len(files) == 1:
        yield f"All point at {files[0]}."
    elif files:
        folder = os.path.dirname(os.path.commonprefix(list(files)))
        yield f"They point at {counted(len(files), 'file')}{f' in {folder}' if folder else ''}."


def _shared_facts(faults: Sequence[Finding]) -> Iterator[str]:
    if terms := _shared(fault.facts.get("terms", ()) for fault in faults):
        yield f"Not finite each time: {listing(terms)}."
    if labels := _shared(fault.facts.get("labels", ()) for fault in faults):
        yield f"Out of range each time: label {listing(labels)}."
    failures = {(fault.facts.get("transform"), fault.facts.get("error")) for fault in faults}
    transform, error = failures.pop()
    if transform and not failures:
        yield f"Each time, {transform} raised {error}."


def _shared(groups: Iterable[Sequence[str]]) -> tuple[str, ...]:
    first, *others = groups
    return tuple(item for item in dict.fromkeys(first) if all(item in other for other in others))
