"""Tell an mAP that will stay low from one that may still rise."""

from __future__ import annotations

from mmguard.explain.run import Run
from mmguard.explain.start import Evaluation
from mmguard.findings import listing

NEAR_ZERO = 0.01
_ZERO = 0.0005  # printed as 0.000
_LEARNED = 0.05
_TRIAL_RUN = 100  # iterations: a shorter run only tries the set-up
_LEARNS_BY = 1500  # iterations: about an epoch of COCO in large batches
_MANY_EPOCHS = 8  # where the length of the run is not known
_STALLED = 3  # evaluations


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
    if last.is_last_by_eta if share is None else share >= 1:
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
