"""Does the real metric run, and can a perfect model get a perfect score from it?"""

from __future__ import annotations

import math
import os
import re
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, Mapping, cast

import numpy as np

from mmguard.check import pipelines
from mmguard.check.confinement import confined
from mmguard.check.failures import Failure, as_failure
from mmguard.check.perfect_model import Handicap, MetricError, PerfectModel
from mmguard.check.project import Annotations, Project
from mmguard.check.rules.dry_run import batch_runs, run_batch
from mmguard.check.runner import Needs, check, for_each_dataset
from mmguard.config.tree import entries
from mmguard.data.source import Source
from mmguard.findings import Case, Code, Finding, Fix, Severity, counted, listing, quote
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.integrations.mmdet.scoring import headlines
from mmguard.report.problems import problem

_PERFECT, _WRONG, _LARGE_LOSS = 0.999, 0.98, 0.9  # scores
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
        yield from _explain_score(perfect, metrics)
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
    for path, value in _metric_settings(perfect, "iou_thrs").items():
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


def _explain_score(perfect: PerfectModel, metrics: Mapping[str, Any]) -> Iterator[Finding]:
    """Try each handicap alone, to find what it costs."""
    scores = headlines(metrics)
    if not scores:
        values = listing(f"{key} {value}" for key, value in metrics.items()) or "no value"
        raise Skipped(f"the metric gives no mAP (a perfect model gets {values})")
    name = min(scores, key=scores.__getitem__)
    images = counted(len(perfect.shots), f"{perfect.split} image")
    perfect.project.note(f"A perfect model scores {name} {scores[name]:.3f} on {images}.")
    if scores[name] >= _PERFECT:
        return

    def with_score(value: float, cause: Finding) -> Finding:
        subject = f"a perfect model would score {name} {value:.3f}: {cause.subject}"
        details = (*cause.details, f"Measured on {images}, with the real pipeline and metric.")
        return replace(cause, subject=subject, details=details).at(splits=(perfect.split,))

    if perfect.is_slow and any(limit < perfect.most_boxes for limit in perfect.limits.values()):
        yield with_score(scores[name], _limit(perfect, scores[name]))
        return
    best = headlines(perfect.evaluate([])).get(name, 0)
    if best < _PERFECT:
        yield with_score(best, _metric_disagrees(perfect, best))
    if best > 0.5:
        for handicap in perfect.handicaps():
            value = headlines(perfect.evaluate([handicap])).get(name, 0)
            if value < best - (1 - _PERFECT):
                yield with_score(value, _CAUSES[handicap](perfect, value / best))


def _failure(perfect: PerfectModel, error: Exception) -> Exception:
    key, other = perfect.project.metric_key(perfect.split), _other_file(perfect)
    if not (perfect.scorer.is_stock and (other or perfect.is_stock)):  # the real outputs decide
        return Skipped(f"its metric does not take a sample of predictions ({quote(error)})")
    if other is None:
        return as_failure(error, Code.METRIC_ERROR, _FAILS, key, perfect.split, _AFTER_INFERENCE)
    details = f"It fails after inference, with {quote(error)}", *other.details
    found = replace(other, details=details).at(splits=(perfect.split,))
    return Failure(found, quote(error), key, _AFTER_INFERENCE)


def _metric_disagrees(perfect: PerfectModel, score: float) -> Finding:
    """Say why the metric does not agree even with the annotations themselves."""
    for path, value in _metric_settings(perfect, "proposal_nums").items():
        if score < 0:
            return problem(
                Severity.ERROR,
                Code.METRIC_CEILING,
                f"{path} is {value!r}, without 100",
                "pycocotools computes the mAP at 100 detections, and otherwise gives -1.",
                fix="Keep 100 in that list.",
                fixes=[Fix(changes={path: (100, *sorted({300, 1000, *value} - {100})[-2:])})],
                settings=(path,),
            )
    found = _other_file(perfect) or _moved_truth(perfect)
    if found:
        return found
    settings = (perfect.project.metric_key(perfect.split),)
    most = max(np.bincount(shot.labels, minlength=1).max() for shot in perfect.shots)
    if most > 100 and perfect.scorer.coco is not None:
        return problem(
            Severity.NOTE,
            Code.METRIC_CEILING,
            f"an image has {most:,} objects of one class",
            "COCO's mAP counts 100 detections of a class in an image. mAP_50 counts 1,000.",
            fix="Use mAP_50, or cut the images into tiles.",
            settings=settings,
        )
    return problem(
        Severity.ERROR if score < _LARGE_LOSS and perfect.scorer.is_stock else Severity.NOTE,
        Code.METRIC_CEILING,
        "the metric expects other boxes or classes than the dataset loads",
        "Boxes that the loader drops are still counted as missed.",
        fix="Check that the class list and the metric's categories have the same names and order. "
        "Fix the annotations that the loader leaves out.",
        fixes=[Fix(changes={path: False}) for path in _metric_settings(perfect, "sort_categories")],
        settings=settings,
    )


