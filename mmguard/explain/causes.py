"""Gather what a log shows for the catalogue, which then puts an entry's causes in order."""

from __future__ import annotations

from typing import Iterator

from mmguard.config.read import find_config
from mmguard.config.rules import check_config
from mmguard.errors import Context, Entry, Sign, rank_causes, tool_advice
from mmguard.explain.loss_curve import LossCurve
from mmguard.explain.run import Run
from mmguard.explain.scores import NEAR_ZERO
from mmguard.explain.settings import Settings
from mmguard.explain.start import Start
from mmguard.findings import Code, Fix, listing
from mmguard.rollback.bands import RISE

_STOCK_LR = 0.02 / 16  # SGD's learning rate for each image of a batch, in most stock configs
_COCO = 80  # classes
_RULE_SIGNS: dict[str, Sign] = {
    Code.STD_ZERO: Sign.ZERO_STD,
    Code.NORM_FROZEN: Sign.FROZEN_NORM,
    Code.LOSS_UNDECODED: Sign.UNDECODED_IOU,
    Code.LEARNING_RATE: Sign.LR_TOO_HIGH,
}


def context_of(run: Run, curve: LossCurve) -> Context:
    """Return what holds for all findings of a run. Each adds its own message and position."""
    start, settings = run.last, run.last.settings
    versions = dict(settings.versions)
    if start.is_detectron2:
        versions.setdefault("Detectron2", "")
    signs = dict(_loss_signs(curve, settings))
    signs.update(_broken_rules(start))
    signs.update(_setting_signs(settings))
    if run.score is not None and run.score < NEAR_ZERO < run.best_score / 5:
        signs[Sign.SCORE_FELL] = f"The mAP fell from {run.best_score:.3g}."
    return Context(
        log=start.header.text,
        versions=versions,
        python=settings.python,
        model=settings.model,
        num_classes=settings.num_classes,
        class_count=settings.class_count,
        batch_size=settings.batch_size,
        mixed_precision=settings.mixed_precision,
        is_guarded=start.is_guarded,
        signs=signs,
    )


def fixes_for(entry: Entry, context: Context) -> tuple[Fix, ...]:
    """Return a fix for each likely cause, and then the parts of mmguard that can find the cause."""
    causes = rank_causes(entry, context)
    fixes = [Fix(one.advice, cause=one.cause, evidence=one.evidence) for one in causes]
    return (*fixes, *map(Fix, tool_advice(entry, context)))


def _loss_signs(curve: LossCurve, settings: Settings) -> Iterator[tuple[Sign, str]]:
    if not curve.lines:
        return
    first, last, nonfinite = curve.lines[0], curve.lines[-1], curve.nonfinite
    totals = [line.total for line in (nonfinite.before if nonfinite else curve.recent)]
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
    config, settings = start.config or find_config(start.header.text), start.settings
    has_weights = settings.loads_weights or "load_from" not in config
    for finding in check_config(config, settings.gpus, has_weights):
        values = [value for fix in finding.fixes for value in fix.changes.values()]
        is_too_low = finding.code is Code.LEARNING_RATE and max(values) > (settings.lr or 0)
        if finding.code in _RULE_SIGNS and not is_too_low:
            yield _RULE_SIGNS[finding.code], f"In the config, {finding.subject}."


def _setting_signs(settings: Settings) -> Iterator[tuple[Sign, str]]:
    lr, batch = settings.lr or 0, (settings.batch_size or 0) * (settings.gpus or 0)
    is_unscaled_sgd = settings.optimizer in ("SGD", None) and not settings.scales_lr
    if is_unscaled_sgd and batch and lr >= 2 * _STOCK_LR * batch:
        # This is too little for a rule to warn of, but it is a clue once the run has failed.
        usual = f"the usual 0.02 for 16 would make it {_STOCK_LR * batch:g}"
        yield Sign.LR_TOO_HIGH, f"The learning rate is {lr:g} for a batch of {batch}; {usual}."
    counts, mismatch = settings.num_classes, settings.mismatch
    has_background = settings.versions.get("MMDetection", "").startswith(("0.", "1."))
    if settings.default_names and counts and counts[0] != (_COCO + 1 if has_background else _COCO):
        text = f"The config has num_classes={counts[0]}, and a CocoDataset with no class list."
        yield Sign.DEFAULT_CLASSES, text
    if mismatch:
        name, there, here = mismatch
        text = f"{name} has {there} outputs in the checkpoint and {here} in the model."
        yield Sign.HEAD_NOT_LOADED, text
