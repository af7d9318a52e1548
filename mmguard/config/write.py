"""Write settings as text: as command-line options, as lines to paste, or as a config file."""

from __future__ import annotations

import math
import os
import shlex
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from mmguard.config.files import FIXED_MARK
from mmguard.config.read import ABSENT
from mmguard.config.tree import changed, differences, keys_of, value_at, with_value
from mmguard.findings import GuardError
from mmguard.report.text import printable

_HERE = "{{ fileDirname }}"  # for which both generations put the config's own folder
_WIDTH = 80


def as_options(changes: Mapping[str, Any]) -> list[str]:
    """Return words for ``--cfg-options``. Not every value survives that, so test them."""

    def show(value: Any) -> str:
        if not isinstance(value, (list, tuple)):
            return str(value)
        items = ",".join(map(show, value))
        return f"[{items}]" if isinstance(value, list) else _as_tuple(items, len(value))

    words = []
    for path, value in changes.items():
        if isinstance(value, dict):
            words += as_options({f"{path}.{key}": item for key, item in value.items()})
        else:
            words.append(f"{'.'.join(map(str, keys_of(path)))}={show(value)}")
    return words


def as_command(options: Sequence[str]) -> list[str]:
    words = [shlex.quote(option) for option in options]
    lines = [f"--cfg-options {words[0]}", *(f"              {word}" for word in words[1:])]
    return [f"{line} \\" for line in lines[:-1]] + lines[-1:]


def as_python(changes: Mapping[str, Any], config: Any, own: Any, base: Any) -> list[str]:
    """Return lines for the end of a file that sets ``own``, and inherits ``base``."""
    lines, config = [], changed(config, changes)
    for path, value in changes.items():
        keys = keys_of(path)
        if value is ABSENT and _at(own, keys) is not ABSENT and _at(base, keys) is ABSENT:
            lines.append(f"del {_subscripted(keys)}")
            own = with_value(own, keys, ABSENT)
            continue
        keys = keys[:-1] if value is ABSENT and keys[1:] else keys
        # Go down as far as the file has the settings. Below that, a list is replaced as a whole.
        depth = 1
        while depth < len(keys) and isinstance(_at(own, keys[:depth]), (dict, list)):
            depth += 1
        while isinstance(_at(own, keys[: depth - 1]), tuple):
            depth -= 1
        lists = (index for index, key in enumerate(keys) if isinstance(key, int) and index >= depth)
        keys = keys[: next(lists, len(keys))]
        value = None if _at(config, keys) is ABSENT else _at(config, keys)
        is_merged = all(isinstance(key, str) for key in keys) and _at(base, keys) is not ABSENT
        if is_merged and isinstance(value, dict):
            value = dict(_delete_=True, **value)
        for key in reversed(keys[depth:]):
            value = {key: value}
        lines += f"{_subscripted(keys[:depth])} = {as_source(value)}".split("\n")
        own = with_value(own, keys[:depth], value)
    return lines


def _at(node: Any, keys: Sequence[Any]) -> Any:
    return value_at(node, "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in keys))


def _subscripted(keys: Sequence[Any]) -> str:
    return str(keys[0]) + "".join(f"[{key!r}]" for key in keys[1:])


def _as_tuple(items: str, length: int) -> str:
    return f"({items},)" if length == 1 else f"({items})"


def as_source(value: Any, indent: str = "") -> str:
    """Write it as configs are written, with each dict of a list on a line of its own."""
    if isinstance(value, dict) and all(str(key).isidentifier() for key in value):
        items = (f"{key}={as_source(item, indent)}" for key, item in value.items())
        return f"dict({', '.join(items)})"
    if isinstance(value, list) and len(value) > 1 and all(isinstance(v, dict) for v in value):
        inner = f"{indent}    "
        return "[\n" + "".join(f"{inner}{as_source(v, inner)},\n" for v in value) + f"{indent}]"
    if isinstance(value, list):
        return f"[{', '.join(as_source(item, indent) for item in value)}]"
    if isinstance(value, tuple):
        return _as_tuple(", ".join(as_source(item, indent) for item in value), len(value))
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return value.__name__ if isinstance(value, type) else repr(value)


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
    if isinstance(node, str):
        for old, new in moves.items():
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
