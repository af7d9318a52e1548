"""The parts of an explanation's text, and how they are printed."""

from __future__ import annotations

import textwrap
from typing import Iterator, NamedTuple, Sequence

from mmguard.errors.catalogue import UNKNOWN
from mmguard.findings import Finding, listing
from mmguard.report.text import printable

_WIDTH = 100
_CAUSES = 3  # without -v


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


def with_code(text: str) -> Iterator[Paragraph]:
    """The lines after the first are code."""
    sentence, *code = text.split("\n")
    yield Paragraph(sentence)
    yield from (Paragraph(line, "      ", "code") for line in code)


def details(finding: Finding) -> Iterator[Paragraph]:
    for detail in finding.details:
        yield from with_code(detail)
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
            yield from with_code(fix.advice)
            given.add(fix.advice)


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
