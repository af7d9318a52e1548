"""Explain a log or a work folder."""

from __future__ import annotations

import io
import os
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import NamedTuple, Sequence

from mmguard.errors.catalogue import UNKNOWN
from mmguard.explain import folder_text, health
from mmguard.explain.checkpoints import Checkpoints, find_checkpoints
from mmguard.explain.counts import count_findings, one_of_each_kind
from mmguard.explain.ending import UNFINISHED, Ending, find_ending, has_trained
from mmguard.explain.folder import WorkDir, folder_around, home_of, read_work_dir
from mmguard.explain.health import UnhealthySteps
from mmguard.explain.launch import Launcher
from mmguard.explain.next_step import next_step
from mmguard.explain.outcome import Outcome
from mmguard.explain.reader import read_starts
from mmguard.explain.records import FindingRecord
from mmguard.explain.review import MAX_FINDINGS, Review, review
from mmguard.explain.run import Run, latest_run
from mmguard.explain.start import Start
from mmguard.explain.text import Paragraph, Section, causes, details, render
from mmguard.findings import Action, Code, Finding, Fix, GuardError, Severity, counted
from mmguard.report.ending import CRASHED, FINISHED

_TRACEBACK_FOLLOWS = range(-5, 30 * 60)  # seconds after the log's last line; a collective waits
_MAX_LATER_STARTS = 3
_IN_FULL, _IN_BRIEF, _NOTES = 3, 8, 3  # errors and notes of a log, without -v
_GIVE_CONSOLE = "If the run crashed, give its console output. A runner logs no traceback."


class Explanation:
    """What a log shows. ``run`` is the one that was trained last."""

    verbose = False  # whether it prints as with -v
    outcome: Outcome

    def __init__(self, name: str, run: Run, found: Review, loss_lines: int) -> None:
        self.name, self.run, self.review, self.loss_lines = name, run, found, loss_lines

    @property
    def findings(self) -> list[Finding]:
        """The errors in the order of the log, and then the notes."""
        return [*self.review.errors, *self.review.notes, *self.outcome.verdicts]

    @property
    def passed(self) -> bool:
        """Whether the command's exit status is 0."""
        return not self.review.errors

    @property
    def unhealthy(self) -> list[UnhealthySteps]:
        """The steps of ``run`` whose weights cannot be trusted."""
        return _unhealthy(self.run, review(self.run.comparable_parts()))

    @property
    def summary(self) -> str:
        count, run = len(self.review.errors), self.run
        if count:
            more = " or more" if count == MAX_FINDINGS else ""
            return f"Found {counted(count, 'problem')}{more}."
        if self.outcome.caveat:
            return f"Found no error, but {self.outcome.caveat}."
        if self.loss_lines:
            end = f", up to {run.losses[-1].position}" if run.losses else ""
            return f"Found nothing wrong in {counted(self.loss_lines, 'loss line')}{end}."
        if run.score is not None:
            return f"Found no error, and no loss line. The last mAP is {run.score:.3g}."
        return "Found no error, and no loss line either. Is this all of the run's output?"

    def sections(self, verbose: bool) -> list[Section]:
        errors, notes = self.review.errors, self.review.notes
        in_full = len(errors) if verbose else _IN_FULL
        given: set[str] = set()
        sections = [
            Section(_title(error), [*details(error), *causes(error, given, verbose)])
            for error in errors[:in_full]
        ]
        brief = [f"{_title(one)} {_gist(one)}" for one in errors[in_full : in_full + _IN_BRIEF]]
        if errors[in_full + _IN_BRIEF :]:
            brief.append(f"-v shows {len(errors) - in_full - _IN_BRIEF} more.")
        sections.append(Section("Other problems", [Paragraph(line) for line in brief]))
        sections.append(self.outcome.section())
        shown = notes if verbose else notes[:_NOTES]
        closing = [f"Note: {note.subject}" for note in shown]
        if len(notes) > len(closing):
            closing.append(f"-v shows {counted(len(notes) - len(closing), 'more note')}.")
        if self.loss_lines and not errors:
            closing.append(_GIVE_CONSOLE)
        if verbose and self.review.setting:
            closing.append(f"The log shows {self.review.setting}.")
        sections += [Section("", [Paragraph(line, "")]) for line in closing]
        return [section for section in sections if section.paragraphs]

    def text(self, verbose: bool | None = None) -> str:
        """Return what the command prints."""
        return render(self.summary, self.sections(self.verbose if verbose is None else verbose))

    def dump(self) -> dict[str, object]:
        """Return what ``--json`` prints."""
        from mmguard.explain.as_json import as_json  # it imports this module

        return as_json(self)

    def __repr__(self) -> str:
        return self.text()


