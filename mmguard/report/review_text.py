"""A check's result as people read it in a terminal."""

from __future__ import annotations

import re
from typing import Iterator

from mmguard.findings import Action, Finding, counted, listing
from mmguard.report.review import Account, Problem, Review, Severity

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def render_review(review: Review, strict: bool) -> str:
    blocks = []
    for item, after in zip(review.problems, [*review.problems[1:], None]):
        title = f"{item.severity.value} [{item.code.value}]"
        lines = [f"{title} {', '.join(item.splits)}: " * bool(item.splits) or f"{title} "]
        lines = [lines[0] + item.subject, *details(item)]
        if item.fix and not (after and (after.code, after.fix) == (item.code, item.fix)):
            lines.append(item.fix.replace("\n", "\n      "))
        blocks.append("\n  ".join(lines))
    blocks += ["\n".join(_table(account)) for account in review.accounts]
    blocks.append("\n".join([*review.steps, f"{review.config}: {verdict(review, strict)}"]))
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], "\n\n".join(blocks))


def as_finding(item: Problem) -> Finding:
    """Give it for a run's log and findings file."""
    facts = {"count": item.count, "severity": item.severity.value, "splits": list(item.splits)}
    fix = item.fix.replace("\n", " ")
    return Finding(
        item.code, Action.NONE, item.subject, tuple(details(item)), fix, item.files, (), facts
    )


def details(item: Problem) -> list[str]:
    lines = list(item.details)
    if item.batch:
        lines.append(f"The batch held {listing(item.batch)}.")
    if item.settings:
        lines.append(f"In the config: {listing(item.settings, 6)}.")
    return lines


def verdict(review: Review, strict: bool) -> str:
    counts = [counted(review.count(kind), kind.value) for kind in Severity if review.count(kind)]
    fails_on_warnings = not review.passes(strict) and review.passes(strict=False)
    return (listing(counts) or "nothing found") + ", which fails with --strict" * fails_on_warnings


def account_rows(account: Account) -> list[tuple[str, str, str]]:
    """Give images, boxes and a label: for the file, for each loss, and for what is left."""
    end = "reach training" if "train" in account.splits else "are loaded"
    return [
        (f"{account.images:,}", f"{account.boxes:,}", "are in the file"),
        *(
            (f"-{images:,}" * bool(images), f"-{boxes:,}" * bool(boxes), reason)
            for reason, images, boxes in account.losses
        ),
        (f"{account.images_left:,}", f"{account.boxes_left:,}", end),
    ]


def _table(account: Account) -> Iterator[str]:
    title = f"{', '.join(account.splits)}: {account.file}"
    if not account.losses:
        boxes = counted(account.boxes, "box", "boxes")
        yield f"{title}\n  {counted(account.images, 'image')} and {boxes}; nothing is left out"
        return
    yield title
    for images, boxes, label in [("images", "boxes", ""), *account_rows(account)]:
        yield f"{images:>10}{boxes:>11}  {label}".rstrip()
