"""The sentences that explain a work folder, for the screen and the page."""

from __future__ import annotations

import re
import sys
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Iterable, Iterator, Sequence

from mmguard.errors.catalogue import UNKNOWN
from mmguard.explain import hook_log
from mmguard.explain.checkpoints import OTHER_RUN
from mmguard.explain.counts import CodeCount, Counts
from mmguard.explain.ending import RUNNING, SILENT, UNFINISHED, Ending
from mmguard.explain.health import Harm
from mmguard.explain.launch import RUN_CHECK
from mmguard.explain.records import FindingRecord
from mmguard.explain.scores import NO_TRUTH
from mmguard.explain.start import Start
from mmguard.explain.text import Paragraph, Section, causes, details, with_code
from mmguard.findings import Action, Code, Finding, counted, listing
from mmguard.report.ending import CRASHED, FINISHED, INTERRUPTED, STOPPED
from mmguard.report.text import REPORT, shell_word

if TYPE_CHECKING:
    from mmguard.explain.explanation import FolderExplanation

_SHOWN = 3  # items of a list
_ERRORS = 2  # without -v
_LINES = 7  # of a finding of the hook, and then only its advice
_HARM = {
    Harm.NAN: "Its loss is NaN or infinite from",
    Harm.COLLAPSE: "It collapsed near",
    Harm.EXPLOSION: "Its loss exploded near",
    Harm.DIVERGENCE: "Its weights had diverged by",
    Harm.GRADIENT: "Its gradients are not finite from",
}


def summary(result: FolderExplanation) -> str:
    run, harm, ending = result.run, result.harm, result.ending
    subject = "The last resume" if run.starts[1:] and not run.last.reached else "The run"
    sentence = _how_it_ended(subject if run.last.trains else "The test", run.last, ending)
    if harm and harm.harm in _HARM and ending.how != STOPPED:
        return f"{sentence}. {_HARM[harm.harm]} {run.start_at(harm.first).position_at(harm.first)}."
    if ending.is_normal and (result.review.errors or result.cause or harm):
        sentence += ", but it is not healthy"
    elif result.outcome.caveat:
        sentence += f", but {result.outcome.caveat}"
    if ending.how == FINISHED and run.scores and run.scores[-1].score != NO_TRUTH:
        return f"{sentence}. The last mAP is {run.score:.3g}."
    return f"{sentence}."


def sections(result: FolderExplanation, verbose: bool) -> list[Section]:
    found = [
        _section("Why", _why(result, verbose)),
        result.outcome.section(),
        _section("Dropped and skipped", _dropped(result, verbose)),
        _section("Other findings", _other_findings(result, verbose)),
        _section("Last good checkpoint", _checkpoints(result, verbose)),
        _section("To go on", _going_on(result)),
        _section("Also in this folder", _other_starts(result, verbose)),
    ]
    if verbose:
        found.append(_section("Statistics", _statistics(result)))
    return [section for section in found if section.paragraphs]


def _section(title: str, parts: Iterable[str | Paragraph]) -> Section:
    return Section(title, [Paragraph(one) if isinstance(one, str) else one for one in parts])


def _how_it_ended(subject: str, start: Start, ending: Ending) -> str:
    goal = start.goal if start.trains else None
    length = counted(goal.number, "epoch" if goal.unit == "epoch" else "iteration") if goal else ""
    at = after = ""
    if start.trains and ending.position:
        place = f"{ending.position} (of {length})" if length else str(ending.position)
        at, after = f" at {place}", f" after {place}"
    if ending.how == RUNNING:
        return f"{subject} is still running,{at}" if at else f"{subject} is still running"
    if ending.how == FINISHED:
        if not start.log:
            return f"{subject} ended without an error{after}"
        if start.stopped_early:
            return f"{subject} was ended by early stopping{at}"
        return f"{subject} finished its {length}" if length else f"{subject} finished"
    if start.trains and not ending.position:
        at = after = " before its first loss line"
    if ending.how == STOPPED:
        return f"{subject} was stopped by mmguard{at}"
    if ending.how == CRASHED:
        return f"{subject} crashed{at if ending.record else after}"
    if ending.how == INTERRUPTED:
        return f"{subject} was interrupted{after}"
    if start.log and ending.is_trained and start.trains:
        return f"{subject} did not finish its last validation"
    if not start.log or (start.losses and not goal):
        return f"{subject} has no record{after}"
    end = f". Its log ends{after}" if after else ""
    return f"{subject} did not finish{end}"


