"""Feed the rule for a collapse with the numbers of all ranks."""

from __future__ import annotations

from statistics import fmean

from mmguard.checks import collapse
from mmguard.checks.ballots import Ballot
from mmguard.checks.collapse import NORM, Watch
from mmguard.guard.iteration import Iteration
from mmguard.guard.ranks.team import Team


def take_in(watch: Watch, now: Iteration) -> Watch:
    """Add an iteration, unless its numbers say nothing of the model.

    A batch without boxes rightly has no box loss. It counts only while that has always been so.
    """
    if now.skipped or not now.terms or (watch.has_box_loss and not now.has_boxes):
        return watch
    norm = {} if now.gradient_norm is None else {NORM: now.gradient_norm}
    return collapse.add(watch, {**now.terms, **norm})


def close_block(
    watch: Watch, step: int, rate: float, team: Team | None, willing: bool
) -> tuple[Watch, bool]:
    """Judge the block by its mean over the ranks, and say whether all of them are ``willing``."""
    values = collapse.summary(watch)
    if team:
        ballots = team.vote(Ballot(step, "the losses' course", figures=(values, rate, willing)))
        if any(not ballot.figures for ballot in ballots):  # the next vote will name the mismatch
            return watch, False
        shares, rates, wills = zip(*(ballot.figures for ballot in ballots))
        values, rate, willing = collapse.pool(shares, fmean), max(rates), all(wills)
    return collapse.close(watch, step, values, rate), willing
