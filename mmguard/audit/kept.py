"""Keep a checkpoint's predictions in a file beside it, for as long as they are true."""

from __future__ import annotations

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterable, Mapping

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


def are_current(known: Mapping[str, str]) -> bool:
    return stamps(known) == known


def digest(*values: object) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=12).hexdigest()


class Kept:
    """A file that is damaged or out of date counts as empty.

    Attributes:
        plan: What the config said, for a call that need not read it again.
        code: The stamp of each module that was loaded when the model ran.
        notes: What there was to say when the weights were loaded.
        images: The predictions, by a key that changes with all that they depend on, but the code.
        failure: Why the file could not be written, if so.
    """

    def __init__(self, checkpoint: Path) -> None:
        self.path = checkpoint.parent / FOLDER / f"{checkpoint.name}.npz"
        self.plan: dict[str, Any] = {}
        self.code: dict[str, str] = {}
        self.notes: dict[str, list[str]] = {}
        self.images: dict[str, Detections] = {}
        self.failure = ""
        self._saved_at, self._has_news = time.monotonic(), False
        with suppress(Exception):  # NumPy, zipfile and json each have kinds of their own
            self._read()

    def remember(self, plan: dict[str, Any]) -> None:
        self._has_news |= plan != self.plan
        self.plan = plan

    def add(self, images: Mapping[str, Detections]) -> None:
        """Saves now and then, for a job that is killed."""
        self.images.update(images)
        self._has_news = True
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()

    def keep_only(self, keys: Iterable[str]) -> None:
        self.images = {key: self.images[key] for key in keys if key in self.images}

    def save(self) -> None:
        if not (self._has_news and self.images):
            return
        index = {key: [len(one.rows), one.scale, one.failure] for key, one in self.images.items()}
        header = json.dumps([__version__, self.plan, self.code, self.notes, index]).encode()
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
        self._saved_at, self._has_news = time.monotonic(), bool(self.failure)

    def _read(self) -> None:
        with open(self.path, "rb") as file, np.load(file) as content:
            version, plan, code, notes, index = json.loads(content["header"].tobytes())
            if version != __version__ or not are_current(code):
                return
            parts = np.split(content["rows"], np.cumsum([count for count, *_ in index.values()]))
        self.images = {key: Detections(rows, *index[key][1:]) for key, rows in zip(index, parts)}
        self.plan, self.code, self.notes = plan, code, notes