def _other_file(perfect: PerfectModel) -> Finding | None:
    scorer, paths = (
        perfect.scorer,
        {k: v for k, v in _metric_settings(perfect, "ann_file").items() if v},
    )
    if not scorer.has_own_file:
        return None
    own = scorer.annotation_file
    records = [shot.record for shot in perfect.shots]
    names = (
        scorer.coco.imgs.get(record.get("img_id"), {}).get("file_name", "") for record in records
    )
    is_one_file = len(set(map(os.path.realpath, [own, *paths.values()]))) == 1
    if is_one_file and all(
        Path(n).stem == Path(r["img_path"]).stem for n, r in zip(names, records)
    ):
        return None
    parts = [getattr(part, "ann_file", "") for part in leaves_of(scorer.dataset)]
    advice = f"Give the metric ann_file={own!r}."
    if len(parts) > 1:
        advice = "Each metric gets the predictions for all parts. Merge the files, or use a "
        advice += "MultiDatasetsEvaluator."
    return problem(
        Severity.ERROR,
        Code.METRIC_FILE,
        f"the metric reads {listing(paths.values()) or 'another file'}, "
        f"but the dataset reads {listing(parts)}",
        "They do not have the same images and boxes under the same ids.",
        fix=advice,
        fixes=[Fix(changes=dict.fromkeys(paths, own))] if own else [],
        settings=(perfect.project.metric_key(perfect.split),),
    )


def _moved_truth(perfect: PerfectModel) -> Finding | None:
    """A metric without a file of its own takes the boxes as they come out of the pipeline."""
    project, split = perfect.project, perfect.split
    movers = [name for name, e in pipelines.drawn(project, split).effects.items() if e.moves_boxes]
    is_absent = not any(s.draw.boxes is not None and len(s.draw.boxes) for s in perfect.shots)
    if not perfect.scorer.reads_samples or not (movers or is_absent):
        return None
    changes, load = {}, dict(type="LoadAnnotations", with_bbox=True)
    for path, dataset in sources.leaves(project.splits[split], project.key_of(split)):
        steps = list(dataset.get("pipeline") or ())
        loading = [step for step in steps if "LoadAnnotations" in str(step)] or [load]
        rest = [step for step in steps if step not in loading]
        changes[f"{path}.pipeline"] = [*rest[:-1], *loading, *rest[-1:]]
    return problem(
        Severity.ERROR,
        Code.METRIC_CEILING,
        f"{listing(movers)} moves the ground truth" if movers else "it gets no ground truth",
        "The metric takes its boxes from the samples, but predictions are in the original image.",
        fix=f"Load the annotations after {listing(movers) or 'Resize'}.",
        fixes=[Fix(changes=changes)],
        settings=(project.key_of(split),),
    )


# Each of these explains one handicap. ``share`` is what it leaves of the score.


