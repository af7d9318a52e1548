"""The findings that the errors in a run's log give."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Iterator

from mmguard.errors import frames
from mmguard.errors.advice import fixes_for
from mmguard.errors.catalogue import UNKNOWN, Role
from mmguard.errors.context import Context, Sign
from mmguard.errors.matching import match_stage
from mmguard.explain.failures import Failure, LoggedError
from mmguard.explain.loss_curve import LossCurve
from mmguard.explain.loss_findings import error_at, note_at
from mmguard.explain.run import Run
from mmguard.findings import (
    Action,
    Facts,
    Finding,
    Location,
    Severity,
    counted,
    listing,
    name_ranks,
)

_QUOTED = 180  # characters of a message or of a source line
_TESTING = r"_gpu_test|simple_test|forward_test|\b(?:val|test)_step|inference_on_dataset|evaluate"
_FOLDERS = re.compile(r"[\w.-]*(?:/[^\s/]+){3,}/")
_LOOPS = {"val": " in validation", "test": " in a test"}


def matters(failure: Failure, run: Run) -> bool:
    first = failure.first
    if first.name == "no-detections":
        last = run.scores[-1] if run.score else None
        return not (last and last.log == run.last.source and last.line > first.last_line)
    if not failure.survived:
        return True
    if _hook_line(run) and not first.is_guard_stop:
        return False
    if failure.after or first.name == "fallback":
        # A report may show a crash, and then the loss lines of another run.
        return not first.is_vague and (first.is_gpu_fault or bool(failure.frames))
    return not first.is_vague or bool(failure.frames)


def failure_finding(failure: Failure, run: Run, curve: LossCurve, context: Context) -> Finding:
    first = failure.first
    context = _context_of(failure, run, curve, context)
    details = [_message(first), *first.details, *_when(failure, context)]
    if not first.details:
        details += _where(failure, run)
    following = [error for error in failure.following if error.role is not Role.ECHO]
    if following:
        texts = (f"{_quote(_gist(error), 70)} (line {error.line:,})" for error in following)
        details.append(f"Follow-on {'errors' if following[1:] else 'error'}: {listing(texts, 3)}.")
    entry = first.kind or match_stage(first.text, failure.frames)
    if entry and not first.kind:
        details.append(entry.meaning)
    if first.name == "library":  # it says only that CUDA failed, and the next error may say how
        entry = next((one.kind for one in following if one.name == "illegal-access"), entry)
    return Finding(
        code=first.kind.code if first.kind else UNKNOWN,
        action=Action.NONE,
        subject=first.kind.meaning if first.kind else "not recognised",
        details=tuple(details),
        fixes=fixes_for(entry, context) if entry else (),
        location=Location(files=(str(run.last.source),), line=first.line),
        severity=Severity.ERROR,
        facts=Facts(error=first.text, count=first.count),
    )


def follow_on_details(failure: Failure) -> tuple[str, ...]:
    """Return what to add to the finding that this failure followed from."""
    first = failure.first
    if first.is_guard_stop:
        return (f"Then, at line {first.line:,}: {_quote(first.text)}", *first.details)
    return (f"Follow-on error: {_quote(_gist(first), 90)} (line {first.line:,}).",)


def unloaded_head(run: Run, context: Context) -> Finding | None:
    """A head that did not load is only a warning in the log, and normal if training follows."""
    start = run.last
    if run.losses or not (start.mismatch_line and start.settings.mismatch):
        return None
    if not start.loop and run.score is None:
        return None
    text = "The test ran without those weights, so its results mean nothing."
    context = replace(context, loop="test")
    return error_at(start.source, start.mismatch_line, "checkpoint", context, text)


def error_notes(run: Run) -> Iterator[Finding]:
    log, hook_line = run.last.source, _hook_line(run)
    if hook_line:
        text = f"mmguard's hook was on. Its own findings begin at line {hook_line:,}."
        yield note_at(log, hook_line, "hook", text)
        return
    for failure in run.failures:
        first = failure.first
        is_error = first.raised or first.name == "fallback"
        if failure.survived and is_error and not matters(failure, run):
            text = f"Training went on after line {first.line:,}: {_message(first)}"
            yield note_at(log, first.line, "survived", text)


def _hook_line(run: Run) -> int:
    """Return the line of the hook's first finding, unless the findings file has them."""
    return 0 if run.last.records else run.last.hook_line


def _context_of(failure: Failure, run: Run, curve: LossCurve, context: Context) -> Context:
    first, after = failure.first, failure.after
    others = (error.text for one in run.failures for error in one.errors if error is not first)
    log = "\n".join([context.log, *others])
    context = replace(context, message=first.text, frames=failure.frames, log=log)
    if after:
        context = replace(context, step=after.step, epoch=after.epoch or 0)
    if curve.collapse:
        signs = {Sign.LOSS_ROSE: "The loss had jumped before.", **context.signs}
        context = replace(context, signs=signs)
    # The traceback knows the loop better than the last progress line does.
    if context.passes(_TESTING):
        is_training = run.losses or context.passes(r"val_step|in train")
        return replace(context, loop="val" if is_training else "test")
    is_step = context.passes(r"train_step|forward_train|run_step")
    return replace(context, loop="train" if is_step else failure.loop)


def _when(failure: Failure, context: Context) -> Iterator[str]:
    loop = _LOOPS.get(context.loop, "")
    if failure.after:
        yield f"It happened{loop} after {failure.after}."
    elif loop:
        yield f"It happened{loop}."
    elif context.settings.model and not failure.survived:
        yield "It happened before the first loss line."


def _where(failure: Failure, run: Run) -> Iterator[str]:
    first, last, own = failure.first, frames.innermost(failure.frames), frames.own(failure.frames)
    if not last:
        return
    yield f"At {last}:\n{_quote(last.source, 90)}" if last.source else f"At {last}"
    if own and own != last:
        yield f"Called from {own}"
    if first.is_gpu_fault and not run.last.settings.blocking:
        yield (
            "That line is probably not the cause, because a GPU reports an error late. Run with "
            "CUDA_LAUNCH_BLOCKING=1 to get the real line."
        )
    elif first.kind and first.kind.is_late:
        yield "That line is probably not the cause. The bad value was made earlier."


def _message(error: LoggedError) -> str:
    repeats = [counted(error.count, "time")] if error.count > 1 else []
    if error.ranks:
        repeats.append(f"on {name_ranks(sorted(error.ranks))}")
    return f"{_quote(error.text)} ({', '.join(repeats)})" if repeats else _quote(error.text)


def _gist(error: LoggedError) -> str:
    return re.sub(r"^(?:[\w.]*Error|what\(\)): +|^.*Warning: ", "", error.text)


def _quote(text: str, most: int = _QUOTED) -> str:
    if len(text) > most:
        text = _FOLDERS.sub(".../", text)
    return text if len(text) <= most else f"{text[: most - 3]}..."
