"""The rule for a run that collapses while its numbers stay finite.

    monitor = LossMonitorState()
    for step, values, lr in series:
        monitor = observe(monitor, step, values, lr)
    found = collapse(monitor)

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
from typing import Any, Callable, Mapping, NamedTuple, Sequence

TOTAL, NORM = "loss", "grad_norm"
BLOCK = 10  # iterations, at least
MEMORY = 200  # iterations that a level is taken from
PATIENCE = 50  # iterations away that make a collapse
MIN_BLOCKS = 3  # blocks that make a stay, however long they are
RISE = 0.4  # of the sum's level: the least that is a jump
NOISE = 4  # times the usual change between blocks: the least that is a jump
FALL = 0.02  # of the sum's level: what is as good as zero
_BOX_FALL = 0.001  # the same for a box term
_NORM_RISE = 30  # times its level
_NORM_FALL = 0.2  # of its level
_NARROW = 0.5  # of a band, for the way back: so a plateau at its edge does not come and go
_RECOVERING = 0.8  # of its excess of a few blocks ago: a sum below it is given more time
_LEARNED = 0.8  # of the highest level: a level below it has something to lose
_EXPLODED = 100  # and ten times the level: no loss rises so far while it settles
# Not the terms of pseudo-labels, of which there may be none for long.
_BOX_TERM = re.compile(r"(?!unsup).*(box|iou|_loc)")


class Block(NamedTuple):
    """The iterations up to ``step``. ``values`` has the terms, ``TOTAL``, and perhaps ``NORM``."""

    step: int
    values: Mapping[str, float]
    lr: float


class Excursion(NamedTuple):
    """A time outside the bands: its first step, its first block, and its last few."""

    since: int
    first: Block
    latest: tuple[Block, ...]
    is_collapse: bool = False


class LossMonitorState(NamedTuple):
    """What is known of a series, in a bounded size.

    Attributes:
        closed: The step at which the last block ended.
        highest: The highest level that the sum has had.
        top_lr: The highest learning rate of a healthy block.
        has_box_loss: Whether a box term has ever been other than 0; None if there is none.
    """

    pending: tuple[Mapping[str, float], ...] = ()
    closed: int = 0
    highest: float = 0.0
    top_lr: float = 0.0
    has_box_loss: bool | None = None
    healthy: tuple[Block, ...] = ()
    excursion: Excursion | None = None

    def dump(self) -> list[Any]:
        """Return it in plain types."""
        return _plain(self)

    @classmethod
    def load(cls, stored: Sequence[Any]) -> LossMonitorState:
        pending, closed, highest, top_lr, has_box_loss, healthy, away = stored
        excursion = away and Excursion(away[0], Block(*away[1]), _blocks(away[2]), away[3])
        numbers = closed, highest, top_lr
        return cls(tuple(pending), *numbers, has_box_loss, _blocks(healthy), excursion)


class Shift(NamedTuple):
    before: float
    after: float


class Collapse(NamedTuple):
    """A collapse that shows from the block that begins at step ``since``.

    Attributes:
        moved: What is outside its band, apart from the sum: terms first, from the largest move.
        lr: The learning rate just before, and then.
    """

    since: int
    total: Shift
    moved: dict[str, Shift]
    lr: Shift

    @property
    def vanished(self) -> bool:
        """Whether a loss fell to zero or below, rather than jumped."""
        leader = next((shift for name, shift in self.moved.items() if name != NORM), self.total)
        return leader.after < leader.before * FALL / _NARROW


def observe(
    monitor: LossMonitorState, step: int, values: Mapping[str, float], lr: float = 0.0
) -> LossMonitorState:
    """Take in the loss terms and ``NORM``, of one iteration or of all since the last call.

    Steps count from 1, and one that goes back starts the series anew. Without ``lr``, a warmup
    cannot be told.
    """
    monitor = add(LossMonitorState() if step < monitor.closed else monitor, values)
    return close(monitor, step, summary(monitor), lr) if ends_block(monitor, step) else monitor


def add(monitor: LossMonitorState, values: Mapping[str, float]) -> LossMonitorState:
    """If any value is NaN or infinite, all are passed over."""
    if not values or not isfinite(sum(values.values())):
        return monitor
    return monitor._replace(pending=(*monitor.pending[1 - BLOCK :], dict(values)))


def ends_block(monitor: LossMonitorState, step: int) -> bool:
    """The first iteration is a block by itself, as it may be the only healthy one."""
    return not monitor.closed or step - monitor.closed >= BLOCK


def summary(monitor: LossMonitorState) -> dict[str, float]:
    return pool(monitor.pending, median)


def pool(
    rows: Sequence[Mapping[str, float]], average: Callable[[list[float]], float]
) -> dict[str, float]:
    """Average each name over the rows that have it."""
    if len(rows) == 1:
        return dict(rows[0])
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: average([row[name] for row in rows if name in row]) for name in names}


def close(
    monitor: LossMonitorState, step: int, values: Mapping[str, float], lr: float
) -> LossMonitorState:
    """End a block. ``values`` are its ``summary``, or the mean of several ranks' summaries."""
    terms = {name: value for name, value in values.items() if name != NORM}
    if not terms:
        return monitor
    block = Block(step, {**values, TOTAL: sum(terms.values())}, lr)
    boxes = [value for name, value in terms.items() if is_box_term(name)]
    has_box_loss = monitor.has_box_loss or (any(boxes) if boxes else monitor.has_box_loss)
    if monitor.healthy and 2 * monitor.healthy[-1].lr < lr < 1.1 * monitor.top_lr:  # a warm restart
        monitor = expect_change(monitor)
    return _judge(monitor, block)._replace(pending=(), closed=step, has_box_loss=has_box_loss)


