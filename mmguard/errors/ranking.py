"""Order an entry's causes by the clues."""

from __future__ import annotations

from typing import NamedTuple

from mmguard.errors.context import Context
from mmguard.errors.entries import Entry


class LikelyCause(NamedTuple):
    name: str
    cause: str
    advice: str
    evidence: tuple[str, ...]
    score: int


def rank_causes(entry: Entry, context: Context) -> list[LikelyCause]:
    """Return the causes that are still possible, the likeliest first.

    A cause's score is the sum of the weights of its clues that were found. A usual cause is left
    out if the clues speak against it, and a rare one unless they speak for it.
    """
    likely = []
    for cause in (*entry.rare_causes, *entry.causes):
        answers = ((weight, clue(context)) for clue, weight in cause.clues)
        found = sorted((pair for pair in answers if pair[1]), key=lambda pair: -pair[0])
        score = sum(weight for weight, _ in found)
        if score > 0 or (score == 0 and cause in entry.causes):
            evidence = tuple(sentence for weight, sentence in found if weight > 0)
            likely.append(LikelyCause(cause.name, cause.cause, cause.advice, evidence, score))
    return sorted(likely, key=lambda cause: -cause.score)
