"""Decide what in a run is a problem, and put its facts into sentences."""

from __future__ import annotations

import re
from typing import Iterator, NamedTuple

from mmguard.explain import causes, frames
from mmguard.explain.catalogue import (
    ASSIGNER_FELL_BACK,
    NO_DETECTIONS,
    NOT_A_NUMBER,
    WRONG_CHECKPOINT,
    ErrorKind,
    Role,
)
from mmguard.explain.causes import Suspect, Tool, suspects
from mmguard.explain.clues import FailureContext
from mmguard.explain.errors import Error
from mmguard.explain.failures import Failure
from mmguard.explain.losses import Alarm, Losses, LossLine
from mmguard.explain.runs import LoggedRun
from mmguard.findings import Code, counted, listing, name_ranks
from mmguard.rollback.loss_monitor import lacks_box_loss

_USEFUL_SCORE = 0.1  # mAP
_QUOTED = 180  # characters of a message or of a source line
_TESTING = r"_gpu_test|simple_test|forward_test|\b(?:val|test)_step|inference_on_dataset|evaluate"
_FOLDERS = re.compile(r"[\w.-]*(?:/[^\s/]+){3,}/")
_LOOPS = {"val": "validation", "test": "a test"}

COLLAPSE = Code.COLLAPSE.value
JUMPED = ErrorKind(
    "jump",
    "the loss jumped and never came back",
    (),
    (causes.DIVERGED, causes.BAD_BATCHES, causes.WILD_BOXES, causes.FROZEN_NORM),
)
VANISHED = ErrorKind(
    "fall",
    "the loss fell to zero or below, and stayed there",
    (),
    (causes.DIVERGED, causes.WILD_BOXES),
)
NO_BOXES = ErrorKind(
    "no-boxes",
    "no box reaches the loss",
    (),
    (causes.ALL_FILTERED, causes.CLASS_NAMES, causes.NO_CLASS_LIST),
    (Tool.CHECK,),
)
NO_GRADIENT = ErrorKind(
    "gradient",
    "the gradients stay non-finite, so nothing is learned",
    (),
    (causes.HALF_PRECISION, causes.DIVERGED),
    (Tool.HOOK,),
)


class LogProblem(NamedTuple):
    """Something that is wrong, at a line of the log.

    Attributes:
        kind: None if it is not recognised.
        messages: The kinds of all its errors, or their texts.
        is_mention: The message stands in prose or in a warning, with no traceback.
        alarm: The collapse that it is, or that led up to it.
    """

    line: int
    kind: ErrorKind | None
    facts: tuple[str, ...]
    suspects: tuple[Suspect, ...] = ()
    tools: tuple[Tool, ...] = ()
    messages: tuple[str, ...] = ()
    is_mention: bool = False
    alarm: Alarm | None = None


class Note(NamedTuple):
    """Something that looks alarming, but did no harm."""

    code: str
    line: int
    text: str
    alarm: Alarm | None = None


def problems(run: LoggedRun) -> list[LogProblem]:
    """Return them in the log's order. Loss lines that lead up to a crash are told with it."""
    failures = [failure for failure in run.failures if _matters(failure, run)]
    trouble = list(_loss_problems(run))
    found = []
    for failure in failures:
        problem = _from_failure(failure, run)
        if problem.kind and problem.kind.follows_divergence:
            earlier = [one for one in trouble if one.line <= problem.line]
            trouble = [one for one in trouble if one not in earlier]
            facts = (fact for one in earlier for fact in one.facts[:1])
            alarm = next((one.alarm for one in earlier if one.alarm), None)
            problem = problem._replace(facts=(*problem.facts, *facts), alarm=alarm)
        if run.guard_line:
            problem = problem._replace(tools=tuple(t for t in problem.tools if t is not Tool.HOOK))
        found.append(problem)
    return sorted([*found, *trouble, *_unloaded(run, failures)], key=lambda one: one.line)