def _why(result: FolderExplanation, verbose: bool) -> Iterator[str | Paragraph]:
    start, ending, cause = result.run.last, result.ending, result.cause
    errors = result.review.errors
    if ending.error and not start.console:  # the log has only that one line of the error
        errors = [one for one in errors if one.code != UNKNOWN or not _is_at_end(one, start)]
    is_in_log = any(_is_at_end(error, start) for error in errors)
    blamed = _blamed(result)
    for record in blamed:
        yield from _message(record, is_whole=True)
    # For a crash, the catalogue knows more causes than the hook's finding gives.
    if cause and not (ending.how == CRASHED and is_in_log):
        yield from _message(cause, is_whole=verbose)
        errors = errors if verbose else []
    if ending.error and not is_in_log:
        yield ending.error
        if ending.how == CRASHED:
            yield "Its traceback is in the console output."
    if result.error_output:
        name = result.error_output.name
        yield f"{name} was written just after the log, so it is probably from this run."
    yield from _errors(errors, verbose, is_explained=bool(blamed) and ending.is_normal)
    if cause and cause.incident:
        yield Paragraph(f"Report: {cause.incident / REPORT}", style="link")
    if ending.how == UNFINISHED:
        yield from _unknown_end(start, ending)
    checks = [fix.advice for one in errors for fix in one.fixes if fix.advice.startswith(RUN_CHECK)]
    is_next = result.next_step and result.next_step.command.startswith("mmguard check")
    if checks and not (verbose or is_next):
        yield from with_code(checks[0])


def _blamed(result: FolderExplanation) -> Sequence[FindingRecord]:
    """An error in the set-up does not explain a run that went well, or that was only killed."""
    has_failed = result.review.errors or result.cause or result.harm or result.ending.how == CRASHED
    return result.setup_errors if has_failed else ()


def _message(record: FindingRecord, is_whole: bool) -> Iterator[str]:
    first, *rest = hook_log.without_paths(record.lines) or [""]
    rank = f"rank {record.rank}, " if record.rank else ""
    yield f"[{record.code}] {rank}{first}"
    advice = hook_log.without_paths(line for fix in record.fixes for line in fix.advice.split("\n"))
    for number, line in enumerate(rest, 2):
        if is_whole or number <= _LINES or any(part.strip() in line for part in advice):
            yield line


def _is_at_end(finding: Finding, start: Start) -> bool:
    """Return whether it is an error message after the last loss line."""
    last = start.losses[-1].number if start.losses else 0
    return finding.facts.error is not None and (finding.location.line or 0) > last


def _errors(errors: list[Finding], verbose: bool, is_explained: bool) -> Iterator[str | Paragraph]:
    given: set[str] = set()
    shown = errors if verbose else errors[:_ERRORS]
    for error in shown:
        file, line = Path(error.location.files[0]).name, error.location.line
        yield f"{file}, line {line:,}: {error.subject}."
        if verbose:
            body = [*details(error), *causes(error, given, verbose)]
        else:
            lines = _in_short(error, error is errors[0], is_explained)
            body = [Paragraph(line) for line in lines]
        yield from (paragraph._replace(lead=f"  {paragraph.lead}") for paragraph in body)
    if not verbose and errors[_ERRORS:]:
        yield f"-v shows {counted(len(errors) - _ERRORS, 'more problem')}, and other causes."
    elif not verbose and any(error.fixes[1:] for error in errors):
        yield "-v shows other possible causes."


