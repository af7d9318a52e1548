"""The band around a loss's recent level, and what lies outside it.

A term's rise is measured against the sum, as a small term may multiply in a healthy run.
"""

from __future__ import annotations

import re
from statistics import median
from typing import Callable, Mapping, NamedTuple, Sequence

TOTAL, NORM = "loss", "grad_norm"
MIN_BLOCKS = 3  # a level or a trend needs this many
RISE = 0.4  # of the sum's level: a smaller rise is not a jump
NOISE = 3  # times the usual change between blocks: a smaller rise is not a jump
_FEW_BLOCKS = 20  # with fewer, the usual change is uncertain, so NOISE is raised by 1
FALL = 0.02  # of the sum's level: a loss below this counts as zero
WIDE, NARROW = 1.0, 0.5  # the band to leave, and the one to come back to
_MIN_TOTAL_RISE = 0.1  # of the sum's level: the sum must rise this much along with a term
_BOX_FALL = 0.001  # like FALL, for a box term
_USUAL_LOSS = 2.0  # a fall from far above this is learning, unless it ends near zero
_NORM_FALL = 0.2  # of its level
_BOX_TERM = re.compile(r"(?!unsup).*(box|iou|_loc)")
_PROPOSAL_TERM = re.compile(r"rpn|objectness")

Values = Mapping[str, float]


class Block(NamedTuple):
    """The iterations up to ``step``. ``values`` has the terms, ``TOTAL``, and perhaps ``NORM``."""

    step: int
    values: Values
    lr: float


def outside(values: Values, healthy: Sequence[Block], width: float = WIDE) -> list[str]:
    """Name the losses that are outside their bands."""
    return risen(values, healthy, width) + fallen(values, healthy, width)


def risen(values: Values, healthy: Sequence[Block], width: float = WIDE) -> list[str]:
    """Name the losses that have jumped. A term counts only if the sum has risen too."""
    total = level(healthy, TOTAL)
    if total <= 0:  # a negative likelihood has no scale to judge by
        return []
    if values[TOTAL] < (1 + width * _MIN_TOTAL_RISE) * total:
        return []
    noise = NOISE + (len(healthy) < _FEW_BLOCKS)

    def has_risen(name: str) -> bool:
        excess = (values[name] - level(healthy, name)) / width
        return excess > RISE * total and excess > noise * _usual_change(healthy, name)

    return [name for name in values if name != NORM and has_risen(name)]


def fallen(values: Values, healthy: Sequence[Block], width: float = WIDE) -> list[str]:
    """Name the sum and the box terms that have vanished, unless they often do."""
    total = level(healthy, TOTAL)

    def has_fallen(name: str) -> bool:
        usual, share = level(healthy, name), FALL if name == TOTAL else _BOX_FALL
        if usual <= FALL * total or values[name] >= min(usual, _USUAL_LOSS) * share / width:
            return False
        return values[name] < 0 or usual > 2 * _usual_change(healthy, name)

    names = (name for name in values if name == TOTAL or is_box_term(name))
    return list(filter(has_fallen, names)) if total > 0 else []


def is_dead(values: Values, healthy: Sequence[Block]) -> bool:
    """Return whether the gradients have stayed near zero, even if the loss has come down.

    The network has then lost its features, and learns only its biases. Those alone can take
    the loss below its first levels.
    """
    learned = 0.9 if len(healthy) >= MIN_BLOCKS else 0.5
    if NORM not in values or values[TOTAL] < learned * level(healthy, TOTAL):
        return False
    return values[NORM] < _NORM_FALL * level(healthy, NORM)


def proposals_improve(values: Values, healthy: Sequence[Block]) -> bool:
    """A two-stage detector's second stage then gets more positives, and its losses rise."""
    names = [name for name in values if _PROPOSAL_TERM.search(name)]
    now, before = sum(values[n] for n in names), sum(level(healthy, n) for n in names)
    return bool(names) and now < (1 + RISE) * before


def is_box_term(name: str) -> bool:
    return bool(_BOX_TERM.match(name))


def level(healthy: Sequence[Block], name: str) -> float:
    """Return the lower of two medians, so the level follows a fall quickly and a rise slowly."""
    series = _series(healthy, name) or [0.0]
    return min(median(series), median(series[-max(MIN_BLOCKS, len(series) // 2) :]))


def pool(rows: Sequence[Values], average: Callable[[list[float]], float]) -> dict[str, float]:
    """Average each name over the rows that have it."""
    if len(rows) == 1:
        return dict(rows[0])
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: average([row[name] for row in rows if name in row]) for name in names}


def medians_of(blocks: Sequence[Block]) -> dict[str, float]:
    return pool([block.values for block in blocks], median)


def _usual_change(healthy: Sequence[Block], name: str) -> float:
    series = _series(healthy, name)
    changes = [abs(one - other) for one, other in zip(series, series[1:])]
    return median(changes) if len(series) >= MIN_BLOCKS else 0.0


def _series(blocks: Sequence[Block], name: str) -> list[float]:
    return [block.values[name] for block in blocks if name in block.values]
