"""The rule for a run that collapses while its numbers stay finite.

    monitor = LossMonitorState()
    for step, values, lr in series:
        monitor = observe(monitor, step, values, lr)
    found = collapse(monitor)

The series is cut into blocks of iterations, and each value is taken at its median in a block. It is
a collapse if a value leaves its band (see ``bands``) and stays outside. The levels are frozen
during that time, so the collapse does not change them.

Healthy runs have bumps too, and the older a run is, the longer they last. So the blocks and the
time to come back grow with the run's age.
"""

from __future__ import annotations

from math import isfinite
from statistics import median
from typing import Any, NamedTuple, Sequence

from mmguard.rollback import bands
from mmguard.rollback.bands import (
    FALL,
    MIN_BLOCKS,
    NARROW,
    NORM,
    TOTAL,
    WIDE,
    Block,
    Values,
    level,
    medians_of,
)

BLOCK, LONGEST_BLOCK = 10, 50  # iterations
MEMORY = 20  # blocks that a level is taken from
PATIENCE, LONGEST_PATIENCE = 50, 1000  # iterations outside the bands that make a collapse
_BLOCK_SHARE, _PATIENCE_SHARE = 0.02, 0.75  # of the run's age, the second beyond its start
_COLLAPSE_BLOCKS = 5  # blocks that make a collapse, however long they are
_PATIENCE_AT_END = 0.4  # the share of the patience that is enough at the end of a series
_RECOVERING = 0.8  # of its earlier excess: a sum below it is given more time
_LEARNED = 0.8  # of the highest level: a run below this has learned something
_EXPLODED = 10  # times the level
_SECOND_STAGE = 3  # times the level, in a young run
_SETTLING = 100  # a loss may rise so far while it settles, from however low a level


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
        began: The step at which the first block ended. A log may be pasted from its middle.
    """

    pending: tuple[Values, ...] = ()
    closed: int = 0
    highest: float = 0.0
    top_lr: float = 0.0
    has_box_loss: bool | None = None
    healthy: tuple[Block, ...] = ()
    excursion: Excursion | None = None
    began: int = 0

    def dump(self) -> list[object]:
        """Return it in plain types. A run is seen from its start, so ``began`` is left out."""
        return list(map(_plain, self[:-1]))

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
        return leader.after < leader.before * FALL / NARROW


def observe(
    monitor: LossMonitorState, step: int, values: Values, lr: float = 0.0
) -> LossMonitorState:
    """Take in the loss terms and ``NORM``, of one iteration or of all since the last call.

    Steps count from 1, and one that goes back starts the series anew. Without ``lr``, a warmup
    cannot be told.
    """
    if step < monitor.closed or not monitor.closed:
        monitor = LossMonitorState(began=step - 1)
    monitor = add(monitor, values)
    return close(monitor, step, summary(monitor), lr) if ends_block(monitor, step) else monitor


def add(monitor: LossMonitorState, values: Values) -> LossMonitorState:
    """Add one iteration's values. If any is NaN or infinite, all are ignored.

    The terms of pseudo-labels are left out, as those come and go with the teacher's confidence.
    """
    if not values or not isfinite(sum(values.values())):
        return monitor
    row = {name: value for name, value in values.items() if not name.startswith("unsup")}
    pending = (*monitor.pending[1 - LONGEST_BLOCK :], row)
    if monitor.has_box_loss:
        return monitor._replace(pending=pending)
    boxes = [value for name, value in row.items() if bands.is_box_term(name)]
    has_box_loss = any(boxes) if boxes else monitor.has_box_loss
    return monitor._replace(pending=pending, has_box_loss=has_box_loss)


def ends_block(monitor: LossMonitorState, step: int) -> bool:
    """The first iteration is a block by itself, as it may be the only healthy one."""
    length = min(max(BLOCK, _BLOCK_SHARE * (monitor.closed - monitor.began)), LONGEST_BLOCK)
    return not monitor.closed or step - monitor.closed >= length


def summary(monitor: LossMonitorState) -> dict[str, float]:
    return bands.pool(monitor.pending, median)


def close(monitor: LossMonitorState, step: int, values: Values, lr: float) -> LossMonitorState:
    """End a block. ``values`` are its ``summary``, or the mean of several ranks' summaries."""
    if not any(name != NORM for name in values):
        return monitor
    if monitor.healthy and 2 * monitor.healthy[-1].lr < lr < 1.1 * monitor.top_lr:  # a warm restart
        monitor = expect_change(monitor)
    return _judge(monitor, Block(step, with_total(values), lr))._replace(pending=(), closed=step)