def _in_short(error: Finding, is_first: bool, is_explained: bool) -> Iterator[str]:
    yield from (" ".join(detail.split("\n")) for detail in error.details[: 4 if is_first else 1])
    if is_first and not is_explained and error.fixes and error.fixes[0].cause:
        fix = error.fixes[0]
        yield " ".join([f"Most likely cause: {fix.cause}", *fix.evidence[:1], fix.advice])


def _unknown_end(start: Start, ending: Ending) -> Iterator[str]:
    if ending.age is None:
        yield (
            "mmguard did not record an end. The process was killed, or is still running, or the "
            "rest of the run had no fault."
        )
        return
    if ending.process:
        yield (
            f"Process {ending.process} has the log open, but has written nothing for "
            f"{_duration(ending.age)}. It hangs, or it is a notebook in which the run has ended."
        )
        return
    if start.is_guarded or start.console:
        yield (
            "No Python error was logged. The job was probably killed (time limit or out of "
            "memory), or it crashed in compiled code."
        )
    else:
        yield (
            "The folder does not show whether it crashed or was killed, because a runner logs no "
            "traceback. Give the console output to `mmguard explain FILE`."
        )
    if ending.age < SILENT:
        yield (
            f"The log was written {_duration(ending.age)} ago, so the run may still be going on "
            "another machine."
        )


