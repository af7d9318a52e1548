"""Images that are both trained and validated on."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from mmguard.check.project import Project
from mmguard.check.rules.images import image_files
from mmguard.check.runner import Needs, check
from mmguard.data.probes import Probe
from mmguard.data.source import Source
from mmguard.data.table import Table
from mmguard.findings import Code, Facts, Finding, Severity, counted
from mmguard.report.problems import problem
from mmguard.targets.boxes import corners

_SHOWN_PAIRS = 12
_EFFECT = "The mAP then shows how well the model remembers images, not how it does on new ones."


class _Image(NamedTuple):
    table: Table
    row: int

    @property
    def path(self) -> str:
        return self.table.path(self.row)


@check("images in both train and val", Needs.ANNOTATIONS, Code.VAL_IS_TRAIN, after=[image_files])
def val_is_train(project: Project) -> Iterator[Finding]:
    """An image is in both the training set and the validation set, which makes the mAP too high.
    A copy is found under any name, also if it was resized, compressed again or
    [edited a little](check.md#the-same-picture-in-train-and-val).
    If all validation files are trained on, that is probably intended, and it is a note.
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
        key: _Image(table, row)
        for table in tables
        if table.source.trains and validated
        for row, key in _keys(project, table)
    }
    for table in validated:
        twins = {row: trained[key] for row, key in _keys(project, table) if key in trained}
        # The hook has opened no image.
        can_compare = len(project.images) > 0 and not project.quick
        edited = _edited_copies(project, table, twins, [*trained.values()]) if can_compare else {}
        yield from _report(table, twins, edited)


def _is_whole(source: Source) -> bool:
    return bool(source.ann_file) and source.filters.indices is None


def _keys(project: Project, table: Table) -> Iterator[tuple[int, bytes | str]]:
    root = os.path.realpath(table.source.image_root)
    for row in np.flatnonzero(table.used_images).tolist():
        if table.files[row]:
            known = project.images.opened(table, row).digest
            yield row, known or os.path.join(root, table.files[row])


def _edited_copies(
    project: Project, table: Table, twins: dict[int, _Image], trained: Sequence[_Image]
) -> dict[int, _Image]:
    """Return the training image for each other row that shows the same picture as one."""
    from mmguard.data.same_pictures import Photo, find_same  # it needs OpenCV

    def photo(image: _Image) -> Photo:
        found = project.images.opened(*image)
        return Photo(image.path, found.thumbnail, partial(_stored_boxes, image, found))

    rest = [_Image(table, row) for row, _ in _keys(project, table) if row not in twins]
    val, train = (
        [image for image in side if project.images.opened(*image).thumbnail]
        for side in (rest, trained)
    )
    left_out = len(rest) + len(trained) - len(val) - len(train)
    if rest and left_out and not table.source.loading.point_columns:
        title = f"edited copies among {counted(left_out, 'image')} of train and val"
        project.omit(title, "mmguard cannot open those images")
    found = find_same([*map(photo, val)], [*map(photo, train)], project.progress)
    return {val[index].row: train[other] for index, other in found.items()}


def _stored_boxes(image: _Image, file: Probe) -> np.ndarray:
    """Return the corners of its boxes as they are before the turn that EXIF asks for."""
    table, row = image
    points = corners(table.boxes[table.image == row], table.form)
    is_mirrored = file.orientation in (2, 3, 6, 7), file.orientation in (3, 4, 7, 8)
    points = np.where(is_mirrored, np.array(file.size) - points, points)
    return points[..., ::-1] if file.orientation > 4 else points


def _report(table: Table, twins: dict[int, _Image], edited: dict[int, _Image]) -> list[Finding]:
    pairs = dict(sorted({**twins, **edited}.items()))

    def say(row: int) -> str:
        other = pairs[row]
        if row in edited:
            return f"shows the same picture as {other.path}"
        if other.path == table.path(row):
            return f"is also in {other.table.source.title}"
        return f"is a copy of {other.path}"

    # As in a test of overfitting, on all of the training file or on a part of it.
    is_meant = len(twins) == table.used_images.sum() or all(
        other.source.ann_file == table.source.ann_file for other, _ in pairs.values()
    )
    found = table.about_images(
        Severity.NOTE if is_meant else Severity.WARNING,
        Code.VAL_IS_TRAIN,
        list(pairs),
        "both in train and",
        say,
        _EFFECT if is_meant else "The mAP is higher for those than it would be on new images.",
        fix="Remove each image from one of the two splits.",
        shown=False,
        splits=("val",),
        facts=Facts(pairs=[(table.path(row), other.path) for row, other in pairs.items()]),
    )
    copies = [(row, other) for row, other in pairs.items() if other.path != table.path(row)]
    figures = [
        figure
        for row, other in copies[:_SHOWN_PAIRS]
        for figure in (table.figure(row), other.table.figure(other.row))
    ]
    return [replace(one, figures=tuple(figures)) for one in found]
