"""Does the real metric run, and can a perfect model get a perfect score from it?"""

from __future__ import annotations

import os
import re
import traceback
from dataclasses import replace
from typing import Any, Iterator, Mapping, cast

from mmguard.check.confinement import confined
from mmguard.check.failures import Failure, as_failure
from mmguard.check.perfect_model import Handicap, MetricError, PerfectModel
from mmguard.check.project import Annotations, Project
from mmguard.check.rules.dry_run import batch_runs, run_batch
from mmguard.check.runner import Needs, check, for_each_dataset
from mmguard.check.score_causes import explain_score, metric_settings, other_file
from mmguard.config.tree import entries
from mmguard.data.source import Source
from mmguard.findings import Code, Finding, Fix, Severity, counted, listing, quote
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.report.problems import problem

_MUCH = 8e9  # bytes
_EVALUATED = "val", "test"
_FAILS = "the metric fails after inference"
_AFTER_INFERENCE = (3,)  # the depth of a failure


@check(
    "the best {} score", Needs.SAMPLES, Code.METRIC_CEILING, splits=_EVALUATED, after=[batch_runs]
)
def best_score(project: Project, split: str) -> Iterator[Finding]:
    """Even a perfect model would score less than 1.0.

    | Cause | Severity |
    |---|---|
    | The ground truth is resized, or the head does not undo a transform | Error |
    | The metric counts images that the dataset leaves out | Error |
    | `proposal_nums` does not contain 100 | Error |
    | An image has more objects than `max_per_img` or the number of queries | Warning |
    | An annotation has the id 0 | Warning |
    | NMS removes overlapping objects | Warning if it costs a tenth of the score, else note |
    | An image has over 100 objects of one class, which COCO's mAP does not count | Note |
    """
    if Code.METRIC_FILE in project.errors(split):
        return
    perfect = PerfectModel(project, split)
    try:
        metrics = perfect.evaluate(list(Handicap))
        yield from _check_results(perfect, metrics)
        yield from explain_score(perfect, metrics)
    except MetricError as error:
        raise _failure(perfect, cast(Exception, error.__cause__)) from error
    project.scored.add(split)


@check(
    "the {} metric",
    Needs.SAMPLES,
    Code.METRIC_ERROR,
    splits=_EVALUATED,
    after=[best_score],
    requires=batch_runs,
)
def metric_runs(project: Project, split: str) -> Iterator[Finding]:
    """The evaluator cannot be built, or would raise an error after inference. Or `save_best` names
    a key that the metric does not give.
    """
    given, outputs, *_ = run_batch(project, split)
    if not outputs or _has_metric_error(project, split):
        return
    scorer, key = project.scorer(split), project.metric_key(split)
    if scorer.reason_to_skip():
        raise Skipped(scorer.reason_to_skip())
    try:
        with confined():
            scorer.score_outputs(given.indices, given.batches[0], outputs)
    except Exception as error:
        # To take a batch is a metric's job. To sum up only one, of an untrained model, is not.
        called = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        is_known = scorer.is_stock and scorer.has_all
        if is_known or "process" in called or isinstance(error, (NameError, Skipped)):
            failure = as_failure(error, Code.METRIC_ERROR, _FAILS, key, split, _AFTER_INFERENCE)
            raise failure from error
        project.omit(
            f"the {split} score", f"its metric cannot sum up a single batch ({quote(error)})"
        )
    images = len(project.dataset(split))
    for name, size in scorer.kept.items():
        each = size / len(given.indices)
        if each * images > _MUCH:
            yield problem(
                Severity.WARNING,
                Code.METRIC_MEMORY,
                f"{name} would keep about {each * images / 1e9:.0f} GB until the validation ends",
                f"It kept {each / 1e6:.1f} MB for each image of one batch, and the {split} set "
                f"has {counted(images, 'image')}.",
                fix="In process(), keep only the numbers that the metric needs. Encode masks as "
                "RLE, as CocoMetric does.",
                splits=(split,),
                settings=(key,),
            )


@check("the metric's file", Needs.ANNOTATIONS, Code.METRIC_FILE)
@for_each_dataset
def metric_file_exists(project: Project, part: Annotations) -> Iterator[Finding]:
    """`CocoMetric` has a different `ann_file` than the dataset that it scores. Often it is still
    the file of the base config. It is an error if that file is missing or lowers the score of a
    perfect model, and a warning if that was not tried.
    """
    if not os.path.isfile(part.source.metric.ann_file):
        yield from _compare_files(part.source, Severity.ERROR, "The metric's file is missing.")


