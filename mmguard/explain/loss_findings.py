"""The findings that a run's loss lines and evaluations give, without any error message."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Iterator

from mmguard.errors.advice import fixes_for
from mmguard.errors.catalogue import entry
from mmguard.errors.context import Context
from mmguard.explain import health
from mmguard.explain.health import NEAR_ZERO, USEFUL_SCORE, Harm
from mmguard.explain.loss_curve import BadLines, LoggedCollapse, LossCurve
from mmguard.explain.run import Run
from mmguard.explain.start import Evaluation, LossLine
from mmguard.findings import Action, Code, Facts, Finding, Location, Severity, listing

_ZERO = 0.0005  # printed as 0.000
_LEARNED = 0.05
_TRIAL_RUN = 100  # iterations: a shorter run only tries the set-up
_LEARNS_BY = 1500  # iterations: about an epoch of COCO in large batches
_MANY_EPOCHS = 8  # where the length of the run is not known
_STALLED = 3  # evaluations


def error_at(log: Path | None, line: int, name: str, context: Context, *details: str) -> Finding:
    """Make the finding for the catalogue's entry of this name."""
    known = entry(name)
    location, fixes = Location(files=(str(log),), line=line), fixes_for(known, context)
    return Finding(
        known.code, Action.NONE, known.meaning, details, fixes, location, severity=Severity.ERROR
    )


def note_at(log: Path | None, line: int, code: str, text: str) -> Finding:
    """Make a finding for something that looks alarming, but did no harm."""
    location = Location(files=(str(log),), line=line)
    return Finding(code, Action.NONE, text, location=location, severity=Severity.NOTE)


def loss_errors(run: Run, curve: LossCurve, context: Context) -> Iterator[Finding]:
    def error(line: LossLine, name: str, *details: str) -> Finding:
        if health.scored_after(run, line):
            details += (f"The last mAP is {run.score:.3g}.",)
        here = replace(context, loop="train", step=line.step, epoch=line.position.epoch or 0)
        return error_at(line.log or run.last.source, line.number, name, here, *details)

    if health.trains_without_boxes(run, curve):
        lines = f"all {run.loss_count:,} loss lines" if run.losses[1:] else "the first loss line"
        if curve.lacks_boxes:
            yield error(run.losses[-1], "no-boxes", f"The box loss is 0 in {lines}.")
        else:
            text = f"In {lines}, only the RPN has a box loss above 0."
            yield error(run.losses[-1], "no-positives", text)
    lasting, first_nan = health.lasting_harm(run, curve), curve.first_nonfinite
    if lasting:
        onset, harm = lasting
        name, text = _describe_harm(curve, onset, harm)
        if first_nan and first_nan.step > onset.step:
            text, first_nan = f"{text} {_describe_nan(curve, first_nan)}", None
        details = [text, f"The learning rate was {onset.lr:.3g}."] if onset.lr else [text]
        finding = error(onset, name, *details)
        if harm is Harm.COLLAPSE and curve.collapse:
            finding = replace(finding, facts=_facts(curve.collapse))
        yield finding
    if first_nan:
        yield error(first_nan, "nan", _describe_nan(curve, first_nan))
    stuck = curve.stuck_gradient
    if stuck:
        yield error(stuck, "gradient", f"grad_norm is not finite in any line from {stuck}.")


def low_score(run: Run, context: Context) -> Finding | None:
    reason = why_failed(run)
    if not reason:
        return None
    last = run.scores[-1]
    context = replace(context, loop="val" if last.epoch or last.after else "test")
    if last.after:
        context = replace(context, step=last.after.step, epoch=last.after.epoch or 0)
    if (last.score or 0) < 0:
        return error_at(last.log, last.line, "nothing-to-find", context, reason)
    after = f", after {last.after}" if last.after else ""
    text = f"The last mAP is {run.score:.3g}{after}. {reason}"
    return error_at(last.log, last.line, "low-map", context, text)


def why_failed(run: Run) -> str:
    """Say why the last mAP shows a failed run. Empty if it is not low, or if it may still rise."""
    if run.score is None or run.score >= NEAR_ZERO:
        return ""
    last, score = run.scores[-1], run.score
    if (last.score or 0) < 0:
        return "The annotations that it is measured on have no box of these classes."
    if run.best_score >= _LEARNED:
        return f"It had been {run.best_score:.3g}."
    if not last.after:
        if score < _ZERO and (last.epoch or 0) >= _STALLED and not run.last.settings.max_epochs:
            return f"It had {last.epoch} epochs to learn."
        if not run.losses and last.epoch is None:
            return "The log shows no training before it."
        return _why_late(run, last)
    if last.after.step < _TRIAL_RUN:
        return ""
    late = _why_late(run, last)
    starts_slowly = run.last.settings.model == "DETR"  # it scores near 0 for its first epochs
    if late or last.after.step < _LEARNS_BY or _is_warming_up(run, last) or starts_slowly:
        return late
    if score < _ZERO:
        return f"After {last.after.step:,} iterations, a detector that learns has a higher mAP."
    values = [one.score or 0 for one in run.scores[-_STALLED:]]
    if len(values) == _STALLED and score <= values[0]:
        return f"It does not rise: the last evaluations gave {listing(f'{v:.3g}' for v in values)}."
    return ""


