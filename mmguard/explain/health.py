"""Find the steps of a run whose weights cannot be trusted."""

from __future__ import annotations

from enum import Enum
from itertools import takewhile
from math import inf
from typing import Iterator, NamedTuple, Sequence

from mmguard.config.tree import value_at
from mmguard.explain.loss_curve import LossCurve
from mmguard.explain.records import FindingRecord, SummaryRecord
from mmguard.explain.run import Run
from mmguard.explain.start import LossLine
from mmguard.findings import NUMERIC_CODES, Action, Blame, Code

NEAR_ZERO, USEFUL_SCORE = 0.01, 0.1  # mAP
_SAME_CAUSE_STEPS = 100  # iterations within which the hook gives numeric faults the same cause
_SMOOTHED = 50  # iterations that a logged loss is the mean of, at most
_FAR_ABOVE = 3  # times the healthy loss


class Harm(Enum):
    """What is wrong with the weights. The value says it of a checkpoint."""

    NAN = "is from after the loss became NaN or infinite"
    COLLAPSE = "is from after a collapse had begun"
    EXPLOSION = "is from after the loss had exploded"
    DIVERGENCE = "is from after the weights had diverged"
    GRADIENT = "is from after the gradients became non-finite"
    UNDONE = "is from iterations that a rollback undid"
    NO_BOXES = "was trained without any box"
    BAD_START = "is from a run whose loss was huge from the start"
    NO_STEP = "has learned nothing new, because every batch was skipped"

    @property
    def is_from_the_start(self) -> bool:
        return self in (Harm.NO_BOXES, Harm.BAD_START, Harm.NO_STEP)


class UnhealthySteps(NamedTuple):
    """The steps from ``first`` up to before ``end``, which is infinite if the harm lasts."""

    first: int
    end: float
    harm: Harm


def lasting_harm(run: Run, curve: LossCurve) -> tuple[LossLine, Harm] | None:
    """Return where and how a finite loss went wrong and stayed so."""
    start, collapse, explosion = curve.bad_start, curve.collapse, curve.explosion
    if start and start.is_finite:
        line, harm = start, Harm.BAD_START
    elif collapse and not (collapse.found.vanished and curve.box_loss_is_zero):
        line, harm = collapse.onset, Harm.COLLAPSE
    elif explosion:
        line, harm = explosion.first, Harm.EXPLOSION
    else:
        return None
    is_handled = harm is not Harm.BAD_START and hook_handled(run, line, is_lasting=True)
    return None if is_handled or scores_well_after(run, curve, line) else (line, harm)


def trains_without_boxes(run: Run, curve: LossCurve) -> bool:
    """A user may train only the classifier, on top of boxes that were learned before."""
    needs_boxes = not run.last.settings.no_box_weight and (run.score or 0) < USEFUL_SCORE
    return needs_boxes and (curve.lacks_boxes or curve.lacks_positives)


def scored_after(run: Run, line: LossLine) -> bool:
    after = run.scores[-1].after if run.scores else None
    return after is not None and after.step >= line.step


def scores_well_after(run: Run, curve: LossCurve, line: LossLine) -> bool:
    """A good mAP counts for more than what the loss suggests."""
    is_good = (run.score or 0) >= max(USEFUL_SCORE, 0.9 * run.best_score)
    return is_good and scored_after(run, line) and not curve.first_nonfinite


def hook_handled(run: Run, line: LossLine, is_lasting: bool) -> bool:
    """Return whether the hook found this jump harmless, or undid it. A rollback can also fail."""
    start = run.start_at(line.step)
    spans = [(step, step) for step in start.harmless_jumps]
    if run.rollbacks and not (is_lasting and _stays_high(run, run.rollbacks[-1])):
        spans += [(one.facts.since or one.went_back_to, one.step) for one in run.rollbacks]
    slack = _SMOOTHED + start.interval
    return any(first - slack <= line.step <= last + slack for first, last in spans)


