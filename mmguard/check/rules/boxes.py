"""The boxes of a whole dataset: the unusable ones, another convention, and too many at once."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Iterator, Sequence

import numpy as np

from mmguard.check.rules.box_formats import find_mismatch
from mmguard.check.rules.odd_boxes import check_odd_boxes, find_odd_boxes
from mmguard.data.box_formats import SLACK
from mmguard.data.table import Table, union
from mmguard.findings import Action, Code, Facts, Finding, Severity
from mmguard.targets.annotation_index import ADJECTIVES
from mmguard.targets.boxes import BoxFormat, find_box_faults, mask_box_faults, show_box

_SLIVER = 0.05  # of a box's area
_CROWDED, _OVERCROWDED = 300, 1000
# Stock IoU holds about nine floats for each pair of box and anchor at its peak.
_BYTES_PER_PAIR = 9 * 4


def check_boxes(table: Table) -> Iterator[Finding]:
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
        action, effect = Action.NONE, "The loader drops such boxes without a word."
        if (hit & used).any():
            effect = "The loader keeps such boxes, and the metric counts them as missed."
            if table.source.trains:
                action = Action.DROP
                effect = "The loader keeps such boxes. The hook drops them; without it, one can "
                effect += "make every weight NaN."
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


def check_crowding(table: Table) -> list[Finding]:
    """For a model whose assigner compares every box with every anchor."""
    counts = np.bincount(table.image[table.used], minlength=1)
    images = np.flatnonzero(counts >= _CROWDED)
    most = int(counts.max())
    return table.about_images(
        Severity.WARNING if most >= _OVERCROWDED else Severity.NOTE,
        Code.IMAGE_CROWDED,
        images[np.argsort(-counts[images], kind="stable")],
        f"with {_CROWDED} boxes or more",
        lambda image: f"has {counts[image]:,}",
        "The assigner holds the IoU of each with every anchor, so it may run out of memory.",
        facts=Facts(count=most),
        fix="Give the assigner iou_calculator=dict(type='SafeBboxOverlaps2D') or gpu_assign_thr, "
        "or cut such images into tiles.",
    )


def at_priors(problems: Sequence[Finding], priors: int) -> list[Finding]:
    """Judge a crowded image again, once the number of anchors has been measured."""
    judged = []
    for item in problems:
        if item.code is Code.IMAGE_CROWDED and priors:
            size = (item.facts.count or 0) * priors * _BYTES_PER_PAIR / 2**30
            need = f"Against {priors:,} anchors, it needs about {size:.0f} GiB for the fullest."
            severity = Severity.WARNING if size >= 6 else Severity.NOTE
            judged += [replace(item, details=(*item.details, need), severity=severity)] * (
                size >= 1
            )
        else:
            judged.append(item)
    return judged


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
        "Loaders go by that size, and may drop the image or its boxes without a word.",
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
        "almost wholly outside the image",
        say,
        "The loader keeps such boxes, though hardly anything of them can be seen.",
        fix="Fix or remove the annotation.",
    )
    yield from table.about_boxes(
        Severity.NOTE,
        Code.BOX_OUTSIDE,
        over & (share >= _SLIVER),
        "partly outside the image",
        say,
        fix="That is fine if the objects go on beyond the border.",
    )
