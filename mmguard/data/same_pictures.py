"""Find the same picture in two sets of image files, also if it was resized or edited.

Thumbnails only propose a few candidates for each image. A candidate counts after both files were
opened and aligned, and agree in their fine detail: as a whole, and on the annotated objects.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Callable, Iterator, NamedTuple, Sequence

import cv2
import numpy as np
from PIL import Image

from mmguard.data.probes import THUMBNAIL, ProgressCallback, no_progress

_CHUNK = 256
_BILINEAR = 2  # its name depends on the version of Pillow
_GRID = np.linspace(-0.7, 0.7, 8)  # where a thumbnail is sampled; it reaches from -1 to 1
_MARGIN = 0.8  # beyond this, a copy may have a border or a caption
_CANDIDATES = 3  # for each image
_FAR = 0.6  # squared distance between two descriptors: a correlation of 0.7
_ALIGNED_AT, _COMPARED_AT = 96, 512  # pixels
_FLAT, _NOISE, _STRONG = 0.2, 8.0, 50.0  # local variances of grey levels
_BLANK = 0.02  # the share of a picture that has detail
_PLAIN = 0.25  # the share that is flat
_MISMATCH, _MISMATCH_IF_PLAIN, _CONFLICT = 0.3, 0.05, 0.08
_COVERED = 0.2  # the share of the objects that a watermark may cover


class _View(NamedTuple):
    """One way in which a copy may show a picture. ``turn`` is a mirroring or a rotation."""

    turn: np.ndarray
    zoom: float = 1
    x: float = 0
    y: float = 0


_TURNS = [np.diag(signs)[::step] for step in (1, -1) for signs in product((1, -1), repeat=2)]
_SHIFTS = 0, -0.1, 0.1
_VIEWS = [_View(turn) for turn in _TURNS[1:]]
_VIEWS += [_View(_TURNS[0], *crop) for crop in product((1, 0.87, 1.15), _SHIFTS, _SHIFTS)]


class Photo(NamedTuple):
    """``boxes`` returns the corners of its objects, shape (N, 4, 2), in pixels of the file."""

    path: str
    thumbnail: bytes
    boxes: Callable[[], np.ndarray]


def find_same(
    photos: Sequence[Photo], among: Sequence[Photo], progress: ProgressCallback = no_progress
) -> dict[int, int]:
    """Return, by index, one of ``among`` for each photo that has the same picture there."""
    if not (photos and among):
        return {}
    proposed = candidates([one.thumbnail for one in photos], [one.thumbnail for one in among])

    def confirmed(index: int, others: dict[int, _View]) -> int | None:
        same = (n for n, view in others.items() if _is_same(among[n], photos[index], view))
        return next(same, None)

    found: list[int | None] = []
    with ThreadPoolExecutor(4) as pool:
        for chunk in proposed:
            found += pool.map(confirmed, range(len(found), len(photos)), chunk)
            progress("Comparing the val and train images", len(found), len(photos))
    return {index: other for index, other in enumerate(found) if other is not None}


def candidates(
    thumbnails: Sequence[bytes], among: Sequence[bytes]
) -> Iterator[list[dict[int, _View]]]:
    """Yield in chunks, for each thumbnail, the nearest of ``among`` and the view that fits it."""
    upright = _View(_TURNS[0])
    known = [_describe(among[n : n + _CHUNK], upright) for n in range(0, len(among), _CHUNK)]
    cv2.setRNGSeed(0)  # the k-d trees are random
    index = cv2.flann_Index(np.concatenate(known), dict(algorithm=1, trees=4))
    count = min(_CANDIDATES, len(among))
    for start in range(0, len(thumbnails), _CHUNK):
        chunk = thumbnails[start : start + _CHUNK]
        found = [
            index.knnSearch(_describe(chunk, view), count, params=dict(checks=128))
            for view in _VIEWS
        ]
        others, distances = (np.concatenate(columns, axis=1) for columns in zip(*found))
        nearest: list[dict[int, _View]] = [{} for _ in chunk]
        for row, columns in enumerate(np.argsort(distances, kind="stable")):
            for column in columns[distances[row, columns] < _FAR]:
                if len(nearest[row]) < _CANDIDATES:
                    nearest[row].setdefault(int(others[row, column]), _VIEWS[column // count])
        yield nearest


def _describe(thumbnails: Sequence[bytes], view: _View) -> np.ndarray:
    """Return unit vectors of the local contrast, so that brightness does not matter."""
    pixels = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(len(thumbnails), -1)
    centres = (np.arange(THUMBNAIL) + 0.5) * 2 / THUMBNAIL - 1
    places = np.array(list(product(_GRID, _GRID))) @ view.turn.T * view.zoom + (view.x, view.y)
    across, down = ((centres - places[:, axis, None]) ** 2 for axis in (0, 1))
    squares = (down[:, :, None] + across[:, None]).reshape(len(places), -1) / view.zoom**2
    inner = [(_MARGIN * view.zoom - abs(centres - at)) * THUMBNAIL / 2 for at in (view.y, view.x)]
    window = np.outer(*np.clip(np.add(inner, 0.5), 0, 1)).ravel()
    near, wide = (window * np.exp(-squares / (2 * sigma**2)) for sigma in (0.09, 0.2))
    weights = near / near.sum(1, keepdims=True) - wide / wide.sum(1, keepdims=True)
    contrast = pixels.astype(np.float32) @ weights.T.astype(np.float32)
    return contrast / np.maximum(np.linalg.norm(contrast, axis=1, keepdims=True), 1)


def _is_same(one: Photo, other: Photo, view: _View) -> bool:
    try:
        (first, first_size), (second, second_size) = _load(one.path), _load(other.path)
        warp = _align(first, second, view)
    except (cv2.error, OSError):  # they cannot be aligned, or a file has gone
        return False
    both = _Overlay(first, second, warp)
    if not both.is_telling or both.conflict > _CONFLICT or both.mismatch() > _MISMATCH:
        return False
    own = both.on_objects(one.boxes(), _to_pixels(*first_size))
    others = both.on_objects(other.boxes(), _to_pixels(*second_size) @ warp)
    # The better the rest agrees, the smaller is a change of an object that counts.
    limit = _MISMATCH_IF_PLAIN if both.is_plain else min(_MISMATCH, 0.1 + 2 * both.mismatch())
    if both.is_plain and np.abs(warp[:2, :2]).min(1).max() > 0.02:
        return False  # only a shear made them fit
    if both.is_plain and max(len(own), len(others)) < 2:
        # Any two pictures of one simple shape can be made to fit.
        return bool(np.abs(warp - np.eye(3)).max() < 0.01 and both.mismatch() < limit)
    return sum(value > limit for value in own + others) <= _COVERED * len(own + others)


class _Overlay:
    """The fine detail of two pictures, with the second laid over the first.

    Attributes:
        is_telling: They overlap by more than half, and are not blank.
        is_plain: Much of it is of one colour, as in a drawing. Those may be alike by chance.
        conflict: The share of the strong detail where each has its own, such as other words.
    """

    def __init__(self, first: np.ndarray, second: np.ndarray, warp: np.ndarray) -> None:
        self._side = side = int(min(_COMPARED_AT, np.sqrt(first.size), np.sqrt(second.size)))
        first, second = _resized(first, side), _resized(second, side)
        move = (_to_pixels(side, side) @ warp @ np.linalg.inv(_to_pixels(side, side)))[:2]
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        second = cv2.warpAffine(second, move, (side, side), None, flags, cv2.BORDER_REPLICATE)
        inside = cv2.warpAffine(np.ones_like(first), move, (side, side), None, flags)
        self._shared = shared = cv2.erode(inside, np.ones((13, 13))) > 0.5

        first, second = (_blur(p, 1) - cv2.blur(_blur(p, 1), (9, 9)) for p in (first, second))
        gain = np.sqrt((np.abs(first[shared]).sum() + 1) / (np.abs(second[shared]).sum() + 1))
        products = (first / gain) ** 2, (second * gain) ** 2, first * second
        own, others, common = (cv2.blur(values, (7, 7)) * shared for values in products)
        energy = own + others
        self.is_telling = shared.mean() > 0.5 and (energy / (energy + _NOISE)).mean() > _BLANK
        self.is_plain = (shared & (energy < _FLAT)).sum() > _PLAIN * shared.sum()
        conflicts = 2 * (np.sqrt(np.abs(own * others)) - common) > _MISMATCH * (energy + _STRONG)
        self.conflict = conflicts.sum() / ((energy / (energy + _STRONG)).sum() + 1)
        scale = energy + (_STRONG if self.is_plain else _NOISE)
        self._detail, self._difference = energy / scale, (energy - 2 * common) / scale

    def mismatch(self, part: tuple[slice, ...] = ()) -> float:
        """Return 0 where they are equal, and about 1 where their detail is unrelated."""
        return float(self._difference[part].mean() / (self._detail[part].mean() + _BLANK))

    def on_objects(self, boxes: np.ndarray, to_file: np.ndarray) -> list[float]:
        """Return the mismatch in each box that both pictures show."""
        move = _to_pixels(self._side, self._side) @ np.linalg.inv(to_file)
        corners = np.nan_to_num(boxes @ move[:2, :2].T + move[:2, 2] + 0.5).clip(0, self._side)
        spans = np.hstack([np.floor(corners.min(1)), np.ceil(corners.max(1))]).astype(int)
        parts = (np.s_[top:bottom, left:right] for left, top, right, bottom in spans)
        return [self.mismatch(part) for part in parts if self._shared[part].any()]


def _load(path: str) -> tuple[np.ndarray, tuple[int, int]]:
    """Return it in grey, and the file's width and height."""
    with Image.open(path) as image:
        size = image.size
        image.draft("L", (_COMPARED_AT, _COMPARED_AT))
        pixels = np.asarray(image.convert("F"))
        is_deep = image.mode.startswith(("I", "F"))
    return (cv2.normalize(pixels, None, 0, 255, cv2.NORM_MINMAX) if is_deep else pixels), size


