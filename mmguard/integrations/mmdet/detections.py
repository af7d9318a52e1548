"""What a detector finds in one image."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np


class Detections(NamedTuple):
    """All that is kept of one image.

    Attributes:
        rows: For each box, its corners in the original image, its score and its label.
        scale: The factor by which the pipeline resized the image.
        failure: The error, if the image could not be loaded.
    """

    rows: np.ndarray = np.zeros((0, 6), np.float32)
    scale: float = math.nan
    failure: str = ""
