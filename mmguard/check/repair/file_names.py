"""Find the file that a name in the annotations stands for."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Sequence

_LABELS = ".xml", ".json", ".txt"  # which lie beside their images


class FileNames:
    """Lists each folder once."""

    def __init__(self) -> None:
        self._folders: dict[str, dict[str, list[str]]] = {}

    def correct(self, root: str, names: Sequence[str]) -> dict[str, str]:
        """Return the right name for each that leads nowhere, and can mean only one file."""
        found = {name: self._find(root, name) for name in names}
        times = Counter(found.values())
        cut = {n for n, tail in found.items() if tail and len(_parts(tail)) < len(_parts(n))}
        # Where other names need their folders, a file of that name may be another picture.
        is_flat = not any(tail and "/" in tail for name, tail in found.items() if name not in cut)

        def is_certain(name: str, tail: str) -> bool:
            if name not in cut:
                return True
            folders = _parts(name)[: -len(_parts(tail))]
            is_doubled = _parts(os.path.abspath(root))[-1:] == folders[-1:]
            if not is_doubled and os.path.isdir(os.path.join(root, "..", folders[-1])):
                return False  # as val/1.jpg, where the root is train/
            is_foreign = is_flat and ("\\" in name or name.startswith("/") or ":" in name[:2])
            return is_doubled or is_foreign or 2 * len(cut) > len(found)

        return {
            name: tail
            for name, tail in found.items()
            if tail and tail != name and times[tail] == 1 and is_certain(name, tail)
        }

    def may_be_there(self, root: str, name: str) -> bool:
        """Return whether a missing file has a likely twin, such as one with another ending."""
        path = os.path.join(root, name)
        twin = self._find(root, name) or self._namesakes(path.replace("\\", "/"))
        return bool(twin) and not os.path.exists(path)

    def _find(self, root: str, name: str) -> str | None:
        """Try it with slashes, without more and more of its folders, and in any case."""
        if os.path.isfile(os.path.join(root, name)):
            return name
        parts = _parts(name)
        for tail in ("/".join(parts[start:]) for start in range(len(parts))):
            path, (folder, slash, base) = os.path.join(root, tail), tail.rpartition("/")
            if os.path.isfile(path):
                return tail
            twins = [other for other in self._namesakes(path) if _plain(other) == _plain(base)]
            if len(twins) == 1:
                return f"{folder}{slash}{twins[0]}"
        return None

    def _namesakes(self, path: str) -> list[str]:
        folder, base = os.path.split(path)
        if folder not in self._folders:
            self._folders[folder] = defaultdict(list)
            with suppress(OSError, ValueError), os.scandir(folder or ".") as entries:
                for entry in entries:
                    if entry.is_file() and not entry.name.endswith(_LABELS):
                        self._folders[folder][_stem(entry.name)].append(entry.name)
        return self._folders[folder].get(_stem(base), [])


def _parts(name: str) -> list[str]:
    return name.replace("\\", "/").split("/")


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _stem(name: str) -> str:
    return _plain(os.path.splitext(name)[0])
