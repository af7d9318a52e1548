"""Write a config that inherits the user's, and says only what is different."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from mmguard.config.files import FIXED_MARK
from mmguard.config.tree import ABSENT, differences, value_at
from mmguard.config.write import as_python, as_source
from mmguard.findings import GuardError
from mmguard.report.text import printable

_HERE = "{{ fileDirname }}"  # for which both generations put the config's own folder
_WIDTH = 80


def config_lines(
    base_file: str, folder: str, base: Any, config: Any, remarks: Sequence[str], is_pure: bool
) -> Iterator[str]:
    """Return the text of a file in ``folder`` that comes to ``config``.

    Args:
        base: What ``base_file`` comes to.
        is_pure: Whether that is in pure Python, and so is inherited by an import.
    """
    for remark in (f"{FIXED_MARK} It inherits your config.", *remarks):
        # The frameworks replace what is in double braces, also in a comment.
        yield f"# {printable(remark).replace('{{', '{ {')}\n"
    folder = os.path.abspath(folder)
    relative = Path(os.path.relpath(os.path.abspath(base_file), folder))
    if is_pure:
        yield from _as_import(relative)
        changes = {path: value_at(config, path) for path in differences(base, config)}
        yield from (f"{line}\n" for line in as_python(changes, base, base, {}))
        return
    yield f"_base_ = {relative.as_posix()!r}\n"
    if repr(folder) == f"'{folder}'" and "'" not in folder:  # then it can be put in as it is
        config = with_paths(config, {folder: _HERE}, below=True)
        base = with_paths(base, {folder: _HERE}, below=True)
    for key, value in _overrides(base, {**dict.fromkeys(base), **config}).items():
        yield f"{key} = {_laid_out(value, '', len(key) + 3)}\n"


def with_paths(node: Any, moves: Mapping[str, str], below: bool = False) -> Any:
    """Return a copy of the settings with these paths replaced, and if asked all below them."""
    if isinstance(node, dict):
        return {key: with_paths(value, moves, below) for key, value in node.items()}
    if isinstance(node, (list, tuple)):
        return type(node)(with_paths(item, moves, below) for item in node)
    for old, new in moves.items() if isinstance(node, str) else ():
        if node == old or (below and node.startswith(old + os.sep)):
            return new + node[len(old) :]
    return node


def _overrides(base: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """A dict is merged into the base's, unless it says ``_delete_``. All else is replaced."""
    own = {}
    for key, value in config.items():
        old = base.get(key, ABSENT)
        if not any(differences(old, value, "setting")):
            continue
        if isinstance(value, dict) and old is not ABSENT:
            is_merged = isinstance(old, dict) and set(old) - {"_scope_"} <= set(value)
            value = _overrides(old, value) if is_merged else {"_delete_": True, **value}
        own[key] = value
    return own


def _as_import(relative: Path) -> Iterator[str]:
    names = [part for part in relative.with_suffix("").parts if part != ".."]
    if not all(map(str.isidentifier, names)):
        raise GuardError(
            f"a config in pure Python is inherited by an import, and {relative} is no name for "
            "that. Give --fix a folder beside the config."
        )
    yield "from mmengine.config import read_base\n\nwith read_base():\n"
    yield f"    from {'.' * (1 + relative.parts.count('..'))}{'.'.join(names)} import *\n\n"


def _laid_out(value: Any, indent: str, used: int) -> str:
    text, inner = as_source(value), f"{indent}    "
    if len(indent) + used + len(text) <= _WIDTH and "\n" not in text:
        return text
    if isinstance(value, dict) and text.startswith("dict("):
        items = [f"{key}={_laid_out(item, inner, len(key) + 2)}" for key, item in value.items()]
        ends = "dict(", ")"
    elif isinstance(value, (list, tuple)):
        items = [_laid_out(item, inner, 1) for item in value]
        ends = ("[", "]") if isinstance(value, list) else ("(", ")")
    else:
        return text
    return f"{ends[0]}\n" + "".join(f"{inner}{item},\n" for item in items) + f"{indent}{ends[1]}"
