"""The files that a config is made of, and which of them are the user's."""

from __future__ import annotations

import ast
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from mmguard.config.read import ABSENT, literal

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


def parse_lineage(file: str) -> ConfigFile:
    """Read a config and its bases without running them, or return ``NO_FILE``.

    Only plain assignments are understood. A variable that other code sets or changes is left out.
    """
    try:
        return _parse(os.path.abspath(file))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return NO_FILE


def _parse(file: str) -> ConfigFile:
    statements = ast.parse(Path(file).read_text("utf-8")).body
    if not file.endswith(".py") or any(isinstance(item, ast.With) for item in statements):
        raise ValueError("it is not Python, or it imports its bases with read_base()")
    known: dict[str, Any] = {}
    bases: list[ConfigFile] = []
    unknown: set[str] = set()
    for statement in statements:
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        if not (isinstance(statement, ast.Assign) and isinstance(target, ast.Name)):
            touched = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            known.update(dict.fromkeys(touched & set(known), ABSENT))
            unknown |= touched
            continue
        value = literal(statement.value, known)
        if target.id == "_base_":
            names = value if isinstance(value, (list, tuple)) else [value]
            bases = [_parse(_find_base(name, file)) for name in names]
            value = ConfigFile(file, {}, {}, bases).base
        known[target.id] = value
    own = {name: value for name, value in known.items() if name != "_base_"}
    merged = _merge(own, ConfigFile(file, {}, {}, bases).base)
    unknown |= {name for name, value in own.items() if value is ABSENT}
    for name in unknown:
        own.pop(name, None)
        merged.pop(name, None)
    return ConfigFile(file, own, merged, bases)


def _find_base(name: object, child: str) -> str:
    if not isinstance(name, str):
        raise ValueError("code names the base")
    package, _, path = name.rpartition("::")
    if not package:
        return os.path.abspath(os.path.join(os.path.dirname(child), path))
    spec = find_spec(package) if package.isidentifier() else None
    if not (spec and spec.origin):
        raise ValueError(f"{package} is not installed")
    return os.path.join(os.path.dirname(spec.origin), ".mim", "configs", path)


def _merge(own: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """Merge as both generations do: dicts key by key, unless one has ``_delete_=True``."""
    merged = dict(base)
    for key, value in own.items():
        if isinstance(value, dict):
            keeps = isinstance(base.get(key), dict) and not value.get("_delete_")
            value = _merge(value, base[key] if keeps else {})
        if key != "_delete_":
            merged[key] = value
    return merged