class LaterStart(NamedTuple):
    """A test after the run, or a start that never got to its loop."""

    start: Start
    ending: Ending
    errors: Sequence[Finding]

    @property
    def has_failed(self) -> bool:
        return bool(self.errors) or not (self.ending.is_normal or self.ending.how == UNFINISHED)


class FolderExplanation(Explanation):
    """What a work folder shows of the run that was trained last.

    Attributes:
        harm: The first of the ``unhealthy`` steps that last to the end.
        error_output: A file that is taken for the run's standard error, only by its time.
        setup_errors: The errors that the hook reported at the start, and went on with.
    """

    def __init__(self, folder: WorkDir) -> None:
        starts, asked = list(folder.starts), folder.asked
        if asked:
            starts = starts[: starts.index(asked) + 1] if asked.trains else [asked]
        name = folder.path.resolve().name
        run = latest_run(starts, name)
        super().__init__(name, run, review(run.comparable_parts()), run.loss_count)
        self.folder = folder
        self.ending = find_ending(run.last)
        self.error_output: Path | None = None
        if self.ending.how == UNFINISHED and not self.ending.process:
            self._read_error_output()
        self.unused = [path for path in folder.unused if path != self.error_output]
        reported = (one for one in run.records if one.action is Action.NONE and not one.ends_run)
        self.setup_errors = [one for one in reported if one.severity is Severity.ERROR]
        if self.ending.is_normal:  # a crash may well have a cause of its own
            known = tuple(map(_as_cause, self.setup_errors))
            errors = self.review.errors
            self.review.errors = [replace(one, fixes=known + one.fixes) for one in errors]
        self.launcher = Launcher(folder.path, run)
        self.review.errors = list(map(self.launcher.with_check, self.review.errors))
        self.harm = next((steps for steps in self.unhealthy if steps.end == inf), None)
        self.counts = count_findings(run)
        self.checkpoints = Checkpoints()
        if run.last.trains:
            self.checkpoints = find_checkpoints(folder, run, self.unhealthy)
        self.later = [
            LaterStart(start, find_ending(start), review(Run([start]).comparable_parts()).errors)
            for start in starts[starts.index(run.last) + 1 :][-_MAX_LATER_STARTS:]
        ]
        has_failed = bool(self.review.errors or self.harm or self.cause)
        is_over, good = self.ending.how == FINISHED, self.checkpoints.good
        self.outcome = Outcome(run, folder, is_over, has_failed, good)
        self.next_step = next_step(self)

    @property
    def findings(self) -> list[Finding]:
        """Those of the logs, and then one for each kind that the hook recorded."""
        return [*super().findings, *one_of_each_kind(self.run.records, self.counts)]

    @property
    def passed(self) -> bool:
        is_healthy = not (
            self.review.errors or self.harm or self.cause or self.checkpoints.end_in_nan
        )
        has_failed_later = any(start.has_failed for start in self.later)
        return self.ending.is_normal and is_healthy and not has_failed_later

    @property
    def unhealthy(self) -> list[UnhealthySteps]:
        return _unhealthy(self.run, self.review)

    @property
    def cause(self) -> FindingRecord | None:
        """The hook's finding that ended the run, or its last warning that still holds."""
        if self.ending.record:
            return self.ending.record
        last_score = max(map(self.run.step_of, self.run.evaluations), default=0)
        for record in reversed(self.run.records):
            is_collapse = record.code == Code.COLLAPSE and self.harm
            is_low = record.code == Code.LOW_MAP and record.step >= last_score
            if record.action is Action.NONE and (is_collapse or is_low):
                return record
        return None

    @property
    def summary(self) -> str:
        return folder_text.summary(self)

    def sections(self, verbose: bool) -> list[Section]:
        return folder_text.sections(self, verbose)

    def _read_error_output(self) -> None:
        """Take the errors of the newest output that was last written just after the log."""
        start, outputs = self.run.last, self.folder.outputs
        if start.log is None or start is not self.folder.starts[-1]:
            return
        end = start.log.stat().st_mtime
        for output in sorted(outputs, key=lambda path: -path.stat().st_mtime):
            if int(output.stat().st_mtime - end) not in _TRACEBACK_FOLLOWS:
                continue
            errors = review(Run([one]) for one in outputs[output]).errors
            if errors:
                self.review.errors += errors
                self.error_output, self.ending = output, self.ending._replace(how=CRASHED)
                return


