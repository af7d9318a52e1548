"""Make the findings that are known before training, and word their advice."""

from __future__ import annotations

from itertools import islice
from typing import Any, Iterable, Sequence

from mmguard.findings import (
    Action,
    Case,
    Code,
    Facts,
    Figure,
    Finding,
    Fix,
    Location,
    Severity,
    advise,
)

MAX_EXAMPLES, MAX_FIGURES, MAX_FILES = 3, 6, 1000


def problem(
    severity: Severity,
    code: Code,
    subject: str,
    *details: str,
    fix: str = "",
    fixes: Iterable[Fix] = (),
    action: Action = Action.NONE,
    files: tuple[str, ...] = (),
    splits: tuple[str, ...] = (),
    settings: tuple[str, ...] = (),
    facts: Facts = Facts(),
    count: int = 1,
    cases: Sequence[Case] = (),
    figures: tuple[Figure, ...] = (),
) -> Finding:
    """``fix`` is the advice in words. ``fixes`` are changes to the config that may remove it."""
    return Finding(
        code,
        action,
        subject,
        tuple(filter(None, details)),
        (*advise(fix), *(each for each in fixes if each.changes)),
        Location(files, splits=splits, settings=settings),
        facts,
        severity=severity,
        count=count,
        cases=cases,
        figures=figures,
    )


def problem_in(
    cases: Sequence[Case], severity: Severity, code: Code, subject: str, *details: str, **more: Any
) -> Finding:
    """Make a finding that counts its cases, and shows the first few."""
    more.setdefault("count", len(cases))
    return problem(severity, code, subject, *first_cases(cases), *details, cases=cases, **more)


def advice_lines(finding: Finding) -> list[str]:
    """Return sentences, and indented lines to paste."""
    fix = finding.fixes[0] if finding.fixes else Fix()
    words, *example = fix.advice.split("\n")
    lines = [*filter(None, [words]), *(f"    {line}" for line in example)]
    if fix.paste:
        claim = "This change fixes it (tested)." if fix.tested else "This change probably fixes it."
        place = "the command" if fix.paste[0].startswith("--") else "the end of the config"
        lines.append(f"{claim} Add it to {place}:")
    return lines + [f"    {line}" for line in fix.paste]


def first_cases(cases: Sequence[Case]) -> list[str]:
    return examples((case.text for case in cases), len(cases))


def examples(texts: Iterable[str], count: int) -> list[str]:
    """Return the first few of ``count`` cases. ``texts`` is not read any further."""
    shown = list(islice(texts, MAX_EXAMPLES))
    return [*shown, f"And {count - len(shown):,} more."] if count > len(shown) else shown
