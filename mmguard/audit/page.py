"""An audit as one HTML file: what to do next, where the mAP goes, and the review of the suspects.

audit.html has the figures. audit.js draws the pictures, and keeps and saves the decisions.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np

from mmguard.audit.crops import Crop, Wanted, cut_out
from mmguard.audit.decisions import FORMAT_VERSION
from mmguard.audit.result import LIKELY, Audit, Box, ImageScore, Suspect
from mmguard.audit.split import Split, rows_by
from mmguard.data.probes import ProgressCallback, no_progress
from mmguard.data.text import unused
from mmguard.findings import counted
from mmguard.report.page import render_page
from mmguard.report.text import printable, shell_word

MAX_SUSPECTS = 10_000
_MAX_WORST, _MAX_DRAWN, _MAX_OTHERS, _MAX_IMAGE_BOXES = 6, 300, 24, 3
_WORST_SIDE = 640
# The side of a crop, up to each rank. Few people look at the later ones, and they are most.
_CROP_SIDES = (300, 320), (1000, 208), (MAX_SUSPECTS, 128)
_CONTEXT, _LEAST_CONTEXT = 2.0, 1.1  # times a suspect's longer side
_LEAST_WINDOW = 64  # pixels


class _Scene(NamedTuple):
    """A picture to draw. Each of ``shapes`` is a role, a class name and a box."""

    split: Split
    image: int
    shapes: Sequence[tuple[str, str, Sequence[float]]]
    window: Box | None  # None for the whole image
    side: int

    @property
    def path(self) -> str:
        return self.split.images.paths[self.image]


def write_page(audit: Audit, path: Path, progress: ProgressCallback = no_progress) -> None:
    first, suspects = audit.evaluations[0], audit.suspects[:MAX_SUSPECTS]
    worst = first.worst_images[:_MAX_WORST]
    images = _Images([evaluation.split for evaluation in audit.evaluations])
    scenes = [_worst_scene(first.split, score) for score in worst]
    scenes += (images.scene(suspect, rank) for rank, suspect in enumerate(suspects))
    wanted = [Wanted(item.path, item.split.loading, item.window, item.side) for item in scenes]
    crops = cut_out(wanted, progress)
    drawings = list(map(_drawing, scenes, crops))
    # As text, which the script copies into the file. JavaScript would round a long id.
    unknown = {} if "config" in audit.inputs else dict(split=None)  # only a config names the splits
    records = [json.dumps({**images.record(suspect), **unknown}) for suspect in suspects]
    data = dict(
        format=FORMAT_VERSION,
        key=hashlib.sha256("".join(records).encode()).hexdigest(),
        likely=LIKELY,
        command=_command(audit),
        worst=drawings[: len(worst)],
        suspects=[
            dict(record=record, place=_place(suspect), scene=drawing)
            for suspect, record, drawing in zip(suspects, records, drawings[len(worst) :])
        ],
    )
    page = render_page(
        "audit.html",
        audit=audit,
        first=first,
        greatest_loss=max([0, *(n for each in audit.evaluations for n in each.losses.values())]),
        worst=worst,
        likely=sum(suspect.score >= LIKELY for suspect in audit.suspects),
        shown=len(suspects),
        picture_note=_picture_note(scenes, crops),
        unwritable=sum(not suspect.annotation_file for suspect in suspects),
        data=data,
    )
    path.write_text(page, "utf-8", "backslashreplace")


class _Images:
    """Finds a suspect's image, and the labels in it."""

    def __init__(self, splits: Sequence[Split]) -> None:
        self._known = {}
        for split in splits:
            labels = rows_by(split.annotations.image, len(split.images))
            for place, row in split.images.rows().items():
                self._known[(split.name, *place)] = split, row, labels[row]

    def record(self, suspect: Suspect) -> dict[str, Any]:
        """Return what the decisions file says of a suspect."""
        record = suspect._asdict()
        if suspect.annotation_file:
            record["annotation_file"] = os.path.abspath(suspect.annotation_file)
        if suspect.label_bbox is None:
            split, _, rows = self._find(suspect)
            record["image_boxes"] = split.annotations.boxes[rows[:_MAX_IMAGE_BOXES]].tolist()
        return record

    def scene(self, suspect: Suspect, rank: int) -> _Scene:
        """Its shapes are the other labels nearby. The script adds the suspect's own."""
        split, image, rows = self._find(suspect)
        own = np.array([suspect.bbox, suspect.label_bbox or suspect.bbox])
        low, high = own[:, :2].min(0), (own[:, :2] + own[:, 2:]).max(0)
        size, extent = split.images.sizes[image], (high - low).max()
        length = np.fmin(max(_CONTEXT * extent, _LEAST_WINDOW), size.min())
        length = math.ceil(max(length, _LEAST_CONTEXT * extent))
        # Stay inside the image where the boxes do.
        start = np.fmin((low + high - length) / 2, np.maximum(size, high) - length)
        start = np.maximum(start, np.minimum(low, 0)).round()
        labels, boxes = split.annotations, split.annotations.boxes[rows]
        is_near = ((boxes[:, :2] < start + length) & (boxes[:, :2] + boxes[:, 2:] > start)).all(1)
        distances = np.abs(2 * boxes[:, :2] + boxes[:, 2:] - low - high).sum(1)
        others = [
            ("other", split.categories[labels.category[row]], labels.boxes[row].tolist())
            for row in rows[is_near][np.argsort(distances[is_near])][:_MAX_OTHERS].tolist()
            if labels.ids[row] != suspect.annotation_id
        ]
        side = next(side for ranks, side in _CROP_SIDES if rank < ranks)
        return _Scene(split, image, others, (int(start[0]), int(start[1]), length, length), side)

    def _find(self, suspect: Suspect) -> tuple[Split, int, np.ndarray]:
        return self._known[suspect.split, suspect.annotation_file, suspect.image_id, suspect.file]


