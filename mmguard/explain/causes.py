"""Gather what a log shows for the catalogue, which then puts an entry's causes in order."""

from __future__ import annotations

from typing import Iterator

from mmguard.config.read import find_config
from mmguard.config.rules import check_config
from mmguard.errors.context import Context, Sign
from mmguard.errors.settings import Settings
from mmguard.explain.health import NEAR_ZERO
from mmguard.explain.loss_curve import LossCurve
from mmguard.explain.run import Run
from mmguard.explain.start import Start
from mmguard.findings import Code, listing
from mmguard.rollback.bands import RISE

_STOCK_LR = 0.02 / 16  # SGD's learning rate for each image of a batch, in most stock configs
_RULE_SIGNS: dict[str, Sign] = {
    Code.STD_ZERO: Sign.ZERO_STD,
    Code.NORM_FROZEN: Sign.FROZEN_NORM,
    Code.LOSS_UNDECODED: Sign.UNDECODED_IOU,
    Code.LEARNING_RATE: Sign.LR_TOO_HIGH,
}


def context_of(run: Run, curve: LossCurve) -> Context:
    """Return what holds for all findings of a run. Each adds its own message and position."""
    start, settings = run.last, run.last.settings
    signs = dict(_loss_signs(curve, settings))
    signs.update(_broken_rules(start))
    lr, batch = settings.lr or 0, (settings.batch_size or 0) * (settings.gpus or 0)
    is_unscaled_sgd = settings.optimizer in ("SGD", None) and not settings.scales_lr
    if is_unscaled_sgd and batch and lr >= 2 * _STOCK_LR * batch:
        # This is too little for a rule to warn of, but it is a clue once the run has failed.
        usual = f"the usual 0.02 for 16 would make it {_STOCK_LR * batch:g}"
        signs[Sign.LR_TOO_HIGH] = f"The learning rate is {lr:g} for a batch of {batch}; {usual}."
    if run.score is not None and run.score < NEAR_ZERO < run.best_score / 5:
        signs[Sign.SCORE_FELL] = f"The mAP fell from {run.best_score:.3g}."
    return Context(
        log=settings.text,
        settings=settings,
        is_detectron2=start.is_detectron2,
        is_guarded=start.is_guarded,
        signs=signs,
    )


def _loss_signs(curve: LossCurve, settings: Settings) -> Iterator[tuple[Sign, str]]:
    if not curve.lines:
        return
    first, last, nonfinite = curve.lines[0], curve.lines[-1], curve.nonfinite
    last_finite = nonfinite.before if nonfinite else curve.recent
    totals = [line.total for line in last_finite]
    if curve.collapse:
        before, after = curve.collapse.found.lr
        if after > 1.5 * before > 0:
            yield Sign.LR_JUMPED, f"The learning rate went from {before:.3g} to {after:.3g} then."
    elif totals and totals[-1] > (1 + RISE) * min(totals) > 0:
        yield Sign.LOSS_ROSE, f"The loss had risen from {min(totals):.3g} to {totals[-1]:.3g}."
    if curve.overflow and not curve.overflow.after and not settings.mixed_precision:
        place = curve.overflow.first.place
        yield Sign.LOSS_ROSE, f"grad_norm is not finite from {place}, while the loss was finite."
    if curve.bad_start:
        when = f"in the first line, at a learning rate of {first.lr:.3g}"
        when = "before any update of the weights" if first.step <= 1 else when
        yield Sign.BAD_START, f"The loss is {first.total:.3g} {when}."
    if curve.only_box_loss_failed:
        names = listing(curve.first_nonfinite_terms)
        yield Sign.ONLY_BOX_LOSS_NAN, f"At first, only {names} became NaN or infinite."
    negative = curve.negative_box_loss
    if negative:
        value, name = min((value, name) for name, value in negative.box_terms.items())
        yield Sign.NEGATIVE_BOX_LOSS, f"{name} was {value:.3g} at {negative}."
    if curve.box_loss_is_zero and not settings.no_box_weight:
        yield Sign.NO_BOX_LOSS, "The box loss is 0 in every line."
    if nonfinite and not nonfinite.after:
        yield Sign.COLLAPSED, f"The loss is not finite from {nonfinite.first.place}."
    elif curve.explosion or (curve.collapse and not curve.box_loss_is_zero):
        yield Sign.COLLAPSED, "The loss had collapsed."
    if first is not last and last.total > first.total / 2:
        yield Sign.LOSS_STALLED, f"The loss only went from {first.total:.3g} to {last.total:.3g}."


def _broken_rules(start: Start) -> Iterator[tuple[Sign, str]]:
    """Apply the rules of ``mmguard check``. A paste may lack the line that loads the weights."""
    config, settings = start.config or find_config(start.settings.text), start.settings
    has_weights = settings.loads_weights or "load_from" not in config
    for finding in check_config(config, settings.gpus, has_weights):
        values = [value for fix in finding.fixes for value in fix.changes.values()]
        is_too_low = finding.code is Code.LEARNING_RATE and max(values) > (settings.lr or 0)
        if finding.code in _RULE_SIGNS and not is_too_low:
            yield _RULE_SIGNS[finding.code], f"In the config, {finding.subject}."
