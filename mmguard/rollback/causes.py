"""Why weights have gone bad. The learning rate is blamed only on evidence."""

from __future__ import annotations

from typing import NamedTuple

from mmguard.diagnosis import input_scale
from mmguard.rollback import loss_monitor
from mmguard.rollback.loss_monitor import LossMonitorState, Shift
from mmguard.rollback.trials import RELEARNING_STEPS, Relearning, Stability

_JUMP = 2  # from one block to the next
_STABILITY_MARGIN = 1 / 5  # a whole run needs a lower lr than the highest that a trial survives
_UNPROVED_CUT, _FIRST_CUT = 1 / 2, 1 / 20  # the second where no lr has proved healthy yet
_PROBABLY = "The learning rate is probably too high"


class Cause(NamedTuple):
    """``evidence`` is a sentence, or empty if no cause was found.

    Attributes:
        safe_lr: A learning rate to try, if the present one is to blame.
        cut: The factor on the learning rate at a first rollback, if ``safe_lr`` is not proved.
        needs_training: Whether the snapshot does better only after some training.
    """

    evidence: str = ""
    safe_lr: float | None = None
    cut: float | None = None
    needs_training: bool = False
    is_input_scale: bool = False


def find_jump(monitor: LossMonitorState, present: float) -> Shift | None:
    """Find a jump of the learning rate just before the collapse. Early warmup does not count."""
    settled = [b.lr for b in monitor.healthy if b.step - monitor.began > loss_monitor.PATIENCE]
    lrs = [*settled[-6:], monitor.excursion.first.lr if monitor.excursion else present]
    steps = (Shift(before, after) for before, after in zip(lrs, lrs[1:]))
    return next((s for s in steps if 0 < _JUMP * s.before <= min(s.after, present)), None)


def of_jump(lr: Shift) -> Cause:
    rise = f"from {lr.before:.3g} to {lr.after:.3g}"
    return Cause(f"{_PROBABLY}: it had just risen {rise}.", lr.before)


def of_relearning(found: Relearning, lr: float) -> Cause:
    return Cause(
        f"The learning rate is too high: in a trial, {RELEARNING_STEPS} iterations at "
        f"{found.lr:.2g} instead of {lr:.2g} learn from the images. They reach a loss of "
        f"{found.trained.loss:.3g}.",
        found.safe_lr,
        needs_training=True,
    )


def of_trial(found: Stability, monitor: LossMonitorState, lr: float, step: int) -> Cause:
    """``step`` is that of the snapshot that the trial began with."""
    start = f"the weights of step {step:,}" if step else "the first weights"
    if found.input_spread:
        trial = "In a trial, training diverges with them, and not once they are normalised."
        cause = f"{input_scale.describe(found.input_spread)} {trial}"
        return Cause(cause, cut=_untried_cut(monitor), is_input_scale=True)
    if found.better_lr and not found.is_stable:
        trial = f"{start} diverge at {lr:.2g}, and not at {found.better_lr:.2g}"
        safe_lr = found.better_lr * _STABILITY_MARGIN
        return Cause(f"The learning rate is too high: in a trial, {trial}.", safe_lr)
    if found.better_lr:
        trial = f"{start} learn faster at {found.better_lr:.2g} than at {lr:.2g}"
        safe_lr = found.better_lr * _STABILITY_MARGIN
        return Cause(f"{_PROBABLY}: in a trial, {trial}.", safe_lr, cut=1)
    if not found.is_stable:
        return Cause(cut=_untried_cut(monitor))
    # A short trial may survive what a run does not, so an lr that still rises stays suspect.
    lrs = [block.lr for block in monitor.healthy]
    if lrs and lr > 1.1 * max(_proved_lr(monitor), lrs[0]):
        return Cause(f"{_PROBABLY}: the problem began when it rose to {lr:.2g}.", lr / 10, cut=1)
    return Cause(cut=1)


def of_circumstances(monitor: LossMonitorState, lr: float) -> Cause:
    """Infer the cause without a trial."""
    if lr <= 1.1 * _proved_lr(monitor):
        return Cause(cut=_UNPROVED_CUT)
    evidence = (
        f"{_PROBABLY}: it had reached {lr:.2g}, and the run has not trained well at that value. "
        "This cause was not tested."
    )
    # A schedule may have jumped to far more than ten times any lr that was seen to work.
    return Cause(evidence, min(lr / 10, monitor.top_lr or lr), _untried_cut(monitor))


def _proved_lr(monitor: LossMonitorState) -> float:
    """Return the highest recent lr after which the run stayed healthy."""
    healthy = monitor.healthy
    older = (b for b in healthy if healthy[-1].step - b.step >= loss_monitor.PATIENCE)
    return max((block.lr for block in older), default=0.0)


def _untried_cut(monitor: LossMonitorState) -> float:
    return _UNPROVED_CUT if _proved_lr(monitor) else _FIRST_CUT
