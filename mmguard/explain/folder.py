"""Find the starts in a work folder, and give each its log, its config and the hook's records."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from datetime import datetime
from itertools import islice
from math import inf
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from mmguard.config.read import read_config
from mmguard.explain.reader import read_starts
from mmguard.explain.records import (
    FindingRecord,
    Record,
    SummaryRecord,
    incident_histories,
    read_findings,
)
from mmguard.explain.start import LossLine, Resume, Start
from mmguard.findings import GuardError, Position
from mmguard.report.text import explain_command

_STAMP = re.compile(r"\d{8}_\d{6}")
_HOOKS_FOLDER = "mmguard"
_LOG = re.compile(
    r"(?:\.(?:log|out|err|log\.json)|^(?:log.*\.txt|(?:scalars|metrics)\.json))(?:\.gz)?$"
)
_MAY_BE_LOG = re.compile(r"\.(?:log|out|err|txt)\b(?!\.tfevents)|^scalars\.json")
_SEARCHED = 200  # folders within one, as that may be a dataset
_RANKS_APART = 60  # seconds by which the ranks' names for one run may differ
_HISTORY = 1000  # iterations that an incident keeps


class WorkDir(NamedTuple):
    """What a folder holds.

    Attributes:
        starts: Oldest first.
        outputs: Logs that have no loss line and are not a runner's, such as a job's standard error.
        unread: What was left out, and why.
        unused: The logs, and the folders with logs, that belong to none of the starts.
        asked: The start whose own folder the user gave.
    """

    path: Path
    starts: Sequence[Start]
    outputs: dict[Path, list[Start]]
    unread: Sequence[str]
    asked: Start | None
    unused: Sequence[Path] = ()


def time_of(name: str) -> datetime | None:
    """Return the time that a runner has put in a name."""
    stamp = _STAMP.search(name)
    with suppress(ValueError):
        return datetime.strptime(stamp[0], "%Y%m%d_%H%M%S") if stamp else None
    return None


def own_config(start: Start) -> Path | None:
    """Return the copy of the config that MMEngine keeps in the folder of each start."""
    if not start.log:
        return None
    folder = start.log.parent
    return folder / ("config.py" if folder.name == "vis_data" else "vis_data/config.py")


def read_work_dir(given: Path) -> WorkDir:
    path, asked_name = _locate(given)
    unread: list[str] = []
    starts: list[Start] = []
    consoles: list[Start] = []
    outputs: dict[Path, list[Start]] = {}
    for name, logs in _logs(path).items():
        found = _read_best(name, logs, unread)
        is_named = time_of(name) or name == "None"  # what MMCV calls a run that was given no name
        if is_named or (name == "log.txt" and any(start.is_detectron2 for start in found)):
            starts += found
        elif name != "metrics.json" or not any(start.is_detectron2 for start in starts):
            consoles += [start for start in found if start.losses]
            for start in found:
                if start.log and not start.losses:
                    outputs.setdefault(start.log, []).append(start)
    _use_consoles(starts, consoles)
    starts = sorted(starts or consoles, key=_began)
    _attach_records(read_findings(path / _HOOKS_FOLDER, unread), starts)
    for start in starts:
        config = own_config(start)
        if config:
            start.config = start.config or read_config(config)
        else:
            _fill_from_incidents(start)
    starts = [s for s in starts if s.loop or s.config or s.records or s.out_dir or s.resumed]
    starts.sort(key=_began)
    asked = next((start for start in reversed(starts) if start.name == asked_name), None)
    if not starts or (asked_name and not asked):
        raise GuardError(_nothing_in(given, unread, list(outputs)))
    return WorkDir(path, starts, outputs, unread, asked, list(_unused(path, starts)))


def folder_around(log: Path, starts: Sequence[Start]) -> WorkDir | None:
    """Return the work folder that a log is in, without reading its other logs."""
    inner = log.parent.parent if log.parent.name == "vis_data" else log.parent
    path, _ = _locate(inner)
    if not (log.is_file() and (time_of(f"{inner.name}/{log.name}") or starts[-1].is_detectron2)):
        return None
    if not any(path.glob("*.pth")):
        return None
    # Any other start may have overwritten the checkpoints of these.
    names = (name for name in _logs(path) if time_of(name) and name not in str(log))
    others = [Start(name, saved=starts[-1].saved, began_training=True) for name in names]
    return WorkDir(path, sorted([*starts, *others], key=_began), {}, (), None)


def home_of(log: Path, start: Start) -> Path:
    """Return where a log's config may be saved. Console output is often kept somewhere else."""
    named = str(start.config.get("work_dir"))
    is_elsewhere = not time_of(log.name) and named.isprintable() and os.path.isdir(named)
    return Path(named) if is_elsewhere else _locate(log.parent)[0]


