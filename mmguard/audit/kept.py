"""Keep a checkpoint's predictions in a file beside it, for as long as they are true."""

from __future__ import annotations

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Mapping

import numpy as np

from mmguard import __version__
from mmguard.integrations.mmdet.detections import Detections

FOLDER = "mmguard_audit"
_SECONDS_BETWEEN_SAVES = 300


def stamp(path: str | Path) -> str:
    """Return a text that changes when the file does. It is empty if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def stamps(paths: Iterable[str]) -> dict[str, str]:
    return {path: stamp(path) for path in paths}


def digest(*values: object) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=12).hexdigest()


class Kept:
    """A file that is damaged, or of another checkpoint, ``recipe`` or code, counts as empty.

    Attributes:
        code: The stamp of each module that was loaded when the model ran.
        notes: What there was to say when the weights were loaded.
        images: The predictions, by a key that changes with the images of their batch.
        failure: Why the file could not be written, if so.
    """

    def __init__(self, checkpoint: Path, recipe: object) -> None:
        self.path = checkpoint.parent / FOLDER / f"{checkpoint.name}.npz"
        self._key = digest(__version__, recipe, stamp(checkpoint))
        self.code: dict[str, str] = {}
        self.notes: list[str] = []
        self.images: dict[str, Detections] = {}
        self.failure = ""
        self._saved_at = time.monotonic()
        with suppress(Exception):  # NumPy, zipfile and json each have kinds of their own
            self._read()

    def add(self, images: Mapping[str, Detections]) -> None:
        """Saves now and then, for a job that is killed."""
        self.images.update(images)
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()

    def keep_only(self, keys: Iterable[str]) -> None:
        self.images = {key: self.images[key] for key in keys if key in self.images}

    def save(self) -> None:
        if not self.images:
            return
        index = {key: [len(one.rows), one.scale, one.failure] for key, one in self.images.items()}
        header = json.dumps([self._key, self.code, self.notes, index]).encode()
        rows = np.concatenate([one.rows for one in self.images.values()])
        partial = self.path.with_suffix(f".{os.getpid()}.part")
        try:
            self.path.parent.mkdir(exist_ok=True)
            with open(partial, "wb") as file:
                np.savez(file, header=np.frombuffer(header, np.uint8), rows=rows)
            os.replace(partial, self.path)
            self.failure = ""
        except OSError as error:
            self.failure = str(error.strerror or error)
        finally:
            with suppress(OSError):
                partial.unlink()
        self._saved_at = time.monotonic()

    def _read(self) -> None:
        with open(self.path, "rb") as file, np.load(file) as content:
            model, code, notes, index = json.loads(content["header"].tobytes())
            if model != self._key or stamps(code) != code:
                return
            parts = np.split(content["rows"], np.cumsum([count for count, *_ in index.values()]))
        self.images = {key: Detections(rows, *index[key][1:]) for key, rows in zip(index, parts)}
        self.code, self.notes = code, notes
