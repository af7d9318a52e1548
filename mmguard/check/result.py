"""What a check before training found: the problems, and what becomes of the data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Collection, Iterable, Mapping, NamedTuple

from mmguard.findings import Code, Finding, Fix, Severity, counted, listing
from mmguard.report.cases import dump_case
from mmguard.report.problems import advice_lines

FORMAT_VERSION = 1


class DropReason(NamedTuple):
    reason: str
    images: int
    boxes: int


class DatasetSummary(NamedTuple):
    """What one annotation file holds, and why some of it is not used."""

    splits: tuple[str, ...]
    file: str
    images: int
    boxes: int
    drops: tuple[DropReason, ...]

    @property
    def images_left(self) -> int:
        return self.images - sum(drop.images for drop in self.drops)

    @property
    def boxes_left(self) -> int:
        return self.boxes - sum(drop.boxes for drop in self.drops)


@dataclass
class Review:
    """All that one check found. ``steps`` says what was done, and what was not.

    Problems whose code is ``ignored`` are kept until ``close``, as others may follow from them.
    """

    config: str = ""
    problems: list[Finding] = field(default_factory=list)
    summaries: list[DatasetSummary] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    ignored: Collection[str] = ()
    overview: Any = None  # what only the page shows
    _skipped: dict[str, list[str]] = field(default_factory=dict)

    def skip(self, title: str, reason: str) -> None:
        """Say that something was not checked, in one line with all that has the same reason."""
        titles = self._skipped.setdefault(reason, [])
        before = f"Not checked: {listing(titles, 12)}, as {reason}."
        titles.append(title)
        index = self.steps.index(before) if before in self.steps else len(self.steps)
        self.steps[index : index + 1] = [f"Not checked: {listing(titles, 12)}, as {reason}."]

    def add(self, problems: Iterable[Finding], split: str = "") -> None:
        """Keep the worst first and causes together. What several splits share is kept once."""
        for new in problems:
            new = new.at(splits=(split,)) if split else new
            twin = next((old for old in self.problems if _gist(old) == _gist(new)), None)
            if twin:
                self.problems.remove(twin)
                splits = _union(twin.location.splits, new.location.splits)
                settings = _union(twin.location.settings, new.location.settings)
                worse = min(twin, new, key=_rank).with_config_fixes(_both(twin, new))
                new = worse.at(splits=splits, settings=settings)
            self.problems.append(new)
        self.problems.sort(key=_rank)

    def close(self) -> None:
        """Leave out what is ignored, and say so."""
        hidden = [item for item in self.problems if item.code.value in self.ignored]
        self.problems = sorted((item for item in self.problems if item not in hidden), key=_rank)
        if hidden:
            codes = listing(dict.fromkeys(item.code.value for item in hidden), 12)
            self.steps.append(f"Ignored {counted(len(hidden), 'finding')}: {codes}.")

    def enter(self, summary: DatasetSummary) -> None:
        for index, old in enumerate(self.summaries):
            if old[1:] == summary[1:] and "train" not in old.splits:
                self.summaries[index] = old._replace(splits=_union(old.splits, summary.splits))
                return
        self.summaries.append(summary)

    def share(self, split: str, twin: str, settings: Mapping[str, str]) -> None:
        """Say that what holds for ``split`` holds for ``twin``, at the settings that match."""
        for index, item in enumerate(self.problems):
            if split in item.location.splits:
                more = tuple(settings[name] for name in item.location.settings if name in settings)
                self.problems[index] = item.at(
                    splits=(*item.location.splits, twin), settings=item.location.settings + more
                )
        for index, summary in enumerate(self.summaries):
            if split in summary.splits:
                self.summaries[index] = summary._replace(splits=(*summary.splits, twin))

    def count(self, severity: Severity) -> int:
        return sum(item.severity is severity for item in self.problems)

    def passes(self, strict: bool) -> bool:
        return not (self.count(Severity.ERROR) or (strict and self.count(Severity.WARNING)))

    def dump(self, strict: bool) -> dict[str, Any]:
        """Return it in JSON types."""
        return {
            "format": FORMAT_VERSION,
            "config": self.config,
            "passed": self.passes(strict),
            "counts": {severity.value: self.count(severity) for severity in Severity},
            "findings": list(map(_dump_finding, self.problems)),
            "data": [
                {
                    "splits": summary.splits,
                    "file": summary.file,
                    "images": summary.images,
                    "boxes": summary.boxes,
                    "losses": [drop._asdict() for drop in summary.drops],
                    "images_left": summary.images_left,
                    "boxes_left": summary.boxes_left,
                }
                for summary in self.summaries
            ],
            "steps": self.steps,
        }


def _dump_finding(item: Finding) -> dict[str, Any]:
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
    }


# Causes come before what may follow from them.
_FIRST = [Code.FILE_UNREADABLE, Code.FILE_ENCODING, Code.ANNOTATION_FORM, Code.CLASS_LIST]
_FIRST += [Code.CLASS_NAMES, Code.ID_TYPE, Code.BOX_FORMAT]
_ORDER = list(dict.fromkeys([*_FIRST, *Code]))


def _rank(item: Finding) -> tuple[int, int]:
    return list(Severity).index(item.severity), _ORDER.index(item.code)


def _gist(item: Finding) -> tuple[Any, ...]:
    return item.code, item.subject, item.details[:1]


def _both(one: Finding, other: Finding) -> tuple[Fix, ...]:
    if one.is_tested != other.is_tested or not (one.config_fixes and other.config_fixes):
        better = max(one, other, key=lambda item: (item.is_tested, bool(item.config_fixes)))
        return better.config_fixes
    first, second = one.config_fixes[0], other.config_fixes[0]
    return (first._replace(changes={**first.changes, **second.changes}),)


def _union(one: tuple[str, ...], other: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one + other))