def _worst_scene(split: Split, score: ImageScore) -> _Scene:
    labels, predictions = split.annotations, split.predictions
    shapes = [
        (role, split.categories[columns.category[row]], columns.boxes[row].tolist())
        for role, columns, rows in (
            ("found", predictions, score.found),
            ("false", predictions, score.false),
            ("missed", labels, score.missed),
        )
        for row in rows[:_MAX_DRAWN]
    ]
    return _Scene(split, score.row, shapes, None, _WORST_SIDE)


def _drawing(scene: _Scene, crop: Crop | None) -> dict[str, Any]:
    annotated, note = scene.split.images.sizes[scene.image], ""
    if crop and np.isfinite(annotated).all() and (annotated != crop.size).any():
        sizes = ("{:g} x {:g}".format(*size) for size in (crop.size, annotated))
        note = "The image has {} pixels, but its annotations say {}.".format(*sizes)
    elif scene.path and not crop:
        note = f"{printable(scene.path)} could not be opened."
    ends = [(x + width, y + height) for _, _, (x, y, width, height) in scene.shapes]
    size = np.where(np.isnan(annotated), np.max([(1, 1), *ends], 0), annotated).tolist()
    return dict(
        window=scene.window or (0, 0, *(crop.size if crop else size)),
        image=crop and crop.jpeg and dict(jpeg=crop.jpeg, box=crop.box),
        shapes=[(role, name, [round(n, 1) for n in box]) for role, name, box in scene.shapes],
        note=note,
    )


def _place(suspect: Suspect) -> str:
    label = "" if suspect.annotation_id is None else f", {suspect.label_name}"
    return printable(f"{suspect.file or f'image {suspect.image_id}'}{label}")


def _picture_note(scenes: Sequence[_Scene], crops: Sequence[Crop | None]) -> str:
    lost = list(dict.fromkeys(scene.path for scene, crop in zip(scenes, crops) if not crop))
    if not lost:
        return ""
    if lost == [""]:
        return "The boxes are drawn without their images. To see those, add --images DIR."
    if not find_spec("PIL"):
        return "The boxes are drawn without their images. To see those, run: pip install Pillow"
    return f"{counted(len(lost), 'image')} could not be opened, such as {printable(max(lost))}."


def _command(audit: Audit) -> str:
    """Return the command that applies the decisions, up to the name of their file."""
    config = audit.inputs.get("config")  # The audit may have run in another folder than training.
    words = ["mmguard", "check", shell_word(os.path.abspath(config)) if config else "CONFIG"]
    if audit.cfg_options:
        words += ["--cfg-options", *map(shell_word, audit.cfg_options)]
    return " ".join([*words, "--fix", unused("reviewed"), "--decisions"])
