"""What the hook wrote into a work folder: the findings of all ranks, and the incidents."""

from __future__ import annotations

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Union

from mmguard.explain import hook_log
from mmguard.findings import (
    Action,
    Code,
    Facts,
    Finding,
    Fix,
    GuardError,
    Location,
    Position,
    Severity,
    counted,
)
from mmguard.report.ending import RunEnding
from mmguard.report.finding_log import FORMAT_VERSION, read_records

_DAMAGED = (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError)
_HISTORY_COLUMNS = "loss", "grad_norm", "lr"


@dataclass(frozen=True)
class FindingRecord(Finding):
    """A finding in the findings file.

    Attributes:
        lines: Its message as the hook logged it, without the code.
        incident: Its incident's folder, if that is in this work folder.
    """

    run: str = ""
    rank: int = 0
    position: Position | None = None
    lines: tuple[str, ...] = ()
    incident: Path | None = None

    @property
    def step(self) -> int:
        return self.position.step if self.position else 0

    @property
    def loop(self) -> str:
        return self.position.loop if self.position else "train"

    @property
    def ends_run(self) -> bool:
        return self.action is Action.STOP or self.code == Code.STEP_ERROR

    @property
    def went_back_to(self) -> int:
        """The step that a rollback went back to."""
        rollback = self.facts.rollback
        return _whole(rollback.get("to") if isinstance(rollback, dict) else None) or 0

    @property
    def advised_lr(self) -> dict[str, float]:
        """The setting of the learning rate and a lower value for it, if it advises one."""
        for fix in self.fixes:
            for key, value in fix.changes.items():
                if re.search(r"(?i)lr$", key) and isinstance(value, float):
                    return {key: value}
        return {}


class SummaryRecord(NamedTuple):
    """``times`` is how often each code was found. Counts include those from before a resume."""

    run: str
    rank: int
    counters: Counter[str]
    times: Counter[str]
    ending: RunEnding | None
    resumed_at: int | None

    @property
    def position(self) -> Position | None:
        return self.ending.position if self.ending else None

    @property
    def step(self) -> int:
        return self.position.step if self.position else self.counters["iterations"]


Record = Union[FindingRecord, SummaryRecord]


def read_findings(folder: Path, unread: list[str]) -> list[Record]:
    """Return rank 0's in order, and then the other ranks'. Add damaged lines to ``unread``."""
    found: list[Record] = []
    for path in sorted(filter(Path.is_file, folder.glob("findings*.jsonl"))):
        expected = len(found) + sum(1 for line in path.read_bytes().splitlines() if line.strip())
        for record in read_records(path):
            version = record.get("format") if isinstance(record, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise GuardError(
                    f"{path} has format {version}, and this release reads only format "
                    f"{FORMAT_VERSION}. Upgrade mmguard."
                )
            with suppress(*_DAMAGED):
                is_summary = record["kind"] == "summary"
                found.append(_summary(record) if is_summary else _finding(record, folder))
        if len(found) < expected:
            unread.append(f"{counted(expected - len(found), 'damaged line')} of {path.name}")
    return found


def incident_histories(records: Iterable[FindingRecord]) -> Iterator[dict[int, dict[str, float]]]:
    """Return the numbers of the steps before each incident in training, by step."""
    for incident in dict.fromkeys(r.incident for r in records if r.incident and r.loop == "train"):
        with suppress(OSError, *_DAMAGED):
            rows = json.loads((incident / "incident.json").read_bytes())["history"]
            history = {
                int(step): {k: float(v) for k, v in zip(_HISTORY_COLUMNS, values) if v is not None}
                for step, *values in rows
            }
            if history:
                yield history


def _finding(record: Mapping[str, Any], folder: Path) -> FindingRecord:
    lines, facts = hook_log.message_lines(record["message"]), Facts.load(record["facts"])
    action = Action(record["action"])
    fixes = [Fix(str(fix["advice"]), dict(fix["changes"])) for fix in record.get("fixes", ())]
    if not any(fix.changes for fix in fixes) and hook_log.advised_lr(lines):
        fixes.append(Fix(changes=hook_log.advised_lr(lines)))
    is_error = action is Action.STOP or record["code"] == Code.STEP_ERROR
    is_error = is_error or facts.severity == Severity.ERROR.value
    # By its name alone, as the folder may have been moved, or written on another system.
    name = re.split(r"[/\\]", str(facts.incident))[-1]
    has_incident = name.startswith("incident_") and (folder / name).is_dir()
    return FindingRecord(
        code=str(record["code"]),  # a later release may have more codes
        action=action,
        subject=str(record.get("subject", lines[0])),
        details=tuple(map(str, record.get("details", lines[1:]))),
        fixes=tuple(fixes),
        location=Location(files=tuple(map(str, record["files"]))),
        severity=Severity.ERROR if is_error else Severity.WARNING,
        facts=replace(facts, count=_whole(facts.count), since=_whole(facts.since)),
        run=str(record["run"]),
        rank=int(record["rank"]),
        position=_position(record),
        lines=tuple(lines),
        incident=folder / name if has_incident else None,
    )


def _summary(record: Mapping[str, Any]) -> SummaryRecord:
    ending, resumed_at = record.get("ending"), record.get("resumed_at")
    if ending:
        ending = RunEnding(str(ending["how"]), _position(ending["position"]), str(ending["error"]))
    times: Counter[str] = Counter()
    for fault in record["faults"]:
        times[str(fault["code"])] += int(fault["times"])
    counters = Counter({name: int(count) for name, count in record["counters"].items()})
    done = None if resumed_at is None else int(resumed_at)
    run, rank = str(record["run"]), int(record["rank"])
    return SummaryRecord(run, rank, counters, times, ending or None, done)


def _position(record: Mapping[str, Any] | None) -> Position | None:
    if not record or record["step"] is None:
        return None
    epoch = None if record["epoch"] is None else int(record["epoch"])
    loop = str(record.get("loop", "train"))
    return Position(epoch, int(record["iteration"]), int(record["step"]), loop)


def _whole(value: object) -> int | None:
    return value if isinstance(value, int) else None
