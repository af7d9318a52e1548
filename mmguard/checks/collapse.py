"""The rule for a run that collapses while its numbers stay finite.

    watch = Watch()
    for step, values, rate in series:
        watch = observe(watch, step, values, rate)
    found = collapse(watch)

The series is cut into blocks of iterations, and each value is taken at its median in a block. Each
loss term, their sum and the gradient norm have a band around their recent level. To leave it and
stay away is a collapse. The levels stand still meanwhile, so no value of the collapse enters them.

A term's rise is measured against the sum, as a small term may multiply in a healthy run: a
two-stage detector's box loss does while its proposals improve.
"""

from __future__ import annotations

import re
from math import isfinite
from statistics import median
from typing import Any, Mapping, NamedTuple, Sequence

TOTAL, NORM = "loss", "grad_norm"
BLOCK = 10  # iterations, at least
MEMORY = 200  # iterations that a level is taken from
PATIENCE = 50  # iterations away that make a collapse
FEWEST = 3  # blocks that make a stay, however long they are
RISE = 0.4  # of the sum's level: the least that is a jump
NOISE = 4  # times the usual change between blocks: the least that is a jump
FALL = 0.02  # of the sum's level: what is as good as zero
_BOX_FALL = 0.001  # the same for a box term
_NORM_RISE = 30  # times its level
_LEARNED = 0.8  # of the highest level: a level below it has something to lose
_EXPLODED = 100  # and ten times the level: no loss rises so far while it settles
# Not the terms of pseudo-labels, of which there may be none for long.
_BOX_TERM = re.compile(r"(?!unsup).*(box|iou|_loc)")


class Block(NamedTuple):
    """The iterations up to ``step``. ``values`` has the terms, ``TOTAL``, and perhaps ``NORM``."""

    step: int
    values: Mapping[str, float]
    rate: float


class Absence(NamedTuple):
    """A time outside the bands: its first block, its length in blocks, and its last few."""

    first: Block
    length: int
    latest: tuple[Block, ...]


class Watch(NamedTuple):
    """What is known of a series, in a bounded size.

    Attributes:
        closed: The step at which the last block ended.
        highest: The highest level that the sum has had.
        has_box_loss: Whether a box term has ever been other than 0; None if there is none.
    """

    pending: tuple[Mapping[str, float], ...] = ()
    closed: int = 0
    highest: float = 0.0
    has_box_loss: bool | None = None
    healthy: tuple[Block, ...] = ()
    absence: Absence | None = None

    def dump(self) -> dict[str, Any]:
        absence = self.absence and [list(self.absence.first), self.absence.length]
        blocks = dict(healthy=self.healthy, latest=self.absence.latest if self.absence else ())
        lists = {name: [list(block) for block in items] for name, items in blocks.items()}
        return {**self._asdict(), **lists, "pending": list(self.pending), "absence": absence}

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Watch:
        healthy, latest = (tuple(Block(*b) for b in stored[key]) for key in ("healthy", "latest"))
        away = stored["absence"]
        plain = (stored[key] for key in ("closed", "highest", "has_box_loss"))
        absence = Absence(Block(*away[0]), away[1], latest) if away else None
        return cls(tuple(stored["pending"]), *plain, healthy, absence)  # type: ignore[call-arg]


class Shift(NamedTuple):
    before: float
    after: float


class Collapse(NamedTuple):
    """A collapse that shows from the block that ends at step ``since``.

    Attributes:
        moved: What is outside its band, apart from the sum: terms first, from the largest move.
        rate: The learning rate in the last healthy block, and in the next.
    """

    since: int
    total: Shift
    moved: dict[str, Shift]
    rate: Shift

    @property
    def vanished(self) -> bool:
        """Whether a loss fell to zero or below, rather than jumped."""
        leader = next(iter(self.moved.values()), self.total)
        return leader.after < leader.before


def observe(watch: Watch, step: int, values: Mapping[str, float], rate: float = 0.0) -> Watch:
    """Take in the loss terms and ``NORM``, of one iteration or of all since the last call.

    Steps count from 1, and one that goes back starts the series anew. Without ``rate``, a warm-up
    cannot be told.
    """
    watch = add(Watch() if step < watch.closed else watch, values)
    return close(watch, step, summary(watch), rate) if ends_block(watch, step) else watch


def add(watch: Watch, values: Mapping[str, float]) -> Watch:
    """If any value is NaN or infinite, all are passed over."""
    if not values or not isfinite(sum(values.values())):
        return watch
    return watch._replace(pending=(*watch.pending[1 - BLOCK :], dict(values)))


def ends_block(watch: Watch, step: int) -> bool:
    """The first iteration is a block by itself, as it may be the only healthy one."""
    return not watch.closed or step - watch.closed >= BLOCK


def summary(watch: Watch) -> dict[str, float]:
    return _medians(watch.pending)


