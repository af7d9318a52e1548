"""What the repairs of boxes and images need of an annotation format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from mmguard.check.repair.log import Change, Reason
from mmguard.data.source import Source
from mmguard.data.table import Table

FEW, LARGE_SHARE = 3, 0.25


class NewBox(NamedTuple):
    image: int
    name: str
    box: Sequence[float]


class Editor(ABC):
    """Changes a copy of one file, and notes each change. Rows are those of the latest ``table``."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.changes: list[Change] = []

    @abstractmethod
    def tidy(self) -> None:
        """Repair what must be right before boxes and images can be judged."""

    @abstractmethod
    def table(self) -> Table: ...

    @abstractmethod
    def set_sizes(self, sizes: Mapping[int, tuple[int, int]]) -> None: ...

    @abstractmethod
    def set_boxes(self, boxes: Mapping[int, list[float]], reason: Reason) -> None:
        """The numbers are in the format's own convention."""

    @abstractmethod
    def drop_boxes(self, reasons: Mapping[int, Reason]) -> None: ...

    @abstractmethod
    def drop_images(self, images: Mapping[int, Reason]) -> None: ...

    @abstractmethod
    def has_class(self, name: str) -> bool: ...

    @abstractmethod
    def relabel(self, names: Mapping[int, str]) -> None: ...

    @abstractmethod
    def redraw(self, boxes: Mapping[int, Sequence[float]]) -> None:
        """The boxes are as in an audit: x, y, width and height, with pixels counted from 0."""

    @abstractmethod
    def add_boxes(self, boxes: Sequence[NewBox]) -> None:
        """These are as in an audit too."""

    @abstractmethod
    def fields(self, row: int) -> Any:
        """Return all that an annotation says, but for its id."""

    @abstractmethod
    def finish(self) -> Source | None:
        """Write the copy and return it, if anything has changed."""

    def complete(self) -> None:  # noqa: B027
        """Fill in what follows from the boxes."""

    def uncertain_images(self, table: Table) -> np.ndarray:
        """Return which images may not be the ones that their boxes belong to."""
        return np.zeros(len(table.files), bool)

    def original_id(self, table: Table, row: int) -> Any:
        """Return what the user's file calls an annotation."""
        return table.ids[row]

    def needs_mask(self, row: int | None, box: Sequence[float]) -> bool:
        """Return whether this box needs a new mask. For a new annotation, ``row`` is None."""
        return False

    def outline(self, row: int) -> list[float] | None:
        """Return the box around an annotation's mask."""
        return None

    def is_recoverable(self, row: int) -> bool:
        """Return whether an annotation without a usable box holds enough to make one by hand."""
        return False

    def scale_shapes(self, sizes: Mapping[int, list[float]]) -> None:  # noqa: B027
        """Turn what else is in fractions into pixels, for boxes in images of these sizes."""


def are_strays(count: int, total: int) -> bool:
    """Where much of a file is unusable, something else is wrong, and dropping would hide that."""
    return count < total and count <= max(FEW, LARGE_SHARE * total)
