"""Put a collapse, its trial and a rollback into words."""

from __future__ import annotations

from mmguard.findings import Action, Code, Facts, Finding, counted, listing
from mmguard.rollback.bands import NORM
from mmguard.rollback.loss_monitor import Collapse, Shift
from mmguard.rollback.snapshot_store import StoredSnapshot
from mmguard.rollback.trials import Confirmation, FlipTest, Relearning


def collapsed(found: Collapse, step: int, tried: Confirmation | None) -> Finding:
    shifts = {"the loss": found.total, **found.moved}
    moves = listing((f"{name} from {_show(shift)}" for name, shift in shifts.items()), 5)
    details = [f"It has lasted {counted(step + 1 - found.since, 'iteration')}: {moves}."]
    if found.vanished:
        details.append(
            "A box loss below zero rewards inverted boxes."
            if min(shift.after for shift in shifts.values()) < 0
            else "That looks like success, but probably no prediction matches a box any more."
        )
    if tried is None:
        details.append(
            "This is only a suspicion, as no trial has tested the weights. If you changed a loss "
            "weight or the data at that point, nothing is wrong."
        )
    elif tried.relearning:
        details.append(_flip_test(tried.relearning.present))
    else:
        details.append(f"The weights are to blame: {_comparison(tried)}.")
    return Finding(
        Code.COLLAPSE,
        Action.NONE,
        f"a {'collapse' if tried else 'suspected collapse'} that began near step {found.since:,}",
        tuple(details),
        facts=Facts(
            since=found.since,
            lr=found.lr.after,
            terms=[name for name in found.moved if name != NORM],
            levels={name: list(s) for name, s in {"loss": found.total, **found.moved}.items()},
            confirmed=tried is not None,
        ),
    )


def never_learned(found: Relearning, since: int, step: int, lr: float) -> Finding:
    learned = "nothing" if found.present.ignores_images else "little"
    subject = f"a run that has learned {learned} in {counted(step + 1 - since, 'iteration')}"
    facts = Facts(since=since, lr=lr, confirmed=True)
    return Finding(Code.COLLAPSE, Action.NONE, subject, (_flip_test(found.present),), facts=facts)


def stopped_using_images(flip: FlipTest, tried: Confirmation, lr: float) -> Finding:
    details = _flip_test(flip), f"The weights are to blame: {_comparison(tried)}."
    facts = Facts(since=tried.step + 1, lr=lr, confirmed=True)
    subject = f"a collapse that began after step {tried.step:,}"
    return Finding(Code.COLLAPSE, Action.NONE, subject, details, facts=facts)


def new_level(found: Collapse, tried: Confirmation) -> tuple[str, str]:
    return (
        f"mmguard: the loss went from {_show(found.total)} near step {found.since:,}, and that is "
        "its new level.",
        f"The objective or the data changed, and the weights are fine: {_comparison(tried)}.",
    )


def rolled_back(number: int, limit: int, chosen: StoredSnapshot, step: int, lr: Shift) -> str:
    detail = (
        f"Rollback {number} of at most {limit}: the weights and the optimizer are those of "
        f"{_when(chosen.step)}, {counted(step - chosen.step, 'iteration')} ago."
    )
    if lr.after < lr.before:
        detail += f" The learning rate goes from {_show(lr)}, and later decays still apply."
    left_out = chosen.snapshot.left_out
    if left_out:
        detail += f" These buffers are too large to be restored: {listing(left_out)}."
    return detail


def _comparison(tried: Confirmation) -> str:
    return (
        f"on the same batches the loss is {tried.present:.3g} now, and {tried.earlier:.3g} with "
        f"the weights of {_when(tried.step)}"
    )


def _flip_test(flip: FlipTest) -> str:
    if not flip.ignores_images:
        return f"On the same batches, the run's own loss is {flip.loss:.3g}."
    return (
        f"The model ignores its images: its loss is {flip.loss:.3g}, and "
        f"{flip.flipped_loss:.3g} with the images upside down."
    )


def _when(step: int) -> str:
    return f"step {step:,}" if step else "the start"


def _show(shift: Shift) -> str:
    return f"{shift.before:.3g} to {shift.after:.3g}"
