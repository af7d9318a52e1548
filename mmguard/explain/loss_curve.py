"""What a series of loss lines shows: NaN, explosions, collapses, and missing box losses."""

from __future__ import annotations

from math import inf, isfinite
from typing import NamedTuple, Sequence

from mmguard.explain.start import LossLine
from mmguard.rollback import loss_monitor
from mmguard.rollback.bands import NORM

_HUGE = 1e5  # no healthy loss starts above this; YOLOv3's may start at 2e4
_FIRST_LINE = 50  # iterations, at the usual logging interval
_GENTLE_LR = 1e-4  # too low to ruin the weights within those
_RECOVERED = 1000  # a loss that was huge at first has come down
_EXPLOSION, _LARGE = 100, 100  # an explosion is this many times the lowest loss, and this large
_SPIKE = 10  # times the highest of the lines before
_SETTLED = 200  # iterations in which a loss scale finds its level
_RECENT = 5  # lines
_MAX_HEALED = 100


class BadLines(NamedTuple):
    """Lines in a row with a bad value: the first, the few before it, and the one after the last."""

    first: LossLine
    before: Sequence[LossLine]
    after: LossLine | None = None


class LoggedCollapse(NamedTuple):
    """A collapse, the line at which it first shows, and the one at which it was over."""

    found: loss_monitor.Collapse
    onset: LossLine
    healed: LossLine | None = None


