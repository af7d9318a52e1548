"""Chart a whole run: its losses, gradient norm, learning rate and mAP, with what happened."""

from __future__ import annotations

from math import nan
from typing import Iterable, Iterator, Sequence

from mmguard.explain.health import Harm, UnhealthySteps
from mmguard.explain.records import incident_history
from mmguard.explain.run import Run
from mmguard.explain.start import LossLine
from mmguard.findings import Action
from mmguard.report.charts import AMBER, GREEN, GREY, PURPLE, RED, Chart, Marks, Series, line_chart

_MAX_LINES = 7
_FROM_INCIDENTS = "only the iterations that its incidents keep"
_COLLAPSES = (Harm.COLLAPSE, Harm.EXPLOSION, Harm.DIVERGENCE, Harm.GRADIENT)


def run_charts(run: Run, unhealthy: Sequence[UnhealthySteps], good: int | None) -> list[Chart]:
    """``good`` is the step of the last good checkpoint."""
    ends = [start.reached.step for start in run.starts if start.reached]
    span = run.starts[0].first_step, max(ends, default=0)
    marks = list(_marks(run, unhealthy, good, span[1]))
    terms = _series([(line.step, line.terms) for line in run.losses])
    norms = _series([(line.step, _norms(line)) for line in run.losses])
    charts = {
        "Loss": [Series("loss", _totals(run.losses)), *_undone_by_resumes(run)],
        "Loss terms": terms if terms[1:] else [],
        "Gradient norm": norms or [_norms_of_incidents(run)],
        "Learning rate": list(_learning_rates(run.losses)),
        "mAP": _series(list(_main_scores(run))),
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
    def total(line: LossLine) -> float:
        logged = line.values.get("loss", line.values.get("total_loss"))
        if logged is not None:
            return logged
        return line.total if line.terms else nan

    return [(line.step, total(line)) for line in lines]


def _undone_by_resumes(run: Run) -> Iterator[Series]:
    for start in run.starts:
        undone = [line for line in start.losses if line.step > run.limits[start]]
        if undone:
            yield Series("before a resume", _totals(undone), colour=GREY, faint=True)


def _norms(line: LossLine) -> dict[str, float]:
    return {name: value for name, value in line.values.items() if "grad_norm" in name}


def _norms_of_incidents(run: Run) -> Series:
    """A runner logs the norm only if it clips. Between two incidents, the line may have a gap."""
    incidents = dict.fromkeys(r.incident for r in run.records if r.incident and r.loop == "train")
    norms: dict[int, float] = {}
    for rows in filter(None, map(incident_history, incidents)):
        norms.setdefault(rows[0][0] - 1, nan)
        norms.update((step, row["grad_norm"]) for step, row in rows if "grad_norm" in row)
    return Series("grad_norm", sorted(norms.items()) if len(norms) > 1 else [])


def _learning_rates(lines: Sequence[LossLine]) -> Iterator[Series]:
    """After a rollback, the log's lr is still the scheduled one."""
    lines = [line for line in lines if "lr" in line.values or "base_lr" in line.values]
    scheduled = [(line.step, line.lr) for line in lines]
    real = [(line.step, line.lr * line.values.get("guard/lr_factor", 1)) for line in lines]
    yield Series("lr", real)
    if any(line.values.get("guard/lr_factor", 1) != 1 for line in lines):
        yield Series("as scheduled", scheduled, colour=GREY, faint=True)


def _main_scores(run: Run) -> Iterator[tuple[int, dict[str, float]]]:
    """Leave out those by size and by class."""
    for evaluation in run.evaluations:
        step, metrics = run.step_of(evaluation), evaluation.metrics
        main = {name: value for name, value in metrics.items() if name.endswith(("mAP", "mAP_50"))}
        if step:
            yield step, main or dict(metrics)
