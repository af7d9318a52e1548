"""Put a collapse, and a rollback, into words."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from mmguard.advice import Advice
from mmguard.findings import Action, Code, Facts, Finding, counted, listing
from mmguard.rollback.loss_monitor import NORM, Collapse, Shift

ROLLBACK_HINT = (
    "With rollback=True, mmguard goes back to a healthy state and lowers the learning rate itself."
)


def collapsed(found: Collapse, step: int, fix: str) -> Finding:
    shifts = {"the loss": found.total, **found.moved}
    moves = listing((f"{name} from {_show(shift)}" for name, shift in shifts.items()), 5)
    details = [f"It has lasted {counted(step + 1 - found.since, 'iteration')}: {moves}."]
    if found.vanished:
        details.append(
            "Below zero, a box loss rewards inverted boxes."
            if min(shift.after for shift in shifts.values()) < 0
            else "That looks like success, but probably no prediction matches a box any more."
        )
    elif NORM in found.moved and found.moved[NORM].after < found.moved[NORM].before:
        details.append("With gradients so small, the network has probably lost its features.")
    before, after = found.lr
    rose = f", up from {before:.3g}" if after > before else ""
    details.append(f"The learning rate was {after:.3g} then{rose}.")
    return Finding(
        Code.COLLAPSE,
        Action.NONE,
        f"a collapse that began near step {found.since:,}",
        tuple(details),
        fix,
        facts=Facts(
            since=found.since,
            lr=after,
            terms=[name for name in found.moved if name != NORM],
            levels={name: list(s) for name, s in {"loss": found.total, **found.moved}.items()},
        ),
    )


def no_positives(step: int, has_boxes: bool, advice: Advice) -> Finding:
    cause = (
        "The batches have boxes, but the assigner matches none of them.",
        "Compare the sizes of the boxes with the anchors or strides, and see that no loss_weight "
        "is 0.",
    )
    if not has_boxes:
        cause = "No batch has had a box.", advice.no_boxes
    subject = f"the box loss has been 0 since the start, for {counted(step, 'iteration')}"
    return Finding(Code.NO_POSITIVES, Action.NONE, subject, cause[:1], cause[1])


class LrAdvice(NamedTuple):
    """The ``lr`` for the config, and by what the schedule has multiplied the one in there."""

    lr: float
    raised: float


def rolled_back(
    finding: Finding,
    steps: tuple[int, int],
    count: tuple[int, int],
    lr: Shift,
    advice: LrAdvice | None,
) -> Finding:
    """``steps`` are from and to; ``count`` is this rollback's number and the limit."""
    now, to = steps
    detail = (
        f"Rollback {count[0]} of at most {count[1]}: the weights and the optimizer are those of "
        f"{f'step {to:,}' if to else 'the start'}, {counted(now - to, 'iteration')} ago. The "
        f"learning rate goes from {_show(lr)}, and keeps the schedule's later decays."
    )
    fix = ""
    if advice:
        fix = f"For the next run, set the optimizer's lr={advice.lr:.2g}."
    if advice and advice.raised > 1.5:
        fix += f" Or fix the schedule, which had multiplied it by {advice.raised:.3g}."
    advised = advice and advice.lr
    rollback = {"number": count[0], "to": to, "rate": lr.after, "config_rate": advised}
    return replace(
        finding,
        action=Action.ROLLBACK,
        details=(*finding.details, detail),
        fix=fix,
        facts=replace(finding.facts, rollback=rollback),
    )


def _show(shift: Shift) -> str:
    return f"{shift.before:.3g} to {shift.after:.3g}"
