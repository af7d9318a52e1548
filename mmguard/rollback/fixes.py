"""What to change, for each cause of bad weights."""

from __future__ import annotations

from mmguard.advice import RunProgress
from mmguard.findings import Finding, Fix
from mmguard.rollback.causes import Cause
from mmguard.rollback.collapse_messages import has_own_fix
from mmguard.rollback.lr_cap import highest_lr
from mmguard.rollback.watch import CollapseWatch


def for_restart(watch: CollapseWatch, cause: Cause, progress: RunProgress) -> Fix:
    """Return the fix for a run that the user must start again."""
    clips = bool(watch.run.max_grad_norm())
    fix = _fix_for(watch, cause)
    advice = watch.run.advice.for_divergence(progress, fix.advice, clips)
    return Fix(advice, fix.changes, cause=cause.evidence)


def after_rollback(watch: CollapseWatch, finding: Finding, cause: Cause) -> tuple[Fix, ...]:
    if has_own_fix(finding):
        return finding.fixes
    advice, changes, *_ = _fix_for(watch, cause)
    if not advice:
        return ()
    return (Fix(f"For the next run, {advice[0].lower()}{advice[1:]}", changes),)


def config_lr(watch: CollapseWatch, safe_lr: float) -> float | None:
    """Return the value of the lr's setting under which the schedule stays below ``safe_lr``."""
    setting, (_, peak) = watch.run.lr_setting(), _schedule(watch)
    return setting.value * safe_lr / peak if setting and peak else None


def _fix_for(watch: CollapseWatch, cause: Cause) -> Fix:
    if cause.is_input_scale:
        return Fix(watch.run.advice.normalise_inputs)
    if not cause.safe_lr:
        return Fix()
    setting, lower = watch.run.lr_setting(), config_lr(watch, cause.safe_lr)
    if not (setting and lower):
        return Fix(f"Keep the learning rate below {cause.safe_lr:.2g}.")
    full, peak = _schedule(watch)
    advice = f"Lower {setting.key} from {setting.value:g} to {lower:.2g}"
    if peak > 1.5 * full and setting.key == watch.run.advice.lr_key:
        advice += f", or fix the schedule, which had multiplied it by {peak / full:.3g}"
    return Fix(f"{advice}.", {setting.key: float(f"{lower:.2g}")})


def _schedule(watch: CollapseWatch) -> tuple[float, float]:
    """Return the lr before any schedule, and the highest that is still to come."""
    optimizers, monitor, cap = watch.run.optimizers(), watch.state.monitor, watch.state.lr_cap
    present = highest_lr(optimizers) or 0.0
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    default = getattr(optimizers[0], "defaults", {}).get("lr") if groups else None
    starts = [group.get("max_lr", group.get("initial_lr", default)) for group in groups]
    full = float(max(filter(None, starts), default=present))
    has_decayed = present < (cap.peak if cap else monitor.top_lr)
    return full, present if has_decayed else max(present, full)