def with_total(values: Values) -> dict[str, float]:
    return {**values, TOTAL: sum(value for name, value in values.items() if name != NORM)}


def expect_change(monitor: LossMonitorState) -> LossMonitorState:
    """Let the loss find a new level, as when TOOD switches its assigner. Not zero, though."""
    if monitor.excursion or not monitor.healthy:
        return monitor
    return monitor._replace(healthy=monitor.healthy[-MIN_BLOCKS:], highest=0.0)


def take_new_level(monitor: LossMonitorState) -> LossMonitorState:
    """End an excursion as a change of the objective or of the data."""
    assert monitor.excursion is not None
    healthy = _later_half(monitor.excursion.latest)
    return monitor._replace(healthy=healthy, highest=0.0, excursion=None)


def took_new_level(before: LossMonitorState, after: LossMonitorState) -> bool:
    """Return whether an excursion has ended between the two, without coming back."""
    if not before.excursion or after.excursion:
        return False
    return after.healthy[0].step >= before.excursion.since


def collapse(monitor: LossMonitorState) -> Collapse | None:
    """Return the collapse that the series is in now."""
    excursion = monitor.excursion
    return _describe(excursion, monitor) if excursion and excursion.is_collapse else None


def collapse_at_end(monitor: LossMonitorState, broke: bool = False) -> Collapse | None:
    """Return the collapse of a series that has ended, and so cannot recover any more.

    ``broke`` says that it ended in NaN or a crash, which confirms what came just before.
    """
    excursion, healthy = monitor.excursion, monitor.healthy
    if excursion is None or excursion.is_collapse:
        return collapse(monitor)
    blocks, lasted = excursion.latest, monitor.closed + 1 - excursion.since
    if broke:
        is_sure = len(blocks) > 1 and lasted >= PATIENCE
    else:
        is_sure = len(blocks) > MIN_BLOCKS and lasted >= _PATIENCE_AT_END * patience(monitor)
        is_sure = is_sure and lasted >= PATIENCE and not _is_recovering(blocks, healthy)
    is_steady = all(bands.outside(block.values, healthy) for block in blocks[-MIN_BLOCKS - 1 :])
    if is_sure and is_steady and not _is_settling(_recent(blocks), monitor):
        return _describe(excursion, monitor)
    return None


def patience(monitor: LossMonitorState) -> float:
    """Return for how many iterations the series may stay outside its bands."""
    left = monitor.excursion.since if monitor.excursion else monitor.closed
    age = left - monitor.began - 2 * PATIENCE
    return min(max(PATIENCE, _PATIENCE_SHARE * age), LONGEST_PATIENCE)


def lacks_box_loss(monitor: LossMonitorState) -> bool:
    """Return whether every box term has been 0 from the start, for long enough to be sure."""
    return monitor.has_box_loss is False and monitor.closed - monitor.began > PATIENCE


def _judge(monitor: LossMonitorState, block: Block) -> LossMonitorState:
    healthy = monitor.healthy
    if monitor.excursion:
        return _extend_excursion(monitor, monitor.excursion, block)
    # The first levels are high, as a loss falls fast from where it starts. So use a narrow band.
    if healthy and bands.outside(block.values, healthy, WIDE if _is_known(healthy) else NARROW):
        if _has_new_term(block, healthy):
            return monitor._replace(healthy=(block,), highest=0.0)
        return monitor._replace(excursion=Excursion(monitor.closed + 1, block, (block,)))
    return _extend(monitor, block)


def _extend(monitor: LossMonitorState, block: Block) -> LossMonitorState:
    healthy = (*monitor.healthy, block)[-MEMORY:]
    highest = max(monitor.highest, level(healthy, TOTAL))
    top_lr = max(monitor.top_lr, healthy[-1].lr)
    return monitor._replace(healthy=healthy, highest=highest, top_lr=top_lr, excursion=None)


def _extend_excursion(
    monitor: LossMonitorState, excursion: Excursion, block: Block
) -> LossMonitorState:
    """Add a block to an excursion, and see whether it is over, goes on, or is a collapse."""
    latest, healthy = (*excursion.latest, block)[-MEMORY:], monitor.healthy
    away = monitor._replace(excursion=excursion._replace(latest=latest))
    collapsed = monitor._replace(excursion=excursion._replace(latest=latest, is_collapse=True))
    lasted, now = block.step + 1 - excursion.since, _recent(latest)
    is_long = len(latest) >= MIN_BLOCKS and lasted >= PATIENCE
    # Even a broken network soon returns to the first levels, so those prove little.
    if not _still_outside(now, healthy, NARROW) and (is_long or _is_known(healthy)):
        return _extend(monitor, block)
    if excursion.is_collapse or not is_long:
        return away
    is_due = lasted >= patience(monitor) and len(latest) >= _COLLAPSE_BLOCKS
    if _is_settling(now, monitor):
        return take_new_level(away) if is_due or not _is_known(healthy) else away
    if _is_far_outside(latest, monitor):
        return collapsed
    if not is_due:
        return away
    if not _still_outside(now, healthy, WIDE if _is_known(healthy) else NARROW):
        return take_new_level(away)._replace(highest=monitor.highest)
    return away if _is_recovering(latest, healthy) else collapsed


