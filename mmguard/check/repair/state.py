"""A file as it stands between two steps of its repair."""

from __future__ import annotations

from typing import Callable, Mapping

import numpy as np

from mmguard.check.repair.editor import Editor
from mmguard.check.repair.log import Reason
from mmguard.check.repair.numbers import tidy_number
from mmguard.check.rules.box_formats import find_mismatch
from mmguard.data.box_formats import SIZES, format_of, sides_of
from mmguard.data.probes import Probe
from mmguard.data.table import Table, lookup

Opener = Callable[[Table], Mapping[int, Probe]]  # what is found of each image, by row


class State:
    """The table, with what the images show.

    Attributes:
        real: Each image's size as it loads. Infinite if that is not known, or depends on EXIF.
        frames: For each box, the best that is known of its image's size.
        mismatch: The finding, if the file is probably in another format.
    """

    def __init__(self, editor: Editor, opener: Opener) -> None:
        self.editor = editor
        self.table = table = editor.table()
        self.uncertain = editor.uncertain_images(table)
        self.probes = opener(table)
        self.real = np.full((len(table.files), 2), np.inf)
        for row, found in self.probes.items():
            is_turned = found.orientation > 4 and found.stored_size == tuple(table.sizes[row])
            if found.size and not (is_turned or self.uncertain[row]):
                self.real[row] = found.size
        real = lookup(self.real, table.image, np.inf)
        self.frames = np.where(np.isfinite(real), real, table.image_sizes())
        self.frames[lookup(self.uncertain, table.image, False)] = np.inf
        self.mismatch = find_mismatch(table, self.frames)

    def outlines(self, rows: np.ndarray) -> np.ndarray:
        """Return x, y, width and height of these boxes' masks, and NaN where there is none."""
        boxes = [self.editor.outline(row) or [np.nan] * 4 for row in rows.tolist()]
        return np.array(boxes, float).reshape(-1, 4)

    def move(self, hit: np.ndarray, corners: np.ndarray, reason: Reason) -> None:
        """Give these boxes those corners."""
        boxes = corners
        if format_of(self.table) == SIZES:
            boxes = np.hstack([corners[:, :2], sides_of(corners)])
        is_moved = np.isfinite(boxes).all(1) & ~np.isclose(boxes, self.table.given).all(1)
        rows = np.flatnonzero(hit & is_moved).tolist()
        tidied = {row: list(map(tidy_number, boxes[row].tolist())) for row in rows}
        self.editor.set_boxes(tidied, reason)

    def by_image(self, boxes: np.ndarray) -> np.ndarray:
        """Count these boxes in each image."""
        images = self.table.image[boxes]
        return np.bincount(images[images >= 0], minlength=len(self.real))

    def beside(self, boxes: np.ndarray) -> np.ndarray:
        """Return for each box how many of these its image has."""
        return lookup(self.by_image(boxes), self.table.image, 0)
