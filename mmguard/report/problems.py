"""A finding that is known before training, with its severity and all its cases."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from mmguard.findings import Action, Code, Finding
from mmguard.report.cases import Case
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


class Fix(NamedTuple):
    """New values for a config, by key path. ``advice`` says them in words, if it must be said."""

    changes: Mapping[str, Any]
    advice: str = ""


@dataclass(frozen=True)
class Problem(Finding):
    """A finding that is known before training, with all its cases.

    Its ``action`` is what the hook will do on meeting such a case, and NONE if it never sees one.

    Attributes:
        count: How many boxes, images or settings are hit.
        splits: Which of train, val and test.
        settings: The key paths in the config to change.
        cases: Each annotation, image or line that is hit, where those are what it is about.
        fixes: Changes that may remove it, the likeliest first. Only the first is shown.
        tried: Whether the check has run again with that one, and passed.
        paste: That one as the user can paste it.
        box_format: An annotation file and the format that its boxes seem to have, for --box-format.
    """

    severity: Severity = Severity.WARNING
    count: int = 1
    splits: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    figures: tuple[Figure, ...] = field(default=(), compare=False)
    cases: Sequence[Case] = field(default=(), compare=False)
    fixes: tuple[Fix, ...] = field(default=(), compare=False)
    tried: bool = False
    paste: tuple[str, ...] = ()
    box_format: tuple[str, str] | None = None

    @property
    def advice(self) -> list[str]:
        """Sentences, and indented lines to paste."""
        words, *example = self.fix.split("\n")
        lines = [*filter(None, [words]), *(f"    {line}" for line in example)]
        if self.paste:
            is_option = self.paste[0].startswith("--")
            how = "this" if is_option else "this at the end of the config"
            lines.append(
                f"Tried: it passes with {how}:" if self.tried else f"Probably {how} fixes it:"
            )
        return lines + [f"    {line}" for line in self.paste]

    @classmethod
    def of(cls, finding: Finding, severity: Severity) -> Problem:
        values = {item.name: getattr(finding, item.name) for item in fields(Finding)}
        return cls(**values, severity=severity)


def problem(severity: Severity, code: Code, subject: str, *details: str, **more: Any) -> Problem:
    action = more.pop("action", Action.NONE)
    more["fixes"] = tuple(fix for fix in more.get("fixes", ()) if fix.changes)
    return Problem(code, action, subject, tuple(filter(None, details)), severity=severity, **more)


def first_cases(cases: Sequence[Case]) -> list[str]:
    return examples((case.text for case in cases), len(cases))


def examples(texts: Iterable[str], count: int) -> list[str]:
    """Return the first few of ``count`` cases. ``texts`` is not read any further."""
    shown = [text for _, text in zip(range(MAX_EXAMPLES), texts)]
    return shown + [f"And {count - len(shown):,} more."] * (count > len(shown))
