"""Turn a sample's bad instances into findings that blame only what the evidence points at."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from mmguard.checks.annotations import AnnotationIndex
from mmguard.checks.batch import Instances, RowFault, Sample
from mmguard.checks.boxes import BoxFormat, show_box
from mmguard.checks.labels import LabelSpace, advise_on_labels, check_num_classes
from mmguard.findings import Action, Code, Finding, counted, listing

_MOST_ROWS = 3
_FILTER = "add dict(type='FilterAnnotations', min_gt_bbox_wh=(1, 1)) to the pipeline"
_FIXES = {
    Code.BOX_NONFINITE: "Fix the annotation, or the transform that computes it.",
    Code.BOX_INVERTED: "Fix the annotation. Were corners swapped, or sizes given as corners?",
    Code.BOX_DEGENERATE: "Fix or remove the annotation.",
    Code.BOX_OUTSIDE: "Fix the annotation, and check that the image has the annotated size.",
}


class _Origin(NamedTuple):
    files: tuple[str, ...]
    evidence: tuple[str, ...] = ()
    pipeline: bool = False  # the annotations are known to be sound


def describe_drops(
    sample: Sample,
    instances: Instances,
    faults: list[RowFault],
    space: LabelSpace,
    index: AnnotationIndex,
) -> Iterator[Finding]:
    """Give one finding for each kind of fault among ``faults``."""
    for code in dict.fromkeys(fault.code for fault in faults):
        rows = [fault for fault in faults if fault.code is code]
        describe = _describe_labels if code is Code.LABEL_RANGE else _describe_boxes
        yield describe(sample, instances, rows, space, index)


def _describe_labels(
    sample: Sample,
    instances: Instances,
    faults: list[RowFault],
    space: LabelSpace,
    index: AnnotationIndex,
) -> Finding:
    assert instances.labels is not None
    labels = sorted({instances.labels[fault.row].item() for fault in faults})
    too_small = check_num_classes(space, labels)
    if too_small:
        return too_small
    origin = _trace(sample, index.bad_labels, index)
    shown = listing(f"{label:g}" for label in labels)
    fix = advise_on_labels(space, labels, index.labels_seen if index.complete else ())
    return Finding(
        Code.LABEL_RANGE,
        Action.DROP,
        _subject(sample, instances, faults, index),
        (f"Found label {shown}, but {space.expectation()}.", *origin.evidence),
        fix,
        origin.files,
        facts={"count": len(faults), "labels": [f"{label:g}" for label in labels]},
    )


def _describe_boxes(
    sample: Sample,
    instances: Instances,
    faults: list[RowFault],
    space: LabelSpace,
    index: AnnotationIndex,
) -> Finding:
    assert instances.boxes is not None
    code, upright = faults[0].code, instances.form is BoxFormat.XYXY
    origin = _trace(sample, index.bad_boxes, index) if upright else _Origin(sample.files)
    details = []
    for row, _, problem in faults[:_MOST_ROWS]:
        name = "" if instances.labels is None else f" ({space.name(instances.labels[row])})"
        if code is Code.BOX_OUTSIDE and instances.image_size:
            problem += " of {} x {}".format(*instances.image_size)
        elif code is Code.BOX_DEGENERATE and not origin.pipeline:
            problem += ", so a regression target for it is log(0)"
        details.append(f"box {row}{name} is {show_box(instances.boxes[row])}: {problem}.")
    if len(faults) > _MOST_ROWS:
        details.append(f"The same holds for {len(faults) - _MOST_ROWS} more.")

    fix = _FIXES[code]
    if code is Code.BOX_DEGENERATE and origin.pipeline:
        code = Code.BOX_CLIPPED
        fix = f"Nothing needs fixing. To remove such boxes earlier, {_FILTER}."
    elif origin.pipeline:
        fix = "Look for a transform that moves or scales the image and its boxes differently."
    elif code is Code.BOX_DEGENERATE and upright:
        fix = f"Fix the annotation, or {_FILTER}."
    return Finding(
        code,
        Action.DROP,
        _subject(sample, instances, faults, index),
        (*details, *origin.evidence),
        fix,
        origin.files,
        facts={"count": len(faults), "rows": [fault.row for fault in faults]},
    )


def _subject(
    sample: Sample, instances: Instances, faults: list[RowFault], index: AnnotationIndex
) -> str:
    mixed = (
        "a sample mixed from several images, around " if index.mixes_images and sample.file else ""
    )
    return f"{len(faults)} of {counted(len(instances), 'box', 'boxes')} in {mixed}{sample.name}"


def _trace(sample: Sample, faulty: dict[str, str], index: AnnotationIndex) -> _Origin:
    """Find where a fault came from. ``faulty`` has the annotations with that kind of fault."""
    if sample.file in faulty:
        return _Origin(sample.files, (f"Its annotation has {faulty[sample.file]}.",))
    if faulty and (index.mixes_images or sample.file is None):
        files = tuple(faulty)[:_MOST_ROWS]
        evidence = [f"It may come from {file}, which has {faulty[file]}." for file in files]
        if len(faulty) > len(files):
            evidence.append(f"In all, {len(faulty):,} images have such an annotation.")
        return _Origin(files, tuple(evidence))
    if index.complete:
        return _Origin((), ("The annotation is sound, so a transform did this.",), pipeline=True)
    return _Origin(() if index.mixes_images else sample.files)
