"""The rule for a run that collapses while its numbers stay finite.

    watch = Watch()
    for step, terms, rate in series:
        watch = observe(watch, step, terms, rate)
    found = collapse(watch)

The series is cut into blocks of iterations, and each term is taken at its median in a block. The
sum of the terms is judged, as one of them may rise in a healthy run: a two-stage detector's box
loss does while its proposals improve. A sum that leaves the band around its recent level, and stays
away, is a collapse. The level stands still meanwhile, so no value of the collapse enters it.
"""

from __future__ import annotations

from math import isfinite
from statistics import median
from typing import Mapping, NamedTuple, Sequence

BLOCK = 10  # iterations, at least
MEMORY = 200  # iterations that the level is taken from
FEWEST = 3  # blocks that make a level or a stay, however long they are
PATIENCE = 100  # iterations away that make a collapse
RISE = 0.4  # of the level: the least that is a jump
NOISE = 4  # times the usual change between blocks: the least that is a jump
FALL = 0.02  # of the level: what is as good as zero
LEARNED = 0.8  # of the first block: a level below it has something to lose


class Block(NamedTuple):
    """The terms of the iterations up to ``step``, their sum, and the learning rate then."""

    step: int
    terms: Mapping[str, float]
    total: float
    rate: float


class Absence(NamedTuple):
    """A time outside the band: its first block, its length in blocks, and its last few."""

    first: Block
    length: int
    latest: tuple[Block, ...]


class Watch(NamedTuple):
    """What is known of a series, in a bounded size.

    Start a new one where the loss changes its meaning, as when TOOD switches its assigner.
    """

    pending: tuple[Mapping[str, float], ...] = ()
    closed: int = 0  # the step at which the last block ended
    opening: float = 0.0  # the first block's total
    healthy: tuple[Block, ...] = ()
    absence: Absence | None = None


class Shift(NamedTuple):
    before: float
    after: float


class Collapse(NamedTuple):
    """A collapse that shows from the block that ends at step ``since``.

    Attributes:
        terms: Those that moved as the total did, from the one that moved most.
        rate: The learning rate in the last healthy block, and in the next.
    """

    since: int
    total: Shift
    terms: dict[str, Shift]
    rate: Shift


def observe(watch: Watch, step: int, terms: Mapping[str, float], rate: float = 0.0) -> Watch:
    """Take in the loss terms, without their sum, of one iteration or of all since the last call.

    Steps count from 1, and one that goes back starts the series anew. If any term is NaN or
    infinite, all are passed over. Without ``rate``, a warm-up cannot be told.
    """
    if step < watch.closed:
        watch = Watch()
    if not terms or not isfinite(sum(terms.values())):
        return watch
    pending = (*watch.pending[1 - BLOCK :], dict(terms))
    if step - watch.closed < BLOCK:
        return watch._replace(pending=pending)
    medians = _medians(pending)
    block = Block(step, medians, sum(medians.values()), rate)
    return Watch((), step, watch.opening or block.total, *_judge(watch, block))


def collapse(watch: Watch) -> Collapse | None:
    """Give the collapse that the series is in now. One that it came back from is forgotten."""
    absence, healthy = watch.absence, watch.healthy
    if not absence or absence.length < FEWEST or watch.closed - healthy[-1].step < PATIENCE:
        return None
    baseline = _baseline(healthy)
    total = Shift(_level(baseline), _level(absence.latest))
    before = _medians([block.terms for block in baseline])
    after = _medians([block.terms for block in absence.latest])
    way = 1 if total.after > total.before else -1
    moves = {name: way * (value - before.get(name, 0.0)) for name, value in after.items()}
    order = sorted(moves, key=moves.__getitem__, reverse=True)
    moved = [name for name in order if moves[name] >= moves[order[0]] / 4]
    terms = {name: Shift(before.get(name, 0.0), after[name]) for name in moved}
    return Collapse(absence.first.step, total, terms, Shift(healthy[-1].rate, absence.first.rate))


def _judge(watch: Watch, block: Block) -> tuple[tuple[Block, ...], Absence | None]:
    healthy, absence = watch.healthy, watch.absence
    if absence:
        latest = (*absence.latest, block)[-FEWEST:]
        if _is_outside(_level(latest), healthy, width=0.5):
            return healthy, Absence(absence.first, absence.length + 1, latest)
    elif len(healthy) >= FEWEST and _is_outside(block.total, healthy):
        if _has_new_term(block, healthy) or _is_settling(block, watch):
            return (block,), None
        return healthy, Absence(block, 1, (block,))
    if len(healthy) > FEWEST and healthy[-1].step - healthy[0].step >= MEMORY:
        healthy = healthy[1:]
    return (*healthy, block), None


def _is_outside(total: float, healthy: Sequence[Block], width: float = 1.0) -> bool:
    """``width`` narrows the band, so that a plateau at its edge does not come and go."""
    level = _level(_baseline(healthy))
    if level <= 0:  # a likelihood may be negative, and then has no scale to judge by
        return False
    if total <= level * (1 + width * RISE):
        return total < level * FALL / width
    changes = [abs(one.total - other.total) for one, other in zip(healthy, healthy[1:])]
    return total > level + width * NOISE * median(changes)


def _has_new_term(block: Block, healthy: Sequence[Block]) -> bool:
    """YOLOX adds an L1 term for its last epochs."""
    return any(
        value and not any(earlier.terms.get(name) for earlier in healthy)
        for name, value in block.terms.items()
    )


def _is_settling(block: Block, watch: Watch) -> bool:
    """Losses weighted by the quality of the predictions, as in GFL, rise during the warm-up."""
    level, is_warming = _level(watch.healthy), watch.healthy[-1].rate > watch.healthy[0].rate
    return is_warming and block.total > level > LEARNED * watch.opening


def _baseline(healthy: Sequence[Block]) -> Sequence[Block]:
    """The later half follows a falling loss, and the whole is not dragged up by a rising one."""
    return min(healthy, healthy[-max(FEWEST, len(healthy) // 2) :], key=_level)


def _level(blocks: Sequence[Block]) -> float:
    return median([block.total for block in blocks])


def _medians(rows: Sequence[Mapping[str, float]]) -> Mapping[str, float]:
    if len(rows) == 1:
        return rows[0]
    return {name: median([row[name] for row in rows if name in row]) for name in rows[-1]}