def remarks(run: LoggedRun) -> Iterator[Note]:
    for alarm in run.losses.healed:
        assert alarm.healed is not None
        text = f"{describe_alarm(alarm)} It came back by {_place(alarm.healed)}."
        yield Note(COLLAPSE, alarm.onset.line, text, alarm)
    last = run.losses.last_alarm
    if last and _scores_well_after(run, last.onset):
        text = (
            f"The mAP after it is {run.score:.3g}, so probably the objective or the data changed."
        )
        yield Note(COLLAPSE, last.onset.line, f"{describe_alarm(last)} {text}", last)
    spell = None if run.losses.nonfinite or run.losses.stuck_gradient else run.losses.overflow
    if spell and (spell.after or (run.settings.half and not run.failures)):
        text = (
            f"grad_norm is not finite at line {spell.first.line:,}, but the loss is. Under mixed "
            "precision that is normal now and then: the scaler skips such a step."
        )
        yield Note("overflow", spell.first.line, text)
    if run.guard_line:
        text = f"mmguard's hook was on. Its own findings begin at line {run.guard_line:,}."
        yield Note("hook", run.guard_line, text)
    for failure in run.failures:
        first = failure.first
        is_error = first.raised or _fell_back(failure)
        if failure.survived and is_error and not run.guard_line and not _matters(failure, run):
            text = f"Training went on after line {first.line:,}: {_message(first)}"
            yield Note("survived", first.line, text)


def describe_alarm(alarm: Alarm) -> str:
    found, onset = alarm.found, alarm.onset
    shifts = (f"{name} from {s.before:.3g} to {s.after:.3g}" for name, s in found.moved.items())
    terms = f": {listing(shifts, 3)}" if found.moved and len(onset.terms) > 1 else ""
    return (
        f"By {_place(onset)}, the loss left its level of {found.total.before:.3g}. It went to "
        f"{found.total.after:.3g}{terms}."
    )


def _fell_back(failure: Failure) -> bool:
    return failure.first.kind is ASSIGNER_FELL_BACK


def _matters(failure: Failure, run: LoggedRun) -> bool:
    first = failure.first
    if first.kind is NO_DETECTIONS:
        return not (run.score and run.score_line > first.last_line)
    if not failure.survived:
        return True
    if run.guard_line:
        return False
    # A report may show a crash and then another run's loss lines.
    is_fatal = failure.frames or first.on_device or first.role in (Role.ASSERTED, Role.GPU)
    if failure.after or _fell_back(failure):
        return bool(first.kind and is_fatal)
    return bool(first.kind or failure.frames)


def _from_failure(failure: Failure, run: LoggedRun) -> LogProblem:
    first = failure.first
    others = " ".join(e.text for f in run.failures for e in f.errors if e is not first)
    case = FailureContext(
        run.settings, run.losses, first.text, others, failure.frames, failure.after
    )
    case = case._replace(loop=_loop(failure, case))
    facts = [_message(first), *_when(failure, case), *_where(failure, case)]
    shown = [error for error in failure.following if error.role is not Role.ECHO]
    if shown:
        texts = (f"{_quote(_gist(error), 70)} (line {error.line:,})" for error in shown)
        facts.append(f"Follow-on {'errors' if shown[1:] else 'error'}: {listing(texts, 3)}.")
    messages = (e.kind.name if e.kind else e.wording for e in failure.errors)
    return _problem(first.line, first.kind, case, *facts)._replace(
        messages=tuple(messages), is_mention=not first.raised and not failure.frames
    )


def _problem(line: int, kind: ErrorKind | None, case: FailureContext, *facts: str) -> LogProblem:
    if kind is None:
        return LogProblem(line, None, facts)
    tools = tuple(tool for tool in kind.tools if _can_use(tool, case))
    return LogProblem(line, kind, facts, tuple(suspects(kind.causes, case)), tools, (kind.name,))


def _can_use(tool: Tool, case: FailureContext) -> bool:
    if tool is Tool.OPS:
        return (case.settings.version("torch") or (2, 0)) >= (1, 13) and not case.is_mmdet_1
    return not (case.is_detectron2 or case.is_mmdet_1)


def _loop(failure: Failure, case: FailureContext) -> str:
    """The traceback knows better than the last progress line."""
    if case.passes(_TESTING):
        return "val" if case.losses.count or case.passes(r"val_step|in train") else "test"
    return "train" if case.passes(r"train_step|forward_train|run_step") else failure.loop


def _when(failure: Failure, case: FailureContext) -> Iterator[str]:
    during = f"in {_LOOPS[case.loop]}" if case.loop in _LOOPS else ""
    after = f"after {failure.after}" if failure.after else ""
    if not failure.after and not during and case.settings.model and not failure.survived:
        after = "before the first loss line"
    if during or after:
        yield f"It came {' '.join(filter(None, (during, after)))}."


