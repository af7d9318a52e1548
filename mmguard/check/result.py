"""What a check found, as text for a terminal and as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Collection, Iterable, Iterator

from mmguard.data.summary import DatasetSummary
from mmguard.findings import Code, Finding, Severity, counted, listing
from mmguard.report.cases import dump_case
from mmguard.report.problems import advice_lines
from mmguard.report.text import printable

if TYPE_CHECKING:
    from mmguard.check.page.overview import Overview

FORMAT_VERSION = 1
# Causes come before what may follow from them.
_FIRST = Code.FILE_UNREADABLE, Code.FILE_ENCODING, Code.ANNOTATION_FORM, Code.CLASS_LIST
_ORDER = list(dict.fromkeys([*_FIRST, Code.CLASS_NAMES, Code.ID_TYPE, Code.BOX_FORMAT, *Code]))


@dataclass(repr=False)
class Result:
    """Printing it gives what ``mmguard check`` prints.

    Attributes:
        findings: The worst first.
        summaries: What happens to the images and boxes of each annotation file.
        measured: What was done and measured, a sentence each.
        omitted: What was not checked or was ignored, a sentence each.
        ignored: The codes that are left out.
        overview: What only the page shows.
    """

    config: str = ""
    findings: list[Finding] = field(default_factory=list)
    summaries: list[DatasetSummary] = field(default_factory=list)
    measured: list[str] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)
    ignored: Collection[str] = ()
    strict: bool = False
    verbose: bool = False
    overview: Overview | None = None

    @property
    def passed(self) -> bool:
        return not (self.count(Severity.ERROR) or (self.strict and self.count(Severity.WARNING)))

    @property
    def steps(self) -> list[str]:
        return self.measured + self.omitted

    @property
    def verdict(self) -> str:
        counts = listing(
            counted(self.count(kind), kind.value) for kind in Severity if self.count(kind)
        )
        if not (self.passed or self.count(Severity.ERROR)):
            return f"{counts}, which fails with --strict"
        is_partial = any(line.startswith("Not checked") for line in self.omitted)
        return counts or f"no problems found{' in what was checked' if is_partial else ''}"

    def count(self, severity: Severity) -> int:
        return sum(item.severity is severity for item in self.findings)

    def dump(self) -> dict[str, Any]:
        """Return it in JSON types."""
        return {
            "format": FORMAT_VERSION,
            "config": self.config,
            "passed": self.passed,
            "counts": {severity.value: self.count(severity) for severity in Severity},
            "findings": list(map(_dump_finding, self.findings)),
            "data": list(map(_dump_summary, self.summaries)),
            "steps": self.steps,
        }

    def blocks(self) -> Iterator[list[str]]:
        """Return the paragraphs of the text. Empty ones are not printed."""
        advice = [(item.code, advice_lines(item)) for item in self.findings]
        for item, own, following in zip_longest(self.findings, advice, advice[1:]):
            splits = f"{', '.join(item.location.splits)}: " if item.location.splits else ""
            lines = details(item) if own == following else details(item) + own[1]
            yield [
                f"{item.severity.value} [{item.code}] {splits}{item.subject}",
                *(f"  {line}" for line in lines),
            ]
        for summary in self.summaries:
            if summary.drops or self.verbose:
                yield list(_table(summary))
        yield [*(self.steps if self.verbose else self.omitted), f"{self.config}: {self.verdict}"]

    def __repr__(self) -> str:
        return "\n\n".join("\n".join(map(printable, block)) for block in self.blocks() if block)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Put the worst first. What several splits share is kept once."""
    kept: dict[object, Finding] = {}
    for new in findings:
        gist = new.code, new.subject, new.details[:1]
        old = kept.pop(gist, None)
        kept[gist] = _joined(old, new) if old else new
    return sorted(kept.values(), key=_rank)


def details(item: Finding) -> list[str]:
    lines = list(item.details)
    if item.location.batch:
        lines.append(f"The batch held {listing(item.location.batch)}.")
    if item.location.settings:
        lines.append(f"In the config: {listing(item.location.settings, 6)}.")
    return lines


def summary_rows(summary: DatasetSummary) -> list[tuple[str, str, str]]:
    """Return images, boxes and a label: for the file, for each reason, and for what is left."""

    def minus(count: int) -> str:
        return f"-{count:,}" if count else ""

    end = "reach training" if "train" in summary.splits else "are loaded"
    return [
        (f"{summary.images:,}", f"{summary.boxes:,}", "are in the file"),
        *((minus(drop.images), minus(drop.boxes), drop.reason) for drop in summary.drops),
        (f"{summary.images_left:,}", f"{summary.boxes_left:,}", end),
    ]


def _table(summary: DatasetSummary) -> Iterator[str]:
    yield f"{', '.join(summary.splits)}: {summary.file}"
    if summary.drops:
        for images, boxes, label in [("images", "boxes", ""), *summary_rows(summary)]:
            yield f"{images:>10}{boxes:>11}  {label}".rstrip()
    else:
        boxes = counted(summary.boxes, "box", "boxes")
        yield f"  {counted(summary.images, 'image')} and {boxes}; nothing is left out"


def _dump_summary(summary: DatasetSummary) -> dict[str, Any]:
    return {
        "splits": summary.splits,
        "file": summary.file,
        "images": summary.images,
        "boxes": summary.boxes,
        "losses": [dict(reason=d.reason, images=d.images, boxes=d.boxes) for d in summary.drops],
        "images_left": summary.images_left,
        "boxes_left": summary.boxes_left,
    }


def _dump_finding(item: Finding) -> dict[str, Any]:
    pairs = item.facts.pairs
    return {
        "severity": item.severity,
        "code": item.code,
        "subject": item.subject,
        "count": item.count,
        "splits": item.location.splits,
        "details": item.details,
        "settings": item.location.settings,
        "fix": "\n".join(advice_lines(item)),
        "tried": item.is_tested,
        "paste": "\n".join(item.fixes[0].paste if item.fixes else ()),
        "files": item.location.files,
        "cases": list(map(dump_case, item.cases)),
        **({"pairs": [dict(val=val, train=train) for val, train in pairs]} if pairs else {}),
    }


def _rank(item: Finding) -> tuple[int, int]:
    return list(Severity).index(item.severity), _ORDER.index(item.code)


def _joined(one: Finding, other: Finding) -> Finding:
    fixes = max(one, other, key=lambda item: (item.is_tested, bool(item.config_fixes))).config_fixes
    if one.is_tested == other.is_tested and one.config_fixes and other.config_fixes:
        fixes = (fixes[0]._replace(changes={**fixes[0].changes, **other.config_fixes[0].changes}),)
    return (
        min(one, other, key=_rank)
        .with_config_fixes(fixes)
        .at(
            splits=tuple(dict.fromkeys(one.location.splits + other.location.splits)),
            settings=tuple(dict.fromkeys(one.location.settings + other.location.settings)),
        )
    )
