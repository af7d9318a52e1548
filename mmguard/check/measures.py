"""Measure a sample between two transforms, and add up what each kind of transform does."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple

import numpy as np
import torch

from mmguard.findings import listing
from mmguard.targets.samples import as_array

_MASKS = 3  # of a sample


class Measure(NamedTuple):
    """``boxes`` is None where the sample has no plain ones, and ``spread`` is the pixels' std."""

    image: Any
    boxes: np.ndarray | None
    scale_factor: Any
    spread: float

    @classmethod
    def of(cls, results: Mapping[str, Any]) -> Measure:
        image: Any = results.get("img")
        boxes = results.get("gt_bboxes")
        boxes = getattr(boxes, "tensor", boxes)
        is_plain = isinstance(boxes, (np.ndarray, torch.Tensor)) and boxes.shape[1:] == (4,)
        spread = float(pixel_grid(image).std((1, 2)).max()) if is_image(image) else 0
        plain = as_array(boxes).copy() if is_plain else None
        return cls(image, plain, results.get("scale_factor"), spread)


@dataclass
class Effect:
    """What one kind of transform did in all draws. Boxes under 2 pixels are not counted.

    Attributes:
        zooms: For each call, the size of the objects after it over that before.
        gains: The same for the spread of the pixel values.
    """

    boxes_in: int = 0
    boxes_out: int = 0
    changes_image: bool = False
    moves_boxes: bool = False
    precedes_boxes: bool = False
    zooms: list[float] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)

    def add(self, before: Measure, after: Measure | None) -> None:
        """``after`` is None if the transform has discarded the sample."""
        if after is None:
            self.boxes_in += 0 if before.boxes is None else _count(before.boxes)
            return
        is_new = after.image is not before.image and not np.array_equal(after.image, before.image)
        self.changes_image |= is_new
        self.precedes_boxes |= is_new and before.boxes is None
        if before.boxes is not None and after.boxes is not None:
            self.boxes_in += _count(before.boxes)
            self.boxes_out += _count(after.boxes)
            self.moves_boxes |= not np.array_equal(before.boxes, after.boxes)
        if before.spread:
            self.zooms.append(_zoom(before, after))
            self.gains.append(after.spread / before.spread)


def describe_zooms(effects: Mapping[str, Effect]) -> str:
    found = _beyond({name: effect.zooms for name, effect in effects.items()}, 1.2)
    return f"objects are scaled {found}" if found else "no transform scales the objects"


def describe_gains(effects: Mapping[str, Effect]) -> str:
    found = _beyond({name: effect.gains for name, effect in effects.items()}, 3)
    return f"the pixel values are scaled {found}" if found else "no transform scales the values"


def _beyond(ratios: Mapping[str, list[float]], least: float) -> str:
    usual = {name: float(np.median(values)) for name, values in ratios.items() if values}
    return listing(
        f"by {r:.3g} in {name}" for name, r in usual.items() if not 1 / least < r < least
    )


def is_image(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.ndim in (2, 3) and value.size > 0


def pixel_grid(image: np.ndarray) -> np.ndarray:
    """Return a grid of its pixels, with the channels first."""
    step = max(1, max(image.shape[:2]) // 128)
    return np.atleast_3d(image[::step, ::step]).transpose(2, 0, 1)


def masks_leave_boxes(results: Mapping[str, Any], seen: Measure) -> bool | None:
    """Return whether most of a mask is outside its box, or None if the sample cannot show that."""
    masks, boxes, verdicts = results.get("gt_masks"), seen.boxes, []
    if masks is None or boxes is None:
        return None
    with suppress(Exception):  # masks of another form
        if len(masks) == len(boxes) and (masks.height, masks.width) == seen.image.shape[:2]:
            rows = np.flatnonzero((boxes[:, 2:] - boxes[:, :2] >= 6).all(1))[:_MASKS].tolist()
            for mask, box in zip(masks[rows].to_ndarray(), boxes[rows]):
                left, top, right, bottom = box.clip(0).round().astype(int)
                if mask.any():
                    inside = np.count_nonzero(mask[top:bottom, left:right])
                    verdicts.append(inside < 0.5 * np.count_nonzero(mask))
    return bool(np.mean(verdicts) >= 0.5) if verdicts else None


def _zoom(before: Measure, after: Measure) -> float:
    """An evaluation resizes before it loads the boxes, so there the image has to tell."""
    if after.scale_factor is not before.scale_factor:
        return float(np.sqrt(np.prod(after.image.shape[:2]) / np.prod(before.image.shape[:2])))
    if before.boxes is None or after.boxes is None or not len(after.boxes) == len(before.boxes) > 0:
        return 1
    old, new = (np.median(b[:, 2:] - b[:, :2]) for b in (before.boxes, after.boxes))
    return float(new / old) if old > 0 else 1


def _count(boxes: np.ndarray) -> int:
    return int((boxes[:, 2:] - boxes[:, :2] >= 2).all(1).sum())