def _where(failure: Failure, case: FailureContext) -> Iterator[str]:
    first, last, own = failure.first, frames.innermost(case.frames), frames.own(case.frames)
    if not last:
        return
    yield f"At {last}" + (last.source and f":\n{_quote(last.source, 90)}")
    if own and own != last:
        yield f"Called from {own}"
    if (first.on_device or first.role in (Role.ASSERTED, Role.GPU)) and not case.settings.blocking:
        yield (
            "That line is probably innocent: a GPU reports a fault late, at whichever call next "
            "waits for it. CUDA_LAUNCH_BLOCKING=1 gives the true line."
        )
    elif first.kind and first.kind.is_late:
        yield "That line is probably innocent: it only met a fault that was made before."


def _loss_problems(run: LoggedRun) -> Iterator[LogProblem]:
    losses = run.losses
    last = losses.last
    if not last:
        return

    def problem(point: LossLine, kind: ErrorKind, *facts: str) -> LogProblem:
        case = FailureContext(run.settings, losses, after=point.position, loop="train")
        return _problem(point.line, kind, case, *facts)

    first = losses.first_nonfinite
    alarm = losses.last_alarm
    if alarm and not _scores_well_after(run, alarm.onset):
        found, onset, _ = alarm
        facts = [
            describe_alarm(alarm),
            *([f"The learning rate was {onset.lr:.3g}."] if onset.lr else []),
            *([f"The last mAP is {run.score:.3g}."] if _scored_since(run, onset) else []),
        ]
        if first and first.position.step > onset.position.step:
            facts[0], first = f"{facts[0]} {_nonfinite(first, losses)}", None
        yield problem(onset, VANISHED if found.vanished else JUMPED, *facts)._replace(alarm=alarm)
    if first:
        yield problem(first, NOT_A_NUMBER, _nonfinite(first, losses))
    stuck = losses.stuck_gradient
    if stuck:
        fact = f"grad_norm is not finite in any line from {_place(stuck.first)}."
        yield problem(stuck.first, NO_GRADIENT, fact)
    if lacks_box_loss(losses.monitor):
        yield problem(last, NO_BOXES, f"In all {losses.count:,} loss lines, no box was trained on.")


def _scored_since(run: LoggedRun, point: LossLine) -> bool:
    return run.score is not None and run.score_line > point.line


def _scores_well_after(run: LoggedRun, point: LossLine) -> bool:
    """The model's own evaluation outweighs what its loss suggests."""
    is_good = (run.score or 0) >= max(_USEFUL_SCORE, 0.9 * run.best_score)
    return _scored_since(run, point) and is_good and not run.losses.first_nonfinite


def _nonfinite(first: LossLine, losses: Losses) -> str:
    terms = (
        listing(f"{name} is {first.terms[name]}" for name in first.nonfinite) or "the sum is inf"
    )
    spell, ending = losses.nonfinite, "It never recovers."
    if spell and spell.after:
        ending = f"The loss is finite again from {_place(spell.after)}."
    elif spell and spell.first is not first:
        ending = f"It is lost for good from {_place(spell.first)}."
    return f"At {_place(first)}, {terms}." + (f" {ending}" if first is not losses.last else "")


def _unloaded(run: LoggedRun, failures: list[Failure]) -> Iterator[LogProblem]:
    """A head that did not load is only a warning, and normal if training follows."""
    kinds = [failure.first.kind for failure in failures]
    if not run.mismatch_line or run.losses.count or WRONG_CHECKPOINT in kinds:
        return
    if run.settings.mismatch and (run.loop or run.score is not None):
        case = FailureContext(run.settings, run.losses, loop="test")
        fact = "The test went on without those weights, so its results mean nothing."
        yield _problem(run.mismatch_line, WRONG_CHECKPOINT, case, fact)


def _place(point: LossLine) -> str:
    return f"{point.position} (line {point.line:,})"


def _message(error: Error) -> str:
    count = counted(error.count, "time") if error.count > 1 else ""
    ranks = f"on {name_ranks(sorted(error.ranks))}" if error.ranks else ""
    repeats = ", ".join(filter(None, (count, ranks)))
    return _quote(error.text) + (repeats and f" ({repeats})")


def _gist(error: Error) -> str:
    return re.sub(r"^(?:[\w.]*Error|what\(\)): +|^.*Warning: ", "", error.text)


def _quote(text: str, most: int = _QUOTED) -> str:
    if len(text) > most:
        text = _FOLDERS.sub(".../", text)
    return text if len(text) <= most else f"{text[: most - 3]}..."
