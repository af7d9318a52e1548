"""What a check before training found: the problems, and what becomes of the data."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from mmguard.findings import Action, Code, Finding
from mmguard.report.pictures import Outline

FORMAT_VERSION = 1
MOST_EXAMPLES, MOST_EXHIBITS, MOST_FILES = 3, 6, 1000


class Severity(str, Enum):
    """From the worst to the least. The values are public."""

    ERROR = "error"  # the run would fail, or its result would be wrong
    WARNING = "warning"  # it survives this, with the hook
    NOTE = "note"  # often meant


class Exhibit(NamedTuple):
    """An image or a point cloud to show, with its boxes. It is only loaded for the page."""

    file: str
    size: tuple[float, float]  # as annotated
    outlines: Sequence[Outline]
    rotates: bool = True  # whether the pipeline follows EXIF
    point_columns: int = 0  # 0 for an image


@dataclass(frozen=True)
class Problem(Finding):
    """A finding that is known before training, with all its cases.

    Its ``action`` is what the hook will do on meeting such a case, and NONE if it never sees one.

    Attributes:
        count: How many boxes, images or settings are hit.
        splits: Which of train, val and test.
        settings: The places in the config to change.
    """

    severity: Severity = Severity.WARNING
    count: int = 1
    splits: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    exhibits: tuple[Exhibit, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, finding: Finding, severity: Severity) -> Problem:
        values = {item.name: getattr(finding, item.name) for item in fields(Finding)}
        return cls(**values, severity=severity)


def problem(severity: Severity, code: Code, subject: str, *details: str, **more: Any) -> Problem:
    action = more.pop("action", Action.NONE)
    return Problem(code, action, subject, tuple(filter(None, details)), severity=severity, **more)


def examples(texts: Iterable[str], count: int) -> list[str]:
    """Give the first few of ``count`` cases. ``texts`` is not read any further."""
    shown = [text for _, text in zip(range(MOST_EXAMPLES), texts)]
    return shown + [f"And {count - len(shown):,} more."] * (count > len(shown))


class Loss(NamedTuple):
    reason: str
    images: int
    boxes: int


class Account(NamedTuple):
    """What one annotation file holds, and why some of it is not used."""

    splits: tuple[str, ...]
    file: str
    images: int
    boxes: int
    losses: tuple[Loss, ...]

    @property
    def images_left(self) -> int:
        return self.images - sum(loss.images for loss in self.losses)

    @property
    def boxes_left(self) -> int:
        return self.boxes - sum(loss.boxes for loss in self.losses)


@dataclass
class Review:
    """All that one check found. ``steps`` says what was done, and what was not."""

    config: str = ""
    problems: list[Problem] = field(default_factory=list)
    accounts: list[Account] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)

    def add(self, problems: Iterable[Problem], split: str = "") -> None:
        """Keep the worst first and causes together. What several splits share is kept once."""
        for new in problems:
            new = replace(new, splits=(split,)) if split else new
            twin = next((old for old in self.problems if _gist(old) == _gist(new)), None)
            if twin:
                self.problems.remove(twin)
                new = replace(
                    min(twin, new, key=_rank),
                    splits=_union(twin.splits, new.splits),
                    settings=_union(twin.settings, new.settings),
                )
            self.problems.append(new)
        self.problems.sort(key=_rank)

    def enter(self, account: Account) -> None:
        for place, old in enumerate(self.accounts):
            if old[1:] == account[1:] and "train" not in old.splits:
                self.accounts[place] = old._replace(splits=_union(old.splits, account.splits))
                return
        self.accounts.append(account)

    def share(self, split: str, twin: str, settings: Mapping[str, str]) -> None:
        """Say that what holds for ``split`` holds for ``twin``, at the settings that match."""
        for place, item in enumerate(self.problems):
            if split in item.splits:
                more = tuple(settings[name] for name in item.settings if name in settings)
                self.problems[place] = replace(
                    item, splits=(*item.splits, twin), settings=item.settings + more
                )
        for place, account in enumerate(self.accounts):
            if split in account.splits:
                self.accounts[place] = account._replace(splits=(*account.splits, twin))

    def count(self, severity: Severity) -> int:
        return sum(item.severity is severity for item in self.problems)

    def passes(self, strict: bool) -> bool:
        return not (self.count(Severity.ERROR) or (strict and self.count(Severity.WARNING)))

    def dump(self, strict: bool) -> dict[str, Any]:
        """Give it in JSON types."""
        kept = "severity", "code", "subject", "count", "splits", "details", "settings", "fix"
        return {
            "format": FORMAT_VERSION,
            "config": self.config,
            "passed": self.passes(strict),
            "counts": {severity.value: self.count(severity) for severity in Severity},
            "findings": [
                {name: getattr(item, name) for name in (*kept, "files")} for item in self.problems
            ],
            "data": [
                {
                    **account._asdict(),
                    "losses": [loss._asdict() for loss in account.losses],
                    "images_left": account.images_left,
                    "boxes_left": account.boxes_left,
                }
                for account in self.accounts
            ],
            "steps": self.steps,
        }


# Causes come before what may follow from them.
_FIRST = [Code.FILE_UNREADABLE, Code.FILE_ENCODING, Code.ANNOTATION_FORM, Code.CLASS_LIST]
_FIRST += [Code.CLASS_NAMES, Code.ID_TYPE, Code.BOX_FORMAT]
_ORDER = list(dict.fromkeys([*_FIRST, *Code]))


def _rank(item: Problem) -> tuple[int, int]:
    return list(Severity).index(item.severity), _ORDER.index(item.code)


def _gist(item: Problem) -> tuple[Any, ...]:
    return item.code, item.subject, item.details[:1]


def _union(one: tuple[str, ...], other: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one + other))