def explain(path: str | os.PathLike[str], *, verbose: bool = False) -> Explanation:
    """The result prints as the command does. Raises ``GuardError`` if nothing can be read."""
    is_folder = os.path.isdir(path)
    result = FolderExplanation(read_work_dir(Path(path))) if is_folder else _explain_file(path)
    result.verbose = verbose
    return result


def _explain_file(path: str | os.PathLike[str]) -> Explanation:
    try:
        with open(path, "rb") as stream:
            return explain_log(stream, Path(path))
    except OSError as error:
        raise GuardError(f"cannot read {os.fspath(path)!r}: {error.strerror}") from error


def explain_log(stream: io.BufferedReader, log: Path) -> Explanation:
    """Each start is judged by itself, as a bug report may show several that are unrelated."""
    starts = read_starts(stream, log, log.name)
    if not any(map(_is_understood, starts)):
        raise GuardError(
            "nothing in this text was understood: it has no loss line, mAP, traceback or known "
            "error. Give the console output, the log or the scalars.json of a run."
        )
    last = starts[-1]
    if starts[1:] and not (last.loop or last.failures or last.evaluations):
        starts.pop()  # it is only the settings, pasted after the error
        if last.header is not starts[-1].header:
            for line in last.header.lines:
                starts[-1].header.add(line)
    found = review(Run([start]) for start in starts)
    loss_lines = sum(start.loss_count for start in starts)
    result = Explanation(log.name, latest_run(starts), found, loss_lines)
    run, end = result.run, result.run.last
    if found.errors and end.config:
        launcher = Launcher(home_of(log, end), run)
        found.errors = [
            launcher.with_check(one) if _is_of(run, one, starts) else one for one in found.errors
        ]
    # A JSON log does not say how long the run was to be, so its last validation counts as the end.
    is_over = has_trained(end) or not end.trains or (".json" in log.name and end.loop == "val")
    result.outcome = Outcome(run, folder_around(log, run.starts), is_over, bool(found.errors))
    return result


def _is_of(run: Run, error: Finding, starts: Sequence[Start]) -> bool:
    """Return whether the config that the log printed last before an error is this run's."""
    before = [one.config for one in starts if 0 < one.config_line < (error.location.line or 0)]
    return bool(before) and before[-1] == run.last.config


def _as_cause(record: FindingRecord) -> Fix:
    cause = f"At the start, mmguard reported this error: {record.subject}."
    return Fix(record.advice, cause=cause, evidence=record.details)


def _title(finding: Finding) -> str:
    return f"Line {finding.location.line:,}: {finding.subject}."


def _gist(finding: Finding) -> str:
    if finding.code != UNKNOWN and finding.fixes and finding.fixes[0].cause:
        return f"Most likely cause: {finding.fixes[0].cause}"
    return finding.details[0]


def _is_understood(start: Start) -> bool:
    if start.loop or start.failures or start.evaluations or start.hook_line:
        return True
    return bool(start.settings.versions or start.settings.model)


def _unhealthy(run: Run, found: Review) -> list[UnhealthySteps]:
    steps = [*health.unhealthy_by_hook(run.records), *health.unhealthy_by_nan(run)]
    steps += health.unhealthy_by_skips(run)
    return sorted([*steps, *found.unhealthy], key=lambda one: (one.first, one.end, one.harm.name))
