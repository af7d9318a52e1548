"""Count what the hook dropped, skipped and rolled back in a run."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Iterator, Mapping, NamedTuple, Sequence

from mmguard.explain.records import FindingRecord, SummaryRecord
from mmguard.explain.run import Run
from mmguard.findings import Action, Code, Severity

_COUNTERS = {
    Action.SKIP: "skipped",
    Action.REPLACE: "replaced",
    Action.DROP: "dropped",
    Action.ROLLBACK: "rollbacks",
}


class CodeCount(NamedTuple):
    """How often one code was found. The file that it was found in most often comes first."""

    code: str
    times: int
    files: Sequence[str]
    records: Sequence[FindingRecord]

    @property
    def is_only_reported(self) -> bool:
        """Whether the hook dropped and skipped nothing for it."""
        return bool(self.records) and all(one.action is Action.NONE for one in self.records)


class Counts(NamedTuple):
    """Without a summary at the end they are lower bounds, as a repeat is not recorded."""

    totals: Mapping[str, int]
    by_code: Sequence[CodeCount]
    is_exact: bool


def count_findings(run: Run) -> Counts:
    """The hook's counters go through a checkpoint, so the last start's cover the whole run."""
    records = [record for record in run.records if not record.ends_run]
    totals, times = _totals(records, after=-1), Counter(record.code for record in records)
    if run.losses and run.losses[-1].number:
        line = run.losses[-1]
        shown = {name: line.values.get(f"guard/{name}", 0) for name in _COUNTERS.values()}
        finite = Counter({name: int(value) for name, value in shown.items() if 0 < value < 1e15})
        totals |= finite + _totals(records, after=line.step)
    summary, is_exact = None, False
    for record in (one for one in run.last.records if one.rank == 0):
        if isinstance(record, SummaryRecord):
            summary, is_exact = record, True
        elif not record.ends_run:
            is_exact = False
    if summary:
        totals, times = totals | summary.counters, times | summary.times
    by_code = []
    for code, count in times.most_common():
        alike = [record for record in records if record.code == code]
        files = Counter(file for record in alike for file in record.location.files)
        by_code.append(CodeCount(code, count, [file for file, _ in files.most_common()], alike))
    return Counts({name: totals[name] for name in _COUNTERS.values()}, by_code, is_exact)


def one_of_each_kind(records: Sequence[FindingRecord], counts: Counts) -> Iterator[FindingRecord]:
    """Return the first of those with one code, action and severity, with the files of them all."""
    kinds: dict[tuple[str, Action, Severity], list[FindingRecord]] = {}
    for record in records:
        kinds.setdefault((record.code, record.action, record.severity), []).append(record)
    for alike in kinds.values():
        first = alike[0]
        # Only the summary counts the repeats, and it counts them by code.
        times = next((one.times for one in counts.by_code if one.records == alike), len(alike))
        files = dict.fromkeys(file for one in alike for file in one.location.files)
        location = first.location._replace(files=tuple(files))
        yield replace(first, subject=first.lines[0], count=times, location=location)


def _totals(records: Sequence[FindingRecord], after: int) -> Counter[str]:
    later = [record for record in records if record.step > after]
    totals = Counter(_COUNTERS[one.action] for one in later if one.action in _COUNTERS)
    # A batch may have several faults. The counter of drops is of boxes, and not of pixels.
    totals["skipped"] = len({one.step for one in later if one.action is Action.SKIP})
    drops = (one for one in later if one.action is Action.DROP and one.code != Code.MASK_VALUE)
    totals["dropped"] = sum(one.facts.count or 1 for one in drops)
    return totals
