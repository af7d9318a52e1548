"""The rules for losses and mAP on real logs: false alarms, and collapses that are planted in them.

INDEX is a table with tabs. Its column `file` names logs beside it, which may be gzipped, and its
column `state` is "healthy" for the runs that ended well.
"""

from __future__ import annotations

import argparse
import csv
import random
import statistics
from dataclasses import replace
from pathlib import Path

from mmguard.explain.loss_curve import huge_losses
from mmguard.explain.loss_findings import why_failed
from mmguard.explain.reader import read_starts
from mmguard.explain.run import Run, latest_run
from mmguard.explain.start import Start
from mmguard.explain.verdicts import verdicts
from mmguard.rollback.loss_monitor import LossMonitorState, collapse, collapse_at_end, observe

JUMP = 2.5 / 1.5  # as in the first founding case


def read_log(path: Path) -> list[Start]:
    with path.open("rb") as stream:
        return read_starts(stream, path, path.name)


def series_of(starts: list[Start]) -> list[tuple[int, dict, float]]:
    """Return the step, the values and the lr of each loss line."""
    series = []
    for line in latest_run(starts).losses:
        norm = {name: value for name, value in line.values.items() if name == "grad_norm"}
        series.append((line.step, {**line.terms, **norm}, line.lr))
    return series


def failed_scores(start: Start) -> list[bool]:
    """Say of each evaluation whether a log that ended there would have a failed mAP."""
    cuts = (start.evaluations[: end + 1] for end in range(len(start.evaluations)))
    return [bool(why_failed(Run([replace(start, evaluations=cut)]))) for cut in cuts]


def each_iteration(series: list, spread: float, last: int):
    """Spread each line's means over its iterations, with log-normal noise of that sigma."""
    chance, done = random.Random(0), 0
    for end, values, lr in series:
        for step in range(done + 1, min(end, last) + 1):
            factor = chance.lognormvariate(-(spread**2) / 2, spread)
            yield step, {name: value * factor for name, value in values.items()}, lr
        done = end


def monitors(series):
    monitor = LossMonitorState()
    for step, values, lr in series:
        monitor = observe(monitor, step, values, lr)
        yield monitor


def delay(series: list, share: float) -> int | None:
    """Plant a jump at this share of the run, and return the iterations until the alarm."""
    onset = series[int(share * len(series))][0]
    planted = (
        (step, {k: v * (JUMP if step > onset else 1) for k, v in values.items()}, lr)
        for step, values, lr in series
    )
    found = (m.closed - onset for m in monitors(planted) if m.closed > onset and collapse(m))
    return next(found, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path, metavar="INDEX")
    parser.add_argument("--iterations", type=int, default=100_000, help="of each run, one by one")
    options = parser.parse_args()
    with options.index.open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["state"] == "healthy"]
    logs = {row["file"]: read_log(options.index.parent / row["file"]) for row in rows}
    runs = {name: series_of(starts) for name, starts in logs.items()}

    def tell(title: str, form) -> None:
        fired = [name for name, run in runs.items() if any(map(collapse, monitors(form(run))))]
        print(f"{title}: an alarm in {len(fired)} of {len(runs)} healthy runs", *fired, flush=True)

    tell("As logged", lambda run: run)
    ends = [bool(collapse_at_end(monitor)) for run in runs.values() for monitor in monitors(run)]
    print(f"Cut off at any line: an alarm at {sum(ends)} of {len(ends):,} lines")
    starts = [start for log in logs.values() for start in log]
    huge = [alarm for start in starts for alarm in huge_losses(start.losses)]
    print(f"Cut off at any line: a huge loss at {sum(huge)} of {len(huge):,} lines")
    failed = [alarm for start in starts for alarm in failed_scores(start)]
    print(f"Cut off at any evaluation: a failed mAP at {sum(failed)} of {len(failed):,}")
    judged = {name: list(verdicts(latest_run(log), True, False)) for name, log in logs.items()}
    print(f"Verdicts: on {sum(map(bool, judged.values()))} of {len(logs)} healthy runs")
    for name, found in judged.items():
        for verdict in found:
            print(f"  {name}: {verdict.subject}")
    delays = [delay(run, share) for run in runs.values() for share in (0.1, 0.5)]
    found = [one for one in delays if one and one <= 2500]
    middle = statistics.median(found)
    print(f"A planted jump: {len(found)} of {len(delays)} found, after {middle:g} iterations")
    tell("Each iteration", lambda run: each_iteration(run, 0.5, options.iterations))


if __name__ == "__main__":
    main()
