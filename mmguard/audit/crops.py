"""Cut the parts that the page shows out of the images. Each image is opened once."""

from __future__ import annotations

import base64
import io
import math
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, Sequence

import numpy as np

from mmguard.audit.result import Box
from mmguard.data.probes import ProgressCallback
from mmguard.data.source import Loading

if TYPE_CHECKING:
    from PIL.Image import Image

_QUALITY, _ORIENTATION = 75, 0x0112


class Wanted(NamedTuple):
    """The ``window`` of an image, or all of it, with at most ``side`` pixels on a side."""

    path: str
    loading: Loading
    window: Box | None
    side: int


class Crop(NamedTuple):
    """``jpeg`` is in Base64, and shows ``box``. ``size`` is that of the whole image."""

    jpeg: str
    box: Box
    size: tuple[int, int]


def cut_out(wanted: Sequence[Wanted], progress: ProgressCallback) -> list[Crop | None]:
    """Return None where the image cannot be opened."""
    by_image = defaultdict(list)
    for index, item in enumerate(wanted):
        if item.path:
            by_image[item.path, item.loading].append(index)
    groups = list(by_image.values())
    crops: dict[int, Crop] = {}
    # Pillow releases the GIL. After an interrupt, ``map`` cancels the images that are left.
    with ThreadPoolExecutor(4) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of large images and odd EXIF data
        for done, part in enumerate(pool.map(_crops, ([wanted[n] for n in g] for g in groups))):
            crops.update(zip(groups[done], part))
            progress("Drawing the pictures", done + 1, len(groups))
    return [crops.get(index) for index in range(len(wanted))]


def _crops(wanted: Sequence[Wanted]) -> list[Crop]:
    try:
        image, size = _load(wanted)
    except Exception:  # each decoder has kinds of its own
        return []
    return [_crop(image, size, item) for item in wanted]


def _load(wanted: Sequence[Wanted]) -> tuple[Image, tuple[int, int]]:
    """Return the image as the pipeline loads it, but only as large as needed, and its full size."""
    from PIL import Image, ImageOps

    path, loading = wanted[0].path, wanted[0].loading
    with Image.open(path) as stored:
        width, height = stored.size
        scale = min(1, max(item.side / max((item.window or stored.size)[-2:]) for item in wanted))
        stored.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
        is_turned = loading.rotates and stored.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
        image = ImageOps.exif_transpose(stored) if loading.rotates else stored.copy()
    if image.mode.startswith(("I", "F")):  # of which Pillow would make all above 255 white
        values = np.nan_to_num(np.asarray(image, np.float32))
        is_whole = loading.mode == "unchanged" or image.mode == "F"
        low, high = (values.min(), values.max()) if is_whole else (0, 2**16)
        levels = (values - low) / ((high - low) or 1) * 256
        image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    mode = "L" if loading.mode.startswith("grayscale") else "RGB"
    return image.convert(mode), (height, width) if is_turned else (width, height)


def _crop(image: Image, size: tuple[int, int], wanted: Wanted) -> Crop:
    x, y, width, height = wanted.window or (0, 0, *size)
    left, top = max(x, 0), max(y, 0)
    width, height = min(x + width, size[0]) - left, min(y + height, size[1]) - top
    if min(width, height) <= 0:
        return Crop("", (0, 0, 0, 0), size)
    scale = min(1, wanted.side / max(width, height))
    corners = np.array([left, top, left + width, top + height]) * (image.size * 2) / (size * 2)
    part = image.resize((math.ceil(width * scale), math.ceil(height * scale)), box=tuple(corners))
    encoded = io.BytesIO()
    part.save(encoded, "JPEG", quality=_QUALITY, optimize=True)
    return Crop(base64.b64encode(encoded.getvalue()).decode(), (left, top, width, height), size)