def expect_change(monitor: LossMonitorState) -> LossMonitorState:
    """Let the loss settle anew, as when TOOD switches its assigner. It may still not die."""
    if monitor.excursion or not monitor.healthy:
        return monitor
    start = monitor.healthy[-1].step - MIN_BLOCKS * BLOCK
    return monitor._replace(
        healthy=tuple(b for b in monitor.healthy if b.step > start), highest=0.0
    )


def collapse(monitor: LossMonitorState) -> Collapse | None:
    """Return the collapse that the series is in now. One that it came back from is forgotten."""
    excursion, healthy = monitor.excursion, monitor.healthy
    if not (excursion and excursion.is_collapse):
        return None
    now = _medians_of(excursion.latest[-MIN_BLOCKS:])
    shifts = {name: Shift(_level(healthy, name), value) for name, value in now.items()}
    names = [name for name in _still_outside(now, healthy) if name != TOTAL]
    names.sort(key=lambda name: (name == NORM, -abs(shifts[name].after - shifts[name].before)))
    moved = {name: shifts[name] for name in names}
    lr = Shift(min(block.lr for block in healthy[-2:]), excursion.first.lr)
    return Collapse(excursion.since, shifts[TOTAL], moved, lr)


def lacks_box_loss(monitor: LossMonitorState) -> bool:
    """Return whether every box term has been 0 from the start, for long enough to be sure."""
    return monitor.has_box_loss is False and _span(monitor.healthy) >= PATIENCE


def is_box_term(name: str) -> bool:
    return bool(_BOX_TERM.match(name))


def _judge(monitor: LossMonitorState, block: Block) -> LossMonitorState:
    healthy = monitor.healthy
    if monitor.excursion:
        later = _stay_away(monitor, monitor.excursion, block)
        if later is not None:
            return later
    # The first levels are high, as a loss falls fast from where it starts. So less is let pass.
    elif healthy and _outside(block.values, healthy, 1 if len(healthy) >= MIN_BLOCKS else _NARROW):
        if _has_new_term(block, healthy):
            return monitor._replace(healthy=(block,), highest=0.0)
        return monitor._replace(excursion=Excursion(monitor.closed + 1, block, (block,)))
    if len(healthy) > MIN_BLOCKS and _span(healthy) >= MEMORY:
        healthy = healthy[1:]
    healthy = (*healthy, block)
    highest, top_lr = max(monitor.highest, _level(healthy, TOTAL)), max(monitor.top_lr, block.lr)
    return monitor._replace(healthy=healthy, highest=highest, top_lr=top_lr, excursion=None)


