"""A check's result as people read it in a terminal."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from mmguard.check.result import DatasetSummary, Review
from mmguard.findings import Action, Facts, Finding, Location, Severity, advise, counted, listing
from mmguard.report.problems import advice_lines
from mmguard.report.text import printable


def render_review(review: Review, strict: bool) -> str:
    blocks = []
    for item, after in zip(review.problems, [*review.problems[1:], None]):
        title = f"{item.severity.value} [{item.code.value}]"
        lines = [
            f"{title} {', '.join(item.location.splits)}: " * bool(item.location.splits)
            or f"{title} "
        ]
        lines = [lines[0] + item.subject, *details(item)]
        if not (after and (after.code, advice_lines(after)) == (item.code, advice_lines(item))):
            lines += advice_lines(item)
        blocks.append([lines[0], *(f"  {line}" for line in lines[1:])])
    blocks += [list(_table(summary)) for summary in review.summaries]
    blocks.append([*review.steps, f"{review.config}: {verdict(review, strict)}"])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def as_finding(item: Finding) -> Finding:
    """Return it for a run's log and findings file."""
    facts = Facts(count=item.count, severity=item.severity.value, splits=list(item.location.splits))
    fix, *rest = advice_lines(item.with_advice(item.advice.replace("\n", " "))) or [""]
    found = Finding(
        item.code,
        Action.NONE,
        item.subject,
        tuple(details(item)),
        advise(fix),
        Location(item.location.files),
    )
    return replace(found, facts=facts, evidence=tuple(rest))


def details(item: Finding) -> list[str]:
    lines = list(item.details)
    if item.location.batch:
        lines.append(f"The batch held {listing(item.location.batch)}.")
    if item.location.settings:
        lines.append(f"In the config: {listing(item.location.settings, 6)}.")
    return lines


def verdict(review: Review, strict: bool) -> str:
    counts = [counted(review.count(kind), kind.value) for kind in Severity if review.count(kind)]
    fails_on_warnings = not review.passes(strict) and review.passes(strict=False)
    return (listing(counts) or "nothing found") + ", which fails with --strict" * fails_on_warnings


def summary_rows(summary: DatasetSummary) -> list[tuple[str, str, str]]:
    """Return images, boxes and a label: for the file, for each reason, and for what is left."""
    end = "reach training" if "train" in summary.splits else "are loaded"
    return [
        (f"{summary.images:,}", f"{summary.boxes:,}", "are in the file"),
        *(
            (f"-{images:,}" * bool(images), f"-{boxes:,}" * bool(boxes), reason)
            for reason, images, boxes in summary.drops
        ),
        (f"{summary.images_left:,}", f"{summary.boxes_left:,}", end),
    ]


def _table(summary: DatasetSummary) -> Iterator[str]:
    title = f"{', '.join(summary.splits)}: {summary.file}"
    yield title
    if not summary.drops:
        boxes = counted(summary.boxes, "box", "boxes")
        yield f"  {counted(summary.images, 'image')} and {boxes}; nothing is left out"
        return
    for images, boxes, label in [("images", "boxes", ""), *summary_rows(summary)]:
        yield f"{images:>10}{boxes:>11}  {label}".rstrip()
