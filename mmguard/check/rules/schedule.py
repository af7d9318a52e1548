"""The course of a run: its epochs, and the learning rate as the real schedulers will set it."""

from __future__ import annotations

import math
from contextlib import suppress
from itertools import islice
from typing import Any, Collection, Dict, Iterable, Iterator, Sequence, Tuple

from mmguard.check.project import Project
from mmguard.check.rules.annotations import dataset_builds
from mmguard.check.runner import Needs, check
from mmguard.config.dialects import SPLITS, Config
from mmguard.config.rules.run_plan import endless_epoch, whole_passes
from mmguard.config.tree import entries, value_at, walk
from mmguard.findings import Code, Finding, Fix, Severity, counted
from mmguard.integrations.mmdet.framework import Curve
from mmguard.report.problems import problem

_TRIAL_RUN = 200  # iterations, under which a run is probably only to see that it starts
_ENDLESS = 20  # times its length, after which a sampler is taken never to end
_SPENT = 0.0101  # of the peak
_Nodes = Sequence[Tuple[str, Dict[str, Any]]]


@check("the end of a {} epoch", Needs.DATASET, splits=SPLITS, after=[dataset_builds])
def epoch_ends(project: Project, split: str) -> Iterator[Finding]:
    loader = whole_passes(project.config).get(split)
    if not loader or project.quick or project.errors(split):
        return

    def build(settings: Config, **given: Any) -> Any:
        own = {key: value for key, value in settings.items() if key not in ("type", "_scope_")}
        return project.framework.registered_class(settings)(**{**given, **own})

    with suppress(Exception):  # the dry run reports a dataloader that cannot be built
        sampler = build(loader["sampler"], dataset=project.dataset(split), seed=0)
        most = _ENDLESS * max(len(sampler), len(project.dataset(split)))
        if not _draws_past(sampler, most):
            return
        if loader.get("batch_sampler"):
            size = loader.get("batch_size", 1)
            batches = build(loader["batch_sampler"], sampler=sampler, batch_size=size)
            if not _draws_past(batches, 2 * len(batches)):
                return
        evidence = f"has a length of {len(sampler):,}, but still draws after {most:,} samples"
        yield endless_epoch(split, loader["sampler"], evidence)


def _draws_past(sampler: Iterable[object], count: int) -> bool:
    return bool(list(islice(sampler, count, count + 1)))


@check("the schedule", Needs.SCHEDULE, Code.LR_SCHEDULE, splits=["train"])
def lr_schedule(project: Project, split: str) -> Iterator[Finding]:
    """The learning rate schedule does not fit the run:

    - The warmup keeps the rate below half of the optimizer's. Often `LinearLR` counts epochs,
      because `by_epoch=False` is missing.
    - The rate is at 1% of its peak for three quarters of the run.
    - The rate is negative, or a scheduler raises an error.

    It is only a note for a run of less than 200 iterations, for half of the run at 1%, and for a
    decay that never comes.
    """
    curve = None if project.checkpoint else project.curve()
    if not (curve and curve.points):
        return
    project.note(str(curve))
    key = project.dialect.scheduler_key
    nodes, (step, peak), total = (
        list(walk(project.config.get(key), key)),
        curve.peak,
        curve.iterations,
    )
    wrong = next((point for point in curve.points if not -1e-12 <= point[1] < math.inf), None)
    spent = next((at for at, lr in curve.points if at > step and lr <= _SPENT * peak), total)
    revives = any(at > spent and lr > 2 * _SPENT * peak for at, lr in curve.points)
    slow = {path for path, node in nodes if _warms_up_by_epoch(node, curve)}
    is_short, is_complete = total < _TRIAL_RUN, curve.known == total
    decays = _stretched(nodes, curve)
    stays_high = not is_short and is_complete and bool(decays) and _stays_high(nodes, curve)
    switches = {} if is_short else _missed_switches(project.config, curve.epochs)
    warms_long = total / 4 < step and any(_warms_up_until(node, step) for _, node in nodes)
    if not (wrong or slow) and (switches or (stays_high and warms_long)):
        fitted = _shorter_warmup(nodes, (), total) if warms_long else {}
        yield _cut_short(project, curve, fitted, decays if stays_high else {}, switches)
        return

    severity = Severity.WARNING
    changes: dict[str, Any] = {}
    advice = "The warmup counts epochs. Make it count iterations."
    if wrong:
        subject = f"the schedule sets a learning rate of {wrong[1]:.3g} at {curve.when(wrong[0])}"
        severity, advice = (
            Severity.ERROR,
            "Check the begin, the end and the length of each scheduler.",
        )
    elif peak < 0.5 * curve.full and step > 0 and (slow or is_complete):
        share, changes = peak / curve.full, _shorter_warmup(nodes, slow, total)
        subject = f"the learning rate reaches only {share:.1%} of the optimizer's {curve.full:g}"
        if not slow:
            advice = "Make the warmup shorter than the run."
            severity = Severity.NOTE if is_short else Severity.WARNING
        elif share < 0.1:
            severity = Severity.ERROR
    elif slow and (peak < 0.5 * curve.full or step > total / 2):
        subject = "the warmup lasts for all or most of the run"
        changes = _shorter_warmup(nodes, slow, total)
    elif spent < total / 2 and not revives:
        subject = (
            f"the learning rate is at most 1% of its peak for {1 - spent / total:.0%} of the run"
        )
        advice = (
            "Fit the schedule to the run's length. Check whether it counts epochs or iterations."
        )
        severity = Severity.WARNING if spent < total / 4 else Severity.NOTE
        changes = decays
    elif stays_high:
        subject = "the run ends before its schedule lowers the learning rate"
        severity, advice = Severity.NOTE, "Fit the schedule to the run's length."
        changes = decays
    else:
        return
    yield problem(
        severity,
        Code.LR_SCHEDULE,
        subject,
        str(curve),
        fix=advice,
        fixes=[Fix(changes=changes)],
        settings=(key,),
    )


