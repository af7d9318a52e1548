"""The two opt-in lines that save time with equal results. Each is timed before it is suggested."""

from __future__ import annotations

import copy
import time
import timeit
from importlib.util import find_spec
from typing import Any, Callable, Iterator

from mmguard.check.perfect_model import PerfectModel
from mmguard.check.project import Project
from mmguard.check.rules.metric import metric_runs
from mmguard.check.rules.real_run import run_starts
from mmguard.check.runner import Needs, check
from mmguard.config.tree import type_name
from mmguard.findings import Code, Finding, Fix, Severity
from mmguard.report.problems import problem

_MANY_IMAGES = 200
_LEAST_RATIO, _LEAST_SAVING = 1.2, 0.001  # the latter in seconds


@check("a faster metric", Needs.SAMPLES, splits=["val"], after=[metric_runs])
def faster_metric(project: Project, split: str) -> Iterator[Finding]:
    is_coco = type_name(_part(project, "val_evaluator")) == "CocoMetric"
    if not (is_coco and split in project.scored and find_spec("hotcoco")):
        return
    if not project.errors(split) and len(project.dataset(split)) >= _MANY_IMAGES:
        change = {"val_evaluator.type": "FastCocoMetric"}
        stock = PerfectModel(project, split)
        fast = copy.copy(stock)
        fast.scorer = project.changed(change).scorer(split)
        work = f"Scoring {len(stock.shots)} images"
        yield from _suggest(change, work, lambda: stock.evaluate(()), lambda: fast.evaluate(()))


@check("merged parameter groups", Needs.SAMPLES, splits=["train"], after=[run_starts])
def merged_groups(project: Project, split: str) -> Iterator[Finding]:
    settings, model = _part(project, "optim_wrapper"), project.model_if_built()
    is_plain = type_name(settings.get("optimizer") or {}) in ("SGD", "Adam", "AdamW")
    if not (model and is_plain and settings.get("paramwise_cfg")) or "constructor" in settings:
        return
    if not (project.errors(split) or project.config.get("resume")):
        from mmguard.integrations.mmengine.merged_groups import idle_optimizer

        stock, merged = (idle_optimizer(model, settings, merges) for merges in (False, True))
        work = f"Going through {len(stock.param_groups)} parameter groups in each step"
        change = {"optim_wrapper.constructor": "MergedGroupsConstructor"}
        yield from _suggest(change, work, stock.step, merged.step)


def _part(project: Project, key: str) -> dict[str, Any]:
    settings = project.config.get(key)
    return settings if isinstance(settings, dict) else {}


def _suggest(change: dict[str, str], work: str, *variants: Callable[[], object]) -> Iterator[Finding]:
    stock, fast = map(_seconds, variants)
    if stock >= max(_LEAST_RATIO * fast, fast + _LEAST_SAVING):
        ((key, name),) = change.items()
        yield problem(
            Severity.NOTE,
            Code.SPEED_UP,
            f"{name} would save time",
            f"{work} takes {stock * 1e3:.1f} ms of CPU time here, and {fast * 1e3:.1f} ms with it.",
            fix=f"Set {key}={name!r}.",
            fixes=[Fix(changes=change)],
            settings=(key,),
        )


def _seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, repeat=3, number=1))
