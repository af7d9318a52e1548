"""Open one image or point cloud as the pipeline would, and say what came of it."""

from __future__ import annotations

import hashlib
import io
import os
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import numpy as np

from mmguard.data.source import Loading
from mmguard.data.table import Table
from mmguard.data.text import Unreadable, read_bytes

if TYPE_CHECKING:
    from PIL.Image import Image

# Takes a title, how many are done, and of how many (or 0).
ProgressCallback = Callable[[str, int, int], None]

_CHUNK = 256
MAX_IMAGE_BYTES = 4 * 2**30
THUMBNAIL = 24  # pixels on each side
_ORIENTATION = 0x0112
_COMMON = {"JPEG", "MPO", "PNG", "BMP"}  # which Pillow and OpenCV read alike


def no_progress(title: str, done: int, total: int) -> None:
    pass


class FileState(Enum):
    VALID = auto()
    MISSING = auto()
    BROKEN = auto()
    TRUNCATED = auto()
    NONFINITE = auto()
    EMPTY = auto()


class Probe(NamedTuple):
    state: FileState = FileState.VALID
    why: str = ""  # continues the file's name
    size: tuple[int, int] | None = None  # as loaded
    stored_size: tuple[int, int] | None = None
    orientation: int = 1  # the EXIF tag, if the pipeline follows it
    digest: bytes = b""  # of an image's bytes
    thumbnail: bytes = b""  # in grey, if Pillow can read it


def probe(path: str, loading: Loading) -> Probe:
    is_cloud = loading.point_columns and path.endswith(".bin")
    if not (is_cloud or (loading.decoder and not loading.point_columns)):
        return Probe() if os.path.exists(path) else Probe(FileState.MISSING, "is missing")
    try:
        data = read_bytes(path, MAX_IMAGE_BYTES)
    except Unreadable as error:
        return Probe(FileState.BROKEN if os.path.exists(path) else FileState.MISSING, str(error))
    if is_cloud:
        return _probe_cloud(data, loading.point_columns)
    if not data:
        return Probe(FileState.BROKEN, "has 0 bytes")
    return _probe_image(data, loading)._replace(
        digest=hashlib.blake2b(data, digest_size=16).digest()
    )


def _probe_cloud(data: bytes, columns: int) -> Probe:
    if not data:
        return Probe(FileState.EMPTY, "has no points")
    if len(data) % (4 * columns):
        why = f"has {len(data):,} bytes, which are no rows of {columns} floats (load_dim)"
        return Probe(FileState.BROKEN, why)
    return _with_values(Probe(), np.frombuffer(data, np.float32))


def _probe_image(data: bytes, loading: Loading) -> Probe:
    """Pillow notices a cut-off file, and reads JPEG quickly. In doubt, OpenCV has the last word."""
    from PIL import Image

    stored, orientation, form, failure, thumbnail = None, 1, None, None, b""
    try:
        with Image.open(io.BytesIO(data)) as image:
            stored, form = image.size, image.format
            image.draft("L", (2 * THUMBNAIL, 2 * THUMBNAIL))
            image.load()
            tag = image.getexif().get(_ORIENTATION, 1)
            orientation = tag if loading.rotates and tag in range(2, 9) else 1
            thumbnail = _thumbnail(image)
    except Exception as error:  # each decoder has kinds of its own
        failure = error
    found = Probe(size=stored, stored_size=stored, orientation=orientation, thumbnail=thumbnail)
    broken = Probe(FileState.BROKEN, "is cut off or damaged" if form else "is not an image")
    if loading.decoder == "pillow":
        turned = stored and orientation > 4 and stored[::-1]
        return broken if failure else found._replace(size=turned or stored)
    if not failure and form in _COMMON and orientation == 1:
        return found
    pixels = _decode(data, loading)
    if pixels is None:
        return broken if failure else broken._replace(why=f"is {form}, which OpenCV cannot read")
    if form in _COMMON and isinstance(failure, OSError):
        return Probe(FileState.TRUNCATED, f"is cut off or damaged, within its {len(data):,} bytes")
    return _with_values(found._replace(size=(pixels.shape[1], pixels.shape[0])), pixels)


def _thumbnail(image: Image) -> bytes:
    try:
        pixels = np.asarray(image.convert("F").resize((THUMBNAIL, THUMBNAIL), reducing_gap=4))
    except ValueError:  # a colour space that Pillow cannot convert
        return b""
    if not np.isfinite(pixels).all():
        return b""
    return ((pixels - pixels.min()) / (np.ptp(pixels) or 1) * 255).astype(np.uint8).tobytes()


def _decode(data: bytes, loading: Loading) -> Any:
    import cv2

    flag = cv2.IMREAD_COLOR | (0 if loading.rotates else cv2.IMREAD_IGNORE_ORIENTATION)
    try:
        return cv2.imdecode(
            np.frombuffer(data, np.uint8),
            cv2.IMREAD_UNCHANGED if loading.mode == "unchanged" else flag,
        )
    except cv2.error:
        return None


def _with_values(found: Probe, values: np.ndarray) -> Probe:
    bad = int((~np.isfinite(values)).sum()) if values.dtype.kind == "f" else 0
    if bad:
        why = f"has NaN or infinity in {bad:,} of its {values.size:,} values"
        return found._replace(state=FileState.NONFINITE, why=why)
    return found


class ImageFiles:
    """Opens each file once, however many splits have it."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, Loading], Probe] = {}

    def __len__(self) -> int:
        return len(self._known)

    def opened(self, table: Table, row: int) -> Probe:
        """Return what is known of a valid file. It is empty for any other, and opens nothing."""
        found = self._known.get((table.path(row), table.source.loading._replace(masks=False)))
        return found if found and found.state is FileState.VALID else Probe()

    def open(
        self, table: Table, wanted: np.ndarray, progress: ProgressCallback = no_progress
    ) -> dict[int, Probe]:
        """Return what is found of the wanted images that have a name, by row."""
        rows = [row for row in np.flatnonzero(wanted).tolist() if table.files[row]]
        loading = table.source.loading._replace(masks=False)
        keys = [(table.path(row), loading) for row in rows]
        new = [key for key in dict.fromkeys(keys) if key not in self._known]
        # Both decoders release the GIL. In chunks, so that an interrupt need not wait.
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(new), _CHUNK):
                chunk = new[start : start + _CHUNK]
                self._known.update(zip(chunk, pool.map(lambda key: probe(*key), chunk)))
                progress(f"Opening the {table.source.split} files", start + len(chunk), len(new))
        return {row: self._known[key] for row, key in zip(rows, keys)}