def _cut_short(
    project: Project, curve: Curve, warmup: Config, decays: Config, switches: Config
) -> Finding:
    length = counted(curve.epochs, "epoch") if curve.epochs else f"{curve.iterations:,} iterations"
    return problem(
        Severity.WARNING,
        Code.SCHEDULE_CUT,
        f"the schedule was written for a longer run than {length}",
        f"The warmup takes {(curve.peak[0] + 1) / curve.iterations:.0%} of the run."
        if warmup
        else "",
        "The run ends before the learning rate has decayed." if decays else "",
        *(
            f"{path} is {value_at(project.config, path)}, so no switch falls within the run."
            for path in switches
        ),
        str(curve),
        fix="Scale the schedule to the run's length.",
        fixes=[Fix(changes={**warmup, **decays, **switches})],
        settings=(project.dialect.scheduler_key, *switches),
    )


def _missed_switches(config: Config, epochs: int) -> dict[str, int]:
    """Return new values for the hooks' switches outside the run. Stock ones leave it about 1/15."""
    last = max(1, epochs // 15)
    fitting = dict(switch_epoch=epochs - last, num_last_epochs=last)
    settings = entries({key: config.get(key) for key in ("custom_hooks", "lr_config")})
    return {
        path: fitting[key]
        for path, key, value in settings
        if key in fitting and isinstance(value, int) and value > epochs > 2
    }


def _stays_high(nodes: _Nodes, curve: Curve) -> bool:
    """A cosine that was cut off has fallen a little, and a step not at all."""
    is_cut = any(
        node.get("begin", 0) + node["T_max"] > _run_length(node, curve)
        for _, node in nodes
        if node.get("T_max")
    )
    return curve.points[-1][1] >= (0.75 if is_cut else 0.99) * curve.peak[1]


def _run_length(node: dict[str, Any], curve: Curve) -> int:
    """In the unit that this scheduler counts."""
    return curve.epochs if node.get("by_epoch", True) and curve.epochs else curve.iterations


def _warms_up_until(node: dict[str, Any], step: int) -> bool:
    """Return whether it is a warmup that counts iterations, and lasts at least to this one."""
    counts_iterations = "start_factor" in node and not node.get("by_epoch", True)
    return bool(node.get("warmup_iters", node.get("end", 0) if counts_iterations else 0) >= step)


def _warms_up_by_epoch(node: dict[str, Any], curve: Curve) -> bool:
    """Return whether a warmup's length looks like iterations, and is taken for epochs."""
    if node.get("warmup_by_epoch"):
        return bool(node.get("warmup_iters", 0) >= max(50, curve.epochs))
    is_warmup = "start_factor" in node or "Linear" in str(node.get("type")) or "factor" in node
    rises = node.get("start_factor", 0) < node.get("end_factor", 1)
    by_epoch = node.get("by_epoch", True) and not node.get("begin")
    return bool(is_warmup and rises and by_epoch and node.get("end", 0) >= max(50, curve.epochs))


def _shorter_warmup(nodes: _Nodes, slow: Collection[str], total: int) -> dict[str, Any]:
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
    return changes


def _stretched(nodes: _Nodes, curve: Curve) -> dict[str, Any]:
    """Return settings under which each decay spans the run, as in the stock schedules."""
    return {k: v for path, node in nodes for k, v in _stretched_decay(path, node, curve).items()}


def _stretched_decay(path: str, node: dict[str, Any], curve: Curve) -> dict[str, Any]:
    by_epoch = node.get("by_epoch", True) and curve.epochs
    length = _run_length(node, curve)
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