def _why_late(run: Run, last: Evaluation) -> str:
    settings, share = run.last.settings, None
    if last.epoch and settings.max_epochs:
        share = last.epoch / settings.max_epochs
    elif last.after and last.epoch is None and settings.max_iters:
        share = last.after.step / settings.max_iters
    is_over = last.is_last_by_eta if share is None else share >= 1
    if is_over:
        return "That was the end of the run."
    if share is not None:
        is_long = not last.after or last.after.step >= _LEARNS_BY
        return "More than half of the run was over." if share > 0.5 and is_long else ""
    rates = _rates_before(run, last)
    if rates and 0 < rates[-1] < max(rates) / 2:
        return "The learning rate had already been lowered."
    if (last.epoch or 0) >= _MANY_EPOCHS and not _is_warming_up(run, last):
        return f"It had {last.epoch} epochs to learn."
    return ""


def _is_warming_up(run: Run, evaluation: Evaluation) -> bool:
    rates = _rates_before(run, evaluation)
    return len(rates) > 1 and max(rates) == rates[-1] > rates[-2]


def _rates_before(run: Run, evaluation: Evaluation) -> list[float]:
    step = evaluation.after.step if evaluation.after else 0
    return [line.lr for line in run.losses if line.step <= step]


def early_score(run: Run) -> Finding | None:
    """For a run in which nothing else is wrong."""
    if run.score is None or run.score >= NEAR_ZERO:
        return None
    last = run.scores[-1]
    text = (
        f"The mAP at line {last.line:,} is only {run.score:.3g}, but it may still rise. If it does "
        "not, compare your class names with those in the annotations, and draw some boxes."
    )
    if not run.losses:
        text += " On 2.x, an epoch that is shorter than the log interval prints no loss line."
    return note_at(last.log, last.line, Code.LOW_MAP.value, text)


def loss_notes(run: Run, curve: LossCurve) -> Iterator[Finding]:
    def note(line: LossLine, code: str, text: str) -> Finding:
        return note_at(line.log or run.last.source, line.number, code, text)

    def collapse_note(collapse: LoggedCollapse, outcome: str) -> Finding:
        text = f"{_describe_collapse(collapse)} {outcome}"
        return replace(note(collapse.onset, Code.COLLAPSE.value, text), facts=_facts(collapse))

    for collapse in curve.healed:
        if not health.hook_handled(run, collapse.onset, is_lasting=False):
            yield collapse_note(collapse, f"It came back by {collapse.healed}.")
    last = curve.collapse
    is_handled = last and health.hook_handled(run, last.onset, is_lasting=False)
    if last and not is_handled and health.scores_well_after(run, curve, last.onset):
        outcome = f"The mAP after it is {run.score:.3g}, so the loss or the data probably changed."
        yield collapse_note(last, outcome)
    boxes, masks = run.score or 0, run.last.mask_score
    if masks is not None and masks < NEAR_ZERO and boxes >= USEFUL_SCORE:
        text = (
            f"The box mAP is {boxes:.3g}, but the mask mAP is only {masks:.3g}. Draw some "
            "annotated and predicted masks, and compare their sizes with the size of the image."
        )
        yield note_at(run.scores[-1].log, run.scores[-1].line, "low-mask-map", text)
    spike = curve.spike
    is_handled = spike and health.hook_handled(run, spike.first, is_lasting=False)
    if spike and not is_handled and not health.lasting_harm(run, curve):
        advice = "The log ends too soon to tell if it comes back. If not, lower the learning rate."
        yield note(spike.first, "spike", f"{_describe_rise(spike)} {advice}")
    overflow = None if curve.nonfinite or curve.stuck_gradient else curve.overflow
    if overflow and (overflow.after or (run.last.settings.mixed_precision and not run.failures)):
        text = (
            f"grad_norm is not finite at {overflow.first.place}, but the loss is finite. With "
            "mixed precision this is normal from time to time: the scaler skips such a step."
        )
        yield note(overflow.first, "overflow", text)


def _facts(collapse: LoggedCollapse) -> Facts:
    found, healed = collapse.found, collapse.healed
    levels = {name: list(shift) for name, shift in {"loss": found.total, **found.moved}.items()}
    return Facts(since=found.since, levels=levels, healed_line=healed.number if healed else None)


def _describe_harm(curve: LossCurve, onset: LossLine, harm: Harm) -> tuple[str, str]:
    """Return the name of its entry in the catalogue, and a sentence."""
    if harm is Harm.COLLAPSE and curve.collapse:
        name = "fall" if curve.collapse.found.vanished else "jump"
        return name, _describe_collapse(curve.collapse)
    if harm is Harm.EXPLOSION and curve.explosion:
        return "explosion", _describe_rise(curve.explosion)
    return "start", f"At {onset}, the loss is already {onset.total:.3g}."


def _describe_collapse(collapse: LoggedCollapse) -> str:
    found, onset = collapse.found, collapse.onset
    shifts = (f"{name} from {s.before:.3g} to {s.after:.3g}" for name, s in found.moved.items())
    terms = f": {listing(shifts, 3)}" if found.moved and len(onset.terms) > 1 else ""
    return (
        f"By {onset}, the loss left its level of {found.total.before:.3g}. It went to "
        f"{found.total.after:.3g}{terms}."
    )


def _describe_rise(rise: BadLines) -> str:
    before = f" from {min(line.total for line in rise.before):.3g}" if rise.before else ""
    return f"By {rise.first}, the loss had risen{before} to {rise.first.total:.3g}."


def _describe_nan(curve: LossCurve, first: LossLine) -> str:
    terms = listing(f"{name} is {value}" for name, value in curve.first_nonfinite_terms.items())
    text = f"At {first}, {terms or 'the sum is inf'}."
    latest = curve.nonfinite
    if first is curve.lines[-1] or not latest:
        return text
    if latest.after:
        return f"{text} The loss is finite again from {latest.after}."
    if latest.first is not first:
        return f"{text} It recovers, but is never finite again from {latest.first}."
    return f"{text} It never recovers."
