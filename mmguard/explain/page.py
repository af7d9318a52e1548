"""An explanation as one HTML page."""

from __future__ import annotations

import os
from itertools import groupby
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence
from urllib.parse import quote

from mmguard.explain import hook_log
from mmguard.explain.charts import run_charts
from mmguard.explain.explanation import Explanation, FolderExplanation
from mmguard.explain.records import FindingRecord
from mmguard.explain.text import Paragraph
from mmguard.report.page import render_page
from mmguard.report.text import REPORT, printable

_ROWS = 50  # findings of one code


class Row(NamedTuple):
    """A finding of the hook. ``link`` leads from the page to that of its incident."""

    code: str
    lines: Sequence[str]
    link: str


def as_page(result: Explanation, page: Path) -> str:
    """``page`` is where it will be saved."""
    values: dict[str, Any] = dict(how="log", cause=None, incidents=[], counts=[])
    good = None
    if isinstance(result, FolderExplanation):
        good = result.checkpoints.good
        records = (record for start in result.run.starts for record in start.findings)
        incidents = {record.incident: record for record in records if record.incident}
        values.update(
            how=result.ending.how,
            cause=result.cause and _row(result.cause, page),
            incidents=[_row(record, page) for record in incidents.values()],
            counts=[
                (count, [_row(record, page) for record in count.records[:_ROWS]])
                for count in result.counts.by_code
            ],
        )
    return render_page(
        "run.html",
        name=printable(result.name),
        passed=result.passed,
        heading=result.summary,
        sections=[(title, _blocks(parts)) for title, parts in result.sections(verbose=True)],
        charts=run_charts(result.run, result.unhealthy, good.step if good else None),
        **values,
    )


def _blocks(paragraphs: Sequence[Paragraph]) -> Iterator[tuple[str, str]]:
    """Return each block's style and text. Lines of code that follow each other are one block."""
    for style, alike in groupby(paragraphs, lambda paragraph: paragraph.style):
        texts = [printable(paragraph.lead.lstrip() + paragraph.text) for paragraph in alike]
        if style == "code":
            yield style, "\n".join(texts)
        else:
            yield from ((style, text) for text in texts)


def _row(record: FindingRecord, page: Path) -> Row:
    link = ""
    if record.incident:
        path = os.path.relpath((record.incident / REPORT).resolve(), page.resolve().parent)
        link = quote(os.fsencode(path.replace(os.sep, "/")))
    lines = [printable(line) for line in hook_log.without_paths(record.lines)]
    return Row(record.code, lines or [""], link)
