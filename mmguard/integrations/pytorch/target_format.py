"""What a loop's targets mean. Other models use torchvision's keys for other things."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, Collection, Mapping, Sequence

import numpy as np

from mmguard.targets.samples import as_array

BOX_FORMATS = (None, "xyxy", "xywh", "cxcywh")
STRICT_PARTS = ("images", "boxes", "labels", "masks", "keypoints")
_PER_IMAGE = re.compile(r"size|shape|scale|pad|^(image|img)_|^(hw|wh)$")
_ENOUGH_BOXES = 200


class TargetFormat:
    """Learns from the first targets.

    Attributes:
        strict: The parts of a batch that a torchvision detector gets as they are. Its rules hold
            for those, and nothing needs guessing.
    """

    def __init__(self, box_format: str | None, strict: Collection[str]) -> None:
        self.strict = strict
        self._box_format = box_format
        self._boxes = self._inverted = 0
        self._has_pixels = False
        self._fits: Counter[Any] = Counter()  # how often a field had a row for each box, less not

    @property
    def is_xyxy(self) -> bool:
        """DETR's boxes are fractions of the image. Sizes, read as corners, look inverted."""
        if self._box_format:
            return self._box_format == "xyxy"
        return "boxes" in self.strict or (self._has_pixels and 3 * self._inverted <= self._boxes)

    def is_per_object(self, key: Any) -> bool:
        """Return whether a field that has as many rows as there are boxes describes them."""
        return key in self.strict or (self._fits[key] >= 0 and not _PER_IMAGE.search(str(key)))

    def must_match(self, key: str) -> bool:
        """Return whether another count than that of the boxes is a fault."""
        return key in ("boxes", *self.strict) or (key == "labels" and self._fits[key] >= 0)

    def observe(self, targets: Sequence[Mapping[Any, Any]]) -> None:
        for target in targets if self._boxes < _ENOUGH_BOXES else ():
            boxes = as_array(target["boxes"])
            if boxes.ndim == 2 and boxes.shape[1] == 4:
                for key, value in target.items():
                    if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0:
                        self._fits[key] += 1 if len(value) == len(boxes) else -1
                boxes = boxes[np.isfinite(boxes).all(1)]
                self._boxes += len(boxes)
                self._inverted += int((boxes[:, 2:] < boxes[:, :2]).any(1).sum())
                self._has_pixels |= bool((boxes > 2).any())
