"""Decide how a start ended, from what is in the folder."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress
from glob import iglob
from pathlib import Path
from typing import NamedTuple

from mmguard.config.tree import value_at
from mmguard.explain.records import FindingRecord, SummaryRecord
from mmguard.explain.start import Duration, Start
from mmguard.findings import Action, Position
from mmguard.report.ending import CRASHED, FINISHED, STOPPED, RunEnding

RUNNING, UNFINISHED = "running", "unfinished"
SILENT = 30 * 60  # seconds without a line, after which a live process may hang


class Ending(NamedTuple):
    """``how`` is one of the hook's endings, ``RUNNING``, or ``UNFINISHED`` if nothing says why.

    Attributes:
        record: The hook's finding that ended it.
        error: The error that ended it, if the hook has no finding for that.
        is_trained: Whether it did all its iterations.
        age: The seconds since its log was last written.
        process: The id of a process that has the log open.
    """

    how: str
    position: Position | None
    record: FindingRecord | None = None
    error: str = ""
    is_trained: bool = False
    age: float | None = None
    process: int | None = None

    @property
    def is_normal(self) -> bool:
        return self.how in (FINISHED, RUNNING)


def find_ending(start: Start) -> Ending:
    position, is_trained = start.reached, has_trained(start)
    if position and start.is_mid_evaluation:
        end = start.end_of(Duration("epoch", position.epoch)) if position.epoch else None
        position = (end or position)._replace(iteration=0, loop="validation")
    age = time.time() - start.log.stat().st_mtime if start.log else None
    ending = Ending(UNFINISHED, position, is_trained=is_trained, age=age)
    record, told = _fatal_finding(start), _told_by_hook(start)
    if record:
        how = STOPPED if record.action is Action.STOP else CRASHED
        return ending._replace(how=how, position=record.position, record=record)
    if told:
        return ending._replace(how=told.how, error=told.error)
    is_crash = any(failure.is_crash for failure in start.failures)
    if is_trained and _has_evaluated(start) and not is_crash:
        return ending._replace(how=FINISHED)
    ending = ending._replace(process=_writer_of(start.log) if start.log else None)
    if is_crash:
        return ending._replace(how=CRASHED)
    if ending.process and age is not None and age < SILENT:
        return ending._replace(how=RUNNING)
    return ending


def _fatal_finding(start: Start) -> FindingRecord | None:
    """Another rank's end may be the cause of rank 0's. A user's loop may also catch a stop."""
    reached = start.reached
    step = reached.step if reached else 0
    last = [r for r in start.findings if r.ends_run and (r.step >= step or not r.position)]
    causes = [record for record in last if not record.code.startswith("rank-")]
    return min(reversed(causes or last), key=lambda record: record.rank, default=None)


def _told_by_hook(start: Start) -> RunEnding | None:
    records = [record for record in start.records if record.rank == 0]
    if start.hook_ending or not records or not isinstance(records[-1], SummaryRecord):
        return start.hook_ending
    # 0.1.0 did not store the ending.
    return records[-1].ending or (None if start.log else RunEnding(FINISHED, None))


def has_trained(start: Start) -> bool:
    if not start.trains:
        return bool(start.loop)
    goal, reached, resumed = start.goal, start.reached, start.resumed
    if start.stopped_early or start.saved_final_model:
        return True
    if not goal:  # its header is lost
        return start.eta_ran_out
    if goal in start.saved:
        return True
    if resumed and (resumed.steps if goal.unit == "iter" else resumed.epochs) >= goal.number:
        return True
    end = start.end_of(goal)
    if not (end and reached):
        return False
    # The last iterations get no loss line, but a runner that saves would have said that it does.
    left = end.step - reached.step
    return left <= 0 or (not start.out_dir and left < start.interval)


def _has_evaluated(start: Start) -> bool:
    """Return whether the evaluation is done, if one was due at the end."""
    goal, config = start.goal, start.config
    if start.is_mid_evaluation:
        return False
    if start.saved_final_model:
        return start.evaluated_final_model or not start.settings.has_test_set
    if not (goal and start.losses) or start.stopped_early or start.loop == "val":
        return True
    if start.has_eval_hook:
        every, begin = value_at(config, "evaluation.interval"), value_at(config, "evaluation.start")
    elif config.get("val_cfg") is not None:
        every = value_at(config, "train_cfg.val_interval")
        begin = value_at(config, "train_cfg.val_begin")
    else:
        return True
    if not isinstance(every, int) or every <= 0:
        every = 1000 if goal.unit == "iter" and not start.has_eval_hook else 1
    return bool(goal.number % every or (isinstance(begin, int) and begin > 1))


def _writer_of(log: Path) -> int | None:
    """Return the process that writes a log, if it is on this machine and visible. Needs Linux."""
    target = str(log.resolve())
    for link in iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):  # it has just closed the file, or ended
            process = int(link.split("/")[2])
            is_it = process != os.getpid() and os.readlink(link) == target
            if is_it and os.lstat(link).st_mode & stat.S_IWUSR:
                return process
    return None
