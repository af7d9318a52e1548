"""The two opt-in lines that save time with equal results. Each is timed before it is suggested."""

from __future__ import annotations

import copy
import time
import timeit
from importlib.util import find_spec
from typing import Callable, Iterator

from mmguard.check.perfect_model import PerfectModel
from mmguard.check.project import Project
from mmguard.check.rules.metric import metric_runs
from mmguard.check.rules.real_run import everything_trains
from mmguard.check.runner import Needs, check
from mmguard.config.tree import type_name, value_at
from mmguard.findings import Code, Finding, Fix, Severity
from mmguard.report.problems import problem

_MANY_IMAGES = 200
_LEAST_RATIO, _LEAST_SECONDS = 1.2, 0.001  # of a gain that is worth a note


@check("a faster metric", Needs.SAMPLES, splits=["val"], after=[metric_runs])
def faster_metric(project: Project, split: str) -> Iterator[Finding]:
    key = "val_evaluator.type"
    is_coco = type_name(dict(type=value_at(project.config, key))) == "CocoMetric"
    can_try = is_coco and split in project.scored and find_spec("hotcoco")
    if can_try and not project.errors(split) and len(project.dataset(split)) >= _MANY_IMAGES:
        stock = PerfectModel(project, split)
        fast = copy.copy(stock)
        fast.scorer = project.changed({key: "FastCocoMetric"}).scorer(split)
        times = _seconds(lambda: stock.evaluate(())), _seconds(lambda: fast.evaluate(()))
        yield from _suggest(key, "FastCocoMetric", f"Scoring {len(stock.shots)} images", *times)


@check("merged parameter groups", Needs.SAMPLES, splits=["train"], after=[everything_trains])
def merged_groups(project: Project, split: str) -> Iterator[Finding]:
    settings = project.config.get("optim_wrapper") or {}
    is_plain = type_name(settings.get("optimizer") or {}) in ("SGD", "Adam", "AdamW")
    can_try = is_plain and settings.get("paramwise_cfg") and "constructor" not in settings
    has_errors = any(found.severity is Severity.ERROR for found in project.findings)
    if can_try and not (has_errors or project.config.get("resume")):
        from mmguard.integrations.mmengine.merged_groups import idle_optimizer

        model = project.adapter().model
        stock, merged = (idle_optimizer(model, settings, merges) for merges in (False, True))
        work = f"Going through {len(stock.param_groups)} parameter groups in each step"
        times = _seconds(stock.step), _seconds(merged.step)
        yield from _suggest("optim_wrapper.constructor", "MergedGroupsConstructor", work, *times)


def _suggest(key: str, name: str, work: str, stock: float, fast: float) -> Iterator[Finding]:
    if stock >= max(_LEAST_RATIO * fast, fast + _LEAST_SECONDS):
        yield problem(
            Severity.NOTE,
            Code.SPEED_UP,
            f"{name} would save time",
            f"{work} takes {stock * 1e3:.1f} ms of CPU time here, and {fast * 1e3:.1f} ms with it.",
            fixes=[Fix(f"Set {key}={name!r}.", {key: name})],
            settings=(key,),
        )


def _seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, repeat=5, number=1))
