"""The learning rate as the real schedulers will set it."""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple, Sequence

from mmguard.config.tree import walk
from mmguard.findings import Code, Finding, Fix, Severity, counted
from mmguard.report.problems import problem

_TRIAL_RUN = 200  # iterations, under which a run is probably only to see that it starts
_SPENT = 0.0101  # of the peak


class Curve(NamedTuple):
    """A run's learning rate. Each of ``points`` is an iteration, from 0, and the rate from there.

    Attributes:
        full: The optimizer's own rate, before any scheduler.
        known: How many of the iterations were stepped through.
        epochs: 0 for an iteration-based run.
    """

    points: Sequence[tuple[int, float]]
    full: float
    iterations: int
    known: int
    epochs: int

    @property
    def peak(self) -> tuple[int, float]:
        top = max(lr for _, lr in self.points)
        return next(point for point in self.points if not point[1] < top * (1 - 1e-6))

    def when(self, iteration: int) -> str:
        epoch = iteration * self.epochs // self.iterations + 1
        return f"iteration {iteration + 1:,}" + f" (epoch {epoch})" * bool(self.epochs)

    def __str__(self) -> str:
        (step, peak), last = self.peak, self.points[-1][1]
        end = f"ends at {last:.3g} after {counted(self.iterations, 'iteration')}"
        if self.known < self.iterations:
            end = f"is {last:.3g} at {self.when(self.known - 1)}, where stepping was ended"
        return f"The learning rate peaks at {peak:.3g} at {self.when(step)}, and {end}."


def check_curve(curve: Curve, key: str, settings: Any) -> Iterator[Finding]:
    """``settings`` are the schedulers', at ``key`` in the config."""
    nodes, (step, peak), total = list(walk(settings, key)), curve.peak, curve.iterations

    def found(severity: Severity, subject: str, fix: str, *fixes: Fix) -> Finding:
        return problem(
            severity, Code.LR_SCHEDULE, subject, str(curve), fix=fix, fixes=fixes, settings=(key,)
        )

    wrong = next((point for point in curve.points if not -1e-12 <= point[1] < math.inf), None)
    spent = next((at for at, lr in curve.points if at > step and lr <= _SPENT * peak), total)
    revives = any(at > spent and lr > 2 * _SPENT * peak for at, lr in curve.points)
    slow = {path: node for path, node in nodes if _warms_up_by_epoch(node, curve)}
    is_short = total < _TRIAL_RUN
    if wrong:
        subject = f"the schedule sets a learning rate of {wrong[1]:.3g} at {curve.when(wrong[0])}"
        yield found(
            Severity.ERROR, subject, "Make each scheduler span no more than it is made for."
        )
    elif peak < 0.5 * curve.full and step > 0 and (slow or curve.known == total):
        share = peak / curve.full
        severity = Severity.ERROR if share < 0.1 and slow else Severity.WARNING
        yield found(
            Severity.NOTE if is_short and not slow else severity,
            f"the learning rate reaches only {share:.1%} of the optimizer's {curve.full:g}",
            "The warmup counts epochs. Have it count iterations."
            if slow
            else "Make the warmup shorter than the run.",
            *_shorter_warmup(nodes, slow, total),
        )
    elif slow and (peak < 0.5 * curve.full or step > total / 2):
        subject = "the warmup lasts for all or most of the run"
        fix = "It counts epochs. Have it count iterations."
        yield found(Severity.WARNING, subject, fix, *_shorter_warmup(nodes, slow, total))
    elif spent < total / 2 and not revives:
        yield found(
            Severity.WARNING if spent < total / 4 else Severity.NOTE,
            f"the learning rate is at most 1% of its peak for {1 - spent / total:.0%} of the run",
            "Fit the schedule to the run's length, and see whether it counts epochs or iterations.",
            Fix(
                changes={
                    k: v for path, node in nodes for k, v in _stretched(path, node, curve).items()
                }
            ),
        )
    elif not is_short and curve.known == total and curve.points[-1][1] >= 0.99 * peak:
        late = {k: v for path, node in nodes for k, v in _stretched(path, node, curve).items()}
        if late:
            subject = "the run ends before its schedule lowers the learning rate"
            yield found(
                Severity.NOTE, subject, "Fit the schedule to the run's length.", Fix(changes=late)
            )


def _warms_up_by_epoch(node: dict[str, Any], curve: Curve) -> bool:
    """Return whether a warmup's length looks like iterations, and is taken for epochs."""
    if node.get("warmup_by_epoch"):
        return bool(node.get("warmup_iters", 0) >= max(50, curve.epochs))
    is_warmup = "start_factor" in node or "Linear" in str(node.get("type")) or "factor" in node
    rises = node.get("start_factor", 0) < node.get("end_factor", 1)
    by_epoch = node.get("by_epoch", True) and not node.get("begin")
    return bool(is_warmup and rises and by_epoch and node.get("end", 0) >= max(50, curve.epochs))


def _shorter_warmup(nodes: Any, slow: Any, total: int) -> Iterator[Fix]:
    changes: dict[str, Any] = {}
    length = max(2, total // 10)
    for path, node in nodes:
        if "warmup_iters" in node:
            units, end = {"warmup_by_epoch": False}, "warmup_iters"
        elif path in slow or ("start_factor" in node and not node.get("begin")):
            units, end = {"by_epoch": True, "convert_to_iter_based": False}, "end"
        else:
            continue
        changes.update({f"{path}.{key}": False for key in units if node.get(key, units[key])})
        if node.get(end, math.inf) > length:
            changes[f"{path}.{end}"] = length
    yield Fix(changes=changes)


def _stretched(path: str, node: dict[str, Any], curve: Curve) -> dict[str, Any]:
    """Return settings under which a decay spans the run, as in the stock schedules."""
    by_epoch = node.get("by_epoch", True) and curve.epochs
    length = curve.epochs if by_epoch else curve.iterations
    unit = {"by_epoch": False} if node.get("by_epoch", True) and "type" in node else {}
    changes: dict[str, Any] = {} if by_epoch else unit
    key = next((key for key in ("milestones", "step") if key in node), None)
    if key:
        changes[key] = sorted({max(1, length * 2 // 3), max(1, length * 11 // 12)})
    elif "T_max" in node:
        begin = node.get("begin", 0) if node.get("begin", 0) < length else length // 2
        changes.update(begin=begin, T_max=length - begin)
    else:
        return {}
    changes.update({"end": length} if "end" in node else {})
    return {f"{path}.{key}": value for key, value in changes.items() if node.get(key, 1e9) != value}
