"""The files that a config is made of, and which of them are the user's."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

FIXED_MARK = "Written by mmguard check --fix."
_STOCK_FOLDERS = {".mim", "_base_"}


class ConfigFile(NamedTuple):
    """``own`` is what the file sets, and ``merged`` the same over all that it inherits."""

    path: str
    own: dict[str, Any]
    merged: dict[str, Any]
    bases: Sequence[ConfigFile] = ()

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def base(self) -> dict[str, Any]:
        return {key: value for file in self.bases for key, value in file.merged.items()}

    @property
    def text(self) -> str:
        return Path(self.path).read_text("utf-8") if self.path.endswith(".py") else ""

    @property
    def is_stock(self) -> bool:
        """Whether it ships with a package, or is in the model zoo of a checkout."""
        path = Path(self.path)
        if _STOCK_FOLDERS & set(path.parts) or path.parts[-3:-1] == ("configs", "common"):
            return True
        with suppress(OSError):
            return f"/{path.name}".encode() in (path.parent / "metafile.yml").read_bytes()
        return False

    @property
    def authored(self) -> ConfigFile:
        """The file that the user wrote, below any that ``--fix`` has put on top."""
        is_ours = len(self.bases) == 1 and self.text.startswith(f"# {FIXED_MARK}")
        return self.bases[0].authored if is_ours else self

    def files(self) -> Iterator[ConfigFile]:
        """Return this file and all that it inherits, children first."""
        yield self
        for base in self.bases:
            yield from base.files()

    def recipe(self, key: str) -> ConfigFile | None:
        """Return the nearest stock file with this setting, or else the first base that has it."""
        having = [file for file in self.files() if file.merged.get(key)]
        return next((file for file in having if file.is_stock), having[-1] if having[1:] else None)


NO_FILE = ConfigFile("", {}, {})