def _stay_away(
    monitor: LossMonitorState, excursion: Excursion, block: Block
) -> LossMonitorState | None:
    """Add a block to an excursion. Give None if the series is back."""
    latest, healthy = (*excursion.latest, block)[-2 * MIN_BLOCKS :], monitor.healthy
    now = _medians_of(latest[-MIN_BLOCKS:])
    has_lasted = len(latest) >= MIN_BLOCKS and block.step + 1 - excursion.since >= PATIENCE
    is_away = bool(_still_outside(now, healthy))
    # The first levels are soon regained, whatever has become of the network.
    if not is_away and (has_lasted or len(healthy) >= MIN_BLOCKS):
        return None
    if has_lasted and not excursion.is_collapse and _is_settling(now, monitor):
        return monitor._replace(healthy=latest[-MIN_BLOCKS:], highest=0.0, excursion=None)
    is_collapse = excursion.is_collapse or (has_lasted and not _is_recovering(latest, healthy))
    return monitor._replace(excursion=excursion._replace(latest=latest, is_collapse=is_collapse))


def _is_recovering(latest: Sequence[Block], healthy: Sequence[Block]) -> bool:
    """Return whether the sum is well on its way back."""
    if len(latest) <= MIN_BLOCKS:
        return False
    level, now = _level(healthy, TOTAL), _medians_of(latest[-MIN_BLOCKS:])
    excess = _medians_of(latest[:-MIN_BLOCKS])[TOTAL] - level
    is_near = 0 < now[TOTAL] - level < min(_RECOVERING * excess, 2 * level)
    return is_near and not _is_dead(now, healthy)


def _outside(values: Mapping[str, float], healthy: Sequence[Block], width: float) -> list[str]:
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


def _still_outside(values: Mapping[str, float], healthy: Sequence[Block]) -> list[str]:
    return _outside(values, healthy, _NARROW) + [NORM] * _is_dead(values, healthy)


def _is_dead(values: Mapping[str, float], healthy: Sequence[Block]) -> bool:
    """After a jump the loss may come down again while the gradients stay away.

    The network has then lost its features, and learns no more than its biases.
    """
    has_learned = values[TOTAL] < _level(healthy, TOTAL) / 2
    return NORM in values and values[NORM] < _NORM_FALL * _level(healthy, NORM) and not has_learned


def _has_new_term(block: Block, healthy: Sequence[Block]) -> bool:
    """YOLOX adds an L1 term for its last epochs."""
    return any(
        value and name != NORM and not any(earlier.values.get(name) for earlier in healthy)
        for name, value in block.values.items()
    )


def _is_settling(values: Mapping[str, float], monitor: LossMonitorState) -> bool:
    """Losses weighted by the quality of the predictions, as in RTMDet, rise before they fall."""
    healthy = monitor.healthy
    level = _level(healthy, TOTAL)
    is_early = healthy[-1].lr > healthy[0].lr or _span(healthy) < MEMORY / 2
    has_learned = len(healthy) >= MIN_BLOCKS and level < _LEARNED * monitor.highest
    names = _outside(values, healthy, _NARROW)
    only_rose = all(values[name] > _level(healthy, name) for name in names)
    is_mild = values[TOTAL] < max(_EXPLODED, 10 * level) and not _is_dead(values, healthy)
    return is_early and not has_learned and only_rose and is_mild


def _level(healthy: Sequence[Block], name: str) -> float:
    """The later half follows a falling value, and the whole is not dragged up by a rising one."""
    series = _series(healthy, name) or [0.0]
    return min(median(series), median(series[-max(MIN_BLOCKS, len(series) // 2) :]))


def _usual_change(healthy: Sequence[Block], name: str) -> float:
    series = _series(healthy, name)
    changes = [abs(one - other) for one, other in zip(series, series[1:])]
    return median(changes) if len(series) >= MIN_BLOCKS else 0.0


def _series(blocks: Sequence[Block], name: str) -> list[float]:
    return [block.values[name] for block in blocks if name in block.values]


def _span(blocks: Sequence[Block]) -> int:
    return blocks[-1].step - blocks[0].step if blocks else 0


def _medians_of(blocks: Sequence[Block]) -> dict[str, float]:
    return pool([block.values for block in blocks], median)


def _plain(value: Any) -> Any:
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _blocks(stored: Sequence[Any]) -> tuple[Block, ...]:
    return tuple(Block(*block) for block in stored)