def _unused(path: Path, starts: Sequence[Start]) -> Iterator[Path]:
    names = {start.name for start in starts}
    read = {file for start in starts for file in (start.log, start.console) if file}
    read.update(file for name, file in _files(path) if name in names)
    read_within = {folder for file in read for folder in file.parents}
    for entry in sorted(set(path.iterdir()) - read - read_within):
        if entry.is_file() and _MAY_BE_LOG.search(entry.name):
            if entry.stat().st_size or time_of(entry.name):
                yield entry
        elif entry.name != _HOOKS_FOLDER and _has_logs(entry):
            yield entry


def _has_logs(folder: Path) -> bool:
    names = (name for _, _, files in islice(os.walk(folder), _SEARCHED) for name in files)
    return any(_LOG.search(name) or name.startswith("findings") for name in names)


def _locate(given: Path) -> tuple[Path, str]:
    """Return the work folder, and the name of the one start whose folder was given, if one was."""
    whole = given.resolve()
    parent = given.parent if given.parent.resolve() == whole.parent else whole.parent
    if whole.name == _HOOKS_FOLDER and (given / "findings.jsonl").exists():
        return parent, ""
    name = _start_name(whole)
    return (parent, name) if name else (given, "")


def _start_name(folder: Path) -> str:
    """Return the timestamp of the start that this folder is of, even if it was renamed."""
    logs = (_STAMP.match(log.name) for log in folder.glob("*.log*"))
    stamps = {stamp[0] for stamp in logs if stamp}
    own, has_scalars = _STAMP.search(folder.name), (folder / "vis_data").is_dir()
    if own and (own[0] in stamps or has_scalars):
        return own[0]
    is_work_dir = any(folder.glob("*.py")) or any(folder.glob("*.pth"))
    return stamps.pop() if len(stamps) == 1 and has_scalars and not is_work_dir else ""


def _logs(path: Path) -> dict[str, list[Path]]:
    """Return the logs of each start by its name, the most informative first."""
    logs: dict[str, list[Path]] = {}
    for name, file in _files(path):
        if _LOG.search(file.name) and file.is_file():
            logs.setdefault(name, []).append(file)
    return {name: sorted(files, key=_preference) for name, files in logs.items()}


def _files(path: Path) -> Iterator[tuple[str, Path]]:
    for entry in sorted(path.iterdir()):
        stamp = _STAMP.match(entry.name)
        if not entry.is_dir():
            yield stamp[0] if stamp else entry.name.split(".log")[0], entry
            continue
        is_as_written = entry.name == "vis_data" or _STAMP.fullmatch(entry.name)
        name = entry.name if is_as_written else _start_name(entry)
        if name:
            for file in (*entry.glob("*.log*"), *entry.glob("**/scalars.json*")):
                yield name, file


def _preference(log: Path) -> tuple[bool, int]:
    rank = re.search(r"rank(\d+)", log.name)
    return ".json" in log.name, int(rank[1]) if rank else -1


def _read_best(name: str, logs: Sequence[Path], unread: list[str]) -> list[Start]:
    """A text log has no loss lines if the log level was above INFO, but the scalars do."""
    first: list[Start] = []
    for log in logs:
        try:
            with open(log, "rb") as stream:
                starts = read_starts(stream, log, name) if stream.peek(1) else []
        except (GuardError, OSError) as error:
            unread.append(str(error))
            continue
        if any(start.loop for start in starts):
            return starts
        first = first or starts
    return first


