"""Say why even a perfect model gets less than a perfect score."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np

from mmguard.check import pipelines
from mmguard.check.perfect_model import Handicap, PerfectModel
from mmguard.config.tree import entries
from mmguard.findings import Case, Code, Finding, Fix, Severity, counted, listing
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.integrations.mmdet.scoring import headlines
from mmguard.report.problems import problem

_PERFECT, _WRONG, _LARGE_LOSS = 0.999, 0.98, 0.9  # scores


def explain_score(perfect: PerfectModel, metrics: Mapping[str, Any]) -> Iterator[Finding]:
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


def _metric_disagrees(perfect: PerfectModel, score: float) -> Finding:
    """Say why the metric does not agree even with the annotations themselves."""
    for path, value in metric_settings(perfect, "proposal_nums").items():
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
    found = other_file(perfect) or _moved_truth(perfect)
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
        fixes=[Fix(changes={path: False}) for path in metric_settings(perfect, "sort_categories")],
        settings=settings,
    )


def other_file(perfect: PerfectModel) -> Finding | None:
    scorer = perfect.scorer
    paths = {k: v for k, v in metric_settings(perfect, "ann_file").items() if v}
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
    return other_file(perfect) or problem(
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


def metric_settings(perfect: PerfectModel, name: str) -> dict[str, Any]:
    """Return the metrics' settings of this name that are set, by key path."""
    key = perfect.project.metric_key(perfect.split)
    settings = entries(perfect.project.config.get(key), key)
    return {
        path: value
        for path, other, value in settings
        if other == name and value is not None and value is not False
    }