def _geometry(perfect: PerfectModel, share: float) -> Finding:
    project, split = perfect.project, perfect.split
    names = [name for name, e in pipelines.drawn(project, split).effects.items() if e.changes_image]
    names.sort(key=lambda name: (name in ("Normalize", "Pad"), name == "Resize"))
    second = "A second Resize overwrites the scale_factor of the first. Keep only one."
    suspected = dict.fromkeys(pipelines.steps_named(project, split, "Resize")[1:], second)
    for name in names if perfect.is_stock else ():  # a head of the user's may undo it
        for path in pipelines.steps_named(project, split, name):
            suspected.setdefault(path, f"The head does not undo {name}. Remove it.")
    fixes = []
    for path, advice in suspected.items():
        holder, rest, _ = pipelines.without_step(project, path)
        fixes.append(Fix(advice, {holder: rest}))
    shot, seen = next((s, s.seen) for s in perfect.shots if s.seen is not None and len(s.boxes))
    before, after = (np.round(boxes[0].astype(float)).tolist() for boxes in (shot.boxes, seen))
    return problem(
        Severity.ERROR if share < _WRONG and perfect.is_stock else Severity.WARNING,
        Code.METRIC_CEILING,
        "the pipeline moves the pixels in a way that the head does not undo",
        f"An object at {before} in {file_of(shot.record)} would be predicted at {after}.",
        "" if perfect.is_stock else "This does not apply if your own head maps its boxes back.",
        fix="Evaluate with one Resize, and pad only at the right and the bottom.",
        fixes=fixes,
        settings=(project.key_of(split),),
    )


def _limit(perfect: PerfectModel, share: float) -> Finding:
    most = perfect.most_boxes
    low = {path: value for path, value in perfect.limits.items() if value < most}
    return problem(
        Severity.WARNING,
        Code.METRIC_CEILING,
        listing(f"{path} is {value}" for path, value in low.items()),
        f"An image has {most:,} objects, so not all can be found.",
        fix=f"Raise {listing(path.split('.')[-1] for path in low)}.",
        fixes=[Fix(changes=dict.fromkeys(low, math.ceil(1.5 * most / 100) * 100))],
        settings=tuple(low),
    )


def _nms(perfect: PerfectModel, share: float) -> Finding:
    path, threshold = min(perfect.nms.items(), key=lambda item: item[1])
    return problem(
        Severity.WARNING if share < _LARGE_LOSS else Severity.NOTE,
        Code.METRIC_CEILING,
        f"NMS at an IoU of {threshold:g} removes objects that overlap",
        fix="Raise the threshold, unless those annotations are duplicates.",
        fixes=[Fix(changes={path: value}) for value in (0.7, 0.9) if value > threshold],
        settings=(path,),
    )


def _id_zero(perfect: PerfectModel, share: float) -> Finding:
    coco = perfect.scorer.coco
    image = coco.imgs[coco.anns[0]["image_id"]]
    return problem(
        Severity.WARNING,
        Code.METRIC_CEILING,
        "an annotation has the id 0",
        "In pycocotools, id 0 means 'no match', so a detection of that object counts as wrong.",
        fix="Number the annotations from 1.",
        cases=[
            Case(image["file_name"], 0, image["id"], f"annotation 0 is in {image['file_name']}.")
        ],
    )


def _unseen_images(perfect: PerfectModel, share: float) -> Finding:
    scorer, key = perfect.scorer, perfect.project.key_of(perfect.split)
    settings = entries(perfect.project.splits[perfect.split], key)
    return _other_file(perfect) or problem(
        Severity.ERROR if share < _WRONG else Severity.WARNING,
        Code.METRIC_CEILING,
        "the metric counts images that the dataset leaves out",
        f"Its file has {len(scorer.coco.imgs):,} images, and the dataset {len(scorer.dataset):,}. "
        "The objects in the other images count as missed.",
        fix="Evaluate on the whole file, or write a file with only those images.",
        fixes=[Fix(changes={path: None}) for path, name, _ in settings if name == "indices"],
        settings=(key,),
    )


_CAUSES = {
    Handicap.GEOMETRY: _geometry,
    Handicap.LIMIT: _limit,
    Handicap.NMS: _nms,
    Handicap.ID_ZERO: _id_zero,
    Handicap.UNSEEN_IMAGES: _unseen_images,
}


def _metric_settings(perfect: PerfectModel, name: str) -> dict[str, Any]:
    """Return the metrics' settings of this name that are set, by key path."""
    key = perfect.project.metric_key(perfect.split)
    settings = entries(perfect.project.config.get(key), key)
    return {
        path: value
        for path, other, value in settings
        if other == name and value is not None and value is not False
    }
