"""The boxes of a whole dataset: the unusable ones, another convention, and too many at once."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from mmguard.check.project import Project
from mmguard.check.rules.assignment import boxes_reach_the_loss
from mmguard.check.rules.box_formats import check_odd_boxes, find_mismatch, find_odd_boxes
from mmguard.check.runner import Needs, check, for_each_table
from mmguard.config.tree import type_name, walk
from mmguard.data.box_formats import SLACK
from mmguard.data.table import Table, union
from mmguard.findings import Action, Code, Facts, Finding, Severity
from mmguard.targets.annotation_index import ADJECTIVES
from mmguard.targets.boxes import BoxFormat, find_box_faults, mask_box_faults, show_box

_SLIVER = 0.05  # of a box's area
_CROWDED, _OVERCROWDED = 300, 1000
# Stock IoU holds about nine floats for each pair of box and anchor at its peak.
_BYTES_PER_PAIR = 9 * 4


@check("the boxes", Needs.ANNOTATIONS, Code.BOX_FORMAT)
@for_each_table
def invalid_boxes(project: Project, table: Table) -> Iterator[Finding]:
    """The boxes are in a different format than the loader expects: corners (also with y first) or
    centres in COCO, sizes or centres in VOC, or fractions of the image. The finding prints the
    command that [converts them](fix.md#boxes-in-another-format). Boxes in percent of the image, and
    those that a dataset class of your own gives, are only reported.

    COCO boxes are compared with their polygons. Without polygons, several boxes must leave their
    image and fit when read in the other format, so a small file may pass. It is only a warning if
    the boxes leave the image by a little, if single boxes differ from the rest of the file, or if
    `--box-format` did not convert some.
    """
    yield from _check_sizes(table)
    sizes = table.image_sizes()
    wrong = find_mismatch(table, sizes)
    if wrong:
        yield wrong  # and all else would only follow from it
        return
    odd = find_odd_boxes(table, sizes)
    yield from check_odd_boxes(table, sizes, odd)
    judged = table.listed & ~table.unread & ~union({**table.ignored, **odd}, len(sizes))
    used = table.used
    for code, mask in mask_box_faults(table.boxes, table.form, sizes).items():
        hit, judged = judged & mask, judged & ~mask
        action, effect = Action.NONE, "The loader drops such boxes silently."
        if (hit & used).any():
            effect = "The loader keeps such boxes, and the metric counts them as missed."
            if table.source.trains:
                action = Action.DROP
                effect = "The loader keeps such boxes. The hook drops them. Without the hook, "
                effect += "one such box can make all weights NaN."
        yield from table.about_boxes(
            Severity.WARNING,
            code,
            hit,
            ADJECTIVES[code],
            partial(_explain, table, sizes),
            effect,
            fix="Fix or remove the annotation.",
            action=action,
        )
    if table.form is BoxFormat.XYXY:
        yield from _check_overhang(table, sizes, judged & used)


@check("crowded images", Needs.ANNOTATIONS, Code.IMAGE_CROWDED, after=[boxes_reach_the_loss])
@for_each_table
def crowded_images(project: Project, table: Table) -> list[Finding]:
    """An image has so many boxes that the assigner may run out of memory. It is a note if the
    assigner needs 1 GiB, and a warning from 6 GiB. If the anchors were not counted, the limits are
    300 and 1,000 boxes.
    """
    if not (table.source.trains and _pairs_boxes(project.model_config)):
        return []
    counts = np.bincount(table.image[table.used], minlength=1)
    images = np.flatnonzero(counts >= _CROWDED)
    most = int(counts.max())
    found = table.about_images(
        Severity.WARNING if most >= _OVERCROWDED else Severity.NOTE,
        Code.IMAGE_CROWDED,
        images[np.argsort(-counts[images], kind="stable")],
        f"with {_CROWDED} boxes or more",
        lambda image: f"has {counts[image]:,}",
        "The assigner computes the IoU of each box with each anchor, and may run out of memory.",
        facts=Facts(count=most),
        fix="Give the assigner iou_calculator=dict(type='SafeBboxOverlaps2D') or gpu_assign_thr, "
        "or cut such images into tiles.",
    )
    return at_priors(found, project.priors)


def at_priors(crowded: Sequence[Finding], priors: int) -> list[Finding]:
    """Judge crowded images by the memory that they need, if the anchors have been counted."""
    if not priors:
        return list(crowded)
    judged = []
    for item in crowded:
        size = (item.facts.count or 0) * priors * _BYTES_PER_PAIR / 2**30
        if size >= 1:
            need = f"With {priors:,} anchors, the fullest image needs about {size:.0f} GiB."
            severity = Severity.WARNING if size >= 6 else Severity.NOTE
            judged.append(replace(item, details=(*item.details, need), severity=severity))
    return judged


def _pairs_boxes(model: Mapping[str, Any]) -> bool:
    """Return whether an assigner holds the IoU of every box with every anchor, in the stock way."""
    return any(
        type_name(node).endswith("Assigner")
        and "Hungarian" not in type_name(node)
        and (node.get("gpu_assign_thr") or 0) <= 0
        and not type_name(node.get("iou_calculator") or {}).startswith("Safe")
        and ".rcnn" not in path  # which has only some thousand proposals
        for path, node in walk(model)
    )


def _explain(table: Table, sizes: np.ndarray, row: int) -> str:
    width, height = sizes[row].tolist()
    (fault,) = find_box_faults(table.boxes[row : row + 1], table.form, (width, height))
    where = f" of {width:g} x {height:g}" if fault.code is Code.BOX_OUTSIDE else ""
    return f"is {show_box(table.given[row])}: {fault.problem}{where}"


def _check_sizes(table: Table) -> list[Finding]:
    return table.about_images(
        Severity.WARNING,
        Code.IMAGE_SIZE,
        np.flatnonzero((table.sizes <= 0).any(1)),
        "annotated with a size of 0",
        lambda image: "is given as {:g} x {:g}".format(*table.sizes[image]),
        "The loader trusts that size, and may drop the image or its boxes silently.",
        fix="Write the image's real width and height.",
    )


def _check_overhang(table: Table, sizes: np.ndarray, valid: np.ndarray) -> Iterator[Finding]:
    low, high = table.boxes[:, :2], table.boxes[:, 2:]
    with np.errstate(all="ignore"):
        over = valid & ((low < -SLACK) | (high > sizes + SLACK)).any(1)
        share = ((np.minimum(high, sizes) - np.maximum(low, 0)) / (high - low)).prod(1)

    def say(row: int) -> str:
        inside = "{:.0%} of it is in the image of {:g} x {:g}".format(share[row], *sizes[row])
        return f"is {show_box(table.given[row])}: {inside}"

    yield from table.about_boxes(
        Severity.WARNING,
        Code.BOX_OUTSIDE,
        over & (share < _SLIVER),
        "almost completely outside the image",
        say,
        "The loader keeps such boxes, although they are almost invisible.",
        fix="Fix or remove the annotation.",
    )
    yield from table.about_boxes(
        Severity.NOTE,
        Code.BOX_OUTSIDE,
        over & (share >= _SLIVER),
        "partly outside the image",
        say,
        fix="That is fine if the objects continue beyond the border.",
    )
