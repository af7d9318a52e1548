"""Write each finding at once: in the run's log and in ``findings.jsonl``."""

from __future__ import annotations

import json
import logging
import os
from collections import Counter
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Collection, Mapping

from mmguard.boundary import is_from_signal
from mmguard.findings import Action, Code, Finding, Position, counted, limited
from mmguard.report.ending import RunEnding
from mmguard.report.finding_counter import FindingCounter
from mmguard.report.text import explain_command, indented, render

FORMAT_VERSION = 1
_UNWRITTEN = "Findings still go to this log. Check that work_dir is writable and has free space."
_MAX_TOLD_PER_CODE = 10
_RANKS_APART = 30  # seconds by which another rank may have entered a loop earlier


def read_records(path: Path) -> list[dict[str, Any]]:
    """Read a findings file. Skip any line that a full disk or a kill has cut off."""
    records = []
    with suppress(OSError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, RecursionError):
                records.append(json.loads(line))
    return records


class FindingLog:
    """The record of one rank's run.

    ``run`` distinguishes it from other runs in the same folder. A silenced code stays out of the
    log, but is still written to the file.

    Attributes:
        incidents: The incidents written so far. Their pages will say how the run ended.
        has_logged_the_end: Whether a finding, of any loop, has said why the run ends.
    """

    def __init__(
        self,
        folder: Path,
        logger: logging.Logger,
        run: str,
        silence: Collection[Code] = (),
        rank: int = 0,
        incidents: list[Path] | None = None,
    ) -> None:
        self.incidents = [] if incidents is None else incidents
        self.has_logged_the_end = False
        self._main_log = self
        self.path = folder / ("findings.jsonl" if rank == 0 else f"findings.rank{rank}.jsonl")
        self._logger = logger
        self._silence = silence
        self.run = run
        self._opened = datetime.now().timestamp()
        self.rank = rank
        self._told: Counter[str] = Counter()
        self._limits: set[str] = set()

    def for_another_loop(self) -> FindingLog:
        """Return a log into the same file, with its own limit on repeated messages."""
        folder = self.path.parent
        log = FindingLog(folder, self._logger, self.run, self._silence, self.rank, self.incidents)
        log._main_log = self._main_log
        return log

    def message(self, finding: Finding, position: Position | None) -> str:
        """A finding that ends the run closes with the command that says how to go on."""
        text = render(finding, position)
        if _ends_the_run(finding):
            text += indented(["", f"The whole run: {explain_command(self.path.parent.parent)}"])
        return text

    def report(self, finding: Finding, position: Position | None) -> None:
        if finding.code is Code.GUARD_LIMITED:
            if finding.subject in self._limits:
                return
            self._limits.add(finding.subject)
        self._tell(finding, position)
        self.record(finding, position)

    def record(self, finding: Finding, position: Position | None) -> None:
        """Write a finding to the file alone."""
        self._write(
            "finding",
            epoch=position and position.epoch,
            iteration=position and position.iteration,
            step=position and position.step,
            loop=position.loop if position else "train",
            ranks=finding.location.ranks,
            code=str(finding.code),
            action=finding.action.value,
            files=finding.location.files,
            batch=finding.location.batch,
            message=self.message(finding, position),
            subject=finding.subject,
            details=finding.details,
            fixes=[dict(advice=fix.advice, changes=dict(fix.changes)) for fix in finding.fixes],
            facts=finding.facts.dump(),
        )

    def note(self, *lines: str, level: int = logging.INFO) -> None:
        """Write to the log alone."""
        self._log(level, indented(lines))

    def warn(self, *lines: str) -> None:
        self.note(*lines, level=logging.WARNING)

    def relay(self, position: Position) -> None:
        """On rank 0, whose log alone is kept, point at what the others found in this loop."""
        if self.rank:
            return
        for path in sorted(self.path.parent.glob("findings.rank*.jsonl")):
            records = (record for record in read_records(path) if self._is_of(record, position))
            found = [record for record in records if record["code"] not in self._silence]
            if found:
                count = counted(len(found), "finding")
                self.warn(
                    f"mmguard: rank {found[0]['rank']} has {count} in {path}. The first:",
                    *found[0]["message"].split("\n"),
                )

    def summarise(
        self,
        counters: Mapping[str, int],
        counter: FindingCounter,
        ending: RunEnding | None = None,
        resumed_at: int = 0,
    ) -> None:
        """Close the run with what happened, if anything did."""
        if not counter:
            return
        lines = [
            f"mmguard summary: in {counted(counters['iterations'], 'iteration')}, "
            f"skipped {counted(counters['skipped'], 'batch', 'batches')}, "
            f"replaced {counted(counters['replaced'], 'sample')} and "
            f"dropped {counted(counters['dropped'], 'box', 'boxes')}",
        ]
        if counters["rollbacks"]:
            lines.append(f"rolled back {counted(counters['rollbacks'], 'time')}")
        lines += [*counter.lines(), f"The findings are in {self.path}"]
        entries = counter.entries()
        quiet = {Code.BOX_CLIPPED, *self._silence}
        routine = all(Code(entry["code"]) in quiet for entry in entries)
        self._log(logging.INFO if routine else logging.WARNING, indented(lines))
        self._write(
            "summary",
            counters=dict(counters),
            faults=entries,
            ending=ending and ending.dump(),
            resumed_at=resumed_at,
        )

    def _is_of(self, record: Mapping[str, Any], position: Position) -> bool:
        if (record.get("loop"), record.get("step")) != (position.loop, position.step):
            return False
        # By time, as each rank may name the run itself.
        return datetime.fromisoformat(record["time"]).timestamp() > self._opened - _RANKS_APART

    def _tell(self, finding: Finding, position: Position | None) -> None:
        code, text = finding.code, self.message(finding, position)
        if _ends_the_run(finding):
            self._main_log.has_logged_the_end = True
            self._log(logging.ERROR, text)
        elif finding.action is Action.ROLLBACK:
            self._log(logging.WARNING, text)
        elif code not in self._silence and self._told[code] < _MAX_TOLD_PER_CODE:
            self._told[code] += 1
            if self._told[code] == _MAX_TOLD_PER_CODE:
                text += indented(["", f"Further {code} findings go only to {self.path}"])
            level = logging.ERROR if finding.facts.severity == "error" else logging.WARNING
            self._log(logging.INFO if code is Code.BOX_CLIPPED else level, text)

    def _log(self, level: int, text: str) -> None:
        if self.rank:  # frameworks show nothing but errors from the other ranks
            text = f"rank {self.rank}: {text}"
            level = logging.ERROR if level >= logging.WARNING else level
        self._logger.log(level, text)

    def _write(self, kind: str, **fields: object) -> None:
        time = datetime.now().astimezone().isoformat(timespec="seconds")
        record = dict(format=FORMAT_VERSION, kind=kind, run=self.run, time=time, rank=self.rank)
        line = json.dumps({**record, **fields}, ensure_ascii=False) + "\n"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "ab+") as file:
                if file.tell():
                    file.seek(-1, os.SEEK_END)
                    line = line if file.read(1) == b"\n" else f"\n{line}"  # after a cut-off line
                # A file name that is not valid UTF-8 comes out as a JSON escape.
                file.write(line.encode("utf-8", "backslashreplace"))
        except OSError as error:
            if is_from_signal(error):
                raise
            subject = f"cannot write {self.path}"
            if subject not in self._limits:
                self._limits.add(subject)
                self._tell(limited(subject, f"{error}. {_UNWRITTEN}"), None)


def _ends_the_run(finding: Finding) -> bool:
    return finding.action is Action.STOP or finding.code is Code.STEP_ERROR
