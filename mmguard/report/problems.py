"""A finding that is known before training, with its severity and all its cases."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, Iterable, NamedTuple, Sequence

from mmguard.findings import Action, Code, Finding
from mmguard.report.pictures import Outline

MAX_EXAMPLES, MAX_FIGURES, MAX_FILES = 3, 6, 1000


class Severity(str, Enum):
    """From the worst to the least. The values are public."""

    ERROR = "error"  # the run would fail, or its result would be wrong
    WARNING = "warning"  # it survives this, with the hook
    NOTE = "note"  # often meant


class Figure(NamedTuple):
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
        settings: The key paths in the config to change.
    """

    severity: Severity = Severity.WARNING
    count: int = 1
    splits: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    figures: tuple[Figure, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, finding: Finding, severity: Severity) -> Problem:
        values = {item.name: getattr(finding, item.name) for item in fields(Finding)}
        return cls(**values, severity=severity)


def problem(severity: Severity, code: Code, subject: str, *details: str, **more: Any) -> Problem:
    action = more.pop("action", Action.NONE)
    return Problem(code, action, subject, tuple(filter(None, details)), severity=severity, **more)


def examples(texts: Iterable[str], count: int) -> list[str]:
    """Return the first few of ``count`` cases. ``texts`` is not read any further."""
    shown = [text for _, text in zip(range(MAX_EXAMPLES), texts)]
    return shown + [f"And {count - len(shown):,} more."] * (count > len(shown))
