"""An explanation as one HTML page, with charts of the whole run and of what happened in it."""

from __future__ import annotations

import os
from itertools import groupby
from math import nan
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple, Sequence
from urllib.parse import quote

from mmguard.explain import hook_log
from mmguard.explain.explanation import Explanation, FolderExplanation
from mmguard.explain.health import NEAR_ZERO, Harm, UnhealthySteps
from mmguard.explain.records import FindingRecord, incident_histories
from mmguard.explain.run import Run
from mmguard.explain.start import LossLine
from mmguard.explain.text import Paragraph
from mmguard.findings import Action
from mmguard.report.charts import AMBER, GREEN, GREY, PURPLE, RED, Chart, Marks, Series, line_chart
from mmguard.report.page import render_page
from mmguard.report.text import REPORT, printable

_ROWS = 50  # findings of one code
_MAX_LINES = 7
_FROM_INCIDENTS = "only the iterations that its incidents keep"
_COLLAPSES = (Harm.COLLAPSE, Harm.EXPLOSION, Harm.DIVERGENCE, Harm.GRADIENT)


class Row(NamedTuple):
    """A finding of the hook. ``link`` leads from the page to that of its incident."""

    code: str
    lines: Sequence[str]
    link: str


def as_page(result: Explanation, page: Path) -> str:
    """``page`` is where it will be saved."""
    values: dict[str, object] = dict(how="log", cause=None, incidents=[], counts=[])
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
        tag="" if not result.passed else "warning" if result.outcome.caveat else "good",
        classes=[(printable(name), ap) for name, ap in result.outcome.classes],
        near_zero=NEAR_ZERO,
        heading=result.summary,
        sections=[(title, _blocks(parts)) for title, parts in result.sections(verbose=True)],
        charts=_charts(result.run, result.unhealthy, good.step if good else None),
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


def _charts(run: Run, unhealthy: Sequence[UnhealthySteps], good: int | None) -> list[Chart]:
    """``good`` is the step of the last good checkpoint."""
    ends = [start.reached.step for start in run.starts if start.reached]
    span = run.starts[0].first_step, max(ends, default=0)
    marks = list(_marks(run, unhealthy, good, span[1]))
    terms = _series([(line.step, line.terms) for line in run.losses])
    norms = _series([(line.step, _norms(line)) for line in run.losses])
    charts = {
        "mAP": _series(list(_main_scores(run))),
        "Loss": [Series("loss", _totals(run.losses)), *_undone_by_resumes(run)],
        "Loss terms": terms if terms[1:] else [],
        "Gradient norm": norms or [_norms_of_incidents(run)],
        "Learning rate": list(_learning_rates(run.losses)),
    }
    from_incidents = set() if run.last.log else set(charts)
    if not norms:
        from_incidents.add("Gradient norm")
    return [
        line_chart(
            title,
            series,
            marks,
            x_label="iteration",
            x_range=span,
            log=False if title == "mAP" else None,
            from_zero=True,
            note=_FROM_INCIDENTS if title in from_incidents else "",
            height=260 if title == "Loss" else 190,
        )
        for title, series in charts.items()
        if any(line.points for line in series)
    ]


def _marks(
    run: Run, unhealthy: Sequence[UnhealthySteps], good: int | None, last: int
) -> Iterator[Marks]:
    def steps(action: Action) -> list[int]:
        return [one.step for one in run.records if one.action is action and one.position]

    yield Marks("skipped", steps(Action.SKIP), AMBER)
    yield Marks("collapse", (), RED, _spans((u for u in unhealthy if u.harm in _COLLAPSES), last))
    yield Marks("undone", (), PURPLE, _spans((u for u in unhealthy if u.harm is Harm.UNDONE), last))
    yield Marks("loss not finite", [line.step for line in run.losses if not line.is_finite], RED)
    yield Marks("rollback", steps(Action.ROLLBACK), PURPLE)
    yield Marks("stop", steps(Action.STOP), RED)
    yield Marks("resume", [start.first_step for start in run.starts if start.resumed], GREY)
    yield Marks("last good checkpoint", [good] if good else [], GREEN)


def _spans(unhealthy: Iterable[UnhealthySteps], last: int) -> list[tuple[float, float]]:
    """Join those that overlap."""
    spans: list[tuple[float, float]] = []
    for first, end, _ in unhealthy:
        if spans and first <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(spans[-1][1], min(end, last))
        else:
            spans.append((first, min(end, last)))
    return spans


def _series(rows: Sequence[tuple[int, dict[str, float]]]) -> list[Series]:
    """Return one for each name. The decoder layers of a DETR repeat its terms, and come last."""
    names = sorted(dict.fromkeys(name for _, row in rows for name in row), key=lambda n: "." in n)
    return [
        Series(name, [(step, row[name]) for step, row in rows if name in row])
        for name in names[:_MAX_LINES]
    ]


def _totals(lines: Iterable[LossLine]) -> list[tuple[float, float]]:
    points: list[tuple[float, float]] = []
    for line in lines:
        total = line.values.get("total_loss", line.total if line.terms else nan)
        points.append((line.step, line.values.get("loss", total)))
    return points


def _undone_by_resumes(run: Run) -> Iterator[Series]:
    for start in run.starts:
        undone = [line for line in start.losses if line.step > run.limits[start]]
        if undone:
            yield Series("before a resume", _totals(undone), faint=True)


def _norms(line: LossLine) -> dict[str, float]:
    return {name: value for name, value in line.values.items() if "grad_norm" in name}


def _norms_of_incidents(run: Run) -> Series:
    """A runner logs the norm only if it clips. Between two incidents, the line may have a gap."""
    norms: dict[int, float] = {}
    for rows in incident_histories(run.records):
        norms.setdefault(min(rows) - 1, nan)
        norms.update((step, row["grad_norm"]) for step, row in rows.items() if "grad_norm" in row)
    return Series("grad_norm", sorted(norms.items()) if len(norms) > 1 else [])


def _learning_rates(lines: Sequence[LossLine]) -> Iterator[Series]:
    """After a rollback, the log's lr is still the scheduled one."""
    lines = [line for line in lines if "lr" in line.values or "base_lr" in line.values]
    scheduled = [(line.step, line.lr) for line in lines]
    real = [(line.step, line.lr * line.values.get("guard/lr_factor", 1)) for line in lines]
    yield Series("lr", real)
    if any(line.values.get("guard/lr_factor", 1) != 1 for line in lines):
        yield Series("as scheduled", scheduled, faint=True)


def _main_scores(run: Run) -> Iterator[tuple[int, dict[str, float]]]:
    """Leave out those by size and by class."""
    for evaluation in run.evaluations:
        step, metrics = run.step_of(evaluation), evaluation.metrics
        main = {name: value for name, value in metrics.items() if name.endswith(("mAP", "mAP_50"))}
        if not main and evaluation.score is not None and evaluation.score >= 0:
            main = {"mAP": evaluation.score}
        if step:
            yield step, main or dict(metrics)