@check("the metric's file", Needs.ANNOTATIONS, after=[metric_runs])
@for_each_dataset
def other_metric_file(project: Project, part: Annotations) -> Iterator[Finding]:
    """Another file may be fine. Only the experiment settles that."""
    split = part.source.split
    is_settled = split in project.scored or _has_metric_error(project, split)
    if os.path.isfile(part.source.metric.ann_file) and not is_settled:
        doubt = "Unless both files have the same ids, the metric fails or is wrong."
        yield from _compare_files(part.source, Severity.WARNING, doubt)


def _compare_files(source: Source, severity: Severity, effect: str) -> Iterator[Finding]:
    own, other, key = source.ann_file, source.metric.ann_file, source.metric.setting
    if other and os.path.realpath(own) != os.path.realpath(other):
        yield problem(
            severity,
            Code.METRIC_FILE,
            f"the metric reads {other}, but the dataset reads {own}",
            effect,
            fix=f"Give the metric ann_file={own!r}.",
            fixes=[Fix(changes={f"{key}.ann_file": own})],
            settings=(key,),
            files=(other,),
        )


def _has_metric_error(project: Project, split: str) -> bool:
    return bool(project.errors(split) & {Code.METRIC_FILE, Code.METRIC_ERROR})


def save_best_by(path: str, key: str) -> Fix:
    """The hook knows for only a few names whether higher is better."""
    is_error = re.search(r"(?i)err|loss|dist|miss|mae|mape|mse", key)
    rule, better = ("less", "lower") if is_error else ("greater", "higher")
    advice = f"save_best also needs a rule. It is {rule!r} if a {better} {key} is better."
    return Fix(advice, {path: key, f"{path.rpartition('.')[0]}.rule": rule})


def _check_results(perfect: PerfectModel, metrics: Mapping[str, Any]) -> Iterator[Finding]:
    hooks = {key: perfect.project.config.get(key) for key in ("default_hooks", "evaluation")}
    has_all_keys = metrics and perfect.split == "val" and perfect.scorer.is_complete
    for path, key, value in entries(hooks):
        if key == "save_best" and value and has_all_keys:
            names = [value] if isinstance(value, str) else value
            unknown = [name for name in names if name not in (*metrics, "auto")]
            if unknown:
                first = next(iter(metrics))
                fix = Fix(changes={path: first}) if "mAP" in first else save_best_by(path, first)
                yield problem(
                    Severity.ERROR,
                    Code.METRIC_ERROR,
                    f"save_best names {unknown[0]!r}, which the metric does not give",
                    f"It gives {listing(metrics, 6)}. The run fails after its first validation.",
                    fixes=[fix],
                    settings=(path,),
                )
    # mAP_50 is -1 if pycocotools does not find that threshold, as in a list or a tuple.
    void = [name for name, value in metrics.items() if name.endswith("_50") and value == -1]
    for path, value in metric_settings(perfect, "iou_thrs").items():
        if void:
            yield problem(
                Severity.WARNING,
                Code.METRIC_CEILING,
                f"even a perfect model would score {void[0]} -1",
                f"{path} is {value!r}. pycocotools cannot look a threshold up in such a list.",
                fix="Remove iou_thrs. You get mAP_50 and mAP_75 without it.",
                fixes=[Fix(changes={path: None})],
                settings=(path,),
            )


def _failure(perfect: PerfectModel, error: Exception) -> Exception:
    key, other = perfect.project.metric_key(perfect.split), other_file(perfect)
    if not (perfect.scorer.is_stock and (other or perfect.is_stock)):  # the real outputs decide
        return Skipped(f"its metric does not take a sample of predictions ({quote(error)})")
    if other is None:
        return as_failure(error, Code.METRIC_ERROR, _FAILS, key, perfect.split, _AFTER_INFERENCE)
    details = f"It fails after inference, with {quote(error)}", *other.details
    found = replace(other, details=details).at(splits=(perfect.split,))
    return Failure(found, quote(error), key, _AFTER_INFERENCE)