def _resized(pixels: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((side, side), _BILINEAR))


def _to_pixels(width: int, height: int) -> np.ndarray:
    """Return the matrix that takes places from -1 to 1 to pixels."""
    return np.array([[width, 0, width - 1], [0, height, height - 1], [0, 0, 2]]) / 2


def _align(first: np.ndarray, second: np.ndarray, view: _View) -> np.ndarray:
    """Return the matrix that takes a place in ``first`` to the same in ``second``."""
    guess = np.eye(3)
    guess[:2, :2], guess[:2, 2] = view.turn * view.zoom, (view.x, view.y)
    to_pixels = _to_pixels(_ALIGNED_AT, _ALIGNED_AT)
    warp = (to_pixels @ guess @ np.linalg.inv(to_pixels)).astype(np.float32)
    small = [_resized(pixels, _ALIGNED_AT) for pixels in (first, second)]
    until = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-4
    inner = np.pad(np.ones((_ALIGNED_AT - 16,) * 2, np.uint8), 8)
    for sigma in 2, 0.8:
        # As local contrast of a limited size, so that a bright watermark does not pull.
        bands = [_blur(pixels, sigma) - _blur(pixels, 3 * sigma) for pixels in small]
        bands = [np.tanh(band / (np.abs(band).mean() + 1e-3)) for band in bands]
        warp[:2] = cv2.findTransformECC(*bands, warp[:2], cv2.MOTION_AFFINE, until, inner, 1)[1]
    return np.linalg.inv(to_pixels) @ warp @ to_pixels


def _blur(pixels: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), sigma)