def unhealthy_by_losses(run: Run, curve: LossCurve) -> Iterator[UnhealthySteps]:
    def first_step(line: LossLine) -> int:
        """A loss line is a mean over the iterations since the one before."""
        return 1 + max((one.step for one in run.losses if one.step < line.step), default=0)

    for _, onset, healed in curve.healed:
        if healed and not hook_handled(run, onset, is_lasting=False):
            yield UnhealthySteps(first_step(onset), healed.step, Harm.COLLAPSE)
    lasting = lasting_harm(run, curve)
    if lasting:
        line, harm = lasting
        yield UnhealthySteps(0 if harm is Harm.BAD_START else first_step(line), inf, harm)
    if trains_without_boxes(run, curve):
        yield UnhealthySteps(0, inf, Harm.NO_BOXES)
    if curve.stuck_gradient:
        yield UnhealthySteps(first_step(curve.stuck_gradient), inf, Harm.GRADIENT)


def unhealthy_by_nan(run: Run) -> Iterator[UnhealthySteps]:
    """The weights that gave the first NaN of the run's end were bad a step before, or earlier."""
    lost = list(takewhile(lambda line: not line.is_finite, reversed(run.losses)))
    if lost:
        yield UnhealthySteps(lost[-1].step, inf, Harm.NAN)


def unhealthy_by_hook(records: Sequence[FindingRecord]) -> Iterator[UnhealthySteps]:
    for index, record in enumerate(records):
        facts = record.facts
        if record.action is Action.ROLLBACK:
            harm = Harm.COLLAPSE if facts.since else Harm.UNDONE
            yield UnhealthySteps(facts.since or record.went_back_to + 1, record.step, harm)
        elif record.ends_run and record.code == Code.COLLAPSE and facts.confirmed and facts.since:
            yield UnhealthySteps(facts.since, inf, Harm.COLLAPSE)
        elif record.ends_run and (facts.diverged or facts.blame is Blame.WEIGHTS):
            yield UnhealthySteps(_first_failure(records[: index + 1]) - 1, inf, Harm.DIVERGENCE)


def unhealthy_by_skips(run: Run) -> Iterator[UnhealthySteps]:
    """Find the last steps, if none has passed since the run began or was resumed."""
    start = run.last
    summaries = [one for one in start.records if isinstance(one, SummaryRecord) and one.rank == 0]
    if not (summaries and start.trains and start.reached):
        return
    counters, last = summaries[-1].counters, start.reached.step
    # The counters go through a checkpoint, so they may cover earlier starts too.
    if counters["skipped"] >= counters["iterations"] > 0:
        first = last - counters["iterations"] + 1
    else:
        skips = [one for one in start.findings if one.action is Action.SKIP and one.loop == "train"]
        if len({one.step for one in skips}) < last - start.first_step:
            return
        first = start.first_step + 1
    if first <= 1:
        yield UnhealthySteps(0, inf, Harm.NO_STEP)
    else:  # the checkpoint that it resumed is as good as before
        yield UnhealthySteps(first, last + 1, Harm.NO_STEP)


def _stays_high(run: Run, rollback: FindingRecord) -> bool:
    """Return whether the last loss line is bad, though it has nothing from before the rollback."""
    window = value_at(run.last.config, "log_processor.window_size")
    window = max(window if isinstance(window, int) else _SMOOTHED, run.last.interval)
    if run.losses[-1].step - window < rollback.step:
        return False
    before = [line for line in run.losses if line.step <= rollback.went_back_to]
    healthy = before[-1] if before else run.losses[0]
    return not run.losses[-1].total <= _FAR_ABOVE * healthy.total  # NaN counts as high


def _first_failure(records: Sequence[FindingRecord]) -> int:
    """Return the step of the first numeric fault in the series that ends with the last record."""
    first = records[-1].step
    for record in reversed(records):
        if record.action is Action.ROLLBACK or record.step < first - _SAME_CAUSE_STEPS:
            break
        if record.code in NUMERIC_CODES and record.facts.blame is not Blame.DATA:
            first = min(first, record.step)
    return first
