"""What the hook wrote into a work folder: the findings of all ranks, and the incidents."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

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
from mmguard.report.finding_counter import FaultCount
from mmguard.report.finding_log import FORMAT_VERSION, read_records

_DAMAGED = (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError)


class FindingRecord(NamedTuple):
    """A finding in the findings file.

    Attributes:
        lines: Its message as the hook logged it, without the code.
        incident: Its incident's folder, if that is in this work folder.
    """

    run: str
    rank: int
    position: Position | None
    finding: Finding
    lines: Sequence[str]
    incident: Path | None

    @property
    def code(self) -> str:
        return self.finding.code

    @property
    def action(self) -> Action:
        return self.finding.action

    @property
    def facts(self) -> Facts:
        return self.finding.facts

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
        for fix in self.finding.fixes:
            for key, value in fix.changes.items():
                if re.search(r"(?i)lr$", key) and isinstance(value, float):
                    return {key: value}
        return {}


class SummaryRecord(NamedTuple):
    """Its counts include those from before a resume."""

    run: str
    rank: int
    counters: Mapping[str, int]
    faults: Sequence[FaultCount]
    ending: RunEnding | None
    resumed_at: int | None

    @property
    def position(self) -> Position | None:
        return self.ending.position if self.ending else None

    @property
    def step(self) -> int:
        return self.position.step if self.position else self.counters.get("iterations", 0)


def read_findings(folder: Path, unread: list[str]) -> list[FindingRecord | SummaryRecord]:
    """Return rank 0's in order, and then the other ranks'. Add damaged lines to ``unread``."""
    found: list[FindingRecord | SummaryRecord] = []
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


def incident_history(incident: Path) -> list[tuple[int, dict[str, float]]]:
    """Return the steps before an incident, with the numbers that each had."""
    with suppress(OSError, *_DAMAGED):
        rows = json.loads((incident / "incident.json").read_bytes())["history"]
        names = "loss", "grad_norm", "lr"
        return [
            (int(step), {k: float(v) for k, v in zip(names, values) if v is not None})
            for step, *values in rows
        ]
    return []


def _finding(record: Mapping[str, Any], folder: Path) -> FindingRecord:
    lines, facts = hook_log.message_lines(record["message"]), Facts.load(record["facts"])
    action = Action(record["action"])
    fixes = [Fix(str(fix["advice"]), dict(fix["changes"])) for fix in record.get("fixes", ())]
    if not any(fix.changes for fix in fixes) and hook_log.advised_lr(lines):
        fixes.append(Fix(changes=hook_log.advised_lr(lines)))
    is_error = action is Action.STOP or record["code"] == Code.STEP_ERROR
    finding = Finding(
        code=str(record["code"]),  # a later release may have more codes
        action=action,
        subject=str(record.get("subject", lines[0])),
        details=tuple(map(str, record.get("details", lines[1:]))),
        fixes=tuple(fixes),
        location=Location(files=tuple(map(str, record["files"]))),
        severity=Severity.ERROR if is_error else Severity.WARNING,
        facts=replace(facts, count=_whole(facts.count), since=_whole(facts.since)),
    )
    # By its name alone, as the folder may have been moved, or written on another system.
    name = re.split(r"[/\\]", str(facts.incident))[-1]
    has_incident = name.startswith("incident_") and (folder / name).is_dir()
    run, rank, position = str(record["run"]), int(record["rank"]), _position(record)
    return FindingRecord(
        run, rank, position, finding, lines, folder / name if has_incident else None
    )


def _summary(record: Mapping[str, Any]) -> SummaryRecord:
    ending, resumed_at = record.get("ending"), record.get("resumed_at")
    if ending:
        ending = RunEnding(str(ending["how"]), _position(ending["position"]), str(ending["error"]))
    return SummaryRecord(
        str(record["run"]),
        int(record["rank"]),
        {name: int(count) for name, count in record["counters"].items()},
        [
            FaultCount(str(fault["code"]), list(map(str, fault["keys"])), int(fault["times"]))
            for fault in record["faults"]
        ],
        ending or None,
        None if resumed_at is None else int(resumed_at),
    )


def _position(record: Mapping[str, Any] | None) -> Position | None:
    if not record or record["step"] is None:
        return None
    epoch = None if record["epoch"] is None else int(record["epoch"])
    loop = str(record.get("loop", "train"))
    return Position(epoch, int(record["iteration"]), int(record["step"]), loop)


def _whole(value: object) -> int | None:
    return value if isinstance(value, int) else None