def _duration(seconds: float) -> str:
    units = ("day", 86400), ("hour", 3600), ("minute", 60)
    name, size = next(((n, size) for n, size in units if seconds >= 2 * size), ("second", 1))
    return counted(max(int(seconds // size), 0), name)


def _dropped(result: FolderExplanation, verbose: bool) -> Iterator[str]:
    run, counts = result.run, result.counts
    acted_on = [one for one in counts.by_code if not one.is_only_reported]
    if acted_on or any(counts.totals.values()):
        yield _totals(counts)
    elif verbose and any(start.is_guarded for start in run.starts):
        yield "Nothing."
    elif verbose and run.losses:
        hook = "detectron2_hook" if run.last.is_detectron2 else "NanGuardHook"
        yield f"Not known, because the run had no {hook}."
    yield from _code_counts(acted_on, verbose)
    if run.rollbacks:
        last = run.rollbacks[-1]
        yield f"At step {last.step:,} it went back to step {last.went_back_to:,}."
        for key, lr in last.advised_lr.items():
            yield f"For the next run, lower {key} to {lr:g}."


def _other_findings(result: FolderExplanation, verbose: bool) -> Iterator[str]:
    told = {one.code for one in (*_blamed(result), result.cause) if one}
    others = [one for one in result.counts.by_code if one.is_only_reported and one.code not in told]
    errors = {one.code for one in result.setup_errors}
    return _code_counts(sorted(others, key=lambda one: one.code not in errors), verbose)


def _code_counts(counts: Sequence[CodeCount], verbose: bool) -> Iterator[str]:
    shown = len(counts) if verbose else _SHOWN
    yield from map(_code_count, counts[:shown])
    if counts[shown:]:
        yield f"Also {listing((f'{c.code} ({c.times:,})' for c in counts[shown:]), 6)}."


def _totals(counts: Counts) -> str:
    totals = counts.totals
    parts = {
        "dropped": f"dropped {counted(totals['dropped'], 'box', 'boxes')}",
        "skipped": f"skipped {counted(totals['skipped'], 'batch', 'batches')}",
        "replaced": f"replaced {counted(totals['replaced'], 'sample')}",
        "rollbacks": f"rolled back {counted(totals['rollbacks'], 'time')}",
    }
    done = listing(text for name, text in parts.items() if totals[name])
    if done:
        return f"mmguard {done}." if counts.is_exact else f"mmguard {done}, at least."
    if any(one.code == Code.MASK_VALUE for one in counts.by_code):
        return "Only pixels of masks."
    return "Nothing." if counts.is_exact else "Nothing that was recorded."


def _code_count(count: CodeCount) -> str:
    if count.is_only_reported and count.times == 1:
        return f"{count.code}: {count.records[0].lines[0]}"
    line = f"{count.code}: {counted(count.times, 'time')}"
    names = [re.split(r"[/\\]", file)[-1] for file in count.files]
    if names:
        return f"{line}, in {listing(names, _SHOWN)}"
    first = count.records[0] if count.records else None
    if first and first.action is not Action.NONE and first.position:
        return f"{line}, first at {first.position}"
    return f"{line}: {first.lines[0]}" if first else line


def _checkpoints(result: FolderExplanation, verbose: bool) -> Iterator[str | Paragraph]:
    good, rejected, latest = result.checkpoints
    if good:
        place = f" ({good.position})" if good.position else ""
        yield Paragraph(shell_word(good.path) + place, style="code")
    elif rejected:
        yield "None."
    elif verbose and result.run.last.trains:
        yield "None: the folder has no checkpoint."
    ordered = sorted(rejected, key=lambda one: one.flaw == OTHER_RUN)
    groups = [list(alike) for _, alike in groupby(ordered, lambda one: one.flaw)]
    for *later, first in groups:
        names = listing((one.path.name for one in reversed(later)), _SHOWN)
        others = f" The same is true of {names}." if later else ""
        yield f"{first.path.name} {first.flaw}.{others}"
    if result.next_step and any(one.path.name == latest for one in rejected):
        yield f"A resume that names no file would take {latest}."


def _going_on(result: FolderExplanation) -> Iterator[str | Paragraph]:
    step = result.next_step
    if step is None:
        return
    yield step.advice
    if step.file:
        yield Paragraph(f"Save as {shell_word(step.file)}:", style="path")
        yield from (Paragraph(line, "", "code") for line in step.lines)  # Python takes no indent
    if step.command and not step.advice.endswith(":"):
        yield "Run, in the folder that you train from:"
    if step.command:
        yield Paragraph(step.command, "      ", "code")


def _other_starts(result: FolderExplanation, verbose: bool) -> Iterator[str]:
    for start, ending, errors in result.later:
        kind = "test" if start.loop or start.findings else "start"
        cause = ending.record.lines[0] if ending.record else ending.error
        cause = cause or (f"{errors[0].subject}." if errors else "")
        ended = _how_it_ended(f"A later {kind}, {start.name},", start, ending)
        yield f"{ended}. {cause[:1].upper()}{cause[1:]}"
    most = sys.maxsize if verbose else _SHOWN
    told = {*result.run.starts, *(later.start for later in result.later)}
    others = [one for one in reversed(result.folder.starts) if one not in told]
    trainings = [one.name for one in others if one.trains]
    tests = [one.name for one in others if not one.trains]
    if trainings:
        names = listing(trainings, most)
        yield f"{counted(len(trainings), 'other start')} that this run did not resume: {names}."
    if tests:
        yield f"{counted(len(tests), 'other test')}: {listing(tests, most)}."
    if result.unused:
        names = listing((path.name for path in result.unused), most)
        yield f"Not used for this answer: {names}. To read one, give it to `mmguard explain`."
    if result.folder.unread:
        yield f"Left out: {listing(result.folder.unread, most)}."


def _statistics(result: FolderExplanation) -> Iterator[str]:
    run = result.run
    resumes = [f"{start.first_step:,}" for start in run.starts if start.resumed]
    if resumes:
        yield f"Resumed {counted(len(resumes), 'time')}, at step {listing(resumes, _SHOWN)}."
    lines = [line for line in run.losses if line.terms]
    if lines[1:]:
        yield f"The loss went from {lines[0].total:.3g} to {lines[-1].total:.3g}."
    rows = [evaluation.metrics for evaluation in run.evaluations if evaluation.metrics]
    if rows:
        name = next(iter(rows[-1]))
        values = [row[name] for row in rows if name in row]
        best = f" The best was {max(values):.3g}." if max(values) > values[-1] else ""
        yield f"The last {name} is {values[-1]:.3g}.{best}"
    if result.review.setting:
        yield f"The log shows {result.review.setting}."
    yield from (f"Note: {note.subject}" for note in result.review.notes)
