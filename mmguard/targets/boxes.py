"""What makes a box unusable. The rule is the same for a batch and for an annotation."""

from __future__ import annotations

import math
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from mmguard.findings import Code


class BoxFormat(Enum):
    XYXY = "x1, y1, x2, y2"
    XYWH = "x, y, width, height"
    CXCYWH = "centre x, centre y, width, height"
    ROTATED = "centre x, centre y, width, height, angle"
    QUAD = "four corners"
    CUBOID = "position, three sizes, yaw, then anything"
    UNKNOWN = "can only be checked for being finite"


class BoxFault(NamedTuple):
    row: int
    code: Code
    problem: str  # "its width is 0"


def find_box_faults(
    boxes: np.ndarray, form: BoxFormat, image_size: tuple[float, float] | None = None
) -> list[BoxFault]:
    """Return the first fault of each faulty row of ``boxes``, shape (N, K).

    ``image_size`` is (width, height). Without it nothing is outside. A box that is only partly
    outside is valid.
    """
    if form is BoxFormat.XYXY and _plainly_valid(boxes, *(image_size or (math.inf, math.inf))):
        return []
    sizes, masks = _sort(boxes, form, image_size)
    return sorted(
        BoxFault(int(row), code, _explain(code, sizes[row], form))
        for code, mask in masks.items()
        for row in np.flatnonzero(mask)
    )


def mask_box_faults(
    boxes: np.ndarray, form: BoxFormat, image_sizes: np.ndarray
) -> dict[Code, np.ndarray]:
    """The same for a whole dataset, as masks. ``image_sizes`` has a row for each box."""
    return _sort(boxes, form, image_sizes)[1]


def is_clipped(box: np.ndarray, image_size: tuple[float, float]) -> bool:
    """Return whether an xyxy box is flat against a border of the image, or beyond it."""
    (x1, y1, x2, y2), (width, height) = box.tolist(), image_size
    return x2 <= 0 or y2 <= 0 or x1 >= width or y1 >= height


def show_box(box: np.ndarray) -> str:
    return str([float(f"{value:.6g}") for value in box.tolist()])


def corners(boxes: np.ndarray, form: BoxFormat) -> np.ndarray:
    """Return each box's outline, shape (N, 4, 2); a cuboid's from above, and NaN if not known."""
    boxes = boxes.astype(float)
    if form in (BoxFormat.XYWH, BoxFormat.CXCYWH):
        low = boxes[:, :2] - (boxes[:, 2:] / 2 if form is BoxFormat.CXCYWH else 0)
        boxes, form = np.hstack([low, low + boxes[:, 2:]]), BoxFormat.XYXY
    if form is BoxFormat.XYXY:
        return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    if form is BoxFormat.QUAD:
        return boxes.reshape(-1, 4, 2)
    if form is BoxFormat.UNKNOWN:
        return np.full((len(boxes), 4, 2), np.nan)
    size, angle = (
        (boxes[:, 2:4], boxes[:, 4:5])
        if form is BoxFormat.ROTATED
        else (boxes[:, 3:5], boxes[:, 6:7])
    )
    with np.errstate(all="ignore"):
        offsets = size[:, :1] * [-1, 1, 1, -1] + 1j * size[:, 1:] * [-1, -1, 1, 1]
        turned = offsets / 2 * np.exp(1j * angle.sum(1, keepdims=True))
        return boxes[:, None, :2] + np.stack([turned.real, turned.imag], -1)


def _plainly_valid(boxes: np.ndarray, width: float, height: float) -> bool:
    """A short cut for the usual sample, whose few boxes Python checks faster than NumPy."""
    return all(
        0 <= x1 < x2 < math.inf and 0 <= y1 < y2 < math.inf and x1 < width and y1 < height
        for x1, y1, x2, y2 in boxes.tolist()
    )


def _sort(
    boxes: np.ndarray, form: BoxFormat, image_size: Any
) -> tuple[np.ndarray, dict[Code, np.ndarray]]:
    """Return the boxes' sizes, and for each kind of fault the rows that have no earlier kind."""
    if form is BoxFormat.CUBOID:
        boxes = boxes[:, :7]  # a velocity may be unknown, which nuScenes writes as NaN
    with np.errstate(all="ignore"):
        sizes, low, high = _geometry(boxes, form)
        finite, upright, solid = np.isfinite(boxes).all(1), ~(sizes < 0).any(1), (sizes > 0).all(1)
        masks = {
            Code.BOX_NONFINITE: ~finite,
            Code.BOX_INVERTED: finite & ~upright,
            Code.BOX_DEGENERATE: finite & upright & ~solid,
        }
        if low is not None and image_size is not None:
            masks[Code.BOX_OUTSIDE] = finite & solid & ~((high > 0) & (low < image_size)).all(1)
    return sizes, masks


def _geometry(boxes: np.ndarray, form: BoxFormat) -> tuple[np.ndarray, Any, Any]:
    """Return the sizes that must be positive, and the two corners of the upright envelope."""
    if form is BoxFormat.XYXY:
        return boxes[:, 2:] - boxes[:, :2], boxes[:, :2], boxes[:, 2:]
    if form is BoxFormat.ROTATED:
        centre, size, angle = boxes[:, :2], boxes[:, 2:4], boxes[:, 4:]
        reach = (size * np.abs(np.cos(angle)) + size[:, ::-1] * np.abs(np.sin(angle))) / 2
        return size, centre - reach, centre + reach
    if form is BoxFormat.QUAD:
        corners = boxes.reshape(-1, 4, 2)
        rays = corners[:, 1:] - corners[:, :1]
        turned = np.roll(rays, 1, axis=1)
        # Unlike the shoelace sum, this is 0 only if the corners are in line, in whatever order.
        spread = np.abs(rays[..., 0] * turned[..., 1] - rays[..., 1] * turned[..., 0])
        return spread.max(1, keepdims=True), corners.min(1), corners.max(1)
    if form in (BoxFormat.XYWH, BoxFormat.CXCYWH):  # often fractions, so none is called outside
        return boxes[:, 2:], None, None
    if form is BoxFormat.CUBOID:
        return boxes[:, 3:6], None, None
    return boxes[:, :0], None, None


_SIZE_NAMES = {BoxFormat.QUAD: ("area",), BoxFormat.CUBOID: ("x size", "y size", "z size")}


def _explain(code: Code, sizes: np.ndarray, form: BoxFormat) -> str:
    def its(which: np.ndarray) -> str:
        names = _SIZE_NAMES.get(form, ("width", "height"))
        hit = [name for name, is_hit in zip(names, which) if is_hit]
        return f"its {' and '.join(hit)} {'is' if len(hit) == 1 else 'are'}"

    if code is Code.BOX_NONFINITE:
        return "it has a coordinate that is not finite"
    if code is Code.BOX_INVERTED:
        return f"{its(sizes < 0)} negative"
    if code is Code.BOX_DEGENERATE:
        return f"{its(~(sizes > 0))} 0"
    return "it lies wholly outside the image"
