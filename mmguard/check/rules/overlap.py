"""Images that are both trained and validated on."""

from __future__ import annotations

import os
from typing import Iterator

import numpy as np

from mmguard.check.project import Project
from mmguard.check.rules.images import image_files
from mmguard.check.runner import Needs, check
from mmguard.data.source import Source
from mmguard.data.table import Table
from mmguard.findings import Code, Finding, Severity
from mmguard.report.problems import problem

_EFFECT = "The mAP then shows how well the model remembers images, not how it does on new ones."


@check("images in both train and val", Needs.ANNOTATIONS, Code.VAL_IS_TRAIN, after=[image_files])
def val_is_train(project: Project) -> Iterator[Finding]:
    """An image is in both the training set and the validation set, which makes the mAP too high.
    Images are matched by path, or by their bytes under any name. A resized or recompressed copy is
    not found. If all validation images are trained on, that is probably intended, and it is a note.
    """
    described, tables = [part.source for part in project.annotations()], project.tables()
    files = {os.path.realpath(s.ann_file) for s in described if s.trains and _is_whole(s)}
    shared = [s for s in described if s.split == "val" and s.ann_file]
    shared = [source for source in shared if os.path.realpath(source.ann_file) in files]
    for source in shared:
        yield problem(
            Severity.NOTE,
            Code.VAL_IS_TRAIN,
            f"{source.ann_file} is both trained and validated on",
            _EFFECT,
            fix="Validate on images that training does not see.",
            splits=("val",),
            settings=(source.setting,),
        )
    validated = [t for t in tables if t.source.split == "val" and t.source not in shared]
    trained = {
        key: (table, row)
        for table in tables
        if table.source.trains and validated
        for row, key in _keys(project, table)
    }
    for table in validated:
        twins = {row: trained[key] for row, key in _keys(project, table) if key in trained}
        yield from _report(table, twins)


def _is_whole(source: Source) -> bool:
    return bool(source.ann_file) and source.filters.indices is None


def _keys(project: Project, table: Table) -> Iterator[tuple[int, bytes | str]]:
    root = os.path.realpath(table.source.image_root)
    for row in np.flatnonzero(table.used_images).tolist():
        if table.files[row]:
            known = project.images.fingerprint(table, row)
            yield row, known or os.path.join(root, table.files[row])


def _report(table: Table, twins: dict[int, tuple[Table, int]]) -> list[Finding]:
    def say(row: int) -> str:
        other, image = twins[row]
        is_itself = other.path(image) == table.path(row)
        return (
            f"is also in {other.source.title}" if is_itself else f"is a copy of {other.path(image)}"
        )

    # As in a test of overfitting, on all of the training file or on a part of it.
    is_meant = len(twins) == table.used_images.sum() or all(
        other.source.ann_file == table.source.ann_file for other, _ in twins.values()
    )
    return table.about_images(
        Severity.NOTE if is_meant else Severity.WARNING,
        Code.VAL_IS_TRAIN,
        list(twins),
        "also trained on",
        say,
        _EFFECT if is_meant else "The mAP is higher for those than it would be on new images.",
        fix="Remove each image from one of the two splits.",
        shown=False,
        splits=("val",),
    )