def close(watch: Watch, step: int, values: Mapping[str, float], rate: float) -> Watch:
    """End a block. ``values`` are its ``summary``, or the mean of several ranks' summaries."""
    terms = {name: value for name, value in values.items() if name != NORM}
    if not terms:
        return watch
    block = Block(step, {**values, TOTAL: sum(terms.values())}, rate)
    boxes = [value for name, value in terms.items() if is_box_term(name)]
    has_box_loss = watch.has_box_loss or (any(boxes) if boxes else watch.has_box_loss)
    return _judge(watch._replace(pending=(), closed=step, has_box_loss=has_box_loss), block)


def collapse(watch: Watch) -> Collapse | None:
    """Give the collapse that the series is in now. One that it came back from is forgotten."""
    absence, healthy = watch.absence, watch.healthy
    if not absence or absence.length < FEWEST:
        return None
    if watch.closed - absence.first.step < PATIENCE - BLOCK:
        return None
    now = _medians([block.values for block in absence.latest])
    shifts = {name: Shift(_level(healthy, name), value) for name, value in now.items()}
    names = [name for name in _outside(now, healthy, width=0.5) if name != TOTAL]
    names.sort(key=lambda name: (name == NORM, -abs(shifts[name].after - shifts[name].before)))
    moved = {name: shifts[name] for name in names}
    rate = Shift(healthy[-1].rate, absence.first.rate)
    return Collapse(absence.first.step, shifts[TOTAL], moved, rate)


def lacks_box_loss(watch: Watch) -> bool:
    """Say whether every box term has been 0 from the start, for long enough to be sure."""
    return watch.has_box_loss is False and _span(watch.healthy) >= PATIENCE


def is_box_term(name: str) -> bool:
    return bool(_BOX_TERM.match(name))


def _judge(watch: Watch, block: Block) -> Watch:
    healthy, absence = watch.healthy, watch.absence
    if absence:
        latest = (*absence.latest, block)[-FEWEST:]
        # A narrower band, so that a plateau at its edge does not come and go.
        if _outside(_medians([b.values for b in latest]), healthy, width=0.5):
            return watch._replace(absence=Absence(absence.first, absence.length + 1, latest))
    elif healthy and _outside(block.values, healthy):
        if _has_new_term(block, healthy) or _is_settling(block, watch):
            return watch._replace(healthy=(block,), highest=0.0)
        return watch._replace(absence=Absence(block, 1, (block,)))
    if len(healthy) > FEWEST and _span(healthy) >= MEMORY:
        healthy = healthy[1:]
    healthy = (*healthy, block)
    highest = max(watch.highest, _level(healthy, TOTAL))
    return watch._replace(healthy=healthy, highest=highest, absence=None)


def _outside(values: Mapping[str, float], healthy: Sequence[Block], width: float = 1) -> list[str]:
    """Name the values that are outside their bands."""
    total = _level(healthy, TOTAL)
    if total <= 0:  # a likelihood may be negative, and then has no scale to judge by
        return []

    def is_outside(name: str, value: float) -> bool:
        level = _level(healthy, name)
        if name == NORM:
            return 0 < width * _NORM_RISE * level < value
        if value > level + width * RISE * total:
            return value > level + width * NOISE * _usual_change(healthy, name)
        if name == TOTAL:
            return value < level * FALL / width
        return is_box_term(name) and level > FALL * total and value < level * _BOX_FALL / width

    return [name for name, value in values.items() if is_outside(name, value)]


def _has_new_term(block: Block, healthy: Sequence[Block]) -> bool:
    """YOLOX adds an L1 term for its last epochs."""
    return any(
        value and name != NORM and not any(earlier.values.get(name) for earlier in healthy)
        for name, value in block.values.items()
    )


def _is_settling(block: Block, watch: Watch) -> bool:
    """Losses weighted by the quality of the predictions, as in RTMDet, rise before they fall."""
    healthy, total = watch.healthy, block.values[TOTAL]
    level = _level(healthy, TOTAL)
    is_early = healthy[-1].rate > healthy[0].rate or _span(healthy) < MEMORY / 2
    has_learned = len(healthy) >= FEWEST and level < _LEARNED * watch.highest
    return is_early and not has_learned and level * FALL < total < max(_EXPLODED, 10 * level)


def _level(healthy: Sequence[Block], name: str) -> float:
    """The later half follows a falling value, and the whole is not dragged up by a rising one."""
    series = _series(healthy, name) or [0.0]
    return min(median(series), median(series[-max(FEWEST, len(series) // 2) :]))


def _usual_change(healthy: Sequence[Block], name: str) -> float:
    series = _series(healthy, name)
    changes = [abs(one - other) for one, other in zip(series, series[1:])]
    return median(changes) if len(series) >= FEWEST else 0.0


def _series(blocks: Sequence[Block], name: str) -> list[float]:
    return [block.values[name] for block in blocks if name in block.values]


def _span(blocks: Sequence[Block]) -> int:
    return blocks[-1].step - blocks[0].step if blocks else 0


def _medians(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    if len(rows) == 1:
        return dict(rows[0])
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: median([row[name] for row in rows if name in row]) for name in names}