def _is_far_outside(latest: Sequence[Block], monitor: LossMonitorState) -> bool:
    """Return whether the last blocks are all so far outside that waiting is pointless."""
    count = sum(block.step > latest[-1].step - PATIENCE for block in latest)
    blocks = latest[-max(MIN_BLOCKS, count) :]
    healthy = monitor.healthy
    limit = max(_EXPLODED * level(healthy, TOTAL), monitor.highest)

    def is_ruined(values: Values) -> bool:
        fallen = bands.fallen(values, healthy)
        return values[TOTAL] > limit or any(n == TOTAL or values[n] < 0 for n in fallen)

    return all(is_ruined(block.values) for block in blocks)


def _is_recovering(latest: Sequence[Block], healthy: Sequence[Block]) -> bool:
    """Return whether the sum is well on its way back."""
    usual, now = level(healthy, TOTAL), _recent(latest)
    excess = medians_of(latest[: len(latest) // 2])[TOTAL] - usual
    is_near = 0 < now[TOTAL] - usual < min(_RECOVERING * excess, 2 * usual)
    return is_near and not bands.is_dead(now, healthy)


def _is_settling(values: Values, monitor: LossMonitorState) -> bool:
    """Return whether this is a rise of the kind that healthy runs have.

    Losses that are weighted by the quality of the predictions, as in RTMDet, rise before they
    fall. Those of a second stage rise with its positives, and may come up to where the sum began.
    """
    healthy = monitor.healthy
    usual = level(healthy, TOTAL)
    if bands.fallen(values, healthy, NARROW) or bands.is_dead(values, healthy):
        return False
    is_warming_up = healthy[-1].lr > healthy[0].lr
    is_early = is_warming_up or len(healthy) <= MIN_BLOCKS or _span(healthy) < 2 * PATIENCE
    has_learned = _is_known(healthy) and usual < _LEARNED * monitor.highest
    if is_early and not has_learned and values[TOTAL] < max(_SETTLING, _EXPLODED * usual):
        return True
    is_young = is_early or monitor.closed <= LONGEST_PATIENCE
    limit = max(monitor.highest, _SECOND_STAGE * usual if is_young else 0)
    return bands.proposals_improve(values, healthy) and values[TOTAL] < limit


def _describe(excursion: Excursion, monitor: LossMonitorState) -> Collapse:
    now, healthy = _recent(excursion.latest), monitor.healthy
    shifts = {name: Shift(level(healthy, name), value) for name, value in now.items()}
    names = [name for name in _still_outside(now, healthy, NARROW) if name != TOTAL]
    names.sort(key=lambda name: (name == NORM, -abs(shifts[name].after - shifts[name].before)))
    lr = Shift(min(block.lr for block in healthy[-2:]), excursion.first.lr)
    return Collapse(excursion.since, shifts[TOTAL], {name: shifts[name] for name in names}, lr)


def _still_outside(values: Values, healthy: Sequence[Block], width: float) -> list[str]:
    names = bands.outside(values, healthy, width)
    return [*names, NORM] if bands.is_dead(values, healthy) else names


def _has_new_term(block: Block, healthy: Sequence[Block]) -> bool:
    """YOLOX adds an L1 term for its last epochs."""
    return any(
        value and name != NORM and not any(earlier.values.get(name) for earlier in healthy)
        for name, value in block.values.items()
    )


def _is_known(healthy: Sequence[Block]) -> bool:
    return len(healthy) >= MIN_BLOCKS


def _recent(latest: Sequence[Block]) -> dict[str, float]:
    return medians_of(_later_half(latest))


def _later_half(latest: Sequence[Block]) -> tuple[Block, ...]:
    return tuple(latest[-max(MIN_BLOCKS, len(latest) // 2) :])


def _span(blocks: Sequence[Block]) -> int:
    return blocks[-1].step - blocks[0].step


def _plain(value: object) -> object:
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _blocks(stored: Sequence[Any]) -> tuple[Block, ...]:
    return tuple(Block(*block) for block in stored)
