"""The files behind the annotations: missing, broken, or not of the annotated size."""

from __future__ import annotations

import os
import unicodedata
from contextlib import suppress
from typing import Iterator, Mapping

import numpy as np

from mmguard.check.project import Project
from mmguard.check.runner import Needs, check, for_each_table
from mmguard.data.probes import FileState, Probe
from mmguard.data.source import Form
from mmguard.data.table import Table
from mmguard.findings import Action, Code, Finding, Severity

_TOO_MANY = 0.25  # of the images: the share at which the hook stops a run by default
_REPLACE = "Replace the file, or remove its annotation."
_FAULTS = {
    FileState.MISSING: (Code.PIPELINE_ERROR, Action.REPLACE, "missing"),
    FileState.BROKEN: (Code.PIPELINE_ERROR, Action.REPLACE, "unreadable"),
    FileState.EMPTY: (Code.INPUT_EMPTY, Action.SKIP, "empty"),
    FileState.NONFINITE: (Code.INPUT_NONFINITE, Action.SKIP, "not finite"),
    FileState.TRUNCATED: (Code.IMAGE_TRUNCATED, Action.NONE, "cut off"),
}
_EFFECTS = {
    Action.REPLACE: "Evaluation fails on such a file. So does training without the hook.",
    Action.SKIP: "The hook skips such a batch. Without it, training fails or becomes NaN.",
    Action.NONE: "OpenCV loads such a file without an error, and invents the missing part.",
}


@check("the image files", Needs.IMAGES, Code.IMAGE_TRUNCATED)
@for_each_table
def image_files(project: Project, table: Table) -> Iterator[Finding]:
    """An image file is cut off or damaged. OpenCV 4.10 loads such a JPEG without an error, and
    invents the missing part. If your OpenCV refuses the file, it is a `pipeline-error`.
    """
    if not table.source.loading.local:
        return
    probes = project.images.open(table, table.used_images, project.progress)
    rows = list(probes)
    loading = table.source.loading
    is_stock = loading.decoder or loading.point_columns
    if not is_stock and all(found.state is FileState.MISSING for found in probes.values()):
        return  # a loader of the user's own, to which these may be keys and no paths
    for state, (code, action, what) in _FAULTS.items():
        hit = [row for row, found in probes.items() if found.state is state]
        ends_evaluation = action is Action.REPLACE and not table.source.trains
        yield from table.about_images(
            Severity.ERROR if ends_evaluation else _by_share(hit, probes),
            code,
            hit,
            what,
            lambda row: probes[row].why,
            _EFFECTS[action],
            fix=_where_else(table, hit, rows) if hit and state is FileState.MISSING else _REPLACE,
            shown=state is FileState.TRUNCATED,
            action=action,
        )
    yield from _check_sizes(table, probes)


def _by_share(hit: list[int], probes: Mapping[int, Probe]) -> Severity:
    return Severity.ERROR if len(hit) > _TOO_MANY * len(probes) else Severity.WARNING


def _check_sizes(table: Table, probes: Mapping[int, Probe]) -> Iterator[Finding]:
    rotated: list[int] = []
    resized: list[int] = []
    doubtful: list[int] = []
    for row, found in probes.items():
        annotated = tuple(table.sizes[row].tolist())
        if found.size is None or not 0 < min(annotated) <= max(annotated) < np.inf:
            continue
        if found.size != annotated:
            is_turned = found.orientation > 4 and found.stored_size == annotated
            (rotated if is_turned else resized).append(row)
        elif found.orientation > 1 and found.size == found.stored_size:
            doubtful.append(row)

    def say(row: int) -> str:
        sizes = *(probes[row].size or ()), *table.sizes[row]
        return "loads as {} x {}, but is annotated as {:g} x {:g}".format(*sizes)

    upright = (
        "If the boxes were drawn without that rotation, give LoadImageFromFile "
        "color_type='color_ignore_orientation' in every pipeline, or remove the EXIF tag."
    )
    yield from table.about_images(
        _by_share(rotated, probes),
        Code.IMAGE_ROTATED,
        rotated,
        "rotated by EXIF",
        say,
        "The pipeline turns the image and not its boxes, so they miss their objects.",
        fix=upright,
    )
    yield from table.about_images(
        Severity.NOTE,
        Code.IMAGE_ROTATED,
        doubtful,
        "turned or mirrored by EXIF",
        lambda row: f"has orientation {probes[row].orientation}",
        "The size does not show whether the boxes match. Look at them with --html.",
        fix=upright,
    )
    swapped = all(probes[row].size == tuple(table.sizes[row, ::-1]) for row in resized)
    yield from table.about_images(
        _by_share(resized, probes),
        Code.IMAGE_SIZE,
        resized,
        "with a different size than annotated",
        say,
        "Boxes are filtered by the annotated size, and may have been drawn on a different picture.",
        fix="Width and height are swapped. Swap them back, or turn the image to match its boxes."
        if swapped
        else "If the images were resized, scale the boxes and the annotated sizes too.",
    )


def _where_else(table: Table, missing: list[int], rows: list[int]) -> str:
    """Look for the first missing file where people tend to have it, and return the fix."""
    source, name = table.source, table.files[missing[0]]
    slashed = name.replace("\\", "/")
    base = slashed.rpartition("/")[2]
    if slashed != name and os.path.isfile(os.path.join(source.image_root, slashed)):
        return "The file names contain \\, as on Windows. Write / instead."
    if base != name and os.path.isfile(os.path.join(source.image_root, base)):
        return f"It is there as {base}. Remove the folders from the names in the annotations."

    def gist(file: str) -> str:
        return unicodedata.normalize("NFC", os.path.splitext(file)[0]).casefold()

    folder = os.path.dirname(table.path(missing[0]))
    with suppress(OSError, ValueError):
        for other in os.listdir(folder or "."):
            if gist(other) == gist(base) and not other.endswith((".xml", ".json", ".txt")):
                rule = " The VOC loader reads only .jpg." if source.form is Form.VOC else ""
                return f"There is {other!a}, but {base!a} is needed.{rule} Make the names agree."
    if len(missing) < len(rows):
        return "Restore the file, or remove its annotation."
    return f"All are missing, so set data_root and {source.root_option} in {source.setting}."
