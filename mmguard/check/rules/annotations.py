"""The annotation files as a whole: can they be loaded, and how much of them is left?"""

from __future__ import annotations

from contextlib import suppress
from typing import Iterable, Iterator

from mmguard.check.project import Annotations, Project
from mmguard.check.runner import Needs, check, for_each_dataset, for_each_table
from mmguard.config.dialects import SPLITS
from mmguard.data.source import Form, Source
from mmguard.data.summary import summarise
from mmguard.data.table import Filter, Table
from mmguard.data.text import Unreadable, read_json
from mmguard.findings import Code, Finding, Fix, Severity, counted
from mmguard.report.problems import problem

_LARGE_SHARE = 0.25
_REMEDIES = {
    Filter.IMAGE_SIZE: "Lower min_size in the dataset's filter_cfg. On 2.x, enlarge the images.",
    Filter.BOX_SIZE: "Lower the dataset's bbox_min_size, or on 2.x its min_size.",
    Filter.CROWD: "Set 'iscrowd' to 0, unless the box holds many objects.",
    Filter.DIFFICULT: "Set <difficult> to 0 for the objects that should count.",
    Filter.IGNORE: "Remove 'ignore' from the annotations that should count.",
}


@check("the annotation files", Needs.ANNOTATIONS, Code.FILE_UNREADABLE)
@for_each_dataset
def readable_files(project: Project, part: Annotations) -> Iterable[Finding]:
    """An annotation file or a checkpoint is missing, malformed or [too
    large](check.md#files). The message says where the problem is. It recognises the formats of YOLO
    and labelme, and VOC files in folders with other names.
    """
    return part.findings


@check("the metric's kind", Needs.ANNOTATIONS)
@for_each_table
def metric_fits_dataset(project: Project, table: Table) -> Iterator[Finding]:
    """A COCO file can score a VOC dataset only if it has that dataset's names as image ids."""
    source = table.source
    for metric in project.framework.metrics(project.config, source.split):
        if source.form is not Form.VOC or not (metric.coco and metric.ann_file):
            continue
        with suppress(Unreadable, LookupError, TypeError):
            if {image["id"] for image in read_json(metric.ann_file)["images"]} >= {
                *table.image_ids
            }:
                continue
        yield problem(
            Severity.ERROR,
            Code.METRIC_FILE,
            f"CocoMetric cannot score {source.kind}",
            f"It needs a COCO file with the dataset's images, and {metric.ann_file} is not one.",
            fix="Use VOCMetric, which takes the boxes from the dataset.",
            fixes=[Fix(changes={metric.setting: dict(type="VOCMetric", metric="mAP")})],
            settings=(metric.setting,),
        )


@check("the annotation counts", Needs.ANNOTATIONS, Code.DATA_EMPTY)
@for_each_table
def nothing_left(project: Project, table: Table) -> Iterator[Finding]:
    """No image or no box of an annotation file reaches the model. The message gives the main
    reasons. A test set does not need boxes.
    """
    summary = summarise(table)
    needs_boxes = summary.boxes or is_whole_split(project, table.source)
    if summary.images_left and (summary.boxes_left or not needs_boxes):
        return
    details = [
        f"It has {counted(summary.images, 'image')} and {counted(summary.boxes, 'box', 'boxes')}."
    ]
    for drop in sorted(summary.drops, key=lambda drop: -drop.boxes - drop.images)[:3]:
        lost = counted(drop.boxes, "box", "boxes") if drop.boxes else counted(drop.images, "image")
        details.append(f"Left out: {lost} {drop.reason}.")
    advice = "Is this the right file?"
    if summary.drops:
        cause = max(summary.drops, key=lambda drop: drop.boxes).cause
        advice = _REMEDIES[cause] if cause else "Fix the reason why they are left out."
    yield problem(
        Severity.ERROR,
        Code.DATA_EMPTY,
        f"no {'box' if summary.images_left else 'image'} of {summary.file} is left",
        *details,
        fix=advice,
        files=(summary.file,),
    )


@check("the dataset's filters", Needs.ANNOTATIONS, Code.BOX_FILTERED)
@for_each_table
def filtered_boxes(project: Project, table: Table) -> Iterator[Finding]:
    """A setting or a flag, such as `min_size` or `iscrowd`, removes a quarter of the boxes or more.
    Or a transform removes 30% of them, or a crop leaves almost every sample empty.
    """
    source, summary = table.source, summarise(table)
    keys = dict(zip((Filter.IMAGE_SIZE, Filter.BOX_SIZE), source.size_keys))
    for drop in summary.drops:
        if summary.boxes_left and drop.cause and drop.boxes >= max(4, _LARGE_SHARE * summary.boxes):
            key = keys.get(drop.cause)
            yield problem(
                Severity.WARNING,
                Code.BOX_FILTERED,
                f"{drop.boxes / summary.boxes:.0%} of the boxes of {summary.file} are left out",
                f"{counted(drop.boxes, 'box is', 'boxes are')} {drop.reason}.",
                fix=_REMEDIES[drop.cause],
                fixes=[Fix(changes={f"{source.key_path}.{key}": 1})] if key else [],
                count=drop.boxes,
                settings=(source.setting,) if key else (),
            )


@check("the {} dataset", Needs.DATASET, Code.BUILD_ERROR, splits=SPLITS)
def dataset_builds(project: Project, split: str) -> Iterable[Finding]:
    """Building a dataset, the model, the optimizer, a dataloader or a hook raised an error. The
    message gives the error, its line, and [the setting](check.md#advice-is-tried) that causes
    it.
    """
    settings = project.splits[split]
    has_own_loader = any(source.form is Form.OTHER for source in project.sources(split))
    # After an error, building would only fail again, and less clearly.
    # But a wrapper that is given the data's settings is the cause of such errors.
    is_misplaced = isinstance(settings, dict) and "dataset" in settings and "ann_file" in settings
    if has_own_loader or is_misplaced or not (project.quick or project.errors(split)):
        project.dataset(split)
    return ()


def is_whole_split(project: Project, source: Source) -> bool:
    """Return whether it is all that is trained or validated on. A part may be without boxes."""
    is_alone = sum(part.source.split == source.split for part in project.annotations()) == 1
    is_scored = source.split == "val" and (source.metric.coco or source.form is Form.VOC)
    return (source.trains or is_scored) and is_alone and source.form is not Form.OTHER
