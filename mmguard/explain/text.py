"""An explanation as text: its parts, how they are printed, and those for a single log."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Iterator, NamedTuple, Sequence

from mmguard.errors.catalogue import UNKNOWN
from mmguard.explain.review import MAX_FINDINGS
from mmguard.findings import Finding, counted, listing
from mmguard.report.text import printable

if TYPE_CHECKING:
    from mmguard.explain.explanation import Explanation

_WIDTH = 100
_IN_FULL, _IN_BRIEF = 3, 8  # errors, without -v
_CAUSES = _NOTES = 3


class Paragraph(NamedTuple):
    """A part of a section.

    Attributes:
        lead: What its first line begins with, indentation included.
        style: "text" is wrapped. A "path" is not, as it may have spaces; nor is "code", which is
            to be copied; nor is a "link", which names the report of the cause's incident.
    """

    text: str
    lead: str = "  "
    style: str = "text"


class Section(NamedTuple):
    title: str
    paragraphs: Sequence[Paragraph]


def render(summary: str, sections: Sequence[Section]) -> str:
    """Control characters never reach the terminal."""
    lines = _wrapped(Paragraph(summary, ""))
    for title, paragraphs in sections:
        lines += ["", *_wrapped(Paragraph(title, ""))]
        for paragraph in paragraphs:
            lines += _wrapped(paragraph)
    return "\n".join(lines)


def log_summary(result: Explanation) -> str:
    count, run = len(result.review.errors), result.run
    if count:
        return f"Found {counted(count, 'problem')}{' or more' if count == MAX_FINDINGS else ''}."
    if result.loss_lines:
        end = f", up to {run.losses[-1].position}" if run.losses else ""
        return f"Found nothing wrong in {counted(result.loss_lines, 'loss line')}{end}."
    if run.score is not None:
        return f"Found no error, and no loss line. The last mAP is {run.score:.3g}."
    return "Found no error, and no loss line either. Is this all of the run's output?"


def log_sections(result: Explanation, verbose: bool) -> list[Section]:
    errors, notes = result.review.errors, result.review.notes
    in_full = len(errors) if verbose else _IN_FULL
    given: set[str] = set()
    sections = [
        Section(_title(error), [*details(error), *causes(error, given, verbose)])
        for error in errors[:in_full]
    ]
    brief = [f"{_title(one)} {_gist(one)}" for one in errors[in_full : in_full + _IN_BRIEF]]
    if errors[in_full + _IN_BRIEF :]:
        brief.append(f"-v shows {len(errors) - in_full - _IN_BRIEF} more.")
    sections.append(Section("Other problems", [Paragraph(line) for line in brief]))
    shown = notes if verbose else notes[:_NOTES]
    closing = [f"Note: {note.subject}" for note in shown]
    if len(notes) > len(closing):
        closing.append(f"-v shows {counted(len(notes) - len(closing), 'more note')}.")
    if result.loss_lines and not errors:
        closing.append("If the run crashed, give its console output. A runner logs no traceback.")
    if verbose and result.review.setting:
        closing.append(f"The log shows {result.review.setting}.")
    sections += [Section("", [Paragraph(line, "")]) for line in closing]
    return [section for section in sections if section.paragraphs]


def details(finding: Finding) -> Iterator[Paragraph]:
    for detail in finding.details:
        sentence, *source = detail.split("\n")
        yield Paragraph(sentence)
        yield from (Paragraph(line, "      ", "code") for line in source)
    repeats = [f"{line:,}" for line in finding.facts.repeats or ()]
    if repeats:
        noun = "lines" if repeats[1:] else "line"
        yield Paragraph(f"It happens again at {noun} {listing(repeats, 3)}.")


def causes(finding: Finding, given: set[str], verbose: bool) -> Iterator[Paragraph]:
    """``given`` collects the advice that was printed, which is not printed again."""
    likely = [fix for fix in finding.fixes if fix.cause]
    if likely and finding.code == UNKNOWN:
        yield Paragraph("Errors there usually have these causes:")
    elif likely:
        yield Paragraph("Likely causes, in order:" if likely[1:] else "Likely cause:")
    shown = likely if verbose else likely[:_CAUSES]
    for number, fix in enumerate(shown, 1):
        yield Paragraph(fix.cause, f"  {number}. ")
        if fix.evidence:
            yield Paragraph(" ".join(fix.evidence[:3]), "     Seen: ")
        if fix.advice not in given:
            yield Paragraph(fix.advice, "     Next: ")
        given.add(fix.advice)
    for fix in finding.fixes:
        if not fix.cause and fix.advice not in given:
            yield Paragraph(fix.advice)
            given.add(fix.advice)


def _title(finding: Finding) -> str:
    return f"Line {finding.location.line:,}: {finding.subject}."


def _gist(finding: Finding) -> str:
    if finding.code != UNKNOWN and finding.fixes and finding.fixes[0].cause:
        return f"Most likely cause: {finding.fixes[0].cause}"
    return finding.details[0]


def _wrapped(paragraph: Paragraph) -> list[str]:
    """Paths and names stay whole, so that they can be copied."""
    text, lead = printable(paragraph.text), paragraph.lead
    if paragraph.style != "text":
        return [lead + text]
    hanging = len(lead) + 2 if lead.isspace() else len(lead)
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )
