"""A batch's samples in one form, whichever framework made it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, NamedTuple

import numpy as np
import torch

from mmguard.targets.boxes import BoxFormat


@dataclass
class Instances:
    """One sample's ground truth of one kind, 2D or 3D.

    Attributes:
        counts: The length of each per-instance field: boxes, labels, masks and so on.
        keep: Makes the framework's batch hold only the rows with these indices, in that order.
        ignored: Labels that this layout, whatever the model, uses for "don't care".
    """

    counts: dict[str, int]
    keep: Callable[[np.ndarray], None]
    boxes: np.ndarray | None = None
    form: BoxFormat = BoxFormat.XYXY
    labels: np.ndarray | None = None
    image_size: tuple[int, int] | None = None  # width, height
    ignored: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return max(self.counts.values(), default=0)

    @property
    def counts_agree(self) -> bool:
        return len(set(self.counts.values())) <= 1


@dataclass
class ImageTarget:
    """A semantic mask, or an image's labels.

    Attributes:
        assign: Makes the framework's batch hold other values of the same shape and type.
        file: The file that it was read from, if it has one of its own and that is known.
    """

    values: np.ndarray
    assign: Callable[[np.ndarray], None]
    file: str | None = None

    @classmethod
    def of(cls, value: Any, put: Callable[[Any], None]) -> ImageTarget | None:
        values = on_host(value)
        if values is None:
            return None
        if values is value:
            return cls(values, put)
        return cls(values, lambda new: put(torch.as_tensor(new, dtype=value.dtype)))


class Field(NamedTuple):
    """A value in a batch. ``put`` makes the batch hold another in its place, where that can be."""

    value: Any
    put: Callable[[Any], None] | None = None


@dataclass
class Sample:
    """A view of one sample. It shares memory with the batch.

    Attributes:
        other_fields: Lists all that is neither in ``instances``, nor known to describe the image as
            a whole. It is called only if a box is to be dropped.
    """

    name: str  # the file, or the index in the batch if the file is not known
    file: str | None = None
    loaded_size: tuple[int, int] | None = None  # width and height, before any transform
    images: list[torch.Tensor] = field(default_factory=list)
    clouds: list[torch.Tensor] = field(default_factory=list)
    instances: list[Instances] = field(default_factory=list)
    is_rgb: bool = False  # or BGR, as images are loaded
    semantic_mask: ImageTarget | None = None
    labels: ImageTarget | None = None  # of the image as a whole
    floats: dict[str, np.ndarray] = field(default_factory=dict)  # such as keypoints
    other_fields: Callable[[], Mapping[str, Field]] = dict

    def add_floats(self, name: str, value: Any) -> None:
        values = on_host(value)
        if values is not None and values.dtype.kind == "f" and values.size:
            self.floats[name] = values

    @property
    def files(self) -> tuple[str, ...]:
        return () if self.file is None else (self.file,)


def on_host(value: Any) -> np.ndarray | None:
    """Return None unless it is an array on the host: a GPU is not read for this."""
    if isinstance(value, np.ndarray):
        return value
    is_dense = isinstance(value, torch.Tensor) and not value.is_sparse
    return as_array(value) if is_dense and value.device.type == "cpu" else None


def as_array(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.device.type != "cpu" or value.requires_grad:
        value = value.detach().cpu()
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy()


def select_rows(value: Any, rows: np.ndarray) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(value[row] for row in rows)
    is_tensor = isinstance(getattr(value, "tensor", value), torch.Tensor)
    return value[torch.from_numpy(rows) if is_tensor else rows]