def _use_consoles(starts: Sequence[Start], consoles: Sequence[Start]) -> None:
    """Console output has the traceback too. It belongs to the start with the same loss lines."""

    def ends(start: Start) -> str:
        lines = start.losses[:1] + start.losses[-1:]
        return str([(line.position[:2], line.terms) for line in lines])  # as text, NaN equals NaN

    by_ends = {ends(console): console for console in consoles}
    for start in starts:
        console = by_ends.get(ends(start))
        if console:
            start.console, start.losses = console.log, console.losses
            start.evaluations, start.failures = console.evaluations, console.failures
            start.hook_line, start.loss_count = console.hook_line, console.loss_count
            start.header = console.header if console.config else start.header


def _began(start: Start) -> datetime:
    stamp = time_of(start.name)
    return stamp or datetime.fromtimestamp(start.log.stat().st_mtime if start.log else 0)


def _attach_records(records: Sequence[Record], starts: list[Start]) -> None:
    """Give each record to its start. Where there is none, as under ``TrainGuard``, add one."""
    by_writer: dict[tuple[str, int], list[Record]] = {}
    for record in records:
        by_writer.setdefault((record.run, record.rank), []).append(record)
    for (name, rank), own in by_writer.items():
        owners = [start for start in starts if name in (start.name, start.hook_name)]
        if not owners and rank != 0:
            owners = _nearest_in_time(name, starts)
        if not owners:
            owners = [Start(name)]
            starts += owners
        _divide_records(own, owners)


def _nearest_in_time(name: str, starts: Sequence[Start]) -> list[Start]:
    time = time_of(name)
    gaps = {s: abs((_began(s) - time).total_seconds()) for s in starts} if time else {}
    return sorted((s for s in gaps if gaps[s] <= _RANKS_APART), key=gaps.__getitem__)[:1]


def _divide_records(records: Sequence[Record], starts: Sequence[Start]) -> None:
    """Where starts share a name, go back through both, and move on when a step does not fit."""
    index, next_step = len(starts) - 1, inf
    shares: list[list[Record]] = [[] for _ in starts]
    for record in reversed(records):
        while index and not _belongs_to(record, starts[index], next_step):
            index, next_step = index - 1, inf
        shares[index].append(record)
        if isinstance(record, FindingRecord):
            next_step = record.step
    for start, share in zip(starts, shares):
        start.records += reversed(share)


def _belongs_to(record: Record, start: Start, next_step: float) -> bool:
    last = start.losses[-1].step if start.losses else start.first_step
    if isinstance(record, SummaryRecord):
        return start.is_guarded and record.step >= last
    if record.step > next_step or (record.ends_run and record.step < last):
        return False
    return not record.step or start.first_step < record.step <= last + start.interval


def _fill_from_incidents(start: Start) -> None:
    """Without a log, the losses are those that the incidents keep."""
    summaries = [record for record in start.records if isinstance(record, SummaryRecord)]
    done = next((one.resumed_at for one in summaries if one.resumed_at is not None), None)
    rows: dict[int, dict[str, float]] = {}
    for history in incident_histories(start.findings):
        rows.update(history)
        if done is None and len(history) < _HISTORY:
            done = min(history) - 1
    start.resumed = Resume(0, done) if done else None
    start.losses = [LossLine(0, Position(None, n, n), row) for n, row in sorted(rows.items())]


def _nothing_in(path: Path, unread: Sequence[str], outputs: Sequence[Path]) -> str:
    if (path / "incident.json").exists():
        return f"{path} is an incident. For its run: {explain_command(path / '..' / '..')}"
    lines = [f"found no training log and no findings of mmguard in {path}", *unread]
    inside = sorted(filter(_has_logs, path.iterdir()))
    if inside:
        lines += ["These look like work folders:", *map(explain_command, inside)]
    elif outputs:
        lines += ["These files have no loss line, but may have an error:"]
        lines += map(explain_command, outputs)
    elif not unread:
        lines += ["Give the work_dir of the run. TrainGuard writes into it only after a fault."]
    return "\n".join(lines)