class LossCurve:
    """``crashed`` says that the run ended in an error that bad numbers cause.

    Attributes:
        nonfinite: The latest lines with a NaN or infinite loss.
        overflow: The latest lines with a NaN or infinite gradient norm, under a finite loss.
        explosion: The huge losses that the run ended in.
        collapse: The collapse that the run ended in.
        healed: The collapses that the loss came back from.
    """

    def __init__(
        self, lines: Sequence[LossLine], switch_epoch: int | None = None, crashed: bool = False
    ) -> None:
        self.lines, self.recent = lines, lines[-_RECENT:]
        is_lost = [not line.is_finite for line in lines]
        self._finite = [line for line, lost in zip(lines, is_lost) if not lost]
        self.first_nonfinite = lines[is_lost.index(True)] if True in is_lost else None
        self.nonfinite = _last_bad_lines(lines, is_lost)
        norms = [line.values.get(NORM, 0) for line in self._finite]
        self.overflow = _last_bad_lines(self._finite, [not isfinite(norm) for norm in norms])
        huge = _last_bad_lines(self._finite, huge_losses(self._finite))
        self.explosion = huge if huge and not huge.after else None
        self.healed: list[LoggedCollapse] = []
        self.collapse: LoggedCollapse | None = None
        self._monitor = loss_monitor.LossMonitorState()
        self._find_collapses(switch_epoch, broke=crashed or self.ends_nonfinite)

    @property
    def ends_nonfinite(self) -> bool:
        return bool(self.nonfinite and not self.nonfinite.after)

    @property
    def first_nonfinite_terms(self) -> dict[str, float]:
        terms = self.first_nonfinite.terms if self.first_nonfinite else {}
        return {name: value for name, value in terms.items() if not isfinite(value)}

    @property
    def only_box_loss_failed(self) -> bool:
        """Whether the first NaN or infinity was in box terms alone, which points at a box."""
        line, names = self.first_nonfinite, set(self.first_nonfinite_terms)
        return bool(line and names and names <= set(line.box_terms))

    @property
    def box_loss_is_zero(self) -> bool:
        return self._monitor.has_box_loss is False

    @property
    def lacks_boxes(self) -> bool:
        """Whether every box term is 0 for long enough. A first line is a mean of all before it."""
        covers_start = bool(self.lines) and self.lines[0].step <= _FIRST_LINE <= self.lines[-1].step
        return loss_monitor.lacks_box_loss(self._monitor) or (
            covers_start and self.box_loss_is_zero
        )

    @property
    def lacks_positives(self) -> bool:
        """Whether only the RPN has had a box loss, for longer than it needs to start."""
        if not self._monitor.has_box_loss or self.lines[-1].step - self.lines[0].step < _SETTLED:
            return False
        has_head_term = False
        for line in self._finite:
            values = [value for name, value in line.box_terms.items() if "rpn" not in name]
            if any(values):
                return False
            has_head_term = has_head_term or bool(values)
        return has_head_term

    @property
    def negative_box_loss(self) -> LossLine | None:
        suspects = (line for line in self._finite if min(line.values.values()) < 0)
        return next((one for one in suspects if min(one.box_terms.values(), default=0) < 0), None)

    @property
    def stuck_gradient(self) -> LossLine | None:
        """The first of the overflows, if they last too long to be the scaler's search."""
        overflow = self.overflow
        if not overflow or overflow.after or self.nonfinite or overflow.first in self.recent:
            return None
        return overflow.first if self.lines[-1].step - overflow.first.step >= _SETTLED else None

    @property
    def spike(self) -> BadLines | None:
        """The last few lines, if they are all far above those before them."""
        if self.nonfinite:
            return None
        totals = [line.total for line in self.recent]
        for index in range(1, len(totals)):
            if min(totals[index:]) > _SPIKE * max(1, *totals[:index]):
                return BadLines(self.recent[index], self.recent[:index])
        return None

    @property
    def bad_start(self) -> LossLine | None:
        """The first line, if its loss was huge before training could cause that, and stayed so."""
        if not self.lines or self.lines[0].total < _HUGE or self.only_box_loss_failed:
            return None
        first = self.lines[0]
        is_early = first.step <= 1 or (first.step <= _FIRST_LINE and 0 < first.lr <= _GENTLE_LR)
        has_recovered = any(0 < line.total < _RECOVERED for line in self._finite)
        return first if is_early and not has_recovered else None

    def _find_collapses(self, switch_epoch: int | None, broke: bool) -> None:
        """Apply the hook's own rule."""
        monitor, onset, found, epoch = self._monitor, None, None, None
        for line in self._finite:
            if switch_epoch is not None and epoch == switch_epoch != line.position.epoch:
                monitor = loss_monitor.expect_change(monitor)
            epoch, values = line.position.epoch, line.terms
            if NORM in line.values and isfinite(line.values[NORM]):
                values[NORM] = line.values[NORM]
            monitor = loss_monitor.observe(monitor, line.step, values, line.lr)
            if monitor.excursion:
                onset = line if monitor.excursion.first.step == line.step else onset
                found = found or loss_monitor.collapse(monitor)
            elif found and onset:
                if len(self.healed) < _MAX_HEALED:
                    self.healed.append(LoggedCollapse(found, onset, line))
                found = None
        found = loss_monitor.collapse_at_end(monitor, broke)
        self.collapse = LoggedCollapse(found, onset) if found and onset else None
        self._monitor = monitor


def huge_losses(lines: Sequence[LossLine]) -> list[bool]:
    """Say of each line whether its loss has exploded, and has not yet come back from that."""
    is_huge: list[bool] = []
    lowest, was_always_huge, level = 0.0, True, inf
    for index, line in enumerate(lines):
        total = line.total
        limit = max(_LARGE, _EXPLOSION * lowest) if lowest else _HUGE
        if was_always_huge:
            limit = min(limit, _HUGE)
        elif is_huge[-1]:
            limit = min(limit, _SPIKE * max(1, level))
        elif total >= limit:
            level = min(one.total for one in lines[max(0, index - _RECENT) : index])
        is_huge.append(total >= limit)
        was_always_huge = was_always_huge and is_huge[-1]
        if total > 0 and (not lowest or total < lowest):
            lowest = total
    return is_huge


def _last_bad_lines(lines: Sequence[LossLine], is_bad: Sequence[bool]) -> BadLines | None:
    end = len(lines)
    while end and not is_bad[end - 1]:
        end -= 1
    if not end:
        return None
    first = end - 1
    while first and is_bad[first - 1]:
        first -= 1
    before = lines[max(0, first - _RECENT) : first]
    return BadLines(lines[first], before, lines[end] if end < len(lines) else None)
